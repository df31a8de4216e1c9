"""The one judge of a model's answers. Validation, conversion, repair and the check under load all use it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritongen.accuracy.answers import Answer, Exchange, Figure, Simulate, comparable
from tritongen.accuracy.detections import DetectionJudge
from tritongen.accuracy.estimate import Estimate
from tritongen.accuracy.kinds import KINDS
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.reference_stats import Outputs, ReferenceStats
from tritongen.accuracy.spans import SpanJudge
from tritongen.accuracy.tensors import TensorJudge
from tritongen.data.arrays import Array, Feed
from tritongen.records.results import MetricResult, OutputScore

_SURVEYED_SAMPLES = 512
_SURVEYED_BYTES = 64 << 20
_SIMULATED_SAMPLES = 64
_BEYOND_ROUNDING = 0.25
"""Among the first samples, a request is simulated if its error exceeds this share of the limit."""
_SUSPICIOUS = 0.6
"""After the first samples, a request is simulated if its error exceeds this share of the limit."""


class Judge:
    """Judges a stream of replies. It holds the first few, to learn what the outputs are, and then only sums."""

    def __init__(self, outputs: Outputs, limits: Limits, stats: ReferenceStats | None = None) -> None:
        """Start a check. Given the `stats` of an earlier check, the judge reuses them, and estimates no loss."""
        self._outputs = outputs
        self._limits = limits
        self._stats = stats
        self._is_first = stats is None
        self._held: list[Exchange] = []
        self._held_bytes = self.samples = self._simulated_samples = 0
        self._has_failed = False
        self._judges: dict[str, TensorJudge] = {}
        self._detections: DetectionJudge | None = None
        self._spans: dict[str, SpanJudge] = {}
        self._faults: dict[str, tuple[str, int]] = {}
        self._variety = {name: _Variety() for name in outputs.names}

    def add(self, feed: Feed, found: Feed, expected: Feed, simulate: Simulate | None = None) -> None:
        exchange = Exchange(feed, found, expected, simulate, self.samples)
        self.samples += self._rows(feed)
        self._held.append(exchange)
        self._held_bytes += sum(array.nbytes for side in exchange[:3] for array in side.values())
        if self._stats or self.samples >= _SURVEYED_SAMPLES or self._held_bytes >= _SURVEYED_BYTES:
            self._catch_up()

    @property
    def stats(self) -> ReferenceStats | None:
        """What the reference's answers show about the outputs. None until a reply has been added."""
        self._catch_up()
        return self._stats

    @property
    def mean_error(self) -> float:
        """The mean error of all rows and outputs. It steers a search more smoothly than the worst row's."""
        self._catch_up()
        losses = [estimate.lost / estimate.out_of for _, _, estimate in self._estimates()]
        return np.inf if self._faults else sum(judge.mean_error for judge in self._judges.values()) + sum(losses)

    def scores(self) -> tuple[OutputScore, ...]:
        """Return a score for each output, which says whether the server computes this conversion."""
        self._catch_up()
        return tuple(map(self._score, self._outputs.names))

    def estimates(self) -> tuple[MetricResult, ...]:
        """Estimate without labels whether the conversion costs more than the budget."""
        self._catch_up()
        return tuple(
            estimate.result(metric, name, self.samples, self._limits, is_generated=self._outputs.is_generated)
            for name, metric, estimate in self._estimates()
            if name not in self._faults
        )

    def _estimates(self) -> list[tuple[str, str, Estimate]]:
        estimates = [
            (name, metric, estimate)
            for name, judge in self._judges.items()
            for metric, estimate in judge.estimates()
            if self._stats and name not in self._stats.without_estimate
        ]
        if self._detections and self._is_first:
            estimates.append((self._detections.layout.name, "mAP", self._detections.served.estimate))
        if self._is_first and self._limits.tolerance.min_agreement is None:
            estimates += [(name, judge.layout.metric, judge.served.estimate) for name, judge in self._spans.items()]
        return estimates

    def _rows(self, feed: Feed) -> int:
        return len(next(iter(feed.values()))) if self._outputs.by_row else 1

    def _catch_up(self) -> None:
        """Judge the replies that are held, after learning the outputs' kinds from them if those are not known."""
        if self._held and self._stats is None:
            self._stats = ReferenceStats(self._outputs, [(held.feed, held.expected) for held in self._held])
        while self._held and self._stats:
            exchange = self._held.pop(0)
            self._judge(self._stats, exchange)
            if exchange.simulate and self._needs_simulation() and (simulated := exchange.simulate()):
                self._simulated_samples += self._rows(exchange.feed)
                self._add_simulated(self._stats, exchange._replace(found=simulated))
                self._has_failed = self._simulated_samples >= _SIMULATED_SAMPLES and self._share_of_limit() > 2

    def _needs_simulation(self) -> bool:
        """Should the latest request be simulated?

        That is slow, so it is left out where rounding, or what was simulated before, explains the error.
        """
        if self._faults or self._has_failed or not self._limits.compares_with_simulation:
            return False
        if self._is_first and self._simulated_samples < _SIMULATED_SAMPLES:
            return self._share_of_limit(simulated=False) > _BEYOND_ROUNDING
        return self._share_of_limit() > _SUSPICIOUS

    def _share_of_limit(self, *, simulated: bool = True) -> float:
        judges: list[TensorJudge | DetectionJudge | SpanJudge] = [*self._judges.values(), *self._spans.values()]
        judges += filter(None, [self._detections])
        return max((judge.share_of_limit(simulated=simulated) for judge in judges), default=0)

    def _judge(self, stats: ReferenceStats, exchange: Exchange) -> None:
        """Give each output of one reply to the judge of its kind, and note the faults."""
        detections, first_sample = stats.detections, exchange.first_sample
        detection_outputs = detections.layout.outputs if detections else []
        span_outputs = [name for layout in stats.spans for name in layout.outputs]
        for name in self._outputs.names:
            if name not in exchange.found or name not in exchange.expected:
                side = "reply" if name not in exchange.found else "source model"
                self._faults.setdefault(name, (f"missing from the {side}", first_sample))
            elif name in detection_outputs or name in span_outputs:
                continue
            elif fault := self._judge_tensor(stats, name, exchange):
                self._faults.setdefault(name, (fault, first_sample))
        self._judge_spans(stats, exchange)
        if detections and self._faults.keys().isdisjoint(detection_outputs):
            self._detections = self._detections or DetectionJudge(detections, self._limits, is_first=self._is_first)
            if fault := self._detections.add(exchange, self._outputs.by_row):
                self._faults[detections.layout.name] = fault, first_sample
            for table in filter(len, detections.layout.tables(exchange.expected)):
                for name in detection_outputs:
                    self._variety[name].add(table[None])

    def _judge_spans(self, stats: ReferenceStats, exchange: Exchange) -> None:
        for layout, simulated in stats.spans.items():
            if set(layout.outputs) <= set(self._outputs.names) - self._faults.keys():
                if layout.name not in self._spans:
                    self._spans[layout.name] = SpanJudge(layout, self._limits, simulated, is_first=self._is_first)
                if fault := self._spans[layout.name].add(exchange):
                    self._faults[layout.name] = fault, exchange.first_sample
                for name in layout.outputs:
                    self._variety[name].add(stats.in_rows(layout.name, exchange.expected[layout.name]))

    def _judge_tensor(self, stats: ReferenceStats, name: str, exchange: Exchange) -> str | None:
        found, expected = exchange.found[name], exchange.expected[name]
        if found.shape != expected.shape:
            return f"shape {list(found.shape)}, expected {list(expected.shape)}"
        if (found.dtype.kind in "OUS") != (expected.dtype.kind in "OUS"):
            return f"type {found.dtype}, expected {expected.dtype}"
        if not expected.size:
            return None
        answer, samples = self._answer(stats, name, exchange)
        self._variety[name].add(answer.values)
        if name not in self._judges:
            self._judges[name] = TensorJudge(stats.tensors[name], self._limits, is_first=self._is_first)
        return self._judges[name].add(stats.in_rows(name, found), answer, samples)

    def _answer(self, stats: ReferenceStats, name: str, exchange: Exchange) -> tuple[Answer, Array]:
        answer = stats.answer(name, exchange.feed, exchange.expected)
        if self._limits.is_exact:  # In FP32 padding is stable too, and an axis of the mask's length may be another.
            answer = replace(answer, in_use=None)
        return answer, exchange.first_sample + np.arange(len(answer.values)) * self._outputs.by_row

    def _add_simulated(self, stats: ReferenceStats, exchange: Exchange) -> None:
        for name, judge in self._judges.items():
            if name in exchange.found and exchange.expected[name].size:
                judge.add_simulated(stats.answer(name, {}, exchange.found), *self._answer(stats, name, exchange))
        for spans in self._spans.values():
            if exchange.found.keys() >= set(spans.layout.outputs):
                spans.add_simulated(exchange)
        if self._detections and exchange.found.keys() >= set(self._detections.layout.outputs):
            self._detections.add(exchange, self._outputs.by_row, is_simulated=True)

    def _score(self, name: str) -> OutputScore:
        """Sum up one output: its fault, or else its most telling figure."""
        meaning = self._stats.meanings.get(name) if self._stats else None
        score = OutputScore(output=name, passed=True, detail="equal")
        fields: dict[str, object] = {"kind": meaning.kind, "kind_reason": meaning.reason} if meaning else {}
        if name in self._faults:
            fault, sample = self._faults[name]
            return score.updated(**fields | {"passed": False, "fault": fault, "sample": sample, "detail": fault})
        figures: list[Figure] = []
        if name in self._judges:
            figures, fields = self._judges[name].figures(), fields | self._judges[name].measures()
        elif name in self._spans:
            figures = self._spans[name].figures()
        elif self._detections and name in self._detections.layout.outputs:
            figures = list(self._detections.figures(name))
        if failures := [figure for figure in figures if not figure.passed]:
            # The first figure is the most general, and is the one to tell unless another stands far out.
            worst = max(failures, key=lambda figure: figure.share_of_limit)
            worst = worst if worst.share_of_limit > 2 * failures[0].share_of_limit else failures[0]
            fields |= {"passed": False, "detail": worst.text, "sample": worst.sample, "channel": worst.channel}
        elif figures and figures[0].value:
            fields["detail"] = figures[0].text
        elif fields.get("error"):
            fields["detail"] = f"error {fields['error']:.2g}, cosine {fields['cosine']:.6f}"
        for output, _, estimate in self._estimates():
            if output == name and estimate.decisions:
                fields.setdefault("changed", estimate.changed / estimate.decisions)
        if not (meaning and KINDS[meaning.kind].may_be_constant):
            fields["unproven"] = self._variety[name].lack
        return OutputScore.model_validate(dict(score) | fields)


class _Variety:
    """Tracks whether the reference's answers differ between samples. If not, a model that ignores its input passes."""

    def __init__(self) -> None:
        self._rows = 0
        self._varies = False
        self._firsts: dict[tuple[int, ...], Array] = {}

    def add(self, rows: Array) -> None:
        self._rows += len(rows)
        if not self._varies:
            rows = comparable(rows)
            first = self._firsts.setdefault(rows.shape[1:], rows[0])
            is_uneven = len(self._firsts) > 1 and bool((rows != next(iter(self._firsts.values())).flat[0]).any())
            self._varies = is_uneven or bool(((rows != first) & (first == first)).any())

    @property
    def lack(self) -> str | None:
        """Why the answers prove nothing, or None if they vary."""
        if not self._firsts:
            return "the reference's answer is empty on every sample"
        if not self._varies and (self._rows > 1 or not any(first.any() for first in self._firsts.values())):
            return "the reference gives the same answer to every sample"
        return None


def worst_score(scores: Sequence[OutputScore]) -> OutputScore:
    return max(scores, key=lambda score: (not score.passed, score.ratio or 0, score.detail != "equal"))


def describe(score: OutputScore) -> str:
    sample = f", in sample {score.sample}" if score.sample is not None else ""
    return f"'{score.output}': {score.detail}{sample}"
