"""The NumPy side of Triton's types, and joining samples into batches."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tritongen.datatypes import DATATYPES

Array: TypeAlias = npt.NDArray[Any]
Feed: TypeAlias = dict[str, Array]
"""One array for each input, or each output, in the shape that the model sees."""


def numpy_type(datatype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if datatype == "BF16" else DATATYPES[datatype].numpy)


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16


def join(rows: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]} if len(rows) > 1 else rows[0]


def take(feed: Feed, start: int, stop: int) -> Feed:
    return {name: array[start:stop] for name, array in feed.items()}


def shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items()}


def is_identical(first: Feed, second: Feed) -> bool:
    """Do they hold the same values, bit for bit?"""
    if shapes_of(first) != shapes_of(second):
        return False
    return all(to_bytes(array) == to_bytes(second[name]) for name, array in first.items())


def to_bytes(array: Array) -> bytes:
    """Serialize an array as Triton's protocol and warm-up files do: each string follows its 4-byte length."""
    if array.dtype != object:
        return array.tobytes()
    encoded = (item if isinstance(item, bytes) else str(item).encode() for item in array.flat)
    return b"".join(len(item).to_bytes(4, "little") + item for item in encoded)
