"""The JSON input files of perf_analyzer (`--input-data`) and of Polygraphy (`--save-inputs`)."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.data.samples import SEQUENCE_ID
from tritongen.errors import BadInput
from tritongen.files.text import parse_json, read_text
from tritongen.records.interface import Tensor


def read_json_samples(path: Path, inputs: Sequence[Tensor]) -> Iterator[Feed]:
    tensors = {tensor.name: tensor for tensor in inputs}
    try:
        content = parse_json(read_text(path, "a JSON sample file"))
        items: Any = content.get("data", content.get("lst")) if isinstance(content, dict) else content
        for index, entry in enumerate(items):
            # To perf_analyzer, an inner list is the steps of one sequence.
            stream = {SEQUENCE_ID: np.array(f"{path}[{index}]")} if isinstance(entry, list) else {}
            for item in entry if stream else [entry]:
                yield stream | {name: _array(value, tensors.get(name)) for name, value in item.items()}
    except (ValueError, TypeError, KeyError, AttributeError, EOFError, RecursionError) as error:
        message = f"It is not in perf_analyzer's or Polygraphy's format: {error}."
        raise BadInput("data-invalid", path, message, 'Expected {"data": [{"INPUT": [...]}, ...]}.') from error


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
