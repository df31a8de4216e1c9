"""Each channel's error against that channel's own spread over the samples, along every axis.

An offset, or a large channel beside it, adds nothing to a channel's spread, and so cannot hide its error.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tritongen.accuracy.answers import Figure, worst_of
from tritongen.accuracy.limits import DEFAULT_BUDGET, Limits
from tritongen.accuracy.meaning import Meaning
from tritongen.data.arrays import Array

ENOUGH_SAMPLES = 8
"""Fewer show no spread, and a channel is then judged by its size."""
_WHOLE = 0
"""Axis 0 holds the rows, so its number is free to stand for the whole output taken as one channel."""
_ONE_VALUE, _ONE_ROW = 12, 3
"""How many times the allowed error one channel of one row may have, and one row over all channels."""


class _Sums:
    """Of the reference's values, for each index along one axis."""

    def __init__(self, size: int) -> None:
        self.count, self.total, self.squares, self.deviations, self.active = np.zeros((5, size))

    def add(self, axis: int, values: Array, deviations: Array, used: Array) -> None:
        self.count += _by_channel(used, axis).sum(axis=0)
        self.total += _by_channel(values, axis).sum(axis=0)
        self.squares += _by_channel(np.square(values), axis).sum(axis=0)
        self.deviations += _by_channel(np.square(deviations), axis).sum(axis=0)
        self.active += _by_channel(values != 0, axis).sum(axis=0)

    def mean_of(self, sums: Array) -> Array:
        return np.asarray(sums / np.maximum(self.count, 1))


class Spread:
    """How the reference's first answers vary. Every check of one model is measured against the same spread."""

    def __init__(self, answers: Sequence[tuple[Array, Array]], shape: Sequence[int], *, is_generated: bool) -> None:
        """Each answer comes with a mask of the values in use. `shape` has -1 where their sizes differ."""
        self.is_generated, self.rows = is_generated, sum(len(values) for values, _ in answers)
        sizes = {_WHOLE: 1} | {axis: size for axis, size in enumerate(shape) if axis and size > 1}
        is_alike = -1 not in shape[1:] and all(used.all() for _, used in answers)
        has_centre = is_alike and self.rows >= ENOUGH_SAMPLES and not is_generated
        self._centre = sum(values.sum(axis=0) for values, _ in answers) / self.rows if has_centre else None
        self._means = {
            axis: sum(_by_channel(values, axis).sum(axis=0) for values, _ in answers)
            / np.maximum(sum(_by_channel(used, axis).sum(axis=0) for _, used in answers), 1)
            for axis in sizes
        }
        self.sums = {axis: _Sums(size) for axis, size in sizes.items()}
        for values, used in answers:
            for axis, sums in self.sums.items():
                sums.add(axis, values, self.deviations(axis, values, used), used)

    def axes_of(self, values: Array) -> list[int]:
        """Those along which this answer has the channels that the first answers had."""
        return [axis for axis, sums in self.sums.items() if not axis or values.shape[axis:][:1] == sums.count.shape]

    def deviations(self, axis: int, values: Array, used: Array) -> Array:
        if isinstance(self._centre, np.ndarray) and self._centre.shape == values.shape[1:]:
            return np.asarray((values - self._centre) * used)
        mean = np.reshape(self._means[axis], [-1 if other == axis else 1 for other in range(values.ndim)])
        return np.asarray((values - mean) * used)


@dataclass
class _Errors:
    reference: _Sums
    squares: Array
    rows: Array
    """How many rows had the channel in use."""
    peaks: Array
    """The highest mean square in any one row."""
    peak_samples: Array
    worst_row: tuple[float, int, int] = (0.0, 0, 0)
    """Its error in units of the scales, its sample, and the channel that adds most to it."""


class Channels:
    def __init__(self, spread: Spread, meaning: Meaning, limits: Limits, lead: float) -> None:
        """`lead` is how far the top class is usually ahead, or 0 where no client takes a top class."""
        self._spread, self._meaning, self._limits, self._lead, self._rows = spread, meaning, limits, lead, 0
        self._errors = {
            axis: _Errors(_Sums(size), np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size, int))
            for axis, size in ((axis, len(sums.count)) for axis, sums in spread.sums.items())
        }
        self.limit = limits.max_channel_error
        if meaning.kind == "regression" and not limits.stated & {"max_channel_error", "max_error"}:
            # The error's variance is the share of R² that the model loses.
            self.limit = min(self.limit, float(np.sqrt(max(limits.max_changed, DEFAULT_BUDGET))))

    def add(self, found: Array, expected: Array, used: Array, samples: Array) -> None:
        self._rows += len(expected)
        squared = np.square(found - expected)
        for axis in self._spread.axes_of(expected):
            errors = self._errors[axis]
            errors.reference.add(axis, expected, self._spread.deviations(axis, expected, used), used)
            sums, counts = _by_channel(squared, axis), _by_channel(used, axis)
            errors.squares += sums.sum(axis=0)
            errors.rows += (counts > 0).sum(axis=0)
            means = sums / np.maximum(counts, 1)
            is_higher = means.max(axis=0) > errors.peaks
            errors.peak_samples[is_higher] = samples[means.argmax(axis=0)][is_higher]
            errors.peaks = np.maximum(errors.peaks, means.max(axis=0))
            scaled = means / np.square(self._scales(axis))
            rows = np.sqrt(scaled.sum(axis=1) / np.maximum((counts > 0).sum(axis=1), 1))
            row = rows.argmax()
            errors.worst_row = max(errors.worst_row, (rows[row], int(samples[row]), int(scaled[row].argmax())))

    def figure(self) -> Figure | None:
        figures = [figure for axis in self._errors for figure in self._figures(axis)]
        # A failure along an axis says more than the same failure in the whole output.
        return worst_of(figure for figure in figures if not figure.passed and figure.channel) or worst_of(figures)

    def _figures(self, axis: int) -> Iterator[Figure]:
        errors = self._errors[axis]
        if not errors.reference.count.any():
            return
        scales = self._scales(axis)
        overall, peaks = np.sqrt(errors.reference.mean_of(errors.squares)) / scales, np.sqrt(errors.peaks) / scales
        # The error of few values is itself uncertain, and the worst of many channels is taken.
        limits = self.limit * (1 + 3 / np.sqrt(np.maximum(errors.rows, 1)))
        limits = limits if len(scales) > 1 or self._rows < ENOUGH_SAMPLES else np.full(1, self.limit)
        index = int((overall / np.maximum(limits, 1e-30)).argmax())
        usual = self._figure(axis, index, overall[index], limits[index], errors.peak_samples[index], "")
        yield usual
        index, (row, sample, channel) = int(peaks.argmax()), errors.worst_row
        most = self._limits.max_channel_error
        lone = self._figure(axis, index, peaks[index], _ONE_VALUE * most, errors.peak_samples[index], " in one sample")
        whole = self._figure(axis, channel, row, _ONE_ROW * most, sample, " in one sample, with the other channels")
        yield from (figure for figure in (lone, whole) if usual.passed and not figure.passed)

    def _figure(self, axis: int, index: int, error: float, limit: float, sample: int, where: str) -> Figure:
        name = f"channel {self._meaning.class_name(index) if axis == self._meaning.axis else index} of axis {axis}"
        text = f"{name if axis else 'it'} is off by {error:.2g} of its spread{where} (limit {limit:.2g})"
        return Figure(error, limit, bool(error <= limit), text, int(sample), (axis, index) if axis else None)

    def _scales(self, axis: int) -> Array:
        """Each channel's spread, raised where the channel is too quiet for that to measure anything."""
        first, now, meaning = self._spread.sums[axis], self._errors[axis].reference, self._meaning
        spread = np.sqrt(np.maximum(first.mean_of(first.deviations), now.mean_of(now.deviations)))
        size = np.sqrt(np.maximum(first.mean_of(first.squares), now.mean_of(now.squares)))
        widest, usual = spread.max(), np.median(spread[spread > 0]) if spread.any() else 0.0
        rounding = self._limits.rounding / (self.limit or 1)  # On a scale of size * rounding, rounding just passes.
        floors = [spread, np.full_like(size, 1e-30)]

        # A steady channel is held to its value. Where all are steady, their spread is all that the output says.
        is_steady = (spread <= 0.01 * size) & (spread <= max(0.1 * widest, 0.5 * usual))
        floors.append(np.where(is_steady | self._limits.is_exact, rounding * size, 0))
        # A channel of next to nothing is held to the others' spread, or to 1 beside channels such as coordinates.
        floors.append(np.where(size < 1e-3 * min(widest, 1), min(usual, 1), 0))
        # So is one that a ReLU mostly silences, and any of the channels that a client weighs against each other.
        shares_units = meaning.kind == "embedding" or (meaning.axis is not None and meaning.threshold is None)
        floors.append(np.where((first.mean_of(first.active) < 0.25) | shares_units, 0.5 * usual, 0))
        # Most classes of a confident classifier stay far below the top, and vary little down there.
        floors.append(np.full_like(size, self._lead / 6))
        if meaning.is_in_log_odds:  # The score of a class that no sample shows hardly moves.
            floors.append(np.full_like(size, 0.5 * min(widest, 1)))

        own_or_usual = np.maximum(size, min(np.median(size), 1))
        if max(self._spread.rows, self._rows) < ENOUGH_SAMPLES:
            floors.append(own_or_usual)
        elif self._spread.is_generated:  # A trained model answers all noise much alike.
            floors.append(8 * rounding * own_or_usual)
        return np.asarray(np.max(floors, axis=0))


def _by_channel(array: Array, axis: int) -> Array:
    """Summed to [rows, channels]."""
    size, before = (array.shape[axis], math.prod(array.shape[1:axis])) if axis else (1, 1)
    # On short axes, einsum is several times as fast as sum.
    return np.asarray(np.einsum("rbca->rc", array.reshape(len(array), before, size, -1), dtype=np.float64))
