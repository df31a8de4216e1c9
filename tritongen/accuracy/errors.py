"""Tests whether the server computes this conversion.

The served error is measured in groups of values: the whole output, each row, each channel and each position. In each
group it may be a few times the error that a simulation of the conversion has there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tritongen.accuracy.answers import Figure
from tritongen.accuracy.estimate import Estimate
from tritongen.accuracy.kinds import KINDS
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import WIDE, Meaning
from tritongen.data.arrays import Array

Group = tuple[int, int]
"""An axis, and its number of channels. With one channel, the group holds the worst index along that axis."""
WHOLE: Group = (0, 1)
_SYSTEMATIC_SHARE = 1 / 16
"""Rounding errors are mostly unrelated. At least this share of their variance may still be a common bias or gain."""
_STRAY_DECISIONS = 2
"""So many changed decisions may be near-ties, however few samples there are."""


@dataclass(frozen=True)
class Squares:
    """The mean squared error of each channel of a group: summed over rows, and in the worst row."""

    rows: int
    values_per_row: int
    total: Array
    peak: Array
    peak_sample: Array

    def __add__(self, other: Self) -> "Squares":
        return Squares(
            self.rows + other.rows,
            min(self.values_per_row, other.values_per_row),
            self.total + other.total,
            np.maximum(self.peak, other.peak),
            np.where(other.peak > self.peak, other.peak_sample, self.peak_sample),
        )

    @property
    def mean(self) -> Array:
        return self.total / self.rows


@dataclass(frozen=True)
class Errors:
    """The errors of one output over some requests."""

    groups: dict[Group, Squares] = field(default_factory=dict)
    moments: Array = field(default_factory=lambda: np.zeros(6))
    """For a line through the errors e against the values x: the count, and the sums of x, x², e, ex and e²."""

    @classmethod
    def of(cls, errors: Array, values: Array, used: Array, samples: Array, groups: list[Group]) -> Self:
        """Sum up one request's errors. `errors` and `values` are 0 where they are not in use."""
        squared = np.square(errors)
        squares = {}
        means = {axis: _by_channel(squared, axis) / np.maximum(_by_channel(used, axis), 1) for axis in dict(groups)}
        for axis, channels in groups:
            rows = means[axis] if channels > 1 else means[axis].max(axis=1, keepdims=True)
            size = errors[0].size // means[axis].shape[1]
            squares[axis, channels] = Squares(len(rows), size, rows.sum(0), rows.max(0), samples[rows.argmax(0)])
        sums = [used.sum(), values.sum(), np.vdot(values, values), errors.sum(), np.vdot(errors, values), squared.sum()]
        return cls(squares, np.array(sums))

    def __add__(self, other: Self) -> "Errors":
        shared = {group: self.groups[group] + other.groups[group] for group in self.groups.keys() & other.groups.keys()}
        return Errors(self.groups | other.groups | shared, self.moments + other.moments)

    def with_peaks_of(self, other: Self) -> "Errors":
        groups = {key: replace(squares, peak=other.groups[key].peak) for key, squares in self.groups.items()}
        return Errors(groups, self.moments)

    @property
    def rows(self) -> int:
        return self.groups[WHOLE].rows if self.groups else 0

    @property
    def variance(self) -> float:
        return float(self.moments[5] / max(self.moments[0], 1))

    def line(self) -> tuple[float, float, float]:
        """Return the errors' bias, their gain, and the variance that those two explain."""
        _, mean, square, bias, product, _ = self.moments / max(self.moments[0], 1)
        spread = square - mean**2
        gain = (product - bias * mean) / spread if spread > 1e-9 * square else 0.0
        return float(bias), float(gain), float(bias**2 + gain**2 * spread)


def groups_of(shape: tuple[int, ...], usual_shape: tuple[int, ...], meaning: Meaning) -> list[Group]:
    groups = [WHOLE]
    for axis in range(1, len(shape)):
        if shape[axis] > 1 and (axis != meaning.axis or KINDS[meaning.kind].channels_stand_alone):
            groups.append((axis, 1))
            if usual_shape[axis : axis + 1] == (shape[axis],):
                groups.append((axis, shape[axis]))
    return groups


def error_ratios(
    served: Errors, rounding: Errors, simulations: list[Errors], meaning: Meaning, limits: Limits
) -> Iterator[Figure]:
    """Give the served error as multiples of a right conversion's. The whole output's figure comes first.

    `rounding` is what storing the served answers costs. Of several simulations, the largest error counts.
    """
    simulated_rows = sum(simulation.rows for simulation in simulations)
    # A few simulated rows can have a small error by chance.
    limit = limits.factor * (1 + 4 / simulated_rows**2 if simulated_rows else 1)
    for group, measured in served.groups.items():
        simulated = [simulation.groups[group] for simulation in simulations if group in simulation.groups]
        if simulated_rows and not simulated:
            continue
        usual = _at_least_median(
            np.max([0 * measured.mean, *(errors.mean for errors in simulated)], axis=0) + rounding.groups[group].mean
        )
        peak = _at_least_median(
            np.max([0 * measured.peak, *(errors.peak for errors in simulated)], axis=0) + rounding.groups[group].peak
        )
        # Any few rows may include one as bad as the simulation's worst. The worst of many single values is unsteady.
        in_all_rows = measured.mean / (usual + peak / measured.rows)
        in_one_row = measured.peak / (peak * (2 if measured.values_per_row >= WIDE else 4))
        for squares, where in ((in_all_rows, ""), (in_one_row, "in one sample, ")):
            index = int(squares.argmax())
            ratio, channel = math.sqrt(squares[index]), (group[0], index) if group[1] > 1 else None
            text = f"{where}{_place(group, index, meaning)} has {ratio_text(ratio, limit, limits)}"
            yield Figure(ratio, limit, text, int(measured.peak_sample[index]), channel)
    bias, gain, explained = served.line()
    variance = max([0, *(errors.variance for errors in simulations)]) + rounding.variance
    allowed = max([0, *(errors.line()[2] for errors in simulations)]) + variance * (_SYSTEMATIC_SHARE + 1 / served.rows)
    if simulated_rows and served.rows >= WIDE:
        ratio = math.sqrt(explained / max(allowed + rounding.variance, 1e-300))
        text = f"a bias of {bias:+.2g} and a gain of {1 + gain:.4g} are {ratio_text(ratio, limit, limits)}"
        yield Figure(ratio, limit, text, int(served.groups[WHOLE].peak_sample[0]))


def count_figure(served: Estimate, simulations: Sequence[Estimate], limits: Limits, what: str, sample: int) -> Figure:
    """Compare how many decisions changed with how many the precision explains, where errors have no size."""
    shares = [simulation.changed / simulation.out_of for simulation in simulations if simulation.decisions]
    share = max(shares, default=limits.traits.assumed_error)
    allowed = 0 if limits.is_exact else int((limits.factor * share + limits.budget) * served.out_of + _STRAY_DECISIONS)
    text = f"{served.changed} {what}, and {limits.precision.upper()} explains {allowed} on this model"
    return Figure(served.changed, allowed, text, sample)


def ratio_text(ratio: float, limit: float, limits: Limits) -> str:
    times = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
    if ratio >= 1e6:
        times = "over a million"
    return f"{times} times the error that {limits.precision.upper()} should have on this model (limit {limit:.2g})"


def _at_least_median(squares: Array) -> Array:
    """Raise the errors of many channels to their median, since the simulated rows may have left a channel quiet."""
    typical = np.median(squares[squares > 0]) if len(squares) >= WIDE and squares.any() else 0
    return np.asarray(np.maximum(squares, max(typical, 1e-300)))


def _place(group: Group, index: int, meaning: Meaning) -> str:
    axis, channels = group
    if channels == 1:
        return f"the worst position of axis {axis}" if axis else "it"
    return f"channel {meaning.class_name(index) if axis == meaning.axis else index} of axis {axis}"


def _by_channel(array: Array, axis: int) -> Array:
    """Sum to [rows, channels]. Axis 0 stands for the whole row taken as one channel."""
    size, before = (array.shape[axis], math.prod(array.shape[1:axis])) if axis else (1, 1)
    # On short axes, einsum is several times as fast as sum.
    return np.asarray(np.einsum("rbca->rc", array.reshape(len(array), before, size, -1), dtype=np.float64))
