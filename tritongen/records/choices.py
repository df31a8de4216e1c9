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
    """Each name once, whichever versions keep it."""
    return list(dict.fromkeys(node for version in kept for node in version.nodes))


class PrecisionChoice(RecordModel):
    model: str
    arch: str | None = None
    """None for ONNX Runtime, which serves one graph everywhere."""
    precision: Precision
    device: str | None = None
    """The GPU that it was measured on. None if it was chosen by simulated accuracy alone."""
    throughput: float | None = None
    """Samples a second of the engine alone, the median of full batches."""
    sparsity: bool = False
    is_repaired: bool = False
    kept: tuple[KeptNodes, ...] = ()
    """What the spec's `arch_keep` needs, for each version that a search on real plans repaired."""
    lost: tuple[Loss, ...] = ()
