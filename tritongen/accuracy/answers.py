"""The types that the judges share: a request with its answers, and a measured difference with its limit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float
from tritongen.verdict.rule import at_most

Simulate = Callable[[], Feed | None]
"""Gives a right conversion's answer to a request, or None if there is none. It is called only when needed."""


class Exchange(NamedTuple):
    """One request, with the outputs under test (`found`) and the reference's (`expected`)."""

    feed: Feed
    found: Feed
    expected: Feed
    simulate: Simulate | None = None
    first_sample: int = 0
    """The number of the request's first sample among those of its check, counted from 0."""


@dataclass(frozen=True)
class Answer:
    """The reference's value for one output, with its rows on axis 0."""

    values: Array
    in_use: Array | None = None
    """False at the positions that a padding mask hides. Nobody reads them, and they are unstable."""
    scores: Array | None = None
    """Where the graph itself takes the decision: the scores that it takes it from, with their classes last."""


@dataclass(frozen=True)
class Figure:
    """A measured difference beside its limit, with the place where it is largest."""

    value: float
    limit: float
    text: str
    sample: int | None = None
    channel: tuple[int, int] | None = None
    """The axis, and the index along it."""

    @property
    def passed(self) -> bool:
        return at_most((self.value, self.value), self.limit) == "passed"

    @property
    def share_of_limit(self) -> float:
        return self.value / max(self.limit, 1e-30)


def simulated_together(simulate_all: Callable[[], Sequence[Feed | None]], count: int) -> list[Simulate]:
    """Return a `Simulate` for each of `count` requests. The first that is called runs `simulate_all`, once."""
    answers = cache(simulate_all)
    return [partial(lambda index: answers()[index], index) for index in range(count)]


def worst_of(figures: Iterable[Figure | None]) -> Figure | None:
    return max(filter(None, figures), key=lambda figure: figure.share_of_limit, default=None)


def find_padding_mask(feeds: Sequence[Feed], outputs: Sequence[Array]) -> str | None:
    """Return the input that marks the positions in use of a [rows, sequence, features] output.

    Each of its rows is one run of ones at either end. Token types look alike, but have fewer ones.
    """
    ones = {}
    for name in feeds[0]:
        masks = [feed[name] for feed in feeds]
        fits = all(out.ndim == 3 and mask.shape == out.shape[:2] for mask, out in zip(masks, outputs, strict=True))
        if fits and all(map(_is_padding_mask, masks)):
            ones[name] = sum(float(mask.sum()) for mask in masks)
    return max(ones, key=ones.__getitem__, default=None)


def _is_padding_mask(array: Array) -> bool:
    if array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        return False
    return bool(array.any(axis=1).all() and (np.diff(array != 0, axis=1).sum(axis=1) <= 1).all())


def comparable(array: Array) -> Array:
    """Return the array with its strings as bytes. ONNX Runtime gives strings as text, and Triton as bytes."""
    if array.dtype.kind not in "OUS":
        return array
    encoded = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.array(encoded, object).reshape(array.shape)


def origin_key(output: str) -> str:
    """Return the key under which `shifted` keeps an output of `origin`.

    Errors of texts cannot be added up, so both sides are kept: here and at `moved_key`.
    """
    return f"{output} (origin)"


def moved_key(output: str) -> str:
    return f"{output} (moved)"


def shifted(answer: Feed, origin: Feed, moved: Feed) -> Feed:
    """Return `answer` with the error that `moved` has against `origin`."""
    result = dict(answer)
    for name in answer.keys() & origin.keys() & moved.keys():
        if is_float(answer[name]) and answer[name].size == origin[name].size == moved[name].size:
            error = moved[name].astype(np.float64).ravel() - origin[name].ravel()
            result[name] = answer[name] + np.nan_to_num(error).reshape(answer[name].shape)
        elif answer[name].shape == origin[name].shape == moved[name].shape:
            is_kept = comparable(moved[name]) == comparable(origin[name])
            result[name] = np.where(is_kept, answer[name], moved[name])
        else:
            result[name] = moved[name]
    if any(array.dtype.kind in "OUS" for array in answer.values()):
        result |= {origin_key(name): array for name, array in origin.items()}
        result |= {moved_key(name): array for name, array in moved.items()}
    return result
