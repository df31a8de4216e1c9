"""What an output means to a client, and the scale on which its differences are measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritongen.data.arrays import Array
from tritongen.records.checks import BoxFormat, Kind

MASKED_BELOW = -5000.0
"""Models rule a score out by adding -10000 or less to it."""
FAINT = 1e-3
"""A probability nearer than this to 0 or 1 is lost to rounding, so log-odds level off there."""
LARGEST_LOGIT = 50
WIDE = 16
"""From this number on, channels are assumed to share one unit."""


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    reason: str
    """Why the output is taken for this kind."""
    axis: int | None = None
    """The axis of the channels, with the rows on axis 0."""
    threshold: float | None = None
    """Set where a client compares each score with a threshold, instead of taking the highest."""
    is_softmax: bool = False
    probabilities: Array | None = None
    """True for the channels that hold probabilities. It broadcasts against the output."""
    box_format: BoxFormat | None = None
    """Set where each position holds a box of its own."""
    has_masked_scores: bool = False
    mask: str | None = None
    """The input that is 0 where a position is padding."""
    group_size: int = 10
    """How many consecutive samples compete in a ranking."""
    names: Sequence[str] = ()
    """The names of the classes."""

    def on_scale(self, array: Array, faint: float = FAINT) -> Array:
        """Turn probabilities into log-odds, in which rounding moves likely and unlikely classes alike."""
        if self.probabilities is None:
            return array
        return np.where(self.probabilities, log_odds(array, faint), array)

    def class_name(self, index: int) -> str:
        return f"{index} ({self.names[index]})" if 0 <= index < len(self.names) else str(index)


def log_odds(probabilities: Array | float, faint: float = FAINT) -> Array:
    """Return the log-odds. Any part outside 0 to 1 is added as it is, so that a wrong value there still shows."""
    inside = np.clip(probabilities, 0, 1)
    return np.asarray(np.log((inside + faint) / (1 - inside + 10 * FAINT)) + (probabilities - inside))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
