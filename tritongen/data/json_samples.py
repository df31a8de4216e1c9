"""JSON samples: keyed by input, as pandas writes a table, or as perf_analyzer and Polygraphy keep their inputs."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.data.columns import Table, table_of_records
from tritongen.data.samples import SEQUENCE_ID
from tritongen.errors import BadInput
from tritongen.files.text import parse_json, read_text
from tritongen.records.interface import Tensor


def read_json_samples(path: Path, inputs: Sequence[Tensor]) -> Table | list[Feed]:
    try:
        content = parse_json(read_text(path, "a JSON sample file"))
        if isinstance(content, list) and not _has_objects(content, depth=2):
            return table_of_records(list(enumerate(content, 1)), inputs[0].name)
        if isinstance(content, dict) and {"columns", "data"} <= content.keys():
            rows = [dict(zip(map(str, content["columns"]), row, strict=True)) for row in content["data"]]
            return table_of_records(list(enumerate(rows, 1)), inputs[0].name)
        items = content.get("data", content.get("lst")) if isinstance(content, dict) else content
        if isinstance(content, dict) and not (isinstance(items, list) and _has_objects(items, depth=1)):
            return _keyed(content, inputs)
        return list(_requests(path, items, inputs))
    except (ValueError, TypeError, KeyError, AttributeError, EOFError, RecursionError) as error:
        remedy = 'Expected {"INPUT": [...]}, or as perf_analyzer has it, {"data": [{"INPUT": [...]}, ...]}.'
        raise BadInput("data-invalid", path, f"It cannot be read as samples: {error}.", remedy) from error


def _has_objects(items: list[Any], depth: int) -> bool:
    """Is there an object in the first item, at that depth or below? The item itself is at depth 1."""
    first = items[0] if items else None
    if isinstance(first, dict):
        return depth <= 1 or any(isinstance(value, dict) for value in first.values())
    return isinstance(first, list) and _has_objects(first, 1)


def _keyed(content: dict[str, Any], inputs: Sequence[Tensor]) -> Table | list[Feed]:
    """Read an object as arrays, as in an .npz file, or else as columns.

    pandas writes a column as an object, keyed by its index.
    """
    if content and all(isinstance(column, dict) for column in content.values()):
        index = dict.fromkeys(key for column in content.values() for key in column)
        content = {name: [column.get(key) for key in index] for name, column in content.items()}
    with suppress(ValueError, KeyError):  # Rows of several lengths, or columns with other names.
        arrays = {name: np.array(value) for name, value in content.items()}
        if all(_has_own_shape(arrays[tensor.name], tensor) for tensor in inputs):
            return [arrays]
    lengths = {name: len(column) if isinstance(column, list) else None for name, column in content.items()}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise ValueError(f"each key needs a list with an item for each sample, and their lengths are {lengths}")
    return Table(content, range(1, len(next(iter(content.values()))) + 1))


def _has_own_shape(array: Array, tensor: Tensor) -> bool:
    """Does the array's shape end in the input's axes? That of a flat row does not."""
    axes = tensor.shape[1:]
    ends = zip(reversed(axes), reversed(array.shape), strict=False)
    return array.dtype != object and array.ndim >= len(axes) and all(wanted in (-1, size) for wanted, size in ends)


def _requests(path: Path, items: Any, inputs: Sequence[Tensor]) -> Iterator[Feed]:
    tensors = {tensor.name: tensor for tensor in inputs}
    for index, entry in enumerate(items):
        # To perf_analyzer, an inner list is the steps of one sequence.
        stream = {SEQUENCE_ID: np.array(f"{path}[{index}]")} if isinstance(entry, list) else {}
        for item in entry if stream else [entry]:
            yield stream | {name: _array(value, tensors.get(name)) for name, value in item.items()}


def _array(value: Any, tensor: Tensor | None) -> Array:
    shape = None
    while isinstance(value, dict) and ("values" in value or "content" in value):
        value, shape = value.get("values", value.get("content")), value.get("shape", shape)
    if isinstance(value, dict) and "array" in value:
        loaded = np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)
        return np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]])
    if isinstance(value, dict) and tensor:
        raw = base64.b64decode(value["b64"])
        shape, array = value.get("shape", shape), np.frombuffer(raw, numpy_type(tensor.datatype))
    else:
        array = np.array(value)
    if tensor is None or (shape is None and array.ndim != 1):
        return array
    # perf_analyzer's lists are flat, and are one sample without the batch axis.
    if shape is None:
        shape = tensor.shape[1:] if tensor.shape[:1] == (-1,) else tensor.shape
    if shape.count(-1) > 1 or (-1 not in shape and math.prod(shape) != array.size):
        raise ValueError(f"input '{tensor.name}' needs the shape {list(shape)}, and has {array.size} values")
    return array.reshape(shape)
