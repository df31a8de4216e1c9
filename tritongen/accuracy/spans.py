"""Judges outputs that point at pieces of a text: lists of entities, and the answer to a question.

A span's score is a probability, so it bounds how far the span was ahead of any rival. That lead is what a change costs.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import numpy as np

from tritongen.accuracy.answers import Exchange, Figure, comparable, moved_key, origin_key
from tritongen.accuracy.errors import count_figure, ratio_text
from tritongen.accuracy.estimate import Estimate, Loss
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import log_odds
from tritongen.data.arrays import Feed, is_float

_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError)
_PEAK_ERROR = 4
"""The largest error of a score, as a multiple of the usual one."""


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str
    score: float

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end

    def __str__(self) -> str:
        return f"{self.label} {self.text!r} at {self.start} to {self.end} ({self.score:.3f})".lstrip()


@dataclass(frozen=True)
class SpanLayout:
    name: str
    numbers: tuple[str, ...] = ()
    """The outputs with an answer's start, end and score. Empty for entities, whose JSON holds those."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.name, *self.numbers

    @property
    def metric(self) -> str:
        return "exact match" if self.numbers else "F1"

    def rows(self, outputs: Feed) -> list[list[Span]]:
        texts = [text.decode() for text in comparable(outputs[self.name]).flat]
        if not self.numbers:
            return [_entities(text) for text in texts]
        rows = zip(texts, *(outputs[name].ravel().tolist() for name in self.numbers), strict=True)
        return [[Span(start, end, "", text, score)] for text, start, end, score in rows]


def _entities(text: str) -> list[Span]:
    listed = json.loads(text)
    if not isinstance(listed, list) or any(entity.keys() != set(Span._fields) for entity in listed):
        raise ValueError("not a list of entities")
    return [Span(int(e["start"]), int(e["end"]), e["label"], e["text"], float(e["score"])) for e in listed]


def find_span_layouts(answers: Sequence[Feed], names: Sequence[str]) -> Iterator[SpanLayout]:
    """Yield the outputs that hold entities or an answer.

    An answer is a text beside a probability and two whole numbers that are its length apart.
    """
    first = answers[0]
    for name in names:
        if first[name].dtype.kind not in "OUS" or not first[name].size:
            continue
        alike = [other for other in names if first[other].shape == first[name].shape]
        bounds = permutations([other for other in alike if first[other].dtype.kind in "iu"], 2)
        scores = [other for other in alike if is_float(first[other])]
        layouts = [SpanLayout(name), *(SpanLayout(name, (*pair, score)) for pair in bounds for score in scores)]
        if layout := next((layout for layout in layouts if _fits(layout, answers)), None):
            yield layout


def _fits(layout: SpanLayout, answers: Sequence[Feed]) -> bool:
    try:
        spans = [span for outputs in answers for row in layout.rows(outputs) for span in row]
    except _UNREADABLE:
        return False
    return not layout.numbers or all(s.end - s.start == len(s.text) and 0 <= s.score <= 1.001 for s in spans)


@dataclass
class SpanChanges:
    """How one model's spans differ from the reference's."""

    errors: list[float] = field(default_factory=list)
    """The errors, in log-odds, of the scores of the spans that both models found."""
    estimate: Estimate = field(default_factory=Estimate)
    worst: tuple[float, int, str] = (-1, 0, "")
    """The costliest change: its cost, its sample, and the change in words."""

    def add(self, found: list[Span], expected: list[Span], sample: int, *, is_answer: bool) -> None:
        expected_by_key = {span[:4]: span for span in expected}
        pairs = [(span, expected_by_key[span[:4]]) for span in found if span[:4] in expected_by_key]
        if is_answer and found[0].text.lower() == expected[0].text.lower() and not found[0].overlaps(expected[0]):
            pairs = [(found[0], expected[0])]  # The context has the answer twice, and the score is the sum of both.
        self.errors += [abs(float(log_odds(served.score) - log_odds(reference.score))) for served, reference in pairs]
        new, lost = set(found) - {served for served, _ in pairs}, set(expected) - {reference for _, reference in pairs}
        changes = [[*new, *lost]] if is_answer and new else list(_overlapping(sorted([*new, *lost])))
        costs = [_answer_lead(*change) if is_answer else _entity_lead(change) for change in changes]
        for cost, change in zip(costs, changes, strict=True):
            new_text, lost_text = (", ".join(str(s) for s in change if s in side) or "nothing" for side in (new, lost))
            self.worst = max(self.worst, (cost, sample, f"{new_text}, expected {lost_text}"))
        count = len(pairs) + len(changes)
        self.estimate.add(Loss(np.array([sum(costs)]), np.array([count]), len(changes), count))


def _overlapping(spans: Sequence[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    for span in spans:
        if group and not any(map(span.overlaps, group)):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _answer_lead(found: Span, expected: Span) -> float:
    """Return how far an answer led its rival. Two nearly tied answers have the same score, of at most a half."""
    return max(2 * max(found.score, expected.score) - 1, abs(found.score - expected.score))


def _entity_lead(spans: Sequence[Span]) -> float:
    """Return how far the entities led their rivals.

    A score is the mean over an entity's tokens, so where its bounds moved, one token may hold all of the doubt.
    """
    has_moved = len({span[:2] for span in spans}) > 1
    doubts = [(1 - span.score) * (len(span.text) if has_moved else 1) for span in spans]
    return max(1 - 2 * max(doubts), 0)


class SpanJudge:
    def __init__(self, layout: SpanLayout, limits: Limits, earlier: SpanChanges, *, is_first: bool) -> None:
        """Start a check. `earlier` holds the first check's simulation, and only the first check adds to it."""
        self.layout = layout
        self._limits = limits
        self.served = SpanChanges()
        self._simulations = [earlier] if is_first else [SpanChanges(), earlier]

    def add(self, exchange: Exchange) -> str | None:
        """Return a difference that no limit covers, if there is one."""
        for name in self.layout.outputs:
            if (shape := exchange.found[name].shape) != exchange.expected[name].shape:
                return f"shape {list(shape)}, expected {list(exchange.expected[name].shape)}"
        try:
            self._compare(self.served, exchange.found, exchange.expected, exchange.first_sample)
        except _UNREADABLE:
            return f"it cannot be read as {'an answer' if self.layout.numbers else 'a list of entities'}"
        return None if np.isfinite(self.served.errors).all() else "a score is NaN or infinite"

    def add_simulated(self, exchange: Exchange) -> None:
        simulated, names = exchange.found, self.layout.outputs
        moved = {name: simulated.get(moved_key(name), simulated[name]) for name in names}
        origin = {name: simulated.get(origin_key(name), exchange.expected[name]) for name in names}
        self._compare(self._simulations[0], moved, origin, exchange.first_sample)

    def _compare(self, changes: SpanChanges, found: Feed, expected: Feed, first: int) -> None:
        rows = zip(self.layout.rows(found), self.layout.rows(expected), strict=True)
        for sample, (found_spans, expected_spans) in enumerate(rows, first):
            changes.add(found_spans, expected_spans, sample, is_answer=bool(self.layout.numbers))

    def share_of_limit(self, *, simulated: bool) -> float:
        return max((figure.share_of_limit for figure in self.figures(simulated=simulated)), default=0)

    def figures(self, *, simulated: bool = True) -> list[Figure]:
        limits, served, (_, sample, example) = self._limits, self.served.estimate, self.served.worst
        what = f"of {served.decisions} {'answers' if self.layout.numbers else 'entities'} changed"
        if example:
            what += f" ({example})"
        if (least := limits.tolerance.min_agreement) is not None:
            text = f"{served.changed} {what} (least agreement {least:.0%})"
            return [Figure(served.changed / served.out_of, 1 - least, text, sample)]
        if not limits.compares_with_simulation:
            return []
        simulations = self._simulations if simulated else []
        scale = limits.traits.simulation_scale
        sizes = [
            scale * math.sqrt(np.square(simulation.errors).mean()) for simulation in simulations if simulation.errors
        ]
        usual = max([limits.traits.assumed_error, limits.least_error, *sizes])
        estimates = [simulation.estimate for simulation in simulations]
        figures = [count_figure(served, estimates, limits, what, sample)] if served.changed else []
        if served.lost:
            share = max((simulation.lost / simulation.out_of for simulation in estimates), default=0)
            stray = min(limits.factor * usual * _PEAK_ERROR, 1)
            allowed = (limits.factor * share + limits.budget) * served.out_of + stray
            text = f"{served.changed} {what}, by more than near-ties in {limits.precision.upper()} explain"
            figures.append(Figure(served.lost, allowed, text, sample))
        if errors := self.served.errors:
            # The median, since a flip inside a span also moves its score. That of a few scores is unsteady.
            ratio, limit = float(np.median(errors)) / usual, limits.factor * (1 + _PEAK_ERROR / len(errors))
            figures.append(Figure(ratio, limit, f"its scores have {ratio_text(ratio, limit, limits)}"))
        return figures
