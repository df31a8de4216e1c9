"""The parts of a capacity: the loads that were tried, and the way from the served rate up to the engine's."""

from typing import Literal

from tritongen.records.base import RecordModel

Limit = Literal["engine", "copies", "bytes", "queue", "step", "overhead", "client"]


class Probe(RecordModel):
    """One short try of a load. It guides the search, and is too short to be reported as a figure."""

    concurrency: int
    batch_size: int
    throughput: float
    p99_ms: float
    errors: int = 0


class Remedy(RecordModel):
    action: str
    spec: str | None = None
    """Its line for the model's entry in the spec."""
    gain: float | None = None
    """The throughput that is expected, as a multiple of that on the rung below. None if only a trial can tell."""
    is_ceiling: bool = False
    """Does the remedy remove only a part of the limit, so that the gain is at most that?"""


class Bottleneck(RecordModel):
    """The rate once one more limit is out of the way. The top rung is the engine alone, whose limit remains."""

    limit: Limit
    step: str | None = None
    """For the limit `step`, the model."""
    throughput: float
    is_measured: bool
    """Was this rate served? Otherwise it follows from the times in Triton's statistics."""
    remedies: tuple[Remedy, ...] = ()
