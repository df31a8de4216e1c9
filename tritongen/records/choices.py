"""What `precision: auto` chose for a model on one architecture, and why each other precision lost."""

from collections.abc import Iterable
from typing import Literal

from tritongen.records.base import Precision, RecordModel


class Loss(RecordModel):
    precision: Precision
    reason: Literal["inaccurate", "unproven", "slower", "unavailable", "not tried"]
    detail: str
    throughput: float | None = None


class KeptNodes(RecordModel):
    """The nodes of one version that a search on real plans kept in higher precision."""

    version: int
    nodes: tuple[str, ...]


def all_nodes(kept: Iterable[KeptNodes]) -> list[str]:
    """Return each node's name once, whichever versions keep it."""
    return list(dict.fromkeys(node for version in kept for node in version.nodes))


class PrecisionChoice(RecordModel):
    model: str
    arch: str | None = None
    """None for ONNX Runtime, which serves one graph everywhere."""
    precision: Precision
    device: str | None = None
    """The GPU that it was measured on. None if it was chosen by simulated accuracy alone."""
    throughput: float | None = None
    """The engine's own throughput in samples a second, as the median over full batches."""
    sparsity: bool = False
    is_repaired: bool = False
    kept: tuple[KeptNodes, ...] = ()
    """The nodes for the spec's `arch_keep`, for each version that a search on real plans repaired."""
    lost: tuple[Loss, ...] = ()
