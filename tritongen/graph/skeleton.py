"""An ONNX model without its weights, read in a time and memory that do not depend on their size."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from tritongen.graph.onnx_file import load_model

_LARGE = 4096
"""Smaller tensors are kept: they hold the shapes and axes that inference needs."""
# The field numbers that lead from ModelProto to tensors: graph, then initializer, or node, attribute and t.
_PATHS: dict[int, Any] = {7: {5: {}, 1: {5: {5: {}}}}}
_TENSOR_DATA = {4, 5, 6, 7, 9, 10, 11}


def load_skeleton(path: Path) -> onnx.ModelProto:
    if 16 * _LARGE < path.stat().st_size < 2**31:
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                model = onnx.ModelProto.FromString(_stripped(content, 0, len(content), _PATHS))
            if model.graph.output and model.opset_import:
                return model
        except (DecodeError, IndexError, ValueError):
            pass
    return load_model(path)  # For a damaged file, this raises the error that explains it.


def has_data(tensor: onnx.TensorProto) -> bool:
    return any(field.number in _TENSOR_DATA for field, _ in tensor.ListFields())


def _stripped(content: mmap.mmap, start: int, end: int, paths: dict[int, Any]) -> bytes:
    parts = []
    for number, first, body, last in _fields(content, start, end):
        if last - body <= _LARGE or (paths and number not in paths) or (not paths and number not in _TENSOR_DATA):
            parts.append(content[first:last])
        elif paths:
            inner = _stripped(content, body, last, paths[number])
            parts += [_encoded(number << 3 | 2), _encoded(len(inner)), inner]
    return b"".join(parts)


def _fields(content: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number, its start, the start of its value, and its end."""
    while position < end:
        key, body = _varint(content, position)
        if key & 7 == 2:
            length, body = _varint(content, body)
            last = body + length
        else:
            last = _varint(content, body)[1] if key & 7 == 0 else body + (8 if key & 7 == 1 else 4)
        if last > end:
            raise ValueError("truncated")
        yield key >> 3, position, body, last
        position = last


def _varint(content: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = content[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("not a varint")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
