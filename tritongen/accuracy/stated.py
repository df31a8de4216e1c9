"""The plain measures of an output's error, and the limits that a user may state for them under `tolerance`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tritongen.accuracy.answers import Figure
from tritongen.accuracy.meaning import WIDE
from tritongen.data.arrays import Array
from tritongen.records.checks import Tolerance


@dataclass
class PlainErrors:
    usual_size: float
    """The typical root mean square of a row's values in the reference."""
    error: tuple[float, int] = (0.0, 0)
    """The highest relative L2 error of a row, and its sample."""
    cosine: tuple[float, int] = (1.0, 0)
    error_sum: float = 0
    rows: int = 0
    channel_sums: Array = field(default_factory=lambda: np.zeros(1))
    """The sum over the rows of each channel's mean squared error, in units of the channel's variance."""

    def add(self, found: Array, expected: Array, samples: Array) -> None:
        found, expected = found.reshape(len(found), -1), expected.reshape(len(expected), -1)
        distance, found_norm, expected_norm = (
            np.linalg.norm(matrix, axis=1) for matrix in (found - expected, found, expected)
        )
        # Near zero any error is huge, so a small row is judged on the scale of a usual one.
        width = expected.shape[1]
        floor = self.usual_size * np.sqrt(width) * (1 if width < WIDE else 0.1) + 1e-12
        errors = distance / np.maximum(expected_norm, floor)
        cosines = np.where(
            expected_norm >= floor, np.einsum("ij,ij->i", found, expected) / (found_norm * expected_norm + 1e-300), 1
        )
        self.error = max(self.error, (float(errors.max()), int(samples[errors.argmax()])))
        self.cosine = min(self.cosine, (float(cosines.min()), int(samples[cosines.argmin()])))
        self.error_sum += float(errors.sum())
        self.rows += len(errors)

    @property
    def channel_errors(self) -> Array:
        return np.asarray(np.sqrt(self.channel_sums / max(self.rows, 1)))

    def figures(self, stated: Tolerance, axis: int | None) -> Iterator[Figure]:
        (error, sample), (cosine, cosine_sample) = self.error, self.cosine
        if stated.max_error is not None:
            yield Figure(error, stated.max_error, f"error {error:.2g} (limit {stated.max_error:.2g})", sample)
        if (least := stated.min_cosine) is not None:
            yield Figure(1 - cosine, 1 - least, f"cosine {cosine:.6f} (least {least:.6g})", cosine_sample)
        if (most := stated.max_channel_error) is not None:
            index, off = int(self.channel_errors.argmax()), float(self.channel_errors.max())
            text = f"channel {index} is off by {off:.2g} of its spread (limit {most:.2g})"
            yield Figure(off, most, text, sample, (axis, index) if axis else None)


def usual_size(arrays: list[Array]) -> float:
    sizes = np.concatenate([np.sqrt(np.square(array).reshape(len(array), -1).mean(axis=1)) for array in arrays])
    # A sparse output, such as one value after a ReLU, is 0 in most rows.
    used = sizes[sizes > 1e-6 * sizes.max()]
    return float(np.median(used)) if used.size else 0.0
