"""What the benchmark needs to know about a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

ROWS = 8
"""The batch size of the requests that are scored."""


@dataclass(frozen=True)
class Task:
    name: str
    model: Path
    """One FP32 ONNX file."""
    samples: dict[str, np.ndarray]
    """Input name to about 1,000 distinct samples, on axis 0. They hold no labels, since the judge gets them."""
    calibration: dict[str, np.ndarray]
    """Other samples, in the same form."""
    score: Callable[[list], float]
    """From the outputs to a share, where higher is better. It gets one entry for each output of the graph, in order:
    an array with the samples on axis 0, or, without `batches`, a list of each request's array."""
    batches: bool = True
    """Does the model take several samples in a request?"""
    shapes: dict[str, str] = field(default_factory=dict)
    """The spec's `shapes`, for inputs that have a dynamic axis besides the batch."""
    faults_a_precision: int | None = None
    """For a slow model: so many kinds of fault at each precision, at one level, and fewer right conversions."""
    favoured: tuple[str, ...] = ()
    """The kinds of fault that a slow model gets first."""

    @property
    def is_slow(self):
        return self.faults_a_precision is not None

    @property
    def is_large(self):
        """Is the model so large that its replies are cheaper to keep than its graphs?"""
        return self.model.stat().st_size > 5e6

    def requests(self, samples=None):
        """Cuts the samples, or other ones, into requests."""
        samples, rows = samples or self.samples, ROWS if self.batches else 1
        starts = range(0, len(next(iter(samples.values()))), rows)
        return [{name: array[start : start + rows] for name, array in samples.items()} for start in starts]

    def score_of(self, replies):
        """Scores the replies to `requests()`."""
        columns = [[reply[name] for reply in replies] for name in replies[0]]
        return self.score([np.concatenate(column) for column in columns] if self.batches else columns)
