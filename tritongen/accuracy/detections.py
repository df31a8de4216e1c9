"""Matches a detector's boxes with the reference's by their overlap, whatever their order, and judges them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from tritongen.accuracy.answers import Exchange, Figure
from tritongen.accuracy.boxes import MATCHING_IOU, lost_precision, overlap
from tritongen.accuracy.detection_layout import Layout
from tritongen.accuracy.errors import count_figure, ratio_text
from tritongen.accuracy.estimate import Estimate, Loss
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import log_odds
from tritongen.data.arrays import Array

_USUAL_THRESHOLD = 0.25
_TIE = 1e-3
_FEWEST_FOR_A_MEDIAN = 8
_MOST_BOXES = 4096


class DetectorStats:
    """How the detector chooses its boxes, as far as the reference's first answers show."""

    def __init__(self, layout: Layout, tables: Sequence[Array], threshold: float | None) -> None:
        scores = np.concatenate([_scores(layout, table) for table in tables])
        lowest = float(scores.min()) if scores.size and layout.score is not None else 0.0
        usual = max(lowest, _USUAL_THRESHOLD) if (scores > _USUAL_THRESHOLD).any() else lowest
        self.layout = layout
        self.threshold = usual if threshold is None else threshold
        """The lowest score at which a client keeps a box."""
        self.longest = max(map(len, tables))
        self.is_cut = sum(len(table) == self.longest for table in tables) > 1 and self.longest > 4
        """Does the detector cut its list off at a fixed length?"""
        self.lowest = lowest if threshold is None and len(scores) >= 32 and not self.is_cut else 0.0
        """The detector's own threshold, below which it gives no box."""
        self.simulated = Matches(self)


class Matches:
    """The boxes of the server, or of the simulation, against the reference's."""

    def __init__(self, stats: DetectorStats) -> None:
        self._layout = stats.layout
        self._stats = stats
        self.estimate = Estimate()
        self.worst_image = (0.0, 0)
        """The loss and the sample number of the image that loses most."""
        self.differences: dict[tuple[str, str], Array] = {}
        """By output and part: the latest matched boxes' errors, sizes and samples."""

    def add(self, found: Array, expected: Array, sample: int) -> None:
        """Match one image's boxes with the reference's, and add what the differences cost."""
        layout = self._layout
        overlaps = _overlaps(layout, found, expected)
        found_rows, expected_rows = _match(overlaps)
        is_kept = _scores(layout, expected)[expected_rows] >= self._stats.threshold
        moved = lost_precision(overlaps[found_rows, expected_rows])[is_kept].sum()
        crossed = self._certainty(expected, found)[expected_rows] * (
            is_kept != (_scores(layout, found)[found_rows] >= self._stats.threshold)
        )
        missed = np.delete(np.maximum(self._certainty(expected, found), 0), expected_rows)
        new = np.delete(np.maximum(self._certainty(found, expected), 0) + self._faintness(found), found_rows)
        # As in an F1 score, a box that only one side has costs half.
        lost = moved + (np.abs(crossed).sum() + missed.sum() + new.sum()) / 2
        boxes = int((_scores(layout, expected) >= self._stats.threshold).sum())
        changed = int((np.abs(np.concatenate([crossed, missed, new])) > _TIE).sum())
        self.estimate.add(Loss(np.array([lost]), np.array([boxes]), changed, max(boxes, changed)))
        self.worst_image = max(self.worst_image, (float(lost), sample))
        parts = (self._parts(table[rows[is_kept]]) for table, rows in ((found, found_rows), (expected, expected_rows)))
        for (part, found_part), (_, expected_part) in zip(*parts, strict=True):
            columns = [np.sqrt(np.square(side).mean(axis=1)) for side in (found_part - expected_part, expected_part)]
            earlier = self.differences.get(part, np.zeros((3, 0)))
            columns.append(np.full(len(expected_part), sample))
            self.differences[part] = np.hstack([earlier, columns])[:, -_MOST_BOXES:]

    def _parts(self, table: Array) -> Iterator[tuple[tuple[str, str], Array]]:
        layout = self._layout
        if layout.box is not None:
            yield (layout.name, "coordinates"), table[:, layout.box : layout.box + 4]
        if layout.score is not None:
            yield (layout.name, "scores"), table[:, layout.score, None]
        yield from (((name, "other values"), columns) for name, columns in layout.extras(table).items())

    def _certainty(self, table: Array, other: Array) -> Array:
        """Return from -1 to 1 how surely each box belongs above the threshold, or in a list as full as the other."""
        layout, cut = self._layout, self._stats.threshold
        if layout.score is None:
            return np.ones(len(table))
        if self._stats.is_cut and len(other) >= self._stats.longest:
            cut = max(cut, _scores(layout, other).min())
        return np.asarray(np.tanh((log_odds(_scores(layout, table)) - log_odds(cut)) / 2))

    def _faintness(self, table: Array) -> Array:
        """Return how surely each box is below the detector's own threshold."""
        below = log_odds(self._stats.lowest) - log_odds(_scores(self._layout, table))
        return np.asarray(np.tanh(np.maximum(below, 0) / 2))


class DetectionJudge:
    def __init__(self, stats: DetectorStats, limits: Limits, *, is_first: bool) -> None:
        self.layout = stats.layout
        self._limits = limits
        self.served = Matches(stats)
        self._simulations = [stats.simulated] if is_first else [Matches(stats), stats.simulated]

    def add(self, exchange: Exchange, by_row: bool, *, is_simulated: bool = False) -> str | None:
        """Return a difference that no limit covers, if there is one."""
        layout, matches = self.layout, self._simulations[0] if is_simulated else self.served
        expected = layout.tables(exchange.expected)
        found = None
        with suppress(ValueError):
            found = layout.tables(exchange.found)
        if found is None or len(found) != len(expected):
            shapes = [{name: list(side[name].shape) for name in layout.outputs} for side in exchange[1:3]]
            return "shapes {}, expected {}".format(*shapes)
        if layout.counts_padding(exchange.found) and not layout.counts_padding(exchange.expected):
            return f"'{layout.count}' counts more boxes than there are"
        for image, (found_table, expected_table) in enumerate(zip(found, expected, strict=True)):
            if np.isfinite(expected_table).all() and not np.isfinite(found_table).all():
                return "NaN or infinity in other places than the reference"
            matches.add(found_table, expected_table, exchange.first_sample + image * by_row)
        return None

    def share_of_limit(self, *, simulated: bool) -> float:
        if not simulated:
            has_differences = any(errors.any() for errors, _, _ in self.served.differences.values())
            return float(self.served.estimate.lost > 0 or has_differences)
        return max((figure.share_of_limit for name in self.layout.outputs for figure in self.figures(name)), default=0)

    def figures(self, name: str) -> Iterator[Figure]:
        """Compare the errors of one output with those of the simulation.

        Suppression may rightly keep another of two tied boxes. So the median error counts, except in FP32.
        """
        limits, traits = self._limits, self._limits.traits
        typical, fewest = (np.max, 1) if limits.is_exact else (np.median, _FEWEST_FOR_A_MEDIAN)
        if not limits.compares_with_simulation:
            return
        for part, (errors, sizes, samples) in self.served.differences.items():
            if part[0] == name and len(errors) >= fewest:
                usual_errors = [matches.differences[part][0] for matches in self._simulations if matches.differences]
                usual = [traits.simulation_scale * typical(row) for row in usual_errors if row.size]
                least = max(traits.rounding, limits.least_error) if usual else traits.assumed_error
                ratio = float(typical(errors) / max(np.hypot(max(usual, default=0), least * typical(sizes)), 1e-300))
                limit = limits.factor * (1 + _FEWEST_FOR_A_MEDIAN / len(errors))
                text = f"the {part[1]} of its boxes have {ratio_text(ratio, limit, limits)}"
                yield Figure(ratio, limit, text, int(samples[errors.argmax()]))
        if name == self.layout.name:
            simulated, sample = [matches.estimate for matches in self._simulations], self.served.worst_image[1]
            yield count_figure(self.served.estimate, simulated, limits, "boxes are lost or new", sample)


def _scores(layout: Layout, table: Array) -> Array:
    return np.ones(len(table)) if layout.score is None else table[:, layout.score]


def _overlaps(layout: Layout, first: Array, second: Array) -> Array:
    """Return the intersection over union of each pair, and 0 for a pair of different classes."""
    is_alike = np.ones((len(first), len(second)), bool)
    for key in layout.keys:
        is_alike &= first[:, key, None] == second[None, :, key]
    if layout.box is None:
        return is_alike.astype(np.float64)
    return np.asarray(overlap(layout.boxes(first)[:, None], layout.boxes(second)[None]) * is_alike)


def _match(overlaps: Array) -> tuple[Array, Array]:
    """Match greedily, the best overlap first. Return the rows and the columns of the pairs."""
    rows, columns = np.nonzero(overlaps >= MATCHING_IOU)
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.argsort(-overlaps[rows, columns], kind="stable"):
        if rows[index] not in pairs and columns[index] not in taken:
            pairs[rows[index]] = columns[index]
            taken.add(columns[index])
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)
