"""Each row against the reference's, so that one wrong sample cannot hide among right ones."""

import numpy as np

from tritongen.accuracy.answers import Figure
from tritongen.accuracy.limits import Limits
from tritongen.data.arrays import Array

_NARROW = 16
"""A row with fewer values than this often lies near zero by chance."""


class Rows:
    """Keeps five numbers for each row."""

    def __init__(self, limits: Limits, usual_size: float) -> None:
        """`usual_size` is the typical root mean square of a row's values in the reference."""
        self._limits, self._usual_size = limits, usual_size
        self._columns: list[Array] = []

    def add(self, found: Array, expected: Array, samples: Array) -> None:
        found, expected = found.reshape(len(found), -1), expected.reshape(len(expected), -1)
        width = expected.shape[1]
        norms = [np.linalg.norm(matrix, axis=1) for matrix in (found - expected, found, expected)]
        # Near zero any error is huge, so a small row is judged on the scale of a usual one.
        floor = np.full(len(found), self._usual_size * np.sqrt(width) * (1 if width < _NARROW else 0.1) + 1e-12)
        self._columns.append(np.stack([*norms, np.einsum("ij,ij->i", found, expected), floor, samples]))

    @property
    def mean_error(self) -> float:
        return float(self._errors_and_cosines()[0].mean()) if self._columns else 0.0

    def figures(self) -> tuple[Figure, Figure] | None:
        """The highest relative L2 error, and the lowest cosine."""
        if not self._columns:
            return None
        errors, cosines, samples = self._errors_and_cosines()
        error, cosine, most, least = errors.max(), cosines.min(), self._limits.max_error, self._limits.min_cosine
        return (
            Figure(error, most, error <= most, f"error {error:.2g} (limit {most:.2g})", int(samples[errors.argmax()])),
            Figure(
                cosine,
                least,
                cosine >= least - 1e-12,
                f"cosine {cosine:.6f} (least {least:.6g})",
                int(samples[cosines.argmin()]),
            ),
        )

    def _errors_and_cosines(self) -> tuple[Array, Array, Array]:
        distance, found, expected, product, floor, samples = np.concatenate(self._columns, axis=1)
        cosines = np.where(expected >= floor, product / np.maximum(found * expected, 1e-300), 1)
        return distance / np.maximum(expected, floor), np.minimum(cosines, 1), samples


def usual_size(arrays: list[Array]) -> float:
    sizes = np.concatenate([np.sqrt(np.square(array).reshape(len(array), -1).mean(axis=1)) for array in arrays])
    # A sparse output, such as one value after a ReLU, is 0 in most rows.
    used = sizes[sizes > 1e-6 * sizes.max()]
    return float(np.median(used)) if used.size else 0.0
