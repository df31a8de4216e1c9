"""What the graph says about its inputs beyond their shapes: table sizes, categories, masks, channel counts.

These are only the first things tried. Running the model decides.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from tritongen.data.arrays import numpy_type
from tritongen.datatypes import FLOATS
from tritongen.graph.categories import with_categories
from tritongen.graph.declared import Declared
from tritongen.graph.nodes import nodes_of
from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.size_values import declared_size_rules
from tritongen.graph.weights import attribute, traced_back, weight_tensors
from tritongen.records.interface import Values

_KEEP_VALUES = {
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Split", "Expand", "Tile", "Pad", "Gather"),
}
_KEEP_SHAPE = {"Cast", "Identity", "Add", "Sub", "Mul", "Div", "Relu", "QuantizeLinear", "DequantizeLinear"}
_KEEP_SIZES = {"Cast", "Identity", "Squeeze", "Unsqueeze", "Transpose", "Trilu", "Sin", "Cos"}
_POSITION_TABLES = {"RotaryEmbedding": (1, 2), "GroupQueryAttention": (7,), "EmbedLayerNormalization": (3,)}
"""For each fused operator, the inputs that may have a row for each position."""


class Hints:
    def __init__(
        self, model: onnx.ModelProto, stated: Mapping[str, Values] | None = None, *, may_redeclare: bool = False
    ) -> None:
        """`stated` holds the rules that the user gave, which are the only ones tried for those inputs.

        With `may_redeclare`, inputs that are sizes need not give the outputs their declared shapes.
        """
        self._model, self._stated, self._may_redeclare = model, stated or {}, may_redeclare
        self._producers: dict[str, onnx.NodeProto] = {}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._constants: dict[str, onnx.TensorProto] = {}
        for graph in graphs_of(model.graph):
            self._constants |= weight_tensors(graph)
            for node in graph.node:
                self._producers |= dict.fromkeys(node.output, node)
                for position, name in enumerate(node.input):
                    self._readers[name].append((node, position))
                if node.op_type in _KEEP_SHAPE and len(node.input) in (1, 3) and node.input[0] in self._constants:
                    self._constants[node.output[0]] = self._constants[node.input[0]]
        self._outputs = {value.name for value in model.graph.output}

    def is_unused(self, name: str) -> bool:
        return not self._readers[name] and name not in self._outputs

    def weight_sizes(self) -> list[int]:
        return sorted({int(size) for tensor in self._constants.values() for size in tensor.dims})

    def weight_count(self) -> int:
        return sum(math.prod(tensor.dims) for tensor in self._model.graph.initializer)

    def is_time_major(self, name: str) -> bool:
        """Does a recurrent layer read this input as [time, batch, features]?"""
        return any(
            node.op_type in ("LSTM", "GRU", "RNN") and position == 0 and not attribute(node, "layout", 0)
            for node, position in self._readers[name]
        )

    def position_tables(self) -> list[int]:
        """Return the lengths of the constants that are cut or indexed by a position. They may limit a length."""
        lengths: set[int] = set()
        for name, readers in self._readers.items():
            table = self._constants.get(traced_back(name, self._producers, _KEEP_SIZES)[0])
            if table is None:
                continue
            for node, position in readers:
                is_indexed = position == 0 and node.op_type in ("Slice", "Gather")
                if position in _POSITION_TABLES.get(node.op_type, ()):
                    lengths.update(table.dims[:1])
                elif is_indexed and self._counts_positions(node.input[1:]):
                    lengths.update(table.dims)
        return sorted(length for length in lengths if length > 1)

    def total_stride(self) -> int:
        """Return the most by which its convolutions and poolings together can shorten an axis."""
        nodes = nodes_of(self._model.graph)
        strides = (field.ints for node in nodes for field in node.attribute if field.name == "strides")
        return math.prod(max(stride, default=1) for stride in strides)

    def _counts_positions(self, names: Sequence[str]) -> bool:
        """Are the values of one of these tensors computed from a size, or by counting?"""
        pending, seen = list(names), set()
        while pending:
            name = pending.pop()
            if name in seen or name not in self._producers:
                continue
            seen.add(name)
            node = self._producers[name]
            if node.op_type in ("Shape", "Size", "CumSum"):
                return True
            only_moves_values = node.op_type in _KEEP_VALUES and node.input[0] not in self._constants
            pending += node.input[:1] if only_moves_values else node.input
        return False

    def value_rules(self, inputs: Sequence[Declared]) -> list[dict[str, Values]]:
        """Return rules for all inputs, from the most varied values to the most cautious, with the hinted ones first."""
        choices = {tensor.name: self._rules_to_try(tensor) for tensor in inputs}
        steps = range(max(map(len, choices.values())))
        plain = [{name: rules[min(step, len(rules) - 1)] for name, rules in choices.items()} for step in steps]
        open_inputs = [tensor for tensor in inputs if tensor.name not in self._stated]
        sizes = declared_size_rules(self._model, open_inputs)
        coded = [tensor for tensor in open_inputs if self._may_have_categories(tensor, plain[0][tensor.name])]
        categories = with_categories(self._model, coded, plain[0])
        shown = [rule | categories | sizes for rule in plain]
        ordered = [rule | categories for rule in plain] + shown if self._may_redeclare else shown
        rules: list[dict[str, Values]] = []
        for rule in ordered + plain:
            if rule not in rules:
                rules.append(rule)
        return rules

    def _may_have_categories(self, tensor: Declared, rule: Values) -> bool:
        """Masks, lengths, switches and single values are as they are for a reason of their own."""
        is_settled = rule.kind in ("mask", "lengths") or rule.low == rule.high
        return tensor.datatype != "BOOL" and not is_settled

    def axis_sizes(self, tensor: Declared) -> dict[int, int]:
        """Return the axes whose size a weight dictates, such as the channels that a convolution reads."""
        sizes: dict[int, int] = {}
        pending, seen = [(tensor.name, list(range(len(tensor.dims or ()))))], set()
        while pending:
            name, axes = pending.pop()
            if name in seen or len(axes) < 2:
                continue
            seen.add(name)
            for node, position in self._readers[name]:
                weight = self._constants.get(node.input[1]) if position == 0 and len(node.input) > 1 else None
                dims = list(weight.dims) if weight else []
                if node.op_type == "Conv" and len(dims) > 2:
                    sizes[axes[1]] = dims[1] * attribute(node, "group", 1)
                elif node.op_type == "MatMul" and len(dims) == 2:
                    sizes[axes[-1]] = dims[0]
                elif node.op_type == "Gemm" and len(dims) == 2 and not attribute(node, "transA", 0):
                    sizes[axes[1]] = dims[attribute(node, "transB", 0)]
                elif node.op_type == "Transpose":
                    order = next((list(a.ints) for a in node.attribute), range(len(axes))[::-1])
                    if sorted(order) == list(range(len(axes))):
                        pending.append((node.output[0], [axes[axis] for axis in order]))
                elif node.op_type in _KEEP_SHAPE:
                    pending.append((node.output[0], axes))
        return sizes

    def _rules_to_try(self, tensor: Declared) -> list[Values]:
        if tensor.name in self._stated:
            return [self._stated[tensor.name]]
        if tensor.datatype == "BYTES":
            return [Values(kind="text")]
        ones, zeros = Values(kind="integers", low=1, high=1), Values(kind="integers", low=0, high=0)
        bits = Values(kind="integers", low=0, high=1)
        if tables := list(self._index_limits(tensor.name)):
            low = max(0, *(low for low, _ in tables))
            high = min(_largest(tensor.datatype), *(high for _, high in tables))
            return [Values(kind="integers", low=low, high=max(low, high))] * 3 + [bits, ones, zeros]
        if "mask" in tensor.name.lower():
            # PyTorch's padding masks are true where a position is to be ignored.
            if re.search(r"pad", tensor.name.lower()):
                return [Values(kind="mask", low=1, high=0), Values(kind="mask"), zeros]
            return [Values(kind="mask"), Values(kind="mask"), ones]
        if tensor.datatype in FLOATS:
            positive = Values(kind="uniform", low=0.05, high=0.95)
            # A speed, a scale or a temperature is near 1; near 0 it can make an output of any length.
            is_setting = tensor.dims in ((), (1,), (2,), (3,))
            first = Values(kind="uniform", low=0.75, high=1.25) if is_setting else Values(kind="normal")
            return [first, positive, Values(kind="uniform", low=1, high=2), positive]
        if "use_cache" in tensor.name.lower():
            return [ones, ones, zeros]
        if tensor.name.lower() in ("sr", "sample_rate", "sampling_rate"):
            return [Values(kind="integers", low=rate, high=rate) for rate in (16000, 16000, 16000, 8000, 1)]
        if tensor.datatype == "BOOL":
            return [bits, bits, bits, ones, zeros] if tensor.dims and tensor.dims != (1,) else [zeros, ones]
        if re.search(r"(^|[\W_])len(gth)?s?($|[\W_])", tensor.name.lower()):
            return [Values(kind="lengths")] * 3 + [ones]
        if tensor.datatype in ("UINT8", "INT8"):
            first = Values(kind="integers", low=0, high=_largest(tensor.datatype))
        else:
            first = Values(kind="integers", low=1, high=9)
        return [first, first, Values(kind="integers", low=1, high=2), bits, ones, zeros]

    def _index_limits(self, start: str) -> Iterator[tuple[int, int]]:
        """Return the lowest and highest value for each table that `start` indexes, through reshapes and offsets."""
        pending, seen = [(start, 0, 0)], set()
        while pending:
            name, least, most = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            for node, position in self._readers[name]:
                if (rows := self._table_rows(node, position)) is not None:
                    yield -least, rows - 1 - most
                elif node.op_type in ("Add", "Sub") and (position == 0 or node.op_type == "Add"):
                    if (shift := self._small_constant(node.input[1 - position])) is not None:
                        shift = shift if node.op_type == "Add" else [-value for value in shift]
                        pending.append((node.output[0], least + min(shift), most + max(shift)))
                elif (
                    (position == 0 and node.op_type in _KEEP_VALUES)
                    or (position > 0 and node.op_type == "Where")
                    or node.op_type == "Concat"
                ):
                    pending += [(output, least, most) for output in node.output]

    def _table_rows(self, node: onnx.NodeProto, position: int) -> int | None:
        if node.op_type == "OneHot" and position == 0:
            return next(iter(self._small_constant(node.input[1]) or ()), None)
        if node.op_type in ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized") and position == 1:
            table, axis = self._constants.get(node.input[0]), attribute(node, "axis", 0)
        elif node.op_type == "EmbedLayerNormalization" and position < 2:
            table, axis = self._constants.get(node.input[2 + 2 * position]), 0
        else:
            return None
        return int(table.dims[axis]) if table and -len(table.dims) <= axis < len(table.dims) else None

    def _small_constant(self, name: str) -> list[int] | None:
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == tensor.EXTERNAL or not 0 < np.prod(tensor.dims) <= 4096:
            return None
        values = onnx.numpy_helper.to_array(tensor)
        return [int(value) for value in values.flat] if values.dtype.kind in "iu" else None


def _largest(datatype: str) -> int:
    """Return the largest whole number that the type holds exactly."""
    dtype = numpy_type(datatype)
    exact = {"BOOL": 1, "BF16": 256, "FP16": 2048, "FP32": 2**24, "FP64": 2**31}
    return exact.get(datatype) or int(np.iinfo(dtype).max)
