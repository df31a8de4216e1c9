"""ONNX makes a Conv's `kernel_shape` optional, but TensorRT needs it unless the weight is a plain constant."""

import onnx

from tritongen.graph.nodes import nodes_of
from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.weights import traced_back, weight_tensors

_KEEP_THE_SHAPE = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity"}


def state_kernel_shapes(model: onnx.ModelProto) -> bool:
    """State `kernel_shape` where the weight comes through Q/DQ or a Cast, and return whether any node lacked it."""
    weights = {name: tensor for graph in graphs_of(model.graph) for name, tensor in weight_tensors(graph).items()}
    nodes = list(nodes_of(model.graph))
    producers = {name: node for node in nodes for name in node.output}
    is_changed = False
    for node in nodes:
        if node.op_type != "Conv":
            continue
        name, steps = traced_back(node.input[1], producers, _KEEP_THE_SHAPE)
        if steps and name in weights and all(attribute.name != "kernel_shape" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", weights[name].dims[2:]))
            is_changed = True
    return is_changed
