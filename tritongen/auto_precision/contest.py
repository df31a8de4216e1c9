"""Chooses a precision from the records of its trials. Pure: it builds and serves nothing."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tritongen.accuracy.metrics import describe_metric
from tritongen.benchmarking.intervals import interval
from tritongen.findings import Finding, listed
from tritongen.precisions import FASTEST_FIRST
from tritongen.records.base import Precision, Status
from tritongen.records.choices import KeptNodes, Loss, PrecisionChoice, all_nodes
from tritongen.records.results import Check, Gate, Measurement, MetricResult, Results
from tritongen.spec.matrix import Simulates
from tritongen.verdict.rule import Interval, at_least

WORTH_THE_RISK = 1.05
"""A lower precision wins only if it is proven to be this many times as fast."""
_CONFIDENCE = 0.99
"""Higher than usual, because the interval is looked at after every round."""


@dataclass(frozen=True)
class Candidate:
    precision: Precision
    simulates: Simulates
    """`none` only converts the model. `all` also simulates it, and repairs it if it misses the budget."""
    kept: tuple[KeptNodes, ...] = ()
    """The nodes that a repair on real plans keeps in higher precision."""


@dataclass(frozen=True)
class Timing:
    ms: Sequence[float]
    """An engine's milliseconds for a sample, in each round."""
    margin: float = 0
    """The relative uncertainty of a single figure that was not measured in turns."""

    @property
    def throughput(self) -> float:
        return 1000 / statistics.median(self.ms)

    def alone(self) -> "Timing":
        """Reduce rounds that no other engine took part in to their median, with two standard deviations as margin."""
        return Timing([statistics.median(self.ms)], statistics.stdev(map(math.log, self.ms)) * 2)

    def speedup_over(self, other: "Timing") -> tuple[float, Interval]:
        log_ratios = [math.log(other_ms / ms) for ms, other_ms in zip(self.ms, other.ms, strict=False)]
        mean = statistics.fmean(log_ratios)
        margin = self.margin + other.margin
        low, high = interval(log_ratios, _CONFIDENCE) if len(log_ratios) > 1 else (mean - margin, mean + margin)
        return math.exp(mean), (math.exp(low), math.exp(min(high, 50)))

    def beats(self, other: "Timing") -> Status:
        return at_least(self.speedup_over(other)[1], WORTH_THE_RISK)


def is_settled(timings: Mapping[Precision, Timing]) -> bool:
    """Tell whether every comparison is conclusive. Any may come to decide, as a faster precision may be inaccurate."""
    return all(
        timings[lower].beats(timings[higher]) != "inconclusive"
        for lower in timings
        for higher in _higher_than(lower, timings)
    )


def _higher_than(precision: Precision, others: Collection[Precision]) -> list[Precision]:
    return [other for other in FASTEST_FIRST[FASTEST_FIRST.index(precision) + 1 :] if other in others]


@dataclass(frozen=True)
class Outcome:
    """The result of trying one precision on one architecture."""

    loss: Loss | None = None
    device: str | None = None
    """The GPU that served it."""
    is_repaired: bool = False
    is_built: bool = True
    kept: tuple[KeptNodes, ...] = ()

    def after_keeping(self, kept: tuple[KeptNodes, ...]) -> "Outcome":
        """Add the nodes that a repair on real plans kept in higher precision before this trial."""
        loss = self.loss and self.loss.updated(detail=self.loss.detail + _kept_nodes_note(kept))
        return replace(self, loss=loss, is_repaired=self.is_repaired or bool(kept), kept=kept)


@dataclass
class Contest:
    """What is known so far of the precisions for one architecture."""

    candidates: dict[Precision, Candidate]
    is_timed: bool
    """Is there a GPU to time them on? If not, the lowest precision that keeps the budget wins."""
    outcomes: dict[Precision, Outcome] = field(default_factory=dict)
    timings: dict[Precision, Timing] = field(default_factory=dict)
    raced: set[Candidate] = field(default_factory=set)
    device: str | None = None

    @property
    def contenders(self) -> list[Precision]:
        """Return the precisions that have not lost, the lowest first.

        BF16 is no faster than FP16, so it contends only once FP16 has lost.
        """
        remaining = [precision for precision in FASTEST_FIRST if not self.outcomes.get(precision, Outcome()).loss]
        return [precision for precision in remaining if precision != "bf16" or "fp16" not in remaining]

    @property
    def to_race(self) -> tuple[Candidate, ...]:
        """Return all the contenders if one is new or was repaired, since times from different races do not compare."""
        entered = tuple(self.candidates[precision] for precision in self.contenders)
        return entered if self.is_timed and not self.raced.issuperset(entered) else ()

    @property
    def leader(self) -> Precision | None:
        """Return the lowest contender that is proven faster than each higher one."""
        contenders = self.contenders
        if not self.is_timed:
            return next(iter(contenders), None)
        timings = {precision: self.timings[precision] for precision in contenders if precision in self.timings}
        for precision, timing in timings.items():
            if all(timing.beats(timings[higher]) == "passed" for higher in _higher_than(precision, timings)):
                return precision
        return next(reversed(contenders), None)

    @property
    def to_validate(self) -> Candidate | None:
        leader = self.leader
        return self.candidates[leader] if leader and leader not in self.outcomes else None

    def choice(self, model: str, arch: str | None) -> PrecisionChoice:
        """Return the winner. If none is proven, that is the source's precision, which the run then judges as usual."""
        best = self.leader or FASTEST_FIRST[-1]
        winner = self.outcomes[best]
        timing = self.timings.get(best) if self.leader else None
        return PrecisionChoice(
            model=model,
            arch=arch,
            precision=best,
            device=self.device or next((outcome.device for outcome in self.outcomes.values() if outcome.device), None),
            throughput=timing.throughput if timing else None,
            is_repaired=winner.is_repaired,
            kept=winner.kept,
            lost=tuple(self._loss(precision, best) for precision in FASTEST_FIRST if precision != best),
        )

    def _loss(self, precision: Precision, best: Precision) -> Loss:
        if loss := self.outcomes.get(precision, Outcome()).loss:
            return loss
        if not self.is_timed:
            return Loss(precision=precision, reason="not tried", detail=f"{best} is no wider, and passed.")
        if precision not in self.contenders:
            return Loss(precision=precision, reason="not tried", detail="It is tried only where fp16 loses.")
        if not self.timings.keys() >= {precision, best}:
            return Loss(precision=precision, reason="unproven", detail="Its engine could not be timed.")
        timing = self.timings[precision]
        rivals = [best, *(higher for higher in _higher_than(precision, self.contenders) if higher in self.timings)]
        rival = next(other for other in rivals if timing.beats(self.timings[other]) != "passed")
        ratio, (low, high) = timing.speedup_over(self.timings[rival])
        detail = f"It has {ratio:.2f} times the speed of {rival} ({low:.2f} to {high:.2f})"
        needs_more = high >= 1 and bool(_higher_than(precision, [rival]))
        detail += f"; a lower precision needs {WORTH_THE_RISK}." if needs_more else "."
        is_undecided = needs_more and timing.beats(self.timings[rival]) == "inconclusive"
        return Loss(
            precision=precision,
            reason="unproven" if is_undecided else "slower",
            detail=detail + _kept_nodes_note(self.candidates[precision].kept),
            throughput=timing.throughput,
        )


def _kept_nodes_note(kept: tuple[KeptNodes, ...]) -> str:
    nodes = all_nodes(kept)
    return f" That is with {listed(nodes)} in higher precision, without which its plan is inaccurate." if nodes else ""


def outcome_of(precision: Precision, trial: Results, arch: str | None, repairs: Sequence[Finding] = ()) -> Outcome:
    """Judge a trial of one model with all its versions. With None for `arch`, every place that it ran in counts.

    `repairs` are the findings of the searches on its real plans.
    """
    on_gpu = [v for v in trial.validations if arch in (None, v.arch) and v.device not in (None, "cpu")]
    return Outcome(
        next(_losses(precision, trial, arch, repairs), None),
        on_gpu[0].device if on_gpu else None,
        is_repaired=any(conversion.is_repaired for conversion in trial.conversions),
        is_built=any(build.status != "not run" for build in trial.builds if arch in (None, build.arch)),
    )


def _losses(precision: Precision, trial: Results, arch: str | None, repairs: Sequence[Finding]) -> Iterator[Loss]:
    """Yield each reason why the precision loses, the most serious first."""

    def loss(part: Check | MetricResult, where: str) -> Loss:
        detail = part.detail if isinstance(part, Check) else describe_metric(part)
        detail = " ".join([f"{where}: {detail.rstrip('.')}.", *(f"{f.message} {f.remedy}" for f in repairs)])
        return Loss(precision=precision, reason="inaccurate" if part.status == "failed" else "unproven", detail=detail)

    errors = [finding.message for finding in trial.findings if finding.severity == "error"]
    builds = [build for build in trial.builds if arch in (None, build.arch)]
    served = [v for v in trial.validations if arch in (None, v.arch) and v.status != "not run"]
    simulated = [part for c in trial.conversions if c.is_for(arch) for part in (c.simulated, *c.metrics) if part]
    if any(part.status == "failed" for part in simulated):
        yield Loss(
            precision=precision, reason="inaccurate", detail=next(iter(errors), "It misses the accuracy budget.")
        )
    for build in builds:
        if build.status == "failed":
            detail = build.detail or next(iter(errors), "Its build failed.")
            yield Loss(precision=precision, reason="unavailable", detail=detail)
    judged: list[tuple[Check | MetricResult, str]] = []
    for validation in served:
        parts: list[Check | MetricResult] = [*validation.checks, *validation.metrics]
        judged += [(part, f"On {validation.device}") for part in parts]
    judged = judged or [(part, "Simulated") for part in simulated]
    for status in ("failed", "inconclusive"):
        yield from (loss(part, where) for part, where in judged if part.status == status)
    for validation in served:
        if validation.status != "passed":
            yield Loss(precision=precision, reason="unavailable", detail=validation.detail)
    loads: list[Measurement | Gate] = [*trial.measurements, *trial.gates]
    for part in loads:
        if part.status == "failed" and arch in (None, part.arch):
            yield Loss(precision=precision, reason="inaccurate", detail="Under load, it failed or answered wrongly.")
    if not judged and precision != "fp32":
        yield Loss(precision=precision, reason="unproven", detail="Its answers could be neither simulated nor served.")
