"""Inputs whose values set the size of a tensor, and the values that give it the shape which the graph declares."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import onnx

from tritongen.datatypes import FLOATS
from tritongen.graph.constants import Constants, attributes_of
from tritongen.graph.declared import Declared
from tritongen.graph.shape_tensors import SIZE_OPERANDS, deciding_sizes
from tritongen.graph.weights import attribute, traced_back
from tritongen.records.base import Shape
from tritongen.records.interface import Values

_REDUCTIONS = [
    f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
]
_WINDOWS = ("HannWindow", "HammingWindow", "BlackmanWindow")
_OPERANDS = {
    **SIZE_OPERANDS,
    **dict.fromkeys((*_REDUCTIONS, "Squeeze", "Unsqueeze", "CenterCropPad", "Upsample", "AffineGrid"), (1,)),
    **dict.fromkeys(_WINDOWS, (0,)),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Col2Im": (1, 2),
    "MaxUnpool": (2,),
    "DFT": (1, 2),
    "STFT": (1, 3),
    "MelWeightMatrix": (0, 1),
}
"""TensorRT's shape tensors, and the operands that it takes only as constants."""
_KEEP_SHAPE = {"Cast", "Identity", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Softmax", "Clip", "Neg", "Abs", "Exp"}
_BROADCAST = {"Add", "Sub", "Mul", "Div"}


def size_inputs(model: onnx.ModelProto, inputs: Sequence[Declared]) -> list[str]:
    """Return the scalars and lists among the inputs from whose values a size is computed."""
    deciding = deciding_sizes(model, _OPERANDS)
    return [tensor.name for tensor in inputs if tensor.name in deciding and len(tensor.dims or ()) <= 1]


def declared_size_rules(model: onnx.ModelProto, inputs: Sequence[Declared]) -> dict[str, Values]:
    """Return a rule with fixed values for each size input whose node has an output of a known shape."""
    names = size_inputs(model, inputs)
    lists = {tensor.name: tensor for tensor in inputs if tensor.name in names and -1 not in tensor.tensor.shape}
    if not lists:
        return {}
    constants = Constants(model.graph)
    shapes = _known_shapes(model, constants)
    rules: dict[str, Values] = {}
    for node in model.graph.node:
        if node.op_type not in _OPERANDS:
            continue
        sources = [traced_back(name, constants.producers, ("Cast", "Identity"))[0] for name in node.input]
        sent = {position: lists[name] for position, name in enumerate(sources) if name in lists}
        if not sent or node.output[0] not in shapes:
            continue
        counts = {position: max(tensor.tensor.shape, default=1) for position, tensor in sent.items()}
        for position, values in _Solver(node, shapes, constants, counts).operands().items():
            if len(values) == counts.get(position):
                tensor = sent[position]
                kind = "uniform" if tensor.datatype in FLOATS else "integers"
                rule = Values.model_validate({"kind": kind, "categories": [[value] for value in values]})
                rules.setdefault(tensor.name, rule)
    return rules


def _known_shapes(model: onnx.ModelProto, constants: Constants) -> dict[str, Shape]:
    """Return declared and inferred shapes, also carried back through elementwise nodes. -1 is an unknown size."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for value in [*graph.value_info, *graph.input, *graph.output]:
        if value.type.tensor_type.HasField("shape"):
            shapes[value.name] = tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)
    for node in reversed(graph.node):
        computed = [name for name in node.input if constants.value(name) is None]
        keeps_shape = node.op_type in _KEEP_SHAPE or node.op_type in _BROADCAST
        is_map = keeps_shape and len(computed) == 1 and node.output[0] in shapes
        if is_map and -1 in shapes.get(computed[0], (-1,)):
            shapes[computed[0]] = shapes[node.output[0]]
    return shapes


class _Solver:
    """Works one node's operands out from the shapes of its first input and of its output."""

    def __init__(
        self, node: onnx.NodeProto, shapes: Mapping[str, Shape], constants: Constants, counts: Mapping[int, int]
    ) -> None:
        """`counts` has the number of values of each operand that a client sends, by its position."""
        self._node, self._shapes, self._constants, self._counts = node, shapes, constants, counts
        self._before, self._after = shapes.get(node.input[0], ()), shapes[node.output[0]]

    def operands(self) -> Mapping[int, Sequence[float]]:
        """Return each operand's values by its position, as far as the shapes show them."""
        kind, after = self._node.op_type, self._after
        if kind in (*_REDUCTIONS, "Squeeze"):
            keeps_axes = kind != "Squeeze" and bool(attribute(self._node, "keepdims", 1))
            return {1: _dropped_axes(self._before, after, self._counts.get(1, 0), keeps_axes)}
        if kind == "Unsqueeze":
            return {1: _dropped_axes(after, self._before, self._counts.get(1, 0), keeps_axes=False)}
        if max(after, default=-1) < 0:
            return {}
        with suppress(IndexError, KeyError, ValueError):  # The declared shapes do not fit the node.
            return self._from_output() or self._from_change()
        return {}

    def _from_output(self) -> Mapping[int, Sequence[float]]:
        kind, after = self._node.op_type, self._after
        if kind == "Reshape":  # One size can be left to follow from the rest, and 0 copies the input's.
            return {1: [0 if size < 0 and -1 in after[axis + 1 :] else size for axis, size in enumerate(after)]}
        if kind == "Expand":
            return {1: [abs(size) for size in after[-self._counts[1] :]]}
        if kind == "ConstantOfShape" or kind in _WINDOWS:
            return {0: [abs(size) for size in after]}
        if kind in ("TopK", "OneHot"):
            return {1: _known([after[attribute(self._node, "axis", -1)]])}
        if kind == "Split":
            axis = attribute(self._node, "axis", 0)
            return {1: _known([self._shapes[name][axis] for name in self._node.output])}
        if kind == "Range":
            start, step = self._constant(0, [0])[0], self._constant(2, [1])[0]
            if (limit := self._constant(1, [])) and 0 in self._counts:
                start = limit[0] - step * after[0]
            return {0: [start], 1: [start + step * after[0]], 2: [step]}
        if kind == "AffineGrid":
            return {1: _known([after[0], 1, *after[1:-1]])}
        if kind == "MaxUnpool":
            return {2: _known(after)}
        return {}

    def _from_change(self) -> Mapping[int, Sequence[float]]:
        """Solve from how each axis changes. An axis of unknown size is left as it is."""
        kind, pairs = self._node.op_type, list(zip(self._before, self._after, strict=True))
        changes = [(old, new) if min(old, new) > 0 else (1, 1) for old, new in pairs]
        axes = attributes_of(self._node).get("axes", range(len(pairs)))
        if kind == "Tile":
            return {1: [new // old for old, new in changes]}
        if kind in ("Resize", "Upsample", "CenterCropPad"):
            sizes = _known([self._after[axis] for axis in axes])
            scales = [_scale(*changes[axis]) for axis in axes]
            if kind == "CenterCropPad":
                return {1: sizes}
            whole_region = [0] * len(axes) + [1] * len(axes)
            return {1: scales} if len(self._node.input) == 2 else {1: whole_region, 2: scales, 3: sizes}
        if kind == "Pad":
            axes = self._axes_operand(changes, len(pairs))
            return {1: [0] * len(axes) + [changes[axis][1] - changes[axis][0] for axis in axes], 3: axes}
        if kind == "Slice":
            axes = self._axes_operand(changes, max(self._counts.values()))
            ends = [self._after[axis] if self._after[axis] > 0 else 2**31 - 1 for axis in axes]
            return {1: [0] * len(axes), 2: ends, 3: axes, 4: [1] * len(axes)}
        return {}

    def _axes_operand(self, changes: Sequence[tuple[int, int]], default_count: int) -> list[int]:
        """Return the axes of a Pad or a Slice. Where a client sends them, those whose size changes come first."""
        if 3 not in self._counts:
            return [int(axis) for axis in self._constant(3, range(default_count))]
        changed_first = sorted(range(len(changes)), key=lambda axis: changes[axis][0] == changes[axis][1])
        return changed_first[: self._counts[3]]

    def _constant(self, position: int, default: Sequence[float]) -> Sequence[float]:
        value = self._constants.value(self._node.input[position]) if position < len(self._node.input) else None
        return default if value is None else list(value.ravel().tolist())


def _known(sizes: Sequence[int]) -> Sequence[int]:
    return [] if -1 in sizes else sizes


def _scale(old: int, new: int) -> float:
    """Return a Resize's scale. Sizes are rounded down, so an inexact scale aims half a step higher."""
    return new / old if (new * 1024) % old == 0 else (new + 0.5) / old


def _dropped_axes(whole: Shape, reduced: Shape, count: int, keeps_axes: bool) -> Sequence[int]:
    """Return the axes that were reduced. Later ones are preferred, since the first may count the rows of a batch."""
    for axes in combinations(reversed(range(len(whole))), count):
        if keeps_axes:
            left = [1 if axis in axes else size for axis, size in enumerate(whole)]
        else:
            left = [size for axis, size in enumerate(whole) if axis not in axes]
        if len(left) == len(reduced) and all(size in (-1, wanted) for wanted, size in zip(left, reduced, strict=True)):
            return sorted(axes)
    return []
