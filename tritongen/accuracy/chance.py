"""Tests whether a classifier's score on labelled samples is any better than guessing."""

from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Array
from tritongen.records.base import Status

_ENOUGH_SAMPLES = 30
_STANDARD_ERRORS = 2.5


class Guess(NamedTuple):
    """The verdict on a classifier that scores no better than guessing."""

    status: Status
    chance: float
    shift: int | None
    """The number to add to each label so that the labels fit the model's classes."""


def guess_of(predicted: Array, truth: Array) -> Guess | None:
    """Return the verdict on a score near chance, or None if the predictions clearly follow the labels.

    Chance is what the same predictions score in random order.
    """
    count, accuracy = len(truth), float((predicted == truth).mean())
    classes, frequencies = np.unique(truth, return_counts=True)
    chance = float(sum((predicted == label).mean() * n / count for label, n in zip(classes, frequencies, strict=True)))
    noise = _STANDARD_ERRORS * np.sqrt(chance * (1 - chance) / count)
    # Samples of one class, nearly all of them classified rightly, are no guess.
    if accuracy > chance + noise or accuracy >= (0.9 if count >= _ENOUGH_SAMPLES and len(classes) > 1 else 0.5):
        return None
    width = int(max(predicted.max(), truth.max())) + 1
    fits = {shift: float((predicted == (truth + shift) % width).mean()) for shift in (-1, 1, -2, 2)}
    best = max(fits, key=lambda shift: fits[shift])
    shift = best if fits[best] > max(0.5, 2 * accuracy) else None
    return Guess("failed" if count >= _ENOUGH_SAMPLES or (shift and count >= 8) else "inconclusive", chance, shift)
