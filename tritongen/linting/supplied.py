"""The tensors that Triton itself supplies to a model, or keeps: sequence controls, implicit state and batch inputs."""

from collections.abc import Collection, Iterator, Mapping

from tritongen import pbtxt
from tritongen.datatypes import to_config
from tritongen.errors import suggest
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath
from tritongen.linting.tensors import model_dims
from tritongen.records.interface import Tensor
from tritongen.repository.config import shapes_agree

_CONTROL_TYPES = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}


def supplied_inputs(config: pbtxt.Config) -> Iterator[tuple[str, FieldPath]]:
    for index, control in enumerate(config.sequence_batching.control_input):
        yield control.name, ("sequence_batching", "control_input", index)
    for index, state in enumerate(config.sequence_batching.state):
        yield state.input_name, ("sequence_batching", "state", index)
    for index, batch_input in enumerate(config.batch_input):
        yield from ((name, ("batch_input", index)) for name in batch_input.target_name)


def check_supplied(
    model: LintedModel, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], unranked: Collection[str] = ()
) -> None:
    """Check the tensors that Triton supplies against the model's.

    Call this after autocomplete, which lists every input of a graph, even those that Triton supplies. The ONNX Runtime
    backend only counts states and batch inputs. One that does not fit loads, and fails every request.
    """
    config = model.config
    required = {entry.name for entry in config.input if not entry.optional}
    seen = set()
    for name, at in supplied_inputs(config):
        if name not in inputs:
            message = f"Triton is to supply '{name}', but the model has no input '{name}'; it has {', '.join(inputs)}."
            model.report("tensor-unknown", message, suggest(name, inputs), at)
        elif name in required:
            message = f"Triton supplies '{name}', and also counts it among the inputs that clients send."
            model.report("tensor-unknown", message, "List the other inputs under `input`, and not this one.", at)
        elif name in seen:
            model.report("tensor-unknown", f"Triton is to supply '{name}' twice.", "Remove one of the two.", at)
        seen.add(name)
    for index, entry in enumerate(config.sequence_batching.control_input):
        if entry.name in inputs:
            for control in entry.control:
                _check_control(model, control, inputs[entry.name], ("sequence_batching", "control_input", index))
    for index, state in enumerate(config.sequence_batching.state):
        at = ("sequence_batching", "state", index)
        if state.input_name in inputs:
            _check_state_input(model, state, inputs[state.input_name], at, state.input_name not in unranked)
        _check_state_output(model, state, outputs, at, state.output_name not in unranked)
    for index, batch_input in enumerate(config.batch_input):
        if len(batch_input.target_name) != 1 and model.traits.serves == "onnx":
            message = (
                f"The batch input has {len(batch_input.target_name)} targets, but the backend counts it as one input."
            )
            model.report("batch-input", message, "Write one `batch_input` for each target.", ("batch_input", index))
        for name in batch_input.target_name:
            if name in inputs:
                _check_batch_input(model, batch_input, inputs[name], ("batch_input", index), name not in unranked)


def check_ragged(model: LintedModel, at: FieldPath, tensor: Tensor) -> None:
    if tensor.shape != (-1,):
        message = (
            f"Triton flattens a ragged input and joins the requests end to end, so '{tensor.name}' must be [-1] in "
            f"the model, but it is {list(tensor.shape)}."
        )
        remedy = "Remove `allow_ragged_batch`, or export the model with a flat input and one for a `batch_input`."
        model.report("dims-mismatch", message, remedy, (*at, "allow_ragged_batch"))


def _check_control(
    model: LintedModel, control: pbtxt.schema.ModelSequenceBatching.Control, tensor: Tensor, at: FieldPath
) -> None:
    types = [kind for field, kind in _CONTROL_TYPES.items() if getattr(control, field)]
    if control.data_type:
        types.append(pbtxt.type_name(control))
    if types and types[0] != to_config(tensor.datatype):
        message = f"The control '{tensor.name}' is {types[0]}, but {to_config(tensor.datatype)} in the model."
        model.report("type-mismatch", message, "Give its values in the model's type.", at)
    batching = model.config.max_batch_size > 0
    if tensor.shape[batching:] not in ([(1,), (-1,)] if model.traits.serves == "plans" else [(1,)]):
        message = f"The model has the shape {list(tensor.shape)} for the control '{tensor.name}'."
        remedy = f"Export it with the shape {[-1, 1] if batching else [1]}."
        model.report("dims-mismatch", message, remedy, at)


def _check_state_input(model: LintedModel, state: pbtxt.State, tensor: Tensor, at: FieldPath, is_ranked: bool) -> None:
    _check_type(model, at, state, tensor, "Use the model's type, in its `initial_state` too.")
    start_shape = [abs(size) for size in state.dims]
    if model.config.max_batch_size > 0:
        start_shape.insert(0, 1)
    if is_ranked and not shapes_agree(tensor.shape, start_shape) and (tensor.shape or set(start_shape) - {1}):
        message = (
            f"The model has the shape {list(tensor.shape)} for '{tensor.name}', but the state starts as {start_shape}."
        )
        remedy = "Use the model's sizes, without the batch axis. Triton starts each -1 at the size 1."
        model.report("dims-mismatch", message, remedy, (*at, "dims"))


def _check_state_output(
    model: LintedModel, state: pbtxt.State, outputs: Mapping[str, Tensor], at: FieldPath, is_ranked: bool
) -> None:
    name = state.output_name
    place = (*at, "output_name")
    if name not in outputs:
        message = f"The state is to come from '{name}', but the model has no such output; it has {', '.join(outputs)}."
        model.report("tensor-unknown", message, suggest(name, outputs), place)
        return
    tensor = outputs[name]
    batching = model.config.max_batch_size > 0
    if state.data_type and pbtxt.type_name(state) != to_config(tensor.datatype):
        message = f"The state is {pbtxt.type_name(state)}, but its output '{name}' is {to_config(tensor.datatype)}."
        model.report("type-mismatch", message, "A state's input and output must both have its type.", place)
    if not is_ranked:
        return
    dims = [-1, *state.dims] if batching else list(state.dims)
    if not tensor.shape and all(entry.name != name for entry in model.config.output):
        message = f"The state's output '{name}' is a scalar, which the backend cannot keep."
        model.report("dims-mismatch", message, "Export it with the shape [1], or list it under `output` too.", place)
    elif tensor.shape and not shapes_agree(tensor.shape, dims):
        message = f"The model has the shape {list(tensor.shape)} for '{name}', but the state has {dims}."
        # ONNX Runtime's backend keeps whatever comes out, and the model's input may take that.
        model.report("dims-mismatch", message, "Use the model's sizes.", place, certain=model.traits.serves == "plans")


def _check_batch_input(
    model: LintedModel, entry: pbtxt.schema.BatchInput, tensor: Tensor, at: FieldPath, is_ranked: bool
) -> None:
    _check_type(model, at, entry, tensor, "A batch input is TYPE_INT32 or TYPE_FP32; the model must take that type.")
    source = next((listed for listed in model.config.input if listed.name in entry.source_input), None)
    if source is None or not is_ranked:
        return
    batching = model.config.max_batch_size > 0
    shape = [-1]
    if entry.kind == entry.BATCH_ITEM_SHAPE:
        rank = len(model_dims(source))
        shape.append(rank if batching else rank - 1)
    if not shapes_agree(tensor.shape, shape):
        message = f"The model has the shape {list(tensor.shape)} for '{tensor.name}', but the batch input is {shape}."
        model.report("dims-mismatch", message, "Choose the kind that the model expects, or export it again.", at)
    elif tensor.shape[0] != -1 and model.config.max_batch_size > 1:
        message = f"The size of the batch input '{tensor.name}' varies, but the model fixes it at {tensor.shape[0]}."
        model.report("dims-mismatch", message, "Export it with a dynamic first axis.", at, certain=False)


def _check_type(model: LintedModel, at: FieldPath, entry: pbtxt.Typed, tensor: Tensor, remedy: str) -> None:
    if entry.data_type and pbtxt.type_name(entry) != (wanted := to_config(tensor.datatype)):
        message = f"'{tensor.name}' is {pbtxt.type_name(entry)} in the config, but {wanted} in the model."
        model.report("type-mismatch", message, remedy, (*at, "data_type"))
