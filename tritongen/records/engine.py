"""What is inside an engine. None always means that the evidence cannot tell."""

from typing import Literal

from tritongen.records.base import Precision, RecordModel, Status

Role = Literal["product", "attention", "reformat", "qdq", "cast", "opaque", "other", "idle"]


class Layer(RecordModel):
    name: str
    kind: str | None = None
    """TensorRT's `LayerType`."""
    role: Role | None = None
    """A `product` is a convolution or a matrix product; an `idle` layer launches no kernel."""
    precision: str | None = None
    output_precision: str | None = None
    tactic: str | None = None
    nodes: tuple[str, ...] = ()
    """The ONNX nodes that went into it."""
    sparse_weights: bool | None = None
    channels: tuple[int, int] | None = None
    """The numbers of input and output channels."""
    ms: float | None = None


class Summary(RecordModel):
    layers: int | None = None
    reformats: int | None = None
    fused_attention: int | None = None
    sparse_weights: int | None = None
    sparse_kernels: int | None = None


class Share(RecordModel):
    """The layers of one precision, or of one kind of overhead."""

    name: str
    layers: int
    ms: float | None = None
    time_share: float | None = None


class SparseLayer(RecordModel):
    name: str
    pruned: bool | None
    eligible: bool | None
    chosen: bool | None
    reasons: tuple[str, ...] = ()
    """What speaks against a sparse kernel here. Evidence, not proof."""


class AttentionUse(RecordModel):
    blocks: int | None = None
    """The number of attention blocks in the ONNX graph."""
    fused: dict[str, int] | None = None
    """How many blocks fused, for each type that they run in."""
    unmet: tuple[str, ...] = ()


class Explanation(RecordModel):
    name: str
    model: str | None = None
    precision: Precision | None = None
    """The precision that was asked for."""
    arch: str | None = None
    device: str | None = None
    tensorrt: str | None = None
    summary: Summary = Summary()
    ms: float | None = None
    """The time of one run of the whole engine, with no copies and no profiler."""
    dense_ms: float | None = None
    """The same time, for a build with sparse kernels forbidden."""
    shapes: dict[str, tuple[int, ...]] = {}
    precisions: tuple[Share, ...] = ()
    overheads: tuple[Share, ...] = ()
    sparsity: tuple[SparseLayer, ...] = ()
    attention: AttentionUse = AttentionUse()
    layers: tuple[Layer, ...] = ()


class NodeChange(RecordModel):
    node: str
    before: str
    after: str
    """`before` and `after` are precisions, and are empty where that engine has no layer for the node."""
    before_ms: float | None = None
    after_ms: float | None = None


class Difference(RecordModel):
    """How an engine differs from its baseline."""

    name: str
    baseline: str
    changes: tuple[NodeChange, ...]
    """The changed nodes, with those that cost or gained most first."""
    speedup: float | None = None
    affected_share: float | None = None
    """The share of the baseline's time that goes to layers which the lower precision, or sparsity, can speed up."""
    ceiling: float | None = None
    detail: str = ""


class Expectation(RecordModel):
    model: str
    arch: str | None = None
    name: str
    status: Status
    detail: str
