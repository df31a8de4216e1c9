"""The held-out part: models and faults that were written without sight of the judge's rules.

No model or fault was chosen or tuned by its verdicts. Once the judge is changed to suit one, it is no longer held out.
"""

from . import calibration_faults, converter_faults, kernel_faults, preprocessing_faults, serving_faults, trained

TASKS = trained.TASKS
FAULTS = (
    converter_faults.FAULTS
    | kernel_faults.FAULTS
    | calibration_faults.FAULTS
    | preprocessing_faults.FAULTS
    | serving_faults.FAULTS
)
