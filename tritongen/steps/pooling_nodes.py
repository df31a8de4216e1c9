"""Pooling and normalising as ONNX nodes, in operators that every TensorRT has."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tritongen.errors import BadInput
from tritongen.graph.nodes import rename_inside
from tritongen.graph.onnx_file import graphs_of, opset_of
from tritongen.records.steps import Folding

_AXES_ARE_AN_INPUT = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceMean": 18}
"""The first opset in which each operator takes its axes as an input."""
_LEAST_OPSET = 11
# FP16 holds both of these.
_BELOW_ANY_STATE, _LEAST_NORM = 1e4, 1e-7


class _Nodes:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._opset = model.graph, opset_of(model)

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"/pooling/{op_type}_{len(self._graph.node)}"
        if "axes" in attributes and self._opset >= _AXES_ARE_AN_INPUT[op_type]:
            inputs = (*inputs, self.constant(attributes.pop("axes"), np.int64))
        self._graph.node.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(self, value: object, dtype: Any = np.float32) -> str:
        name = f"/pooling/constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name


def append_pooling(model: onnx.ModelProto, folding: Folding) -> None:
    """Add the pooling nodes. Their output, in FP32, takes the place of the one that it is made from."""
    if opset_of(model) < _LEAST_OPSET:
        message = f"Pooling is added to a graph of opset {_LEAST_OPSET} or later, and this has {opset_of(model)}."
        raise BadInput("opset-too-old", folding.input, message, "Export the model again with a later opset.")
    output = next(value for value in model.graph.output if value.name == folding.input)
    _rename(model.graph, folding.output, f"/pooling/{folding.output}")
    nodes, tensor, result = _Nodes(model), output.type.tensor_type, output.name
    if tensor.elem_type != TensorProto.FLOAT:
        result = nodes.add("Cast", result, to=TensorProto.FLOAT)
    if folding.pooling:
        result = _pooled(nodes, result, folding)
        del tensor.shape.dim[1]
    if folding.normalize:
        squares = nodes.add("ReduceSum", nodes.add("Mul", result, result), axes=[len(tensor.shape.dim) - 1], keepdims=1)
        nodes.add("Div", result, nodes.add("Max", nodes.add("Sqrt", squares), nodes.constant(_LEAST_NORM)))
    model.graph.node[-1].output[0] = output.name = folding.output
    tensor.elem_type = TensorProto.FLOAT


def _pooled(nodes: _Nodes, states: str, folding: Folding) -> str:
    if folding.pooling == "cls" or (folding.pooling == "last" and not folding.mask):
        return nodes.add("Gather", states, nodes.constant(0 if folding.pooling == "cls" else -1, np.int64), axis=1)
    if not folding.mask:
        return nodes.add("ReduceMean" if folding.pooling == "mean" else "ReduceMax", states, axes=[1], keepdims=0)
    mask = nodes.add("Cast", folding.mask, to=TensorProto.FLOAT)
    if folding.pooling == "max":
        mask = nodes.add("Unsqueeze", mask, axes=[2])
        penalty = nodes.add("Mul", nodes.add("Sub", mask, nodes.constant(1)), nodes.constant(_BELOW_ANY_STATE))
        return nodes.add("ReduceMax", nodes.add("Add", nodes.add("Mul", states, mask), penalty), axes=[1], keepdims=0)
    if folding.pooling == "mean":  # Dividing first keeps the sum within FP16's range.
        count = nodes.add("ReduceSum", mask, axes=[1], keepdims=1)
        weights = nodes.add("Div", mask, nodes.add("Max", count, nodes.constant(1)))
    else:  # Counted from the end, the last token is the first.
        counts = nodes.add("CumSum", mask, nodes.constant(1, np.int64), reverse=1)
        is_first = nodes.add("Cast", nodes.add("Less", counts, nodes.constant(1.5)), to=TensorProto.FLOAT)
        weights = nodes.add("Mul", is_first, mask)
    return nodes.add(
        "ReduceSum", nodes.add("Mul", states, nodes.add("Unsqueeze", weights, axes=[2])), axes=[1], keepdims=0
    )


def _rename(top: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a tensor, to free its name for the new output."""
    rename_inside(top, {old: new})
    values: list[Any] = [*top.output, *(weight for graph in graphs_of(top) for weight in graph.initializer)]
    for value in values:
        if value.name == old:
            value.name = new
