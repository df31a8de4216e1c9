"""Weights pruned 2:4: at most two of every four are not zero, along the axis that is summed over."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tritongen.data.arrays import Array
from tritongen.graph.weights import attribute, node_name, read_weight, traced_back, weight_tensors

_SEEN_THROUGH = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Transpose"}
_PACKED_TYPES = range(21, 30)


@dataclass(frozen=True)
class WeightedLayer:
    name: str
    op_type: str
    pruned: bool
    inputs: int
    outputs: int
    """The numbers of input and output channels."""
    quantized: bool
    output: str


def weighted_layers(model: onnx.ModelProto, folder: Path) -> Iterator[WeightedLayer]:
    weights = weight_tensors(model.graph)
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or len(node.input) < 2:
            continue
        name, steps = traced_back(node.input[1], producers, _SEEN_THROUGH)
        if name not in weights or len(weights[name].dims) < 2 or weights[name].data_type in _PACKED_TYPES:
            continue
        array = read_weight(weights[name], folder)
        for step in reversed(steps):
            if step.op_type == "Transpose":
                array = array.transpose(next((list(attribute.ints) for attribute in step.attribute), None))
        if node.op_type == "Conv" or attribute(node, "transB", 0):
            summed, produced = 1, 0
        else:
            summed, produced = -2, -1
        quantized = any(step.op_type == "DequantizeLinear" for step in steps)
        channels = array.shape[summed], array.shape[produced]
        yield WeightedLayer(
            node_name(node), node.op_type, is_pruned(array, summed), *channels, quantized, node.output[0]
        )


def is_pruned(array: Array, axis: int) -> bool:
    if array.shape[axis] % 4 or not array.size:
        return False
    moved = np.moveaxis(array, axis, -1)
    # A slice at a time, since a dense weight shows itself in the first.
    for start in range(0, len(moved), 64):
        if ((moved[start : start + 64] != 0).reshape(-1, 4).sum(axis=1) > 2).any():
            return False
    return bool(np.any(array != 0))
