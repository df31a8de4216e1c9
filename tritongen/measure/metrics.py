"""Task metrics of the served model and of its source, on the same samples, with a paired confidence interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float
from tritongen.data.targets import Targets, class_index
from tritongen.data.user_code import load_function
from tritongen.errors import BadInput, suggest
from tritongen.measure.detection import detections_of, mean_average_precision
from tritongen.measure.scoring import padding_mask
from tritongen.records.base import Status
from tritongen.records.checks import Metric
from tritongen.records.results import ClassChange, MetricResult

DEFAULT_MAX_DROP = 0.01
_RESAMPLES, _DETECTION_RESAMPLES = 500, 40
_MOST_EMBEDDINGS = 2000
_CLASSES_NAMED = 1000

Statistic = Callable[[Array], tuple[float, float]]
"""From sample indices to the served model's score and the reference's."""


@dataclass(frozen=True)
class Batch:
    feed: Feed
    found: Feed
    expected: Feed
    labels: Sequence[Any]
    """One for each sample; None where there is none."""


@dataclass
class Tally:
    """Keeps a few numbers for each sample, never its outputs."""

    subject: str
    metrics: Sequence[Metric] | None
    """None to choose them from the first batch."""
    class_names: Sequence[str] = ()
    targets: Targets | None = None
    max_drop: float | None = None
    _rows: list[list[tuple[Any, ...]]] = field(default_factory=list)
    _functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def add(self, batch: Batch) -> None:
        if self.metrics is None:
            self.metrics = self._defaults(batch)
        self._rows = self._rows or [[] for _ in self.metrics]
        for metric, rows in zip(self.metrics, self._rows, strict=True):
            if metric.kind != "neighbours" or len(rows) < _MOST_EMBEDDINGS:
                rows += zip(*self._columns(metric, batch), strict=True)

    def results(self) -> tuple[MetricResult, ...]:
        return tuple(
            self._result(metric, rows) for metric, rows in zip(self.metrics or (), self._rows, strict=False) if rows
        )

    def _defaults(self, batch: Batch) -> list[Metric]:
        count, label = len(batch.labels), batch.labels[0]
        floats = {
            name: array for name, array in batch.expected.items() if is_float(array) and array.shape[:1] == (count,)
        }
        scores = next((name for name, array in floats.items() if array.ndim == 2 and array.shape[1] > 1), None)
        budget = DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop
        if self.targets and self.targets.coco:
            return [Metric(kind="map", max_drop=budget)]
        if (
            scores
            and label is not None
            and (np.asarray(label).dtype.kind != "f" or np.size(label) > 1 or label == int(label))
        ):
            return [Metric(kind="top_k", output=scores, max_drop=budget), Metric(kind="macro_f1", output=scores)]
        vectors = scores or next((name for name, array in floats.items() if array.ndim == 3), None)
        metrics = [Metric(kind="cosine", output=vectors)] if vectors else []
        return metrics + ([Metric(kind="agreement", output=scores)] if scores else [])

    def _columns(self, metric: Metric, batch: Batch) -> Sequence[Sequence[Any] | Array]:
        count, sides = len(batch.labels), (batch.found, batch.expected)
        if metric.kind in ("top_k", "macro_f1", "map") and batch.labels[0] is None:
            message = f"The metric {metric.label} needs labels, and the samples have none."
            raise BadInput("targets-missing", self.subject, message, "Add an array named 'labels', or give --targets.")
        if metric.kind == "custom":
            return [self._custom(metric, outputs, batch) for outputs in sides]
        if metric.kind == "map":
            return [*(detections_of(metric, outputs, count, self.subject) for outputs in sides), batch.labels]
        name = metric.output or next(iter(batch.expected))
        if name not in batch.expected:
            raise BadInput(
                "spec-invalid", self.subject, f"A metric names the output '{name}'.", suggest(name, batch.expected)
            )
        arrays = [array if array.shape[:1] == (count,) else array[None] for array in (each[name] for each in sides)]
        if metric.kind in ("cosine", "neighbours"):
            a, b = (_embeddings(array, batch.feed, metric.pooling) for array in arrays)
            return [(a * b).sum(axis=1), np.ones(count)] if metric.kind == "cosine" else [a, b]
        if not is_float(arrays[1]):  # The model has already chosen.
            ranked, classes = [array.reshape(count, -1) for array in arrays], 2**31
        else:
            scores = [np.nan_to_num(array.astype(np.float32), nan=-np.inf).reshape(count, -1) for array in arrays]
            ranked, classes = (
                [np.argsort(-each, axis=1, kind="stable")[:, : metric.k or 1] for each in scores],
                scores[1].shape[1],
            )
        if metric.kind == "agreement":
            truth = ranked[1][:, 0]
        else:
            truth = np.array([class_index(label, self.class_names, classes, self.subject) for label in batch.labels])
        hits = [(each == truth[:, None]).any(axis=1) for each in ranked]
        return [*hits, ranked[0][:, 0], ranked[1][:, 0], truth]

    def _custom(self, metric: Metric, outputs: Feed, batch: Batch) -> Array:
        reference = metric.function or ""
        function = self._functions.get(reference) or self._functions.setdefault(reference, load_function(reference))
        try:
            return np.asarray(function(outputs, list(batch.labels)), np.float64).reshape(len(batch.labels))
        except Exception as error:
            message = f"The metric failed: {type(error).__name__}: {error}."
            raise BadInput("function-invalid", reference, message, "It must return one score for each row.") from error

    def _result(self, metric: Metric, rows: list[tuple[Any, ...]]) -> MetricResult:
        statistic, count = self._statistic(metric, list(zip(*rows, strict=True))), len(rows)
        value, reference = statistic(np.arange(count))
        random = np.random.RandomState(0)
        draws = _DETECTION_RESAMPLES if metric.kind == "map" else _RESAMPLES
        drops = [-np.subtract(*statistic(random.randint(0, count, count))) for _ in range(draws)]
        low, high = map(float, np.percentile(drops, [2.5, 97.5]))
        budget = self.max_drop if self.max_drop is not None and metric is (self.metrics or ())[0] else metric.max_drop
        status: Status = "passed"
        if (
            not np.isfinite(value)
            or value < (metric.min or -np.inf)
            or (budget is not None and reference - value > budget + 1e-12)
        ):
            status = "failed"
        elif budget is not None and high > budget + 1e-12:
            status = "inconclusive"
        has_classes = metric.kind in ("top_k", "agreement") and (metric.k or 1) == 1
        return MetricResult(
            name=metric.label,
            status=status,
            value=float(np.nan_to_num(value)),
            reference=reference,
            drop=float(np.nan_to_num(reference - value, nan=reference)),
            drop_interval=(float(np.nan_to_num(low)) + 0.0, float(np.nan_to_num(high)) + 0.0),
            max_drop=budget,
            min=metric.min,
            samples=count,
            classes=self._classes(np.array(rows, np.int64)) if has_classes else (),
        )

    def _statistic(self, metric: Metric, columns: list[tuple[Any, ...]]) -> Statistic:
        if metric.kind == "map":
            if not self.targets or not self.targets.coco:
                raise BadInput(
                    "targets-missing", self.subject, "mAP needs COCO annotations.", "Give them with --targets."
                )
            coco = self.targets.coco
            return lambda picked: (
                mean_average_precision(coco, columns[2], columns[0], picked),
                mean_average_precision(coco, columns[2], columns[1], picked),
            )
        arrays = [np.array(column) for column in columns]
        if metric.kind == "macro_f1":
            return lambda picked: (
                _macro_f1(arrays[2][picked], arrays[4][picked]),
                _macro_f1(arrays[3][picked], arrays[4][picked]),
            )
        if metric.kind == "neighbours":
            arrays = [_overlap(arrays[0], arrays[1], metric.k or 10), np.ones(len(arrays[0]))]
        return lambda picked: (float(arrays[0][picked].mean()), float(arrays[1][picked].mean()))

    def _classes(self, rows: Array) -> tuple[ClassChange, ...]:
        classes, which = np.unique(rows[:, 4], return_inverse=True)
        counts = np.bincount(which)
        found, expected = (np.bincount(which, rows[:, side]) / counts for side in (0, 1))
        return tuple(
            ClassChange(
                name=self.class_names[classes[n]] if 0 <= classes[n] < len(self.class_names) else str(classes[n]),
                recall=found[n],
                reference=expected[n],
                samples=counts[n],
            )
            for n in np.argsort(found - expected, kind="stable")[:_CLASSES_NAMED]
        )


def describe_metric(result: MetricResult) -> str:
    low, high = result.drop_interval
    text = (
        f"{result.name} is {result.value:.4f} against {result.reference:.4f}, a drop of {result.drop:.4f} (95%: "
        f"{low:.4f} to {high:.4f})"
    )
    text += f", budget {result.max_drop:g}" if result.max_drop is not None else ""
    text += f", least {result.min:g}" if result.min is not None else ""
    losers = [
        f"{each.name} {each.reference:.2f} to {each.recall:.2f}"
        for each in result.classes[:3]
        if each.recall < each.reference
    ]
    return f"{text}; recall fell most for {', '.join(losers)}" if losers else text


def _embeddings(array: Array, feed: Feed, pooling: str) -> Array:
    vectors = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    if vectors.ndim == 3 and pooling != "none":
        mask = padding_mask(feed, vectors)
        vectors = vectors[:, 0] if pooling == "first" else (vectors * (1 if mask is None else mask)).sum(axis=1)
    vectors = vectors.reshape(len(vectors), -1)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _overlap(found: Array, expected: Array, k: int) -> Array:
    """For each sample, the share of its nearest neighbours that both models find."""
    k = max(1, min(k, len(found) - 1))
    nearest = [
        np.argsort(3 * np.eye(len(each)) - each @ each.T, axis=1, kind="stable")[:, :k] for each in (found, expected)
    ]
    return np.array([len(set(a) & set(b)) / k for a, b in zip(*nearest, strict=True)])


def _macro_f1(predicted: Array, truth: Array) -> float:
    _, both = np.unique(np.concatenate([predicted, truth]), return_inverse=True)
    totals = np.bincount(both)
    return float((2 * np.bincount(both[: len(truth)][predicted == truth], minlength=len(totals)) / totals).mean())
