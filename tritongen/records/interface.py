"""What running an ONNX model showed about how it can be served."""

from typing import Literal

from tritongen.findings import Finding
from tritongen.records.base import Part, Precision, Shape


class Tensor(Part):
    name: str
    datatype: str
    shape: Shape
    """As the model sees it, batch axis included; -1 is any size."""


class ShapeRange(Part):
    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        ends = [self.opt] if self.min == self.max else [self.min, self.opt, self.max]
        return ":".join(map(shape_text, ends))


Profile = dict[str, ShapeRange]


class Values(Part):
    """How to generate valid values for one input."""

    kind: Literal["normal", "uniform", "integers", "mask", "lengths", "text"]
    low: float = 0
    high: float = 1
    """Inclusive."""


class GraphEdits(Part):
    """Corrected declarations. They change no computation, and are made in a copy."""

    ir_version: int | None = None
    shapes: dict[str, tuple[int | str, ...]] = {}


class Interface(Part):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    max_batch_size: int
    batching: str
    """Why `max_batch_size` is what it is."""
    profiles: tuple[Profile, ...]
    unstated: tuple[str, ...] = ()
    """Inputs with an inner axis whose range in `profiles` was found by trial, not given."""
    values: dict[str, Values] = {}
    """Empty where only the user's data runs."""
    deterministic: bool = True
    precision: Precision = "fp32"
    """The lowest that the source graph already computes in."""
    ir_version: int
    opset: int
    pruned_layers: int = 0
    """Layers whose weights are 2:4 sparse."""
    edits: GraphEdits = GraphEdits()
    findings: tuple[Finding, ...] = ()


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
