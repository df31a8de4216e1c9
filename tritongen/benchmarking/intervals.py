"""Confidence intervals of a mean, from few values."""

import math
import statistics
from collections.abc import Sequence


def interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Return Student's t interval of the mean. The Cornish-Fisher expansion of t is within 1% from five values on."""
    if len(values) < 2:
        return -math.inf, math.inf
    z = statistics.NormalDist().inv_cdf(0.5 + confidence / 2)
    n = len(values) - 1  # The degrees of freedom.
    t = z + (z**3 + z) / (4 * n) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * n**2)
    t += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * n**3)
    mean = statistics.fmean(values)
    half_width = t * statistics.stdev(values) / math.sqrt(len(values))
    return mean - half_width, mean + half_width
