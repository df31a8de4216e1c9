"""A detector's boxes, matched with the reference's by their overlap, whatever their order."""

from collections.abc import Iterator, Sequence

import numpy as np

from tritongen.accuracy.answers import Figure
from tritongen.accuracy.boxes import MATCHING_IOU, overlap
from tritongen.accuracy.decisions import Changes
from tritongen.accuracy.detection_layout import Layout
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import Meaning
from tritongen.data.arrays import Array

USUAL_THRESHOLD = 0.25
_DRIFT = 3
"""Matched boxes may differ, in overlap and in score, by this many times the budget on average.

A mean loss of overlap of 0.03 costs about one point of COCO mAP.
"""
_FAINT_BY_CHANCE = 8
"""So many new boxes may score below all of the reference's.

The reference's own threshold is unknown, and may be far below its lowest score. But if both models have the same one,
each further such box is half as likely.
"""
_ODDS = Meaning("scores", "", probabilities=np.array(True))


class Habits:
    """What the reference's first answers show about how the detector chooses its boxes."""

    def __init__(self, layout: Layout, tables: Sequence[Array], threshold: float | None) -> None:
        scores = np.concatenate([_scores(layout, table) for table in tables])
        lowest = float(scores.min()) if scores.size and layout.score is not None else 0.0
        self.threshold = max(lowest, USUAL_THRESHOLD) if (scores > USUAL_THRESHOLD).any() else lowest
        self.threshold = self.threshold if threshold is None else threshold
        self.lowest = lowest if scores.size and threshold is None else 0.0
        """The lowest score that it gave; 0 where the spec says that clients drop low scores themselves."""
        self.longest = max(map(len, tables))
        self.is_cut = sum(len(table) == self.longest for table in tables) > 1 and self.longest > 4
        """Does it keep only so many boxes?"""
        overlaps = [np.triu(_overlaps(layout, table, table, 0), 1).max(initial=0) for table in tables[:64]]
        self.suppression = max(overlaps) if 0.2 < max(overlaps) < 0.9 else np.inf
        """The highest overlap of two boxes that it keeps, which is just below its limit for suppression."""


class Detections:
    def __init__(self, layout: Layout, habits: Habits, meaning: Meaning, limits: Limits) -> None:
        self._layout, self._habits, self._limits = layout, habits, limits
        # Without scores, a box at the threshold cannot be told from any other.
        budget = max(limits.max_changed, 1 - limits.min_agreement) if layout.score is None else limits.max_changed
        self.changes = Changes("detection", meaning, limits, budget)
        self._tie = 6 * limits.near_tie
        """In log-odds."""
        self._drifts: list[Array] = []
        self._worst_image = (0.0, 0, 0)
        self._lowest, self._listed = habits.lowest, 0
        self._faint: dict[float, int] = {}
        """The scores of new boxes below the reference's lowest, each with its sample. A repeated box counts once."""

    def add(self, found: Array, expected: Array, sample: int) -> tuple[Array, Array]:
        """Takes one image's tables, and returns their rows that match."""
        layout = self._layout
        overlaps = _overlaps(layout, found, expected, self._limits.rounding)
        ours, theirs = _match(overlaps)
        scores = _scores(layout, found), _scores(layout, expected)
        counts = np.maximum(scores[0][ours], scores[1][theirs]) >= self._habits.threshold
        drifts = [1 - overlaps[ours, theirs], np.abs(scores[0][ours] - scores[1][theirs]), np.full(len(ours), sample)]
        self._drifts.append(np.stack(drifts)[:, counts])
        self.changes.total += int(counts.sum())
        self.changes.taken_by_class.update(self._class_of(row) for row in expected[theirs][counts])
        self._lowest, self._listed = scores[1].min(initial=self._lowest), self._listed + len(expected)
        new = np.delete(scores[0], ours)
        self._faint |= dict.fromkeys(new[new < self._lowest].round(3).tolist(), sample)
        before = self.changes.changed
        self._count_unmatched("lost", expected, found, theirs, overlaps.T, sample)
        self._count_unmatched("new", found, expected, ours, overlaps, sample)
        if (changed := self.changes.changed - before) > 2 * self._limits.stray_decisions + 1:
            self._worst_image = max(self._worst_image, (changed / (changed + counts.sum()), changed, sample))
        return found[ours][counts], expected[theirs][counts]

    @property
    def mean_error(self) -> float:
        drifts = np.concatenate(self._drifts, axis=1)[:2]
        return float(drifts.sum() + self.changes.changed) / max(self.changes.total, 1)

    def drift_figures(self) -> Iterator[Figure]:
        drifts = np.concatenate([np.zeros((3, 0)), *self._drifts], axis=1)
        count = drifts.shape[1]
        limit = min(_DRIFT * self._limits.max_changed, 0.4 * self._limits.max_channel_error) * (1 + 8 / max(count, 1))
        for values, what in zip(drifts[:2] if count else (), ("overlap", "score"), strict=False):
            text = f"matched boxes differ in {what} by {values.mean():.2g} on average (limit {limit:.2g})"
            yield Figure(values.mean(), limit, bool(values.mean() <= limit), text, int(drifts[2, values.argmax()]))
        share, changed, sample = self._worst_image
        if share > (limit := max(0.75, self.changes.budget)):
            yield Figure(share, limit, False, f"{changed} detections of one image are lost or new", sample)
        yield from self._faint_figures()

    def _faint_figures(self) -> Iterator[Figure]:
        """Too low a score threshold loses no box, and adds only ones that are each excused as near the threshold."""
        cut = float(_ODDS.on_scale(np.array(self._lowest))) - self._tie
        faint = [score for score in self._faint if _ODDS.on_scale(np.array(score)) < cut]
        if len(faint) > (limit := _FAINT_BY_CHANCE + self.changes.budget * self._listed):
            text = (
                f"{len(faint)} new detections score as low as {min(faint):.2f}, "
                f"though the reference gives none below {self._lowest:.2f}"
            )
            yield Figure(len(faint), limit, False, text, self._faint[min(faint)])

    def _count_unmatched(
        self, way: str, own: Array, other: Array, matched: Array, overlaps: Array, sample: int
    ) -> None:
        layout, habits = self._layout, self._habits
        odds, other_odds = (_ODDS.on_scale(_scores(layout, table)) for table in (own, other))
        cut = float(_ODDS.on_scale(np.array(habits.threshold)))
        if habits.is_cut and len(other) >= habits.longest and layout.score is not None:
            cut = max(cut, other_odds.min())
        for index in np.setdiff1d(np.arange(len(own)), matched):
            is_at_cut = odds[index] <= cut + self._tie
            # Suppression can tip either way at its limit, and between two neighbours whose scores are tied.
            is_at_limit = np.abs(overlaps[index] - habits.suppression) <= max(self._limits.near_tie, 0.01)
            is_tied = (overlaps[index] >= habits.suppression) & (np.abs(other_odds - odds[index]) <= self._tie)
            if is_at_cut or (not self._limits.is_exact and (is_at_limit | is_tied).any()):
                continue
            key = self._class_of(own[index])
            self.changes.total += 1
            self.changes.changed += 1
            self.changes.taken_by_class[key] += 1
            self.changes.changed_by_class[key] += 1
            score = f" with score {own[index, layout.score]:.2f}" if layout.score is not None else ""
            self.changes.note(
                [key], odds[index], sample, f"one of class {self.changes.meaning.class_name(key)}{score} is {way}"
            )

    def _class_of(self, row: Array) -> int:
        keys = self._layout.keys
        return int(np.nan_to_num(row[keys[min(1, len(keys) - 1)]])) if keys and self._layout.box is not None else 0


def _scores(layout: Layout, table: Array) -> Array:
    return np.ones(len(table)) if layout.score is None else table[:, layout.score]


def _overlaps(layout: Layout, first: Array, second: Array, rounding: float) -> Array:
    """The intersection over union of each pair, and 0 for a pair of different classes."""
    is_alike = np.ones((len(first), len(second)), bool)
    for key in layout.keys:
        is_alike &= first[:, key, None] == second[None, :, key]
    if layout.box is None:
        return is_alike.astype(np.float64)
    return np.asarray(overlap(layout.boxes(first)[:, None], layout.boxes(second)[None], rounding) * is_alike)


def _match(overlaps: Array) -> tuple[Array, Array]:
    """Greedily, the best overlap first. It returns the rows and the columns of the pairs."""
    rows, columns = np.nonzero(overlaps >= MATCHING_IOU)
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.argsort(-overlaps[rows, columns], kind="stable"):
        if rows[index] not in pairs and columns[index] not in taken:
            pairs[rows[index]] = columns[index]
            taken.add(columns[index])
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)
