"""Implicit state that is written as Triton's manual says, and that Triton then gets wrong."""

from tritongen import pbtxt
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath


def check_states(model: LintedModel) -> None:
    config = model.config
    states = config.sequence_batching.state
    _check_pairing(model)
    if model.traits.serves not in ("onnx", "plans"):  # Another backend may treat its state in its own way.
        return
    for index, state in enumerate(states):
        _check_start(model, state, ("sequence_batching", "state", index))
        _check_updates(model, state, ("sequence_batching", "state", index))
    if states and any(sample.batch_size for sample in config.model_warmup):
        message = "A warm-up request has no place for implicit state, so the load fails, or crashes Triton."
        model.report("warmup", message, "Remove `model_warmup`.", ("model_warmup", 0))


def _check_pairing(model: LintedModel) -> None:
    """Report states that Triton would swap.

    Its core keeps the inputs and the outputs in two sorted maps, and pairs them by position (sequence_state.cc).
    """
    states = model.config.sequence_batching.state
    inputs = sorted((state.input_name for state in states), key=str.encode)
    by_output = sorted(enumerate(states), key=lambda located: located[1].output_name.encode())
    wrong = [
        (index, f"'{state.output_name}' to '{paired}' instead of '{state.input_name}'")
        for paired, (index, state) in zip(inputs, by_output, strict=True)
        if paired != state.input_name and not state.use_same_buffer_for_input_output
    ]
    if wrong:
        message = (
            "Triton pairs states in the sorted order of their input names and of their output names, so it swaps "
            f"these: it feeds {', and '.join(text for _, text in wrong[:4])}."
        )
        remedy = (
            "Rename the tensors so that both lists sort alike, or, if their dims are fixed, set "
            "use_same_buffer_for_input_output on these states."
        )
        at = ("sequence_batching", "state", wrong[0][0])
        model.report("state-pairing", message, remedy, at, certain=model.traits.serves in ("onnx", "plans"))


def _check_start(model: LintedModel, state: pbtxt.State, at: FieldPath) -> None:
    controls = [control for entry in model.config.sequence_batching.control_input for control in entry.control]
    if not state.initial_state and all(control.kind != control.CONTROL_SEQUENCE_START for control in controls):
        message = f"The state '{state.input_name}' starts as uninitialised memory, and no control tells the model when."
        model.report("state-unsafe", message, "Give it an `initial_state`, or the model a START control.", at)
    for initial in state.initial_state[:1]:
        sizes = {first for size, first in zip(state.dims, initial.dims, strict=False) if size == -1} - {1, -1}
        if sizes:
            message = (
                f"Triton starts each -1 of the state '{state.input_name}' at the size 1, and not at {min(sizes)} as "
                f"its initial state says, so {'it has no data to send' if 0 in sizes else 'the rest is lost'}."
            )
            remedy = "Start it at the size 1. For an empty cache, let the model drop that first position."
            model.report("sequence-state", message, remedy, (*at, "initial_state", 0, "dims"), certain=0 in sizes)


def _check_updates(model: LintedModel, state: pbtxt.State, at: FieldPath) -> None:
    config, name = model.config, state.input_name
    if -1 in state.dims and state.use_same_buffer_for_input_output:
        message = f"With one buffer for input and output, Triton never updates the shape of the state '{name}'."
        remedy = "Remove use_same_buffer_for_input_output, or give the state fixed dims."
        model.report("state-unsafe", message, remedy, (*at, "use_same_buffer_for_input_output"))
    if config.max_batch_size <= 1:
        return
    if -1 in state.dims:
        message = f"Triton batches sequences without comparing the shapes of their state '{name}', which may differ."
        model.report("state-unsafe", message, "Set max_batch_size to 1, or give the state fixed dims.", (*at, "dims"))
    if pbtxt.type_name(state) != "TYPE_STRING" and any(entry.name == state.output_name for entry in config.output):
        message = (
            f"'{state.output_name}' is both a state and an output, so the native backends fail every request of a "
            "batch but the first."
        )
        remedy = "Set max_batch_size to 1, or give clients a copy of it under another name."
        model.report("state-unsafe", message, remedy, (*at, "output_name"))
