"""One request with both models' answers, and what a test of them found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float


class Exchange(NamedTuple):
    feed: Feed
    found: Feed
    expected: Feed
    first_sample: int = 0
    """The number of the request's first sample among those of its check, counted from 0."""


@dataclass(frozen=True)
class Figure:
    """A measured difference beside its limit, with the place where it is largest."""

    value: float
    limit: float
    passed: bool
    text: str
    sample: int | None = None
    channel: tuple[int, int] | None = None
    """The axis, and the index along it."""


def worst_of(figures: Iterable[Figure]) -> Figure | None:
    """A failure if there is one, and otherwise the figure nearest to its limit."""
    return max(figures, key=lambda figure: (not figure.passed, figure.value / max(figure.limit, 1e-30)), default=None)


def padding_mask(feed: Feed, output: Array) -> Array | None:
    """True where a position of a [rows, sequence, features] output is in use."""
    masks = (mask for name, mask in feed.items() if "attention_mask" in name.lower() or name.lower() == "input_mask")
    fitting = (mask for mask in masks if output.ndim == 3 and is_float(output) and mask.shape == output.shape[:2])
    return next((mask[..., None] != 0 for mask in fitting), None)


def comparable(array: Array) -> Array:
    """ONNX Runtime gives strings as text, and Triton as bytes."""
    if array.dtype.kind not in "OUS":
        return array
    encoded = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.array(encoded, object).reshape(array.shape)
