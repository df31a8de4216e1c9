"""ONNX makes a Conv's `kernel_shape` optional, but TensorRT needs it unless the weight is a plain constant."""

import onnx

from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.weights import weight_tensors

_KEEP_THE_SHAPE = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity"}


def state_kernel_shapes(model: onnx.ModelProto) -> bool:
    """For weights that come through Q/DQ or a Cast. Returns whether any node lacked it."""
    graphs, is_changed = list(graphs_of(model.graph)), False
    weights = {name: tensor for graph in graphs for name, tensor in weight_tensors(graph).items()}
    passed_on: dict[str, onnx.TensorProto] = {}
    for node in (node for graph in graphs for node in graph.node):
        if node.op_type in _KEEP_THE_SHAPE and (weight := weights.get(node.input[0], passed_on.get(node.input[0]))):
            passed_on[node.output[0]] = weight
        is_stated = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type == "Conv" and node.input[1] in passed_on and not is_stated:
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", passed_on[node.input[1]].dims[2:]))
            is_changed = True
    return is_changed
