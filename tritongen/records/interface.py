"""What running an ONNX model showed about how it can be served."""

from collections.abc import Sequence
from typing import Literal

from pydantic import model_validator

from tritongen.findings import Finding
from tritongen.records import older
from tritongen.records.base import Precision, RecordModel, Shape
from tritongen.records.checks import Preprocess
from tritongen.records.sequencing import Adapter, Sequencing

SqueezeHarm = Literal["answers", "sizes", "plans"]
"""What a Squeeze without axes breaks: the answer to a single row, some sizes, or only a TensorRT plan."""


class Tensor(RecordModel):
    name: str
    datatype: str
    shape: Shape
    """The shape that the model sees, including the batch axis; -1 is any size."""


class ShapeRange(RecordModel):
    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        ends = [self.opt] if self.min == self.max else [self.min, self.opt, self.max]
        return ":".join(map(shape_text, ends))


Profile = dict[str, ShapeRange]
Category = str | int | float


class Values(RecordModel):
    """How to generate valid values for one input."""

    kind: Literal["normal", "uniform", "integers", "mask", "lengths", "text", "sizes", "pixels"]
    low: float = 0
    high: float = 1
    """The upper bound, which is inclusive."""
    sizes: ShapeRange | None = None
    """For `sizes`, the range of each value."""
    preprocess: Preprocess | None = None
    """For `pixels`, how they are scaled."""
    categories: tuple[tuple[Category, ...], ...] = ()
    """The values to choose from, for each place on the last axis, or once for all. A place with none follows `kind`."""


class SizeLimit(RecordModel):
    """Axes that the file declares dynamic, though the model runs at only some of their sizes."""

    places: tuple[tuple[str, int], ...]
    """The axes, each as an input's name and an index."""
    only_size: int | None = None
    """The only size that runs, if there is just one."""
    finding: Finding


class ClientTypes(RecordModel):
    """The tensors that travel in a smaller type than the source model's. The served graph casts them."""

    datatypes: dict[str, str]
    preprocess: Preprocess | None = None
    """How the served graph scales the inputs that are UINT8."""

    @property
    def pixel_inputs(self) -> dict[str, Preprocess]:
        return {name: self.preprocess for name, kind in self.datatypes.items() if kind == "UINT8" and self.preprocess}


class GraphEdits(RecordModel):
    """Corrected declarations and rewritten nodes, which are made in a copy. A node is known by its first output."""

    ir_version: int | None = None
    shapes: dict[str, tuple[int | str, ...]] = {}
    adapters: tuple[Adapter, ...] = ()
    squeeze_axes: dict[str, tuple[int, ...]] = {}
    """The axes that are given to each Squeeze that had none."""
    widened: tuple[str, ...] = ()
    """Nodes that run in a wider type than UINT8 or BOOL. Only the graph that plans are built from has this edit."""


class Decoder(RecordModel):
    """The inputs of a model that takes its own growing cache back at each step, by their names."""

    tokens: str
    caches: dict[str, str]
    """Input name to the output that gives its next value."""
    cache_axes: dict[str, int]
    """The axis along which each cache grows."""
    encoder_caches: dict[str, str] = {}
    """Caches that the first step computes, and that the later ones take unchanged."""
    mask: str | None = None
    positions: str | None = None
    switch: str | None = None
    """The input that says whether the cache is to be used."""


class ConfigInterface(RecordModel):
    """A model's tensors and batching. For a model with no ONNX source, they come from its config."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    max_batch_size: int
    batching: str
    """Why `max_batch_size` is what it is."""
    profiles: tuple[Profile, ...]

    @property
    def client_inputs(self) -> tuple[Tensor, ...]:
        return self.inputs

    @property
    def client_outputs(self) -> tuple[Tensor, ...]:
        return self.outputs

    def as_served(self, tensor: Tensor) -> Tensor:
        """Return the tensor with the type that clients use for it."""
        return tensor


class Interface(ConfigInterface):
    """What reading and running an ONNX model showed."""

    unstated: tuple[str, ...] = ()
    """Inputs with an inner axis whose range in `profiles` was found by trial, not given."""
    pinned_inputs: tuple[str, ...] = ()
    """Inputs that the file declares dynamic, though they are served at one shape. A plan needs a profile for them."""
    shape_tensors: dict[str, ShapeRange | None] = {}
    """Inputs whose values are the sizes of other tensors, with the range that was given for those values."""
    values: dict[str, Values] = {}
    """How to generate each input. Empty if the model runs only on the user's data."""
    deterministic: bool = True
    precision: Precision = "fp32"
    """The lowest precision that the source graph already computes in."""
    ir_version: int
    opset: int
    pruned_layers: int = 0
    """Layers whose weights are 2:4 sparse."""
    edits: GraphEdits = GraphEdits()
    plugins: tuple[str, ...] = ()
    """The TensorRT plugin nodes that ONNX Runtime runs as standard operators."""
    obstacle: str | None = None
    """Why ONNX Runtime cannot run the graph, if it cannot. The graph is then no reference for its plans."""
    sequencing: Sequencing | None = None
    suggested_state: dict[str, str] = {}
    """Inputs that look like state, with the outputs that seem to give their next values."""
    decoder: Decoder | None = None
    axis_names: dict[str, tuple[int | str, ...]] = {}
    """The declared axes of each input, if some axis follows from others, as `past + new` does."""
    client_types: ClientTypes | None = None
    findings: tuple[Finding, ...] = ()
    """The findings for the user. Those that code acts on are also in the fields below."""
    crossed_state: Finding | None = None
    """Set if the names of the states suggest that they were paired wrongly."""
    batching_fault: Finding | None = None
    """Why the model takes smaller batches than were wanted, or none."""
    batches_wrongly: bool = False
    """True if a trial showed larger batches to fail or to mix rows, and false if they are only unproven."""
    squeeze: Finding | None = None
    """Set if a Squeeze without axes drops an axis that it should keep."""
    squeeze_harm: SqueezeHarm | None = None
    training_mode: Finding | None = None
    """Set if a node computes as it does in training."""
    size_limits: tuple[SizeLimit, ...] = ()

    _from_older = model_validator(mode="before")(older.interface)

    def as_served(self, tensor: Tensor) -> Tensor:
        datatype = self.client_types.datatypes.get(tensor.name) if self.client_types else None
        return tensor.updated(datatype=datatype) if datatype else tensor

    @property
    def usual_rows(self) -> int:
        """The batch size for samples, or 0 if the model does not batch. With several profiles, the first decides."""
        if self.max_batch_size and len(self.profiles) > 1:
            return min(self.max_batch_size, *(sizes.max[0] for sizes in self.profiles[0].values()))
        return self.max_batch_size

    @property
    def client_inputs(self) -> tuple[Tensor, ...]:
        """The inputs, without the states and controls that Triton gives a stateful model."""
        hidden = self.sequencing.inputs if self.sequencing else set()
        return tuple(tensor for tensor in self.inputs if tensor.name not in hidden)

    @property
    def client_outputs(self) -> tuple[Tensor, ...]:
        hidden = self.sequencing.outputs if self.sequencing else set()
        return tuple(tensor for tensor in self.outputs if tensor.name not in hidden)

    @property
    def carried_outputs(self) -> list[str]:
        """The outputs that carry a state or a cache to the next request."""
        caches = (self.decoder.caches | self.decoder.encoder_caches).values() if self.decoder else ()
        return [*caches, *self.suggested_state.values(), *(self.sequencing.outputs if self.sequencing else ())]

    @property
    def dynamic_inputs(self) -> list[str]:
        """The inputs that the ONNX file declares dynamic, which is how TensorRT sees them."""
        return [tensor.name for tensor in self.inputs if -1 in tensor.shape or tensor.name in self.pinned_inputs]


def narrow_profiles(profiles: Sequence[Profile], max_batch_size: int) -> list[Profile]:
    """Return the profiles at whose sizes a batch of `max_batch_size` rows fits no profile."""
    full = [profile for profile in profiles if all(sizes.max[:1] >= (max_batch_size,) for sizes in profile.values())]
    narrow = (profile for profile in profiles if not any(_covers(wide, profile) for wide in full))
    return list(narrow) if max_batch_size else []


def _covers(wide: Profile, profile: Profile) -> bool:
    return all(covers(wide[name], sizes) for name, sizes in profile.items())


def covers(wide: ShapeRange, sizes: ShapeRange) -> bool:
    """Return whether `wide` includes all of `sizes`, apart from the batch axis."""
    axes = range(1, len(sizes.min))
    return all(wide.min[axis] <= sizes.min[axis] and sizes.max[axis] <= wide.max[axis] for axis in axes)


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
