"""Judges one output that has the reference's shape: its rows, its channels, and the decisions taken from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tritongen.accuracy.answers import Figure, comparable
from tritongen.accuracy.boxes import corners, overlap
from tritongen.accuracy.channels import ENOUGH_SAMPLES, Channels, Spread
from tritongen.accuracy.decisions import (
    Changes,
    Decision,
    count_choices,
    count_crossings,
    count_missed_boxes,
    count_positions,
    count_top_classes,
    margins_of,
    usual_lead,
)
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import MASKED_BELOW, Meaning
from tritongen.accuracy.rows import Rows, usual_size
from tritongen.data.arrays import Array

_LEAST_GALLERY = 2 * ENOUGH_SAMPLES
_EDGE_LEAD = 0.5
_LARGEST = 1e100
"""Larger values are scaled down, since their squares would overflow."""


@dataclass(frozen=True)
class Answer:
    """The reference's value for one output, with its rows on axis 0."""

    values: Array
    in_use: Array | None = None
    """False at the positions that an attention mask hides. Nobody reads them, and they are unstable."""
    scores: Array | None = None
    """Where the graph itself takes the decision: the scores that it takes it from, with their classes last."""


@dataclass(frozen=True)
class Figures:
    error: Figure | None = None
    cosine: Figure | None = None
    agreement: Figure | None = None
    channel: Figure | None = None
    decisions: Figure | None = None


class FloatBaseline:
    """What the reference's first answers show about an output of real numbers."""

    def __init__(self, meaning: Meaning, answers: Sequence[Answer], shape: Sequence[int], is_generated: bool) -> None:
        self.meaning = meaning
        self._answers = answers
        peak = max(np.abs(answer.values[self.used(answer)]).max(initial=0) for answer in answers)
        self._unit = max(1.0, float(peak) / _LARGEST)
        scaled = [self.scaled(answer.values, self.used(answer)) for answer in answers]
        masks = [self.used(answer) for answer in answers]
        self.spread = Spread(list(zip(scaled, masks, strict=True)), shape, is_generated=is_generated)
        self.size = usual_size(scaled)
        self.gallery = np.zeros((0, 0))
        """The samples' own embeddings, among which each sample's nearest neighbour is sought."""
        if meaning.kind == "embedding" and len({array.shape[-1] for array in scaled}) == 1:
            self.gallery = np.unique(np.concatenate([_unit_vectors(array) for array in scaled]), axis=0)
        self.lead = usual_lead([self.scores(*pair) for pair in zip(scaled, masks, strict=True)], meaning)

    @cached_property
    def raw_size(self) -> float:
        return usual_size([np.where(self.used(answer), answer.values, 0).astype(float) for answer in self._answers])

    @property
    def decision(self) -> Decision | None:
        meaning = self.meaning
        if meaning.kind == "embedding":
            return "neighbour" if len(self.gallery) >= _LEAST_GALLERY else None
        if meaning.threshold is not None:
            return "threshold"
        return "top class" if meaning.kind == "classes" else "mask" if meaning.kind == "mask" else None

    def used(self, answer: Answer) -> Array:
        used = np.isfinite(answer.values)
        if self.meaning.has_masked_scores:
            used &= answer.values > MASKED_BELOW
        return np.asarray(used if answer.in_use is None else used & answer.in_use)

    def scaled(self, values: Array, used: Array) -> Array:
        return np.where(used, self.meaning.on_scale(np.where(used, values, 0).astype(np.float64) / self._unit), 0)

    def scores(self, scaled: Array, used: Array) -> Array:
        """What a client decides by, with the alternatives last. For a threshold, it is the distance above that."""
        meaning = self.meaning
        if self.decision is None:
            return np.zeros((0, 1))
        if self.decision == "neighbour":
            return np.asarray(_unit_vectors(scaled) @ self.gallery.T)
        if meaning.threshold is None:
            return np.moveaxis(np.where(used, scaled, -np.inf), meaning.axis or -1, -1)
        counts = used if meaning.probabilities is None else used & meaning.probabilities
        return np.where(counts, scaled - meaning.on_scale(np.array(meaning.threshold)), -np.inf)[..., None]


class FloatJudge:
    def __init__(self, baseline: FloatBaseline, limits: Limits) -> None:
        self._baseline, meaning = baseline, baseline.meaning
        # A limit that the user set is about the numbers that clients receive.
        self._rows_as_sent = meaning.is_in_log_odds and bool(limits.stated & {"max_error", "min_cosine"})
        self._rows = Rows(limits, baseline.raw_size if self._rows_as_sent else baseline.size)
        decision = baseline.decision
        self._channels = Channels(baseline.spread, meaning, limits, baseline.lead if decision == "top class" else 0)
        named = replace(meaning, names=()) if decision == "neighbour" else meaning
        self._changes = Changes(decision, named, limits, limits.max_changed) if decision else None
        self._limits = limits
        if meaning.box_format:  # Without scores, a box that no client keeps cannot be told from any other.
            self._changes = Changes("detection", named, limits, max(limits.max_changed, 1 - limits.min_agreement))
        # Most of a mask is background with a large lead, and its overlap is decided at the edges.
        self._tie = limits.near_tie * baseline.lead * (_EDGE_LEAD if decision == "mask" else 1)

    def add(self, found: Array, answer: Answer, samples: Array) -> str | None:
        """Returns a difference that no limit covers, if there is one."""
        baseline, expected = self._baseline, answer.values
        finite = np.isfinite(expected)
        is_odd = ~np.isfinite(found) & finite
        if baseline.meaning.has_masked_scores:
            is_masked = expected <= MASKED_BELOW
            if (found[is_masked] > MASKED_BELOW).any():
                return "a score that the reference rules out is in play"
            finite, is_odd = finite | is_masked, is_odd & ~(is_masked & (found < 0))
        if is_odd.any() or not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return "NaN or infinity in other places than the reference"
        if np.isnan(expected).all():
            return "only NaN, in the reference too"
        used = baseline.used(answer)
        if "max_error" not in self._limits.stated and (fault := _lost_norm(baseline.meaning, found, expected, used)):
            return fault
        ours, theirs = baseline.scaled(found, used), baseline.scaled(expected, used)
        if self._rows_as_sent:
            self._rows.add(np.where(used, found, 0).astype(float), np.where(used, expected, 0).astype(float), samples)
        else:
            self._rows.add(ours, theirs, samples)
        self._channels.add(ours, theirs, used, samples)
        if self._changes:
            self._decide(self._changes, ours, theirs, used, samples)
        return None

    @property
    def mean_error(self) -> float:
        channel = self._channels.figure()
        return self._rows.mean_error + (channel.value if channel else 0)

    def figures(self) -> Figures:
        error, cosine = self._rows.figures() or (None, None)
        return Figures(error, cosine, None, self._channels.figure(), self._changes.figure() if self._changes else None)

    def _decide(self, changes: Changes, found: Array, expected: Array, used: Array, samples: Array) -> None:
        baseline = self._baseline
        if box_format := baseline.meaning.box_format:
            overlaps = overlap(corners(found, box_format), corners(expected, box_format), self._limits.rounding)
            count_missed_boxes(changes, overlaps.reshape(len(overlaps), -1), samples)
            return
        if changes.decision == "neighbour" and found.shape[-1] != baseline.gallery.shape[1]:
            return
        ours, theirs = baseline.scores(found, used), baseline.scores(expected, used)
        if changes.decision == "threshold":
            ours, theirs = (_by_channel(side[..., 0], baseline.meaning.axis) for side in (ours, theirs))
            count_crossings(changes, ours > 0, theirs > 0, np.abs(theirs), self._tie, samples)
            return
        if changes.decision == "neighbour":
            is_itself = theirs > 1 - 1e-9
            ours, theirs = np.where(is_itself, -np.inf, ours), np.where(is_itself, -np.inf, theirs)
        count_top_classes(changes, ours, theirs, self._tie, samples)


class ExactBaseline:
    """The same for whole numbers, truth values and text."""

    def __init__(self, meaning: Meaning, answers: Sequence[Answer]) -> None:
        self.meaning = meaning
        scores = [answer.scores for answer in answers if answer.scores is not None]
        self.lead = usual_lead(scores, meaning) if scores else None
        self.is_threshold = scores[0].shape[-1] == 1 if scores else meaning.threshold is not None


class ExactJudge:
    def __init__(self, baseline: ExactBaseline, limits: Limits) -> None:
        self._baseline, self._limits, meaning = baseline, limits, baseline.meaning
        self._equal = self._total = 0
        self._unequal_sample: int | None = None
        self._changes = None
        if meaning.kind in ("classes", "mask", "scores"):
            # Without the scores, a near-tie cannot be told from any other change.
            unknown_ties = 1 - limits.min_agreement if baseline.lead is None else 0
            decision: Decision = "mask" if meaning.kind == "mask" else "top class"
            decision = "threshold" if baseline.is_threshold else decision
            self._changes = Changes(decision, meaning, limits, max(limits.max_changed, unknown_ties))

    def add(self, found: Array, answer: Answer, samples: Array) -> str | None:
        expected = answer.values
        is_equal = comparable(found) == comparable(expected)
        self._equal, self._total = self._equal + int(is_equal.sum()), self._total + expected.size
        if self._unequal_sample is None and not is_equal.all():
            self._unequal_sample = int(samples[np.argwhere(~is_equal)[0][0]])
        if self._changes and expected.dtype.kind not in "OUS":
            self._decide(self._changes, np.nan_to_num(found, nan=-1), answer, samples)
        return None

    @property
    def mean_error(self) -> float:
        return 1 - self._equal / self._total if self._total else 0.0

    def figures(self) -> Figures:
        share, least = 1 - self.mean_error, self._limits.min_agreement
        # Among few values, one near-tie that fell the other way would be too large a share.
        is_one_tie = self._total - self._equal == 1 and self._total >= 8 and least != 1
        # Where near-ties are known, the decisions say more than the share does.
        ties_are_known = (
            self._changes and self._baseline.lead is not None and "min_agreement" not in self._limits.stated
        )
        passed = share >= least or is_one_tie or bool(ties_are_known)
        agreement = Figure(share, least, passed, f"{share:.2%} equal (least {least:.0%})", self._unequal_sample)
        return Figures(agreement=agreement, decisions=self._changes.figure() if self._changes else None)

    def _decide(self, changes: Changes, found: Array, answer: Answer, samples: Array) -> None:
        expected, scores = answer.values, answer.scores
        tie = self._limits.near_tie * (self._baseline.lead or 0)
        if not self._baseline.is_threshold:
            found, expected = found.astype(np.int64), expected.astype(np.int64)
            margins = np.full(expected.shape, np.inf) if scores is None else margins_of(scores, found, expected)
            is_changed = count_choices(changes, found, expected, margins, tie, samples)
            if scores is not None and expected.ndim == 2 and expected.shape[1] > 1:
                count_positions(changes, is_changed, samples)
            return
        margins = np.full(expected.shape, np.inf) if scores is None else np.abs(scores[..., 0])
        is_valid, truth = (found == 0) | (found == 1), expected != 0
        arrays = np.where(is_valid, found != 0, ~truth), truth, np.where(is_valid, margins, np.inf)
        ours, theirs, margins = (_by_channel(array, changes.meaning.axis) for array in arrays)
        count_crossings(changes, ours, theirs, margins, tie, samples)


def _lost_norm(meaning: Meaning, found: Array, expected: Array, used: Array) -> str | None:
    """Clients rely on probabilities that sum to 1 and on vectors of length 1, and no precision loses a tenth of it."""
    if not (meaning.is_softmax or meaning.has_unit_length):
        return None
    order, axis = (1, meaning.axis) if meaning.is_softmax else (2, -1)
    ours, theirs = (np.linalg.norm(np.where(used, a, 0).astype(float), order, axis).sum() for a in (found, expected))
    what = "its probabilities sum to" if meaning.is_softmax else "its vectors have length"
    return f"{what} {ours / theirs:.2f}, not 1" if abs(ours - theirs) > 0.1 * theirs > 0 else None


def _by_channel(array: Array, axis: int | None) -> Array:
    """As [rows, positions, channels]."""
    array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    return array.reshape(len(array), -1, array.shape[-1])


def _unit_vectors(array: Array) -> Array:
    """One for each row; a sequence is pooled by its mean."""
    vectors = array.reshape(len(array), -1, array.shape[-1]).sum(axis=1)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))
