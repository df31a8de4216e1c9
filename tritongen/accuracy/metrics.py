"""Task metrics of the served model and of its source, on the same samples, with a paired confidence interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritongen.accuracy.answers import find_padding_mask
from tritongen.accuracy.chance import Guess, guess_of
from tritongen.accuracy.coco import detections_of, mean_average_precision
from tritongen.accuracy.estimate import with_unseen_loss
from tritongen.accuracy.limits import DEFAULT_BUDGET, Limits
from tritongen.data.arrays import Array, Feed, is_float
from tritongen.data.targets import Targets, class_index, is_class
from tritongen.data.user_code import load_function
from tritongen.errors import BadInput, suggest
from tritongen.records.base import Status
from tritongen.records.checks import Metric
from tritongen.records.results import ClassChange, MetricResult
from tritongen.spec.schema import Checks
from tritongen.verdict.rule import at_least, at_most, samples_to_settle, worst

_RESAMPLES = 500
_DETECTION_RESAMPLES = 40
_MOST_EMBEDDINGS = 2000
_CLASSES_NAMED = 1000
_CHANCE_MAP = 0.005

Statistic = Callable[[Array], tuple[float, float]]
"""Maps sample indices to the served model's score and the reference's."""


@dataclass(frozen=True)
class Batch:
    feed: Feed
    found: Feed
    expected: Feed
    labels: Sequence[Any]
    """The label of each sample, or None for a sample that has none."""


@dataclass
class Tally:
    """Collects the task metrics. It keeps a few numbers for each sample, never the outputs."""

    subject: str
    metrics: Sequence[Metric] | None
    """None to choose them from the first batch."""
    class_names: Sequence[str] = ()
    targets: Targets | None = None
    max_drop: float | None = None
    fails_near_chance: bool = True
    _rows: list[list[tuple[Any, ...]]] = field(default_factory=list)
    _functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        subject: str,
        checks: Checks,
        class_names: Mapping[str, Sequence[str]],
        targets: Targets | None,
        *,
        fails_near_chance: bool = True,
    ) -> "Tally":
        names = next(iter(class_names.values()), ())
        return cls(subject, checks.metrics or None, names, targets, checks.max_drop, fails_near_chance)

    def add_reply(self, batch: Batch, outputs: Sequence[str]) -> None:
        """Add a batch, unless its reply lacks an output or has one in another rank. The judge reports those."""
        found, expected = batch.found, batch.expected
        if all(name in found and name in expected and found[name].ndim == expected[name].ndim for name in outputs):
            found, expected = ({name: side[name] for name in expected if name in outputs} for side in (found, expected))
            self.add(Batch(batch.feed, found, expected, batch.labels))

    def add(self, batch: Batch) -> None:
        if self.metrics is None:
            self.metrics = self._defaults(batch)
        self._rows = self._rows or [[] for _ in self.metrics]
        for metric, rows in zip(self.metrics, self._rows, strict=True):
            if metric.kind != "neighbours" or len(rows) < _MOST_EMBEDDINGS:
                rows += zip(*self._columns(metric, batch), strict=True)

    def results(self, *, is_quantized: bool = False) -> tuple[MetricResult, ...]:
        scored = zip(self.metrics or (), self._rows, strict=False)
        return tuple(self._result(metric, rows, is_quantized) for metric, rows in scored if rows)

    def _defaults(self, batch: Batch) -> list[Metric]:
        """Choose metrics that suit the outputs and the labels of the first batch."""
        count, label = len(batch.labels), batch.labels[0]
        floats = {
            name: array for name, array in batch.expected.items() if is_float(array) and array.shape[:1] == (count,)
        }
        scores = next((name for name, array in floats.items() if array.ndim == 2 and array.shape[1] > 1), None)
        budget = DEFAULT_BUDGET if self.max_drop is None else self.max_drop
        if self.targets and self.targets.coco:
            return [Metric(kind="map", max_drop=budget)]
        chosen = [name for name, a in batch.expected.items() if a.dtype.kind in "iu" and a.size == count]
        if label is not None:
            if scores and is_class(label, floats[scores].shape[1]):
                return [Metric(kind="top_k", output=scores, max_drop=budget), Metric(kind="macro_f1", output=scores)]
            if not floats and chosen and is_class(label, 1):
                return [Metric(kind="top_k", output=chosen[0], max_drop=budget)]
            fitting = [name for name, array in floats.items() if array[0].size == np.size(label)]
            if fitting and np.asarray(label).dtype.kind == "f":
                return [Metric(kind="r2", output=fitting[0], max_drop=budget)]
        vectors = scores or next((name for name, array in floats.items() if array.ndim == 3), None)
        metrics = [Metric(kind="cosine", output=vectors)] if vectors else []
        return metrics + ([Metric(kind="agreement", output=scores)] if scores else [])

    def _columns(self, metric: Metric, batch: Batch) -> Sequence[Sequence[Any] | Array]:
        """Return the numbers that a metric keeps of a batch, as columns with a value for each sample."""
        count, sides = len(batch.labels), (batch.found, batch.expected)
        if metric.needs_labels and batch.labels[0] is None:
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
        arrays = [array if array.shape[:1] == (count,) else array[None] for array in (side[name] for side in sides)]
        # The judge reports differing shapes, or matches them as detections.
        if arrays[0].shape != arrays[1].shape or not arrays[1].size:
            return []
        if metric.kind == "r2":
            return self._residuals(arrays, batch.labels)
        if metric.kind in ("cosine", "neighbours"):
            served, reference = (_embeddings(array, batch.feed, metric.pooling) for array in arrays)
            if metric.kind == "cosine":
                return [(served * reference).sum(axis=1), np.ones(count)]
            return [served, reference]
        if not is_float(arrays[1]):  # The model has already chosen.
            ranked = [array.reshape(count, -1)[:, : metric.k or 1] for array in arrays]
            classes = 2**31
        else:
            scores = [np.nan_to_num(array.astype(np.float32), nan=-np.inf).reshape(count, -1) for array in arrays]
            ranked = [np.argsort(-side, axis=1, kind="stable")[:, : metric.k or 1] for side in scores]
            classes = scores[1].shape[1]
        if metric.kind == "agreement":
            truth = ranked[1][:, 0]
        else:
            truth = np.array([class_index(label, self.class_names, classes, self.subject) for label in batch.labels])
        hits = [(best == truth[:, None]).any(axis=1) for best in ranked]
        return [*hits, ranked[0][:, 0], ranked[1][:, 0], truth]

    def _residuals(self, outputs: Sequence[Array], labels: Sequence[Any]) -> list[Array]:
        """Return each model's squared errors, and the true values."""
        try:
            truth = np.array(labels, np.float64).reshape(outputs[1].shape).reshape(len(labels), -1)
        except ValueError as error:
            message = f"R² needs {outputs[1][0].size} numbers for each sample, and the labels are not that: {error}."
            raise BadInput("targets-mismatch", self.subject, message, "Give the right value of each.") from error
        return [*(np.square(output.reshape(truth.shape) - truth) for output in outputs), truth]

    def _custom(self, metric: Metric, outputs: Feed, batch: Batch) -> Array:
        reference = metric.function or ""
        function = self._functions.get(reference) or self._functions.setdefault(reference, load_function(reference))
        try:
            return np.asarray(function(outputs, list(batch.labels)), np.float64).reshape(len(batch.labels))
        except Exception as error:
            message = f"The metric failed: {type(error).__name__}: {error}."
            raise BadInput("function-invalid", reference, message, "It must return one score for each row.") from error

    def _result(self, metric: Metric, rows: list[tuple[Any, ...]], is_quantized: bool) -> MetricResult:
        """Compute a metric, and bootstrap the 95% interval of its drop."""
        statistic, count = self._statistic(metric, list(zip(*rows, strict=True))), len(rows)
        value, reference = statistic(np.arange(count))
        random = np.random.RandomState(0)
        draws = _DETECTION_RESAMPLES if metric.kind == "map" else _RESAMPLES
        drops = [-np.subtract(*statistic(random.randint(0, count, count))) for _ in range(draws)]
        drop = float(np.nan_to_num(reference - value, nan=reference))
        low, high = (float(np.nan_to_num(end)) + 0.0 for end in np.percentile(drops, [2.5, 97.5]))
        interval = min(low, drop), max(high, drop)
        if is_quantized and metric.kind in ("top_k", "macro_f1", "agreement"):
            interval = with_unseen_loss(drop, interval, count)
        budget = self.max_drop if self.max_drop is not None and metric is (self.metrics or ())[0] else metric.max_drop
        if metric.kind == "r2" and reference <= 0:
            budget = None  # These values are not what the model predicts, so a drop would mean nothing.
        guess = self._guess(metric, rows, value)
        statuses: list[Status] = [at_least((value, value), -1e300 if metric.min is None else metric.min)]
        if guess:
            statuses.append(guess.status)
        needed = None
        if budget is not None:
            statuses.append(at_most(interval, budget))
            needed = samples_to_settle(drop, interval, budget, count) if statuses[-1] == "inconclusive" else None
        has_classes = metric.kind in ("top_k", "agreement") and (metric.k or 1) == 1
        return MetricResult(
            name=metric.label,
            status=worst(statuses),
            value=float(np.nan_to_num(value)),
            reference=reference,
            drop=drop,
            drop_interval=interval,
            max_drop=budget,
            min=metric.min,
            samples=count,
            classes=self._classes(np.array(rows, np.int64)) if has_classes else (),
            chance=guess.chance if guess else None,
            label_shift=guess.shift if guess else None,
            output=metric.output,
            samples_needed=needed,
        )

    def _guess(self, metric: Metric, rows: list[tuple[Any, ...]], value: float) -> Guess | None:
        """Return the verdict on a score near chance. A `min` that the user states replaces this test."""
        if not self.fails_near_chance or metric.min is not None:
            return None
        if metric.kind == "map":
            return Guess("failed", 0, None) if value < _CHANCE_MAP else None
        if metric.kind not in ("top_k", "macro_f1"):
            return None
        columns = np.array(rows, np.int64)
        return guess_of(columns[:, 2], columns[:, 4]) if metric.kind == "top_k" or not self._has_top_k else None

    @property
    def _has_top_k(self) -> bool:
        return any(metric.kind == "top_k" for metric in self.metrics or ())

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
        if metric.kind == "r2":
            return lambda picked: (_r2(arrays[0][picked], arrays[2][picked]), _r2(arrays[1][picked], arrays[2][picked]))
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


def with_estimates(tally: Tally | None, estimates: Sequence[MetricResult], limits: Limits) -> tuple[MetricResult, ...]:
    """Return the task metrics, and the estimates of the outputs that no metric with labels and a budget covers."""
    results = tally.results(is_quantized=limits.is_quantized) if tally else ()
    tasks = {metric.label for metric in (tally.metrics or () if tally else ()) if metric.is_task}
    covered = {result.output for result in results if result.name in tasks and result.max_drop is not None}
    if limits.tolerance.max_changed is None:
        estimates = [estimate for estimate in estimates if covered.isdisjoint([None, estimate.output])]
    return (*results, *estimates)


def describe_metric(result: MetricResult) -> str:
    low, high = result.drop_interval
    if result.is_estimate:
        interval = f" (95%: {low:.2%} to {high:.2%})" if low < high else ""
        return f"the {result.name} falls by {result.drop:.2%}{interval}, budget {100 * (result.max_drop or 0):g}%"
    scores = f"{result.name} is {result.value:.4f} against {result.reference:.4f}"
    if result.chance is not None:
        return f"{scores}; guessing reaches {result.chance:.4f}"
    text = f"{scores}, a drop of {result.drop:.4f} (95%: {low:.4f} to {high:.4f})"
    if result.max_drop is not None:
        text += f", budget {result.max_drop:g}"
    if result.min is not None:
        text += f", least {result.min:g}"
    losers = [
        f"{loser.name} {loser.reference:.2f} to {loser.recall:.2f}"
        for loser in result.classes[:3]
        if loser.recall < loser.reference
    ]
    return f"{text}; recall fell most for {', '.join(losers)}" if losers else text


def _r2(squared_errors: Array, truth: Array) -> float:
    """Return R² as the mean over the channels, so that a large channel does not hide a small one."""
    variances = truth.var(axis=0)
    if not variances.any():
        return 0.0
    return float((1 - squared_errors.mean(axis=0)[variances > 0] / variances[variances > 0]).mean())


def _embeddings(array: Array, feed: Feed, pooling: str) -> Array:
    vectors = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    if vectors.ndim == 3 and pooling != "none":
        if mask := find_padding_mask([feed], [vectors]):
            vectors = vectors * feed[mask][..., None]
        vectors = vectors[:, 0] if pooling == "first" else vectors.sum(axis=1)
    vectors = vectors.reshape(len(vectors), -1)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _overlap(found: Array, expected: Array, k: int) -> Array:
    """Return, for each sample, the share of its k nearest neighbours that both models find."""
    k = max(1, min(k, len(found) - 1))
    nearest = [
        np.argsort(3 * np.eye(len(vectors)) - vectors @ vectors.T, axis=1, kind="stable")[:, :k]
        for vectors in (found, expected)
    ]
    return np.array([len(set(a) & set(b)) / k for a, b in zip(*nearest, strict=True)])


def _macro_f1(predicted: Array, truth: Array) -> float:
    _, both = np.unique(np.concatenate([predicted, truth]), return_inverse=True)
    totals = np.bincount(both)
    return float((2 * np.bincount(both[: len(truth)][predicted == truth], minlength=len(totals)) / totals).mean())
