"""A Gaussian process, which estimates the points covariances a few noisy measurements."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from tritongen.data.arrays import Array

Points = Sequence[Sequence[int]]
_LENGTH_SCALE = 1.8
"""The kernel's length scale, in steps along an axis."""
_NOISE_STD, _LEAST_STD = 0.06, 0.2
"""Standard deviations of the values, which are logarithms."""


def fit(known: Points, values: Sequence[float], wanted: Points) -> list[NormalDist]:
    """Return the distribution of the value at each `wanted` point, from the `values` at the `known` points."""
    mean, variance = float(np.mean(values)), max(float(np.std(values)), _LEAST_STD) ** 2

    def matern_kernel(first: Points, second: Points) -> Array:
        steps = np.array(first)[:, None] - np.array(second)[None]
        distance = np.sqrt(3 * (steps**2).sum(-1)) / _LENGTH_SCALE
        return np.asarray(variance * (1 + distance) * np.exp(-distance))

    covariances = matern_kernel(known, wanted)
    weights = np.linalg.solve(matern_kernel(known, known) + _NOISE_STD**2 * np.eye(len(known)), covariances)
    means, variances = mean + (np.array(values) - mean) @ weights, variance - (weights * covariances).sum(0)
    return [
        NormalDist(point_mean, max(point_variance, 1e-9) ** 0.5)
        for point_mean, point_variance in zip(means, variances, strict=True)
    ]


def expected_gain(value: NormalDist, best: float) -> float:
    """Return the expected improvement of a value over the best so far."""
    return (value.mean - best) * (1 - value.cdf(best)) + value.variance * value.pdf(best)
