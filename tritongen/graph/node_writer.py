"""Writes ONNX nodes as nested calls, so that a computation reads as its formula."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Operand = str | float | Sequence[float] | np.generic
"""A tensor's name, or a constant: FP32 for floats, and INT64 for whole numbers."""


class NodeWriter:
    """Collects nodes. It uses only those forms of the operators that are the same in every opset from 11 on."""

    LEAST_OPSET = 11

    def __init__(self, prefix: str, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix, self._numbers = prefix, numbers or count()

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, outputs: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        names = [self.fresh(operator) for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, names[0], **attributes))
        return names

    def fresh(self, what: str) -> str:
        return f"{self._prefix}/{what}_{next(self._numbers)}"

    def for_body(self) -> "NodeWriter":
        """Return a writer for the body of a Loop, whose names must differ from those around it."""
        return NodeWriter(self._prefix, self._numbers)

    def part(self, tensor: str, start: int, end: int, axis: int = -1) -> str:
        return self("Slice", tensor, [start], [end], [axis])

    def size(self, tensor: str, axis: int) -> str:
        """Return the size of an axis, as a list of one number."""
        return self("Gather", self("Shape", tensor), [axis])

    def at_most(self, size: str, limit: int) -> str:
        """Return the lesser of the two. Min takes whole numbers only from opset 12."""
        return self("Where", self("Less", size, limit), size, limit)

    def _constant(self, value: Operand) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self("Constant", value=numpy_helper.from_array(array))
