"""The inputs that Triton itself supplies to an ONNX model: sequence controls, implicit state and batch inputs."""

from collections.abc import Iterator, Mapping

from tritongen import pbtxt
from tritongen.datatypes import to_config
from tritongen.errors import suggest
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath
from tritongen.records.interface import Tensor

_CONTROL_TYPES = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}


def supplied_inputs(config: pbtxt.Config) -> Iterator[tuple[str, FieldPath]]:
    for index, control in enumerate(config.sequence_batching.control_input):
        yield control.name, ("sequence_batching", "control_input", index)
    for index, state in enumerate(config.sequence_batching.state):
        yield state.input_name, ("sequence_batching", "state", index)
    for index, batch_input in enumerate(config.batch_input):
        yield from ((name, ("batch_input", index)) for name in batch_input.target_name)


def check_supplied(model: LintedModel, inputs: Mapping[str, Tensor]) -> None:
    """After autocomplete, which lists every input of the graph, even those that Triton supplies."""
    required = {entry.name for entry in model.config.input if not entry.optional}
    for name, at in supplied_inputs(model.config):
        if name not in inputs:
            message = f"Triton is to supply '{name}', but the model has no such input; it has {', '.join(inputs)}."
            model.report("tensor-unknown", message, suggest(name, inputs), at)
        elif name in required:
            message = f"Triton supplies '{name}', and also counts it among the inputs that clients send."
            model.report("tensor-unknown", message, "List the other inputs under `input`, and not this one.", at)
    for index, entry in enumerate(model.config.sequence_batching.control_input):
        for control in entry.control if entry.name in inputs else ():
            _check_control(model, control, inputs[entry.name], ("sequence_batching", "control_input", index))


def _check_control(model: LintedModel, control: pbtxt.Config, tensor: Tensor, at: FieldPath) -> None:
    given = [kind for field, kind in _CONTROL_TYPES.items() if getattr(control, field)]
    given += [pbtxt.type_name(control)] if control.data_type else []
    if given and given[0] != to_config(tensor.datatype):
        message = f"The control '{tensor.name}' is {given[0]}, but {to_config(tensor.datatype)} in the model."
        model.report("type-mismatch", message, "Give its values in the model's type.", at)
    batching = model.config.max_batch_size > 0
    if tensor.shape[batching:] != (1,):
        message = f"The model has the shape {list(tensor.shape)} for the control '{tensor.name}'."
        remedy = f"Export it with the shape {[-1] * batching + [1]}."
        model.report("dims-mismatch", message, remedy, at)
