"""Chooses a precision from the records of its trials. Pure: it builds and serves nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tritongen.accuracy.metrics import describe_metric
from tritongen.findings import Finding, listed
from tritongen.records.base import Precision
from tritongen.records.choices import KeptNodes, Loss, PrecisionChoice, all_nodes
from tritongen.records.results import Check, Gate, Measurement, MetricResult, Results, Validation

LOWEST_FIRST: tuple[Precision, ...] = ("int8", "fp8", "fp16", "bf16", "fp32")
WORTH_THE_RISK = 1.05
"""A lower precision wins only if it is this many times as fast."""


@dataclass(frozen=True)
class Outcome:
    """Of one precision on one architecture."""

    loss: Loss | None = None
    device: str | None = None
    """The GPU that served it."""
    throughput: float | None = None
    is_repaired: bool = False
    is_built: bool = True
    kept: tuple[KeptNodes, ...] = ()

    def after_keeping(self, kept: tuple[KeptNodes, ...]) -> "Outcome":
        """For the trial that followed a repair on real plans."""
        loss = self.loss and self.loss.model_copy(update={"detail": self.loss.detail + _was_with(kept)})
        return replace(self, loss=loss, is_repaired=True, kept=kept)


def _was_with(kept: tuple[KeptNodes, ...]) -> str:
    nodes = all_nodes(kept)
    return f" That is with {listed(nodes)} in higher precision, without which its plan is inaccurate." if nodes else ""


def outcome_of(precision: Precision, trial: Results, arch: str | None, repairs: Sequence[Finding] = ()) -> Outcome:
    """`trial` holds one model, with all its versions. With None for `arch`, every place that it ran in counts.

    `repairs` say what the searches on its real plans came to.
    """
    on_gpu = [v for v in trial.validations if arch in (None, v.arch) and v.device not in (None, "cpu")]
    rates = [
        1000 * measured.batch_size / measured.server_ms.compute
        for measured in trial.measurements
        if on_gpu and arch in (None, measured.arch) and measured.server_ms and measured.server_ms.compute
    ]
    return Outcome(
        next(_losses(precision, trial, arch, repairs), None),
        on_gpu[0].device if on_gpu else None,
        min(rates, default=None),
        is_repaired=any(conversion.is_repaired for conversion in trial.conversions),
        is_built=any(build.status != "not run" for build in trial.builds if arch in (None, build.arch)),
    )


def _losses(precision: Precision, trial: Results, arch: str | None, repairs: Sequence[Finding]) -> Iterator[Loss]:
    """The weightiest comes first."""

    def loss(part: Check | MetricResult, where: str) -> Loss:
        detail = part.detail if isinstance(part, Check) else describe_metric(part)
        detail = " ".join([f"{where}: {detail.rstrip('.')}.", *(f"{f.message} {f.remedy}" for f in repairs)])
        return Loss(precision=precision, reason="inaccurate" if part.status == "failed" else "unproven", detail=detail)

    errors = [finding.message for finding in trial.findings if finding.severity == "error"]
    builds = [build for build in trial.builds if arch in (None, build.arch)]
    served = [v for v in trial.validations if arch in (None, v.arch) and v.status != "not run"]
    simulated = [part for c in trial.conversions if c.is_for(arch) for part in (c.simulated, *c.metrics) if part]
    if any(part.status == "failed" for part in simulated):
        yield Loss(precision=precision, reason="inaccurate", detail=[*errors, "It misses the accuracy budget."][0])
    for build in (build for build in builds if build.status == "failed"):
        yield Loss(precision=precision, reason="unavailable", detail=build.detail or [*errors, "Its build failed."][0])
    judged = [(part, f"On {validation.device}") for validation in served for part in _parts(validation)]
    judged = judged or [(part, "Simulated") for part in simulated]
    yield from (loss(*pair) for status in ("failed", "inconclusive") for pair in judged if pair[0].status == status)
    for validation in (validation for validation in served if validation.status != "passed"):
        yield Loss(precision=precision, reason="unavailable", detail=validation.detail)
    loads: list[Measurement | Gate] = [*trial.measurements, *trial.gates]
    for part in loads:
        if part.status == "failed" and arch in (None, part.arch):
            yield Loss(precision=precision, reason="inaccurate", detail="Under load, it failed or answered wrongly.")
    if not judged and precision != "fp32":
        yield Loss(precision=precision, reason="unproven", detail="Its answers could be neither simulated nor served.")


def _parts(validation: Validation) -> list[Check | MetricResult]:
    return [*validation.checks, *validation.metrics]


def is_decided(outcomes: Mapping[Precision, Outcome]) -> bool:
    """Without a GPU, the lowest precision that keeps the budget wins, so the higher ones need no trial."""
    return any(not outcome.loss and not outcome.device for outcome in outcomes.values())


def choose(model: str, arch: str | None, outcomes: Mapping[Precision, Outcome]) -> PrecisionChoice:
    """If none is proven, it is the source's own precision, which the run then judges like any other."""
    proven = [p for p in LOWEST_FIRST if p in outcomes and not outcomes[p].loss]
    rates = {precision: rate for precision in reversed(proven) if (rate := outcomes[precision].throughput)}
    device = next((outcome.device for outcome in outcomes.values() if outcome.device), None)
    in_order = list(reversed(proven)) if device else proven
    best: Precision = [*rates, *in_order, LOWEST_FIRST[-1]][0]
    for precision, rate in rates.items():
        best = precision if rate >= WORTH_THE_RISK * rates[best] else best
    won = outcomes.get(best, Outcome())
    lost = (_loss(precision, outcomes.get(precision), best, won) for precision in LOWEST_FIRST if precision != best)
    return PrecisionChoice(
        model=model,
        arch=arch,
        precision=best,
        device=device,
        throughput=won.throughput,
        is_repaired=won.is_repaired,
        kept=won.kept,
        lost=tuple(lost),
    )


def _loss(precision: Precision, outcome: Outcome | None, best: Precision, won: Outcome) -> Loss:
    if outcome is None:
        detail = "It is tried only where fp16 misses the budget." if won.device else f"{best} is no wider, and passed."
        return Loss(precision=precision, reason="not tried", detail=detail)
    if outcome.loss:
        return outcome.loss
    if not (outcome.throughput and won.throughput):
        return Loss(precision=precision, reason="unproven", detail="The server's statistics did not give its speed.")
    ratio = outcome.throughput / won.throughput
    detail = f"It has {ratio:.2f} times the speed of {best}"
    detail += f"; a lower precision needs {WORTH_THE_RISK}." if ratio >= 1 else "."
    detail += _was_with(outcome.kept)
    return Loss(precision=precision, reason="slower", detail=detail, throughput=outcome.throughput)
