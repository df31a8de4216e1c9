"""A request for each model, small enough to stand in the client's source. The user's samples never ship in it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tritongen import pbtxt
from tritongen.data.arrays import Feed, is_float
from tritongen.data.generate import generate
from tritongen.datatypes import from_config
from tritongen.errors import TritongenError
from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.source import open_source
from tritongen.inference.wire import WireFormat
from tritongen.records.interface import Interface
from tritongen.repository.config import fits_dims
from tritongen.repository.listing import StoredModel

_MOST_VALUES = 8
_GRAY_PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b55"
    "0000000a49444154789c636800000082008177cd72b60000000049454e44ae426082"
)
"""A PNG file."""
_STEP_VALUES: dict[str, tuple[object, ...]] = {
    "tokenize": ("Where does Anna live?", "Anna lives in Paris."),
    "decode_image": (_GRAY_PIXEL,),
}
"""Example values for the built-in steps. A step with one text input gets the last text."""


@dataclass(frozen=True)
class Input:
    name: str
    datatype: str
    shape: list[int]
    values: object
    """All the values, or a single one that fills the tensor."""
    is_guessed: bool = False


def request_for(model: StoredModel, within: Sequence[str] = ()) -> list[Input]:
    """Return the inputs of an example request. The list is empty if only the running server knows the inputs."""
    config = model.config
    known = _through_steps(model, within) if config.ensemble_scheduling.step else _generated(model)
    if not config.input:
        return list(known.values())
    entries = [entry for entry in config.input if not entry.optional or entry.name in known] or config.input
    listed = [known.get(entry.name) or _guessed(model, entry) for entry in entries]
    return listed + [tensor for name, tensor in known.items() if all(name != entry.name for entry in entries)]


def _through_steps(model: StoredModel, within: Sequence[str]) -> dict[str, Input]:
    """Return an ensemble's inputs, each taken from the request of the step that reads it."""
    members = {member.name: member for member in model.members if member.name not in within}
    by_name = {}
    inputs = {entry.name: entry for entry in model.config.input}
    for step in model.config.ensemble_scheduling.step:
        if step.model_name not in members:
            continue
        if inputs.keys() & step.input_map.values():
            for tensor in request_for(members[step.model_name].for_step(step.model_version), (*within, model.name)):
                entry = inputs.get(step.input_map.get(tensor.name, ""))
                if entry is not None and not tensor.is_guessed and fits_dims(tensor.shape, _dims(model, entry)):
                    by_name[entry.name] = replace(tensor, name=entry.name)
    return by_name


def _generated(model: StoredModel) -> dict[str, Input]:
    step = model.built_in_step
    if step and step.kind in _STEP_VALUES:
        names = [entry.name for entry in model.config.input]
        examples = _STEP_VALUES[step.kind][-len(names) :]
        return {name: Input(name, "BYTES", [1, 1], value) for name, value in zip(names, examples, strict=True)}
    interface = _interface(model)
    config = model.config
    if interface is None or not interface.values:
        return {}
    shapes = {name: sizes.opt for name, sizes in interface.profiles[0].items()}
    if interface.max_batch_size:
        shapes = {name: (interface.profiles[0][name].min[0], *shape[1:]) for name, shape in shapes.items()}
    feed: Feed = generate(interface.client_inputs, interface.values, shapes, seed=0)
    datatypes = {tensor.name: tensor.datatype for tensor in interface.inputs}
    entries = {entry.name: entry for entry in config.input}
    with suppress(TritongenError, ValueError, KeyError):  # The config asks for something else than the graph does.
        # Without a record, Triton may complete the config, so clients also send the inputs that it leaves out.
        unlisted = {} if model.record or config.HasField("sequence_batching") else feed
        feed = unlisted | WireFormat.of(config, model.record).request(feed)
        datatypes |= {name: from_config(pbtxt.type_name(entry)) for name, entry in entries.items()}
        by_name = {}
        for name, array in feed.items():
            flat = array.ravel()[: _MOST_VALUES if array.size <= _MOST_VALUES else 1]
            values = [float(f"{value:.3g}") for value in flat.astype(float)] if is_float(flat) else flat.tolist()
            if name not in entries or fits_dims(array.shape, _dims(model, entries[name])):
                by_name[name] = Input(
                    name, datatypes[name], list(array.shape), values[0] if len(values) == 1 else values
                )
        return by_name
    return {}


def _interface(model: StoredModel) -> Interface | None:
    """Return an ONNX model's interface: from its record or, if tritongen did not build it, by probing."""
    if model.record:
        return model.onnx_record.interface if model.onnx_record else None
    if model.traits.serves == "onnx":
        with suppress(TritongenError):
            return interface_of(open_source(str(model.onnx_file)), ProbeRequest(model.name))
    return None


def _guessed(model: StoredModel, entry: pbtxt.Tensor) -> Input:
    """Return an input in the spec's shape, or else in that of a warm-up sample, or else in the smallest one."""
    dims = _dims(model, entry)
    rows = [1] if model.config.max_batch_size else []
    profile = model.record.interface.profiles[0] if model.record else {}
    stated = [[*rows, *profile[entry.name].opt[len(rows) :]]] if entry.name in profile else []
    stated += [[*rows, *s.inputs[entry.name].dims] for s in model.config.model_warmup if entry.name in s.inputs]
    shape = next((shape for shape in stated if fits_dims(shape, dims)), [abs(size) for size in dims])
    datatype = from_config(pbtxt.type_name(entry))
    is_safe = datatype.startswith(("FP", "BF")) and (bool(stated) or math.prod(entry.dims) == math.prod(shape))
    return Input(entry.name, datatype, shape, "text" if datatype == "BYTES" else 1, is_guessed=not is_safe)


def _dims(model: StoredModel, entry: pbtxt.Tensor) -> list[int]:
    return [-1, *entry.dims] if model.config.max_batch_size else list(entry.dims)
