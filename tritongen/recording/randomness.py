"""Compares the answers of a random model by their distribution.

Each request is answered twice on either side. If both sides draw from one distribution, an old answer is on average as
far from a new one as from the other old one. The excess is the energy distance of Székely and Rizzo.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from tritongen.accuracy.answers import comparable
from tritongen.data.arrays import Array, is_float

_LEAST_REQUESTS = 12
_LEAST_STANDARD_ERRORS = 5
"""This is high, so that an unchanged model is hardly ever blamed, even in a repository with hundreds of outputs."""


@dataclass
class EnergyDistance:
    count: int = 0
    total: float = 0
    squares: float = 0

    def add(self, old: tuple[Array, Array], new: tuple[Array, Array]) -> None:
        across = sum(_distance(*pair) for pair in product(old, new)) / 4
        within = (_distance(*old) + _distance(*new)) / 2
        # As a share, so that requests of every size and scale count alike.
        excess = (across - within) / (2 * across + within) if across else 0
        self.count += 1
        self.total += excess
        self.squares += excess**2

    @property
    def is_surely_positive(self) -> bool:
        if self.count < _LEAST_REQUESTS:
            return False
        mean = self.total / self.count
        variance = max(self.squares - self.count * mean**2, 0) / (self.count - 1)
        return mean > _LEAST_STANDARD_ERRORS * math.sqrt(variance / self.count)


def _distance(first: Array, second: Array) -> float:
    if first.shape != second.shape:
        return 1
    if not first.size:
        return 0
    if is_float(first):
        return float(np.nan_to_num(np.abs(first.astype(np.float64) - second), posinf=1).mean())
    return float((comparable(first) != comparable(second)).mean())
