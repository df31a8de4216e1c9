"""Judges any way of answering against the source model, by the same limits and budgets as validation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.data.labels import read_class_names
from tritongen.data.targets import Targets
from tritongen.measure.metrics import Batch, Tally, describe_metric
from tritongen.measure.repair import Trial
from tritongen.measure.scoring import Scorer, describe
from tritongen.records.checks import Tolerance
from tritongen.records.results import Check, MetricResult
from tritongen.spec.schema import Settings

Answer = Callable[[Feed], Feed]


@dataclass(frozen=True)
class Judgement:
    check: Check
    metrics: tuple[MetricResult, ...]
    trial: Trial


def new_tally(name: str, settings: Settings, targets: Targets | None) -> Tally:
    labels = settings.labels
    path = labels if isinstance(labels, Path) else next(iter((labels or {}).values()), None)
    names = read_class_names(path) if path and path.is_file() else []
    return Tally(name, settings.metrics or None, names, targets, settings.max_drop)


def judge(
    answer: Answer,
    cases: Iterable[tuple[Labelled, Feed]],
    limits: Tolerance,
    tally: Tally | None,
    outputs: Sequence[str],
    by_row: bool,
) -> Judgement:
    """Each case is a batch with the reference's answer to it."""
    scorer, count = Scorer(limits, list(outputs), by_row), 0
    for batch, expected in cases:
        found = answer(batch.feed)
        scorer.add(found, expected, batch.feed)
        count += len(batch.labels)
        if tally and found.keys() >= set(outputs):
            tally.add(Batch(batch.feed, found, expected, batch.labels))
    scores, metrics = scorer.scores(), tally.results() if tally else ()
    worst = max(scores, key=lambda score: (not score.passed, score.error or 0))
    missed = [describe_metric(metric) for metric in metrics if metric.status == "failed"]
    missed += [] if worst.passed else [describe(worst)]
    check = Check(
        name="simulated",
        status="passed" if worst.passed else "failed",
        detail=describe(worst),
        samples=count,
        outputs=scores,
    )
    return Judgement(check, metrics, Trial(not missed, scorer.mean_error, "; ".join(missed) or describe(worst)))
