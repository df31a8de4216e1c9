"""A model's weights as arrays, mapped from disk where they are external."""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.data.arrays import Array


def weight_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant" and node.attribute and node.output)
    return found | {node.output[0]: node.attribute[0].t for node in constants if node.attribute[0].name == "value"}


def traced_back(
    name: str, producers: Mapping[str, onnx.NodeProto], through: Container[str]
) -> tuple[str, list[onnx.NodeProto]]:
    """The tensor that `name` is made from by the operators in `through`, and their nodes, the last one first."""
    steps: list[onnx.NodeProto] = []
    while name in producers and producers[name].op_type in through and len(steps) < 16:
        steps.append(producers[name])
        name = producers[name].input[0]
    return name, steps


def read_weight(tensor: onnx.TensorProto, folder: Path) -> Array:
    """`folder` holds the external data, whose paths must have been checked."""
    if tensor.data_location != tensor.EXTERNAL:
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
    if 0 in shape:
        return np.zeros(shape, dtype)
    return np.memmap(folder / entries["location"], dtype, "r", int(entries.get("offset", 0)), shape or (1,)).reshape(
        shape
    )


def attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), default)


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type}_{next(iter(node.output), '')}")


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node '{node_name(node)}'"
