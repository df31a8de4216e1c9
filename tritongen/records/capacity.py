"""The parts of a capacity measurement: the loads that were tried, and the bottlenecks with their remedies."""

from typing import Literal

from tritongen.records.base import RecordModel

Limit = Literal["engine", "copies", "bytes", "queue", "step", "overhead", "client"]


class Probe(RecordModel):
    """A short trial of one load. It guides the search, and is too short to be reported as a figure."""

    concurrency: int
    batch_size: int
    throughput: float
    p99_ms: float
    errors: int = 0


class Remedy(RecordModel):
    action: str
    spec: str | None = None
    """The line to add to the model's entry in the spec."""
    gain: float | None = None
    """The expected throughput, as a multiple of that with the bottleneck. None if only a trial can tell."""
    is_ceiling: bool = False
    """True if the remedy removes only part of the bottleneck, so that `gain` is an upper bound."""


class Bottleneck(RecordModel):
    """The throughput once one more bottleneck is removed. The last is the engine alone, which cannot be removed."""

    limit: Limit
    step: str | None = None
    """The model that is the bottleneck, if `limit` is `step`."""
    throughput: float
    is_measured: bool
    """True if this throughput was measured, and false if it was derived from Triton's statistics."""
    remedies: tuple[Remedy, ...] = ()
