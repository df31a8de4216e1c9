"""A model's weights as arrays, mapped from disk where they are external."""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.data.arrays import Array
from tritongen.graph.onnx_file import external_place


def weight_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the graph's initializers and the values of its Constant nodes, by name."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant" and node.attribute and node.output)
    return weights | {node.output[0]: node.attribute[0].t for node in constants if node.attribute[0].name == "value"}


def traced_back(
    name: str, producers: Mapping[str, onnx.NodeProto], through: Container[str]
) -> tuple[str, list[onnx.NodeProto]]:
    """Return the tensor that `name` is made from by the operators in `through`, and their nodes, the last one first."""
    steps: list[onnx.NodeProto] = []
    while name in producers and producers[name].op_type in through and len(steps) < 16:
        steps.append(producers[name])
        name = producers[name].input[0]
    return name, steps


def read_weight(tensor: onnx.TensorProto, folder: Path) -> Array:
    """Return a tensor's values. `folder` holds the external data, which `check_external_files` must have passed."""
    if tensor.data_location != tensor.EXTERNAL:
        return numpy_helper.to_array(tensor)
    location, offset, _ = external_place(tensor, folder)
    dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
    if 0 in shape:
        return np.zeros(shape, dtype)
    return np.memmap(folder / location, dtype, "r", offset, shape or (1,)).reshape(shape)


def attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), default)


def node_name(node: onnx.NodeProto) -> str:
    """Return the node's name, or the one that a conversion would give it. For a message, use `label`."""
    return str(node.name or f"{node.op_type}_{next(iter(node.output), '')}")
