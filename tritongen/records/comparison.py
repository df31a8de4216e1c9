"""A comparison of results from any hosts, as one matrix."""

from typing import Literal

from tritongen.findings import Severity
from tritongen.records.base import RecordModel, Status

Aspect = Literal["build", "interface", "answers", "accuracy", "speed", "load", "memory", "outlier"]

Answers = Literal["identical", "within rounding", "within its noise", "random", "changed", "refused"]
"""How a model's answers compare with those in a recording."""
Nearer = Literal["old", "new", "neither"]


class Place(RecordModel):
    model: str
    precision: str
    device: str
    """A GPU's model; its architecture where no record names one; or 'cpu'."""
    release: str

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.model, self.precision, self.device, self.release

    @property
    def title(self) -> str:
        return f"{self.model} {self.precision} on {self.device}, {self.release}"


class Cell(Place):
    arch: str | None = None
    status: Status
    detail: str = ""
    is_judged: bool = True
    """False for a cell of the baseline, and for one that no record has. Only changes against such cells count."""
    sample_origin: Literal["real", "generated"] | None = None
    scores: dict[str, float] = {}
    simulated: bool = False
    server: str | None = None
    throughput: float | None = None
    """The highest throughput that was measured, in samples a second."""
    p99_ms: float | None = None
    """The p99 latency at the load that gave that throughput."""
    engine_ms: float | None = None
    load_seconds: float | None = None
    memory_mb: float | None = None
    flags: tuple[Aspect, ...] = ()
    figure: str | None = None
    """What a failed or inconclusive cell was judged by, in a few words."""
    fallback: str | None = None
    """The change to the spec that serves a precision that passed here."""


class Change(Place):
    aspect: Aspect
    status: Status
    """'not run' is a difference that was refused, because the two sides were not measured alike."""
    severity: Severity
    before: float | None = None
    after: float | None = None
    detail: str
    figure: str | None = None
    model_digests: tuple[str, ...] = ()
    """For a regression, the digests of the models that it blocks in `publish` and `bundle`."""
    triton: str | None = None
    """The Triton release that those models were built for."""


class UpgradedModel(Place):
    """One model in an upgrade. Each pair holds the old side's value, and then the new side's."""

    status: Status
    verdict: str
    answers: Answers | None = None
    answers_status: Status = "not run"
    nearer: Nearer | None = None
    follows_from: tuple[str, ...] = ()
    validation: tuple[Status | None, Status | None] = (None, None)
    """Each side's validation against the source model. None where there is no source."""
    metric: str | None = None
    scores: tuple[float, float] | None = None
    speed: float | None = None
    """The new side's throughput as a multiple of the old side's."""
    speed_interval: tuple[float, float] | None = None
    """The 99% confidence interval of `speed`. None unless the two sides were measured in alternating runs."""
    speed_status: Status = "not run"
    memory_mb: tuple[float | None, float | None] = (None, None)


class Comparison(RecordModel):
    baseline: str | None = None
    releases: tuple[str, ...]
    devices: tuple[str, ...]
    cells: tuple[Cell, ...]
    changes: tuple[Change, ...] = ()
    models: tuple[UpgradedModel, ...] = ()
    """The models of an upgrade. Other commands leave it empty."""
    verdict: str
