"""Generates the `sequence_batching` of a config from a record, and reads that of any config."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tritongen import pbtxt
from tritongen.datatypes import from_config, to_config
from tritongen.errors import BadInput
from tritongen.files.text import require_file
from tritongen.records.interface import Tensor
from tritongen.records.sequencing import Control, ControlInput, Sequencing, State
from tritongen.spec.schema import Settings

INITIAL_STATES = "initial_state"
"""The folder in which Triton looks for initial states."""

SEQUENCES_AT_ONCE = 256
IDLE_MICROSECONDS = 60_000_000
"""Triton's default drops the state of a client that pauses for one second."""
_CONTROL_PREFIX = "CONTROL_SEQUENCE_"
_FLAG_FIELDS = {"INT32": "int32_false_true", "FP32": "fp32_false_true", "BOOL": "bool_false_true"}


def batcher_fields(
    sequencing: Sequencing, inputs: Mapping[str, Tensor], batching: bool, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields of `sequence_batching`, with the spec's `overrides` applied.

    `inputs` are the tensors as served, by their names in the source.
    """
    # Unlike `direct`, this strategy keeps many sequences open whatever the batch size.
    strategy = {} if "direct" in overrides else {"oldest": {"max_candidate_sequences": SEQUENCES_AT_ONCE}}
    if strategy and overrides.get("oldest"):
        overrides = {**overrides, "oldest": strategy["oldest"] | overrides["oldest"]}
    states = []
    for index, state in enumerate(sequencing.states):
        if state.input not in inputs:  # A plan drops an input that nothing reads.
            continue
        assert state.shape is not None
        tensor = inputs[state.input]
        dims = list(state.shape[1:] if batching else state.shape)
        typed = {"data_type": to_config(tensor.datatype), "dims": dims}
        value = {"data_file": initial_file(index)} if state.initial else {"zero_data": True}
        initial = {"name": "initial", **typed, **value}
        states.append({"input_name": tensor.name, "output_name": state.output, **typed, "initial_state": [initial]})
    controls = [_control(control, inputs[control.name]) for control in sequencing.controls if control.name in inputs]
    fields = {"max_sequence_idle_microseconds": IDLE_MICROSECONDS, "control_input": controls, "state": states}
    return {**strategy, **fields, **overrides}


def initial_file(index: int) -> str:
    return f"state_{index}"


def _control(control: ControlInput, tensor: Tensor) -> dict[str, Any]:
    values: dict[str, Any] = {"data_type": to_config(tensor.datatype)}
    if control.kind != "corrid":
        values = {_FLAG_FIELDS[tensor.datatype]: [False, True] if tensor.datatype == "BOOL" else [0, 1]}
    return {"name": tensor.name, "control": [{"kind": _CONTROL_PREFIX + control.kind.upper(), **values}]}


def sequencing_of_spec(name: str, settings: Settings) -> Sequencing | None:
    """Return the sequencing that `state` and `controls` declare, and refuse a `config` that conflicts with it."""
    batcher = settings.config.get("sequence_batching") or {}
    if unknown := sorted(settings.initial_state.keys() - settings.state.keys()):
        message = f"`initial_state` names '{unknown[0]}', which is not an input under `state`."
        raise BadInput("state-invalid", name, message, "List it there, with the output that gives its next value.")
    if not (settings.state or settings.controls):
        if batcher.get("state") or batcher.get("control_input"):
            message = "`config` declares state or control inputs, which the generated inputs would then repeat."
            raise BadInput("state-invalid", name, message, "Declare them with `state` and `controls` instead.")
        return None
    if batcher.keys() & {"state", "control_input"} or "dynamic_batching" in settings.config:
        message = "`state` and `controls` write the sequence batcher's tensors, and `config` would replace them."
        remedy = (
            "Under `config`, leave out `dynamic_batching`, and the `state` and `control_input` of `sequence_batching`."
        )
        raise BadInput("state-invalid", name, message, remedy)
    states = (
        State(input=tensor, output=output, initial=_npy(settings.initial_state.get(tensor)))
        for tensor, output in settings.state.items()
    )
    controls = (ControlInput(name=tensor, kind=kind) for tensor, kind in settings.controls.items())
    return Sequencing(states=tuple(states), controls=tuple(controls))


def _npy(path: Path | None) -> str | None:
    if path is None:
        return None
    import numpy as np

    from tritongen.graph.stepping import encoded

    require_file(path, "an initial state")
    try:
        with path.open("rb") as file:
            return encoded(np.lib.format.read_array(file, allow_pickle=False))
    except (ValueError, EOFError) as error:
        message = f"It cannot be read as a NumPy array: {error}."
        raise BadInput("data-invalid", path, message, "Save it with numpy.save.") from error


def sequencing_of_config(config: pbtxt.Config, folder: Path) -> Sequencing | None:
    """Return the states and controls that a config declares, or None if it has neither."""
    batcher = config.sequence_batching
    states = tuple(_state(state, config.max_batch_size > 0, folder) for state in batcher.state)
    controls = tuple(_controls(batcher.control_input))
    return Sequencing(states=states, controls=controls, is_configured=True) if states or controls else None


def _state(state: pbtxt.State, batching: bool, folder: Path) -> State:
    """Read a state. With no initial state, Triton gives each variable axis the size 1, and arbitrary values."""
    first = next(iter(state.initial_state), None)
    shape = tuple(abs(size) for size in (first.dims if first else state.dims))
    if batching:
        shape = (1, *shape)
    path = folder / INITIAL_STATES / (first.data_file if first else "")
    datatype = from_config(pbtxt.type_name(state))
    initial = None
    if path.is_file() and path.resolve().is_relative_to(folder.resolve()) and datatype not in ("BYTES", "INVALID"):
        import numpy as np

        from tritongen.data.arrays import is_float, numpy_type
        from tritongen.graph.stepping import encoded

        values = np.fromfile(path, numpy_type(datatype), math.prod(shape))
        if values.size == math.prod(shape):  # Triton refuses a shorter file.
            initial = encoded(values.astype(np.float64) if is_float(values) else values)
    return State(input=state.input_name, output=state.output_name, shape=shape, initial=initial)


def _controls(entries: Sequence[pbtxt.schema.ModelSequenceBatching.ControlInput]) -> Iterator[ControlInput]:
    for entry in entries:
        for control in entry.control:
            kind = type(control).Kind.Name(control.kind).removeprefix(_CONTROL_PREFIX).lower()
            pairs = (getattr(control, field) for field in _FLAG_FIELDS.values())
            values = next((pair for pair in pairs if len(pair) == 2), (0, 1))
            yield ControlInput(name=entry.name, kind=cast(Control, kind), false_true=(values[0], values[1]))


def has_text_ids(config: pbtxt.Config) -> bool:
    controls = (control for entry in config.sequence_batching.control_input for control in entry.control)
    return any(pbtxt.type_name(control) == "TYPE_STRING" for control in controls)


def open_sequences(config: pbtxt.Config) -> int:
    """Return how many sequences the model keeps open at once. Any more wait until one ends."""
    slots = config.sequence_batching.oldest.max_candidate_sequences or max(config.max_batch_size, 1)
    return int(slots * instance_count(config))


def instance_count(config: pbtxt.Config) -> int:
    return sum(max(group.count, 1) * (len(group.gpus) or 1) for group in config.instance_group) or 1
