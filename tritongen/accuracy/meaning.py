"""What an output means to a client, and the scale on which its differences are measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritongen.data.arrays import Array
from tritongen.records.checks import BoxFormat, Kind

MASKED_BELOW = -5000.0
"""Models rule a score out by adding -10000 or less to it."""
_FAINT = 0.01
"""A probability below this share of an even chance decides nothing, and half precision cannot hold it well."""


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    reason: str
    """Why the output is taken for this kind."""
    axis: int | None = None
    """The axis of the classes or scores, with the rows on axis 0."""
    threshold: float | None = None
    """Set where a client compares each score with a threshold, instead of taking the highest."""
    is_softmax: bool = False
    has_unit_length: bool = False
    box_format: BoxFormat | None = None
    """Set where each position holds a box of its own, as each query of DETR does."""
    probabilities: Array | None = None
    """True for the channels that hold probabilities. It broadcasts against the output."""
    has_masked_scores: bool = False
    names: Sequence[str] = ()
    """Of the classes."""

    def on_scale(self, array: Array) -> Array:
        """Probabilities become log-odds, in which rounding moves likely and unlikely classes alike."""
        if self.is_softmax and self.axis is not None:
            odds = np.log1p(np.maximum(array, 0) * array.shape[self.axis] / _FAINT)
            return np.asarray(odds + np.minimum(array, 0))
        if self.probabilities is None:
            return array
        # What lies outside the range is kept, so that a wrong value there still shows.
        inside = np.clip(array, 0, 1)
        odds = np.log((inside + _FAINT) / (1 - inside + _FAINT)) + (array - inside)
        return np.where(self.probabilities, odds, array)

    @property
    def is_in_log_odds(self) -> bool:
        return self.is_softmax or self.probabilities is not None

    def class_name(self, index: int) -> str:
        return f"{index} ({self.names[index]})" if 0 <= index < len(self.names) else str(index)
