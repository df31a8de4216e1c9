"""The development part: the models and faults that the judge's rules were written against."""

import input_faults
import layer_faults
import output_faults
import pretrained
import scale_faults
import small
import weight_faults

TASKS = small.TASKS | pretrained.TASKS
FAULTS = weight_faults.FAULTS | layer_faults.FAULTS | input_faults.FAULTS | output_faults.FAULTS | scale_faults.FAULTS
