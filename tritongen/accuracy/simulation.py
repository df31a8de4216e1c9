"""Judges any way of answering against the source model, by the same limits and budgets as validation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tritongen.accuracy.baseline import Outputs
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.metrics import Batch, Tally, describe_metric
from tritongen.accuracy.repair import RepairScore
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.records.results import Check, MetricResult

Answer = Callable[[Feed], Feed]


@dataclass(frozen=True)
class Judgement:
    check: Check
    metrics: tuple[MetricResult, ...]
    trial: RepairScore


def judge(
    answer: Answer, cases: Iterable[tuple[Labelled, Feed]], outputs: Outputs, limits: Limits, tally: Tally | None
) -> Judgement:
    """Each case is a batch with the reference's answer to it."""
    judged = Judge(outputs, limits)
    for batch, expected in cases:
        found = answer(batch.feed)
        judged.add(batch.feed, found, expected)
        if tally:
            tally.add_reply(Batch(batch.feed, found, expected, batch.labels), outputs.names)
    scores, metrics = judged.scores(), tally.results() if tally else ()
    worst = worst_score(scores)
    missed = [describe_metric(metric) for metric in metrics if metric.status == "failed"]
    missed += [] if worst.passed else [describe(worst)]
    check = Check(
        name="simulated",
        status="passed" if worst.passed else "failed",
        detail=describe(worst),
        samples=judged.samples,
        outputs=scores,
    )
    return Judgement(check, metrics, RepairScore(not missed, judged.mean_error, "; ".join(missed) or describe(worst)))
