"""What a few noisy measurements suggest about the points between them: a Gaussian process."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from tritongen.data.arrays import Array

Points = Sequence[Sequence[int]]
_REACH = 1.8
"""The kernel's length scale, in steps along an axis."""
_NOISE, _LEAST_SPREAD = 0.06, 0.2
"""Standard deviations of the values, which are logarithms."""


def fit(known: Points, values: Sequence[float], wanted: Points) -> list[NormalDist]:
    mean, variance = float(np.mean(values)), max(float(np.std(values)), _LEAST_SPREAD) ** 2

    def alike(first: Points, second: Points) -> Array:
        steps = np.array(first)[:, None] - np.array(second)[None]
        distance = np.sqrt(3 * (steps**2).sum(-1)) / _REACH
        return np.asarray(variance * (1 + distance) * np.exp(-distance))

    between = alike(known, wanted)
    weights = np.linalg.solve(alike(known, known) + _NOISE**2 * np.eye(len(known)), between)
    means, variances = mean + (np.array(values) - mean) @ weights, variance - (weights * between).sum(0)
    return [NormalDist(m, max(v, 1e-9) ** 0.5) for m, v in zip(means, variances, strict=True)]


def expected_gain(value: NormalDist, best: float) -> float:
    return (value.mean - best) * (1 - value.cdf(best)) + value.variance * value.pdf(best)
