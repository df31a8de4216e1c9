"""The one judge of a model's answers. Validation, the simulation, repair and the check under load all use it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tritongen.accuracy.answers import Exchange, Figure, comparable, worst_of
from tritongen.accuracy.baseline import Baseline, Outputs
from tritongen.accuracy.detections import Detections
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.tensors import Answer, ExactJudge, Figures, FloatBaseline, FloatJudge
from tritongen.data.arrays import Array, Feed
from tritongen.records.results import OutputScore

_SURVEYED_SAMPLES, _SURVEYED_BYTES = 512, 64 << 20


class Judge:
    """Takes replies as they come. It holds the first few, to learn what the outputs are, and then only sums."""

    def __init__(self, outputs: Outputs, limits: Limits, baseline: Baseline | None = None) -> None:
        """With the `baseline` of an earlier check, it judges by what that one learnt."""
        self._outputs, self._limits, self._baseline = outputs, limits, baseline
        self._held: list[Exchange] = []
        self._held_bytes = self.samples = 0
        self._judges: dict[str, FloatJudge | ExactJudge] = {}
        self._detections: Detections | None = None
        self._faults: dict[str, tuple[str, int]] = {}
        self._variety = {name: _Variety() for name in outputs.names}

    def add(self, feed: Feed, found: Feed, expected: Feed) -> None:
        exchange = Exchange(feed, found, expected, self.samples)
        self.samples += len(next(iter(feed.values()))) if self._outputs.by_row else 1
        self._held.append(exchange)
        self._held_bytes += sum(array.nbytes for side in exchange[:3] for array in side.values())
        if self._baseline or self.samples >= _SURVEYED_SAMPLES or self._held_bytes >= _SURVEYED_BYTES:
            self._catch_up()

    @property
    def baseline(self) -> Baseline | None:
        """None until it has been given a reply."""
        self._catch_up()
        return self._baseline

    @property
    def mean_error(self) -> float:
        """Over all rows and outputs: smoother than the worst row, and so better to steer a search by."""
        self._catch_up()
        judges = [*self._judges.values(), *filter(None, [self._detections])]
        return np.inf if self._faults else sum(judge.mean_error for judge in judges)

    def scores(self) -> tuple[OutputScore, ...]:
        self._catch_up()
        return tuple(map(self._score, self._outputs.names))

    def _catch_up(self) -> None:
        if self._held and self._baseline is None:
            self._baseline = Baseline(self._outputs, [(held.feed, held.expected) for held in self._held])
        while self._held and self._baseline:
            self._judge(self._baseline, self._held.pop(0))

    def _judge(self, baseline: Baseline, exchange: Exchange) -> None:
        layout, first = baseline.layout, exchange.first_sample
        listed = layout.outputs if layout else []
        for name in self._outputs.names:
            if name not in exchange.found or name not in exchange.expected:
                side = "reply" if name not in exchange.found else "source model"
                self._faults.setdefault(name, (f"missing from the {side}", first))
            elif name not in listed and (fault := self._judge_tensor(baseline, name, exchange)):
                self._faults.setdefault(name, (fault, first))
        if layout and self._faults.keys().isdisjoint(listed) and (fault := self._judge_detections(baseline, exchange)):
            self._faults[layout.name] = fault, first

    def _judge_tensor(self, baseline: Baseline, name: str, exchange: Exchange) -> str | None:
        found, expected = exchange.found[name], exchange.expected[name]
        if found.shape != expected.shape:
            return f"shape {list(found.shape)}, expected {list(expected.shape)}"
        if (found.dtype.kind in "OUS") != (expected.dtype.kind in "OUS"):
            return f"type {found.dtype}, expected {expected.dtype}"
        if not expected.size:
            return None
        answer = baseline.answer(name, exchange.feed, exchange.expected)
        if self._limits.is_exact:  # In FP32 padding is stable too, and an axis of the mask's length may be another.
            answer = replace(answer, in_use=None)
        self._variety[name].add(answer.values)
        samples = exchange.first_sample + np.arange(len(answer.values)) * self._outputs.by_row
        return self._judge_of(baseline, name).add(baseline.in_rows(name, found), answer, samples)

    def _judge_detections(self, baseline: Baseline, exchange: Exchange) -> str | None:
        layout = baseline.layout
        assert layout
        self._detections = self._detections or Detections(
            layout, baseline.habits, baseline.meanings[layout.name], self._limits
        )
        expected, found = layout.tables(exchange.expected), None
        with suppress(ValueError):
            found = layout.tables(exchange.found)
        if found is None or len(found) != len(expected):
            shapes = [{name: list(side[name].shape) for name in layout.outputs} for side in exchange[1:3]]
            return "shapes {}, expected {}".format(*shapes)
        if layout.counts_padding(exchange.found) and not layout.counts_padding(exchange.expected):
            return f"'{layout.count}' counts more boxes than there are"
        for image, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if np.isfinite(theirs).all() and not np.isfinite(ours).all():
                return "NaN or infinity in other places than the reference"
            sample = exchange.first_sample + image * self._outputs.by_row
            for name in layout.outputs if len(theirs) else ():
                self._variety[name].add(theirs[None])
            ours, theirs = self._detections.add(ours, theirs, sample)
            extras = layout.extras(ours)
            for name, columns in layout.extras(theirs).items() if len(theirs) else ():
                self._judge_of(baseline, name).add(extras[name], Answer(columns), np.full(len(columns), sample))
        return None

    def _judge_of(self, baseline: Baseline, name: str) -> FloatJudge | ExactJudge:
        if name not in self._judges:
            known, limits = baseline.tensors[name], self._limits
            if not limits.is_exact and "min_agreement" not in limits.stated:
                known = baseline.quantities.get(name, known)
            self._judges[name] = (
                FloatJudge(known, limits) if isinstance(known, FloatBaseline) else ExactJudge(known, limits)
            )
        return self._judges[name]

    def _score(self, name: str) -> OutputScore:
        meaning = self._baseline.meanings.get(name) if self._baseline else None
        known: dict[str, object] = {
            "output": name,
            "kind": meaning and meaning.kind,
            "kind_reason": meaning and meaning.reason,
        }
        if name in self._faults:
            fault, sample = self._faults[name]
            return OutputScore.model_validate(
                known | {"passed": False, "fault": fault, "sample": sample, "detail": fault}
            )
        figures = self._judges[name].figures() if name in self._judges else Figures()
        channel, decisions = figures.channel, figures.decisions
        if self._detections and self._baseline and self._baseline.layout and name == self._baseline.layout.name:
            channel = worst_of(filter(None, [channel, *self._detections.drift_figures()]))
            decisions = self._detections.changes.figure()
        # What a client would notice is said first.
        ordered = [
            figure for figure in (decisions, channel, figures.error, figures.cosine, figures.agreement) if figure
        ]
        failures = [figure for figure in ordered if not figure.passed]
        shown = [figures.error, figures.cosine, figures.agreement] if figures.error or figures.agreement else ordered
        is_exempt = meaning is not None and meaning.kind == "constant"
        return OutputScore.model_validate(
            known
            | _fields(figures.error, "error", "max_error")
            | _fields(figures.cosine, "cosine", "min_cosine")
            | _fields(figures.agreement, "agreement", "min_agreement")
            | _fields(channel, "channel_error", "max_channel_error")
            | _fields(decisions, "changed", "max_changed")
            | {
                "passed": not failures,
                "detail": "; ".join(f.text for f in failures[:2]) or ", ".join(f.text for f in shown if f) or "equal",
                "sample": failures[0].sample if failures else None,
                "channel": channel.channel if channel and not channel.passed else None,
                "unproven": None if is_exempt else self._variety[name].lack,
            }
        )


class _Variety:
    """Whether the reference's answers differ between samples. If not, a model that ignores its input would pass."""

    def __init__(self) -> None:
        self._rows, self._varies = 0, False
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
        if not self._firsts:
            return "the reference's answer is empty on every sample"
        if not self._varies and (self._rows > 1 or not any(first.any() for first in self._firsts.values())):
            return "the reference gives the same answer to every sample"
        return None


def _fields(figure: Figure | None, value: str, limit: str) -> dict[str, object]:
    return {value: float(figure.value), limit: float(figure.limit)} if figure else {}


def worst_score(scores: Sequence[OutputScore]) -> OutputScore:
    return max(scores, key=lambda score: (not score.passed, score.changed is not None, score.error or 0))


def describe(score: OutputScore) -> str:
    sample = f", in sample {score.sample}" if score.sample is not None else ""
    return f"'{score.output}': {score.detail}{sample}"
