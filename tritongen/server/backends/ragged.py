"""What tells a model where each request lies in a ragged batch, and what cuts its answer apart again."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def _item_shapes(shapes: list[Any]) -> Any:
    return np.repeat([shape[1:] for shape in shapes], [shape[0] for shape in shapes], axis=0)


_KINDS: dict[str, Any] = {
    "BATCH_ELEMENT_COUNT": lambda counts, shapes: counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda counts, shapes: np.cumsum(counts),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda counts, shapes: np.cumsum([0, *counts]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda counts, shapes: np.zeros(max(counts)),
    "BATCH_ITEM_SHAPE": lambda counts, shapes: _item_shapes(shapes),
    "BATCH_ITEM_SHAPE_FLATTEN": lambda counts, shapes: _item_shapes(shapes).ravel(),
}


def batch_input(entry: dict[str, Any], shapes: list[Any]) -> Any:
    """Compute a `batch_input` from the shape of its source in each request.

    Elements are counted by request, and item shapes by row.
    """
    values = _KINDS[entry.get("kind", "BATCH_ELEMENT_COUNT")]([math.prod(shape) for shape in shapes], shapes)
    return np.array(values, np.float32 if entry["data_type"] == "TYPE_FP32" else np.int32)


def scatter(name: str, array: Any, dims: list[int], shapes: list[Any]) -> list[Any]:
    """Return each request's part of a `batch_output`, in which a -1 has the size of the same axis of the source."""
    wanted = [[shape[axis] if size == -1 else size for axis, size in enumerate(dims)] for shape in shapes]
    ends = np.cumsum([math.prod(shape) for shape in wanted])
    if array.size < ends[-1]:
        raise ValueError(f"failed to scatter the output tensor '{name}': it has {array.size} of {ends[-1]} elements")
    return [part.reshape(shape) for part, shape in zip(np.split(array.ravel(), ends), wanted)]
