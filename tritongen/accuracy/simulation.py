"""Judges any way of answering against the source model, by the same limits and budgets as validation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.metrics import Batch, Tally, describe_metric, with_estimates
from tritongen.accuracy.reference_stats import Outputs
from tritongen.accuracy.repair import RepairScore
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.records.base import Status
from tritongen.records.results import Check, MetricResult
from tritongen.verdict.rule import worst

Answer = Callable[[Feed], Feed]


@dataclass(frozen=True)
class Judgement:
    check: Check
    metrics: tuple[MetricResult, ...]
    trial: RepairScore
    """This passes if no metric is likely to miss its budget, whether or not the samples suffice to prove that."""

    @property
    def status(self) -> Status:
        return worst([self.check.status, *(metric.status for metric in self.metrics)])


def judge(
    answer: Answer,
    cases: Iterable[tuple[Labelled, Feed]],
    outputs: Outputs,
    limits: Limits,
    tally: Tally | None,
    simulate: Answer | None = None,
) -> Judgement:
    """Judge what `answer` gives for each case, which is a batch with the reference's answer to it.

    Without `simulate`, the answers are the simulation's own, and only the budget and stated limits apply.
    """
    judged = Judge(outputs, limits if simulate else replace(limits, is_simulation=True))
    for batch, expected in cases:
        found = answer(batch.feed)
        judged.add(batch.feed, found, expected, partial(simulate, batch.feed) if simulate else None)
        if tally:
            tally.add_reply(Batch(batch.feed, found, expected, batch.labels), outputs.names)
    scores, metrics = judged.scores(), with_estimates(tally, judged.estimates(), limits)
    worst_output = worst_score(scores)
    missed = [] if worst_output.passed else [describe(worst_output)]
    missed += [describe_metric(metric) for metric in metrics if metric.status == "failed" or metric.is_likely_missed]
    check = Check(
        name="simulated",
        status="passed" if worst_output.passed else "failed",
        detail=describe(worst_output),
        samples=judged.samples,
        outputs=scores,
    )
    budgeted = [describe_metric(metric) for metric in metrics if metric.max_drop is not None]
    detail = "; ".join(missed or budgeted[:1]) or describe(worst_output)
    return Judgement(check, metrics, RepairScore(not missed, judged.mean_error, detail))
