"""Traces a tensor's values back to the columns of the inputs that they were copied from.

Each column gets a number, and the nodes that only move values are run on those numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from tritongen.data.arrays import Array
from tritongen.graph.constants import Constants
from tritongen.graph.declared import Declared

_KEEP_PLACES = {"Cast", "CastLike", "Identity", "Imputer"}
_MOVE_VALUES = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Gather", "Slice", "Split", "Concat", "ArrayFeatureExtractor"),
}
_MAKE_WORDS = {"StringNormalizer", "Tokenizer", "StringSplit"}
_MOST_VALUES = 1 << 16


class Column(NamedTuple):
    input: str
    position: int
    """The column's index on the last axis."""


@dataclass(frozen=True)
class Origin:
    numbers: Array
    """The number of the column that each value comes from."""
    is_in_place: bool = True
    """False once a node could not be run. The numbers then say only which columns are among the values."""
    is_split_into_words: bool = False


def column_count(tensor: Declared) -> int:
    """Return the size of the last axis. One that is dynamic counts as one column."""
    last = tensor.dims[-1] if tensor.dims else 1
    return last if isinstance(last, int) else 1


class ColumnTracer:
    def __init__(self, model: onnx.ModelProto, constants: Constants, inputs: Sequence[Declared]) -> None:
        self._constants = constants
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._columns: list[Column] = []
        self._origins: dict[str, Origin | None] = {}
        for tensor in inputs:
            shape = [abs(size) for size in tensor.tensor.shape]  # A dynamic axis gets the size 1.
            if math.prod(shape) <= _MOST_VALUES:
                numbers = len(self._columns) + np.arange(column_count(tensor))
                self._columns += [Column(tensor.name, position) for position in range(len(numbers))]
                self._origins[tensor.name] = Origin(np.resize(numbers, shape))

    def columns(self, origin: Origin) -> list[Column]:
        return [self._columns[number] for number in np.unique(origin.numbers)]

    def origin(self, name: str) -> Origin | None:
        """Return None if no input's values reach the tensor unchanged."""
        if name not in self._origins:
            self._origins[name] = None  # Bodies that reuse a name could otherwise send the search round in a circle.
            node = self._constants.producers.get(name)
            self._origins[name] = None if node is None else self._through(node, name)
        return self._origins[name]

    def _through(self, node: onnx.NodeProto, output: str) -> Origin | None:
        if node.op_type in _KEEP_PLACES:
            return self.origin(node.input[0])
        if node.op_type == "Where":
            return self.origin(node.input[2]) or self.origin(node.input[1])
        if node.op_type not in _MOVE_VALUES | _MAKE_WORDS:
            return None
        operands = node.input if node.op_type == "Concat" else node.input[:1]
        origins = {name: origin for name in operands if (origin := self.origin(name))}
        if not origins:
            return None
        if node.op_type in _MOVE_VALUES and all(origin.is_in_place for origin in origins.values()):
            moved = self._run(node, output, {name: origin.numbers for name, origin in origins.items()})
            if moved is not None:
                return Origin(moved)
        numbers = np.concatenate([np.unique(origin.numbers) for origin in origins.values()])
        is_split = node.op_type in _MAKE_WORDS or any(origin.is_split_into_words for origin in origins.values())
        return Origin(numbers, is_in_place=False, is_split_into_words=is_split)

    def _run(self, node: onnx.NodeProto, output: str, numbers: dict[str, Array]) -> Array | None:
        from onnx.reference import ReferenceEvaluator

        others = {name: self._constants.value(name) for name in node.input if name and name not in numbers}
        if (others and node.op_type == "Concat") or any(value is None for value in others.values()):
            return None
        try:
            moved = ReferenceEvaluator(node, opsets=self._opsets).run([output], numbers | others)
        except Exception:  # It raises whatever NumPy does, such as for a size that a single row does not have.
            return None
        return np.asarray(next(iter(moved)))
