"""Graphs that compute as some GPU kernels do, and as tritongen's own simulation does not. They stand in for plans."""

import numpy as np
from onnx import TensorProto as T
from onnx import helper

from tritongen.graph.nodes import replace_nodes
from tritongen.graph.weights import attribute

TERMS_PER_STEP = 16
"""A tensor core adds this many products exactly, and then rounds the running sum."""


def sum_in_half(graph):
    """Rewrites an `EditableGraph` so that each layer with weights keeps its running sum in FP16."""
    nodes = []

    def add(kind, inputs, like=None, **attributes):
        node = helper.make_node(kind, inputs, [graph.fresh(f"step{len(nodes)}")], **attributes)
        node.attribute.extend(like.attribute if like else ())
        nodes.append(node)
        return node.output[0]

    def constant(array):
        return graph.put(graph.fresh(f"part{len(nodes)}"), np.ascontiguousarray(array))

    for node in graph.graph.node:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in graph.weights
        if not is_layer or attribute(node, "group", 1) > 1:
            nodes.append(node)
            continue
        weight, is_conv, total = graph.array(node.input[1]), node.op_type == "Conv", None
        if not is_conv and not attribute(node, "transB", 0):
            weight = weight.T
        step = max(1, round(TERMS_PER_STEP / np.prod(weight.shape[2:])))
        for first in range(0, weight.shape[1], step):
            bounds = [constant(np.int64([n])) for n in (first, first + step, 1 if is_conv else -1)]
            part, own = add("Slice", [node.input[0], *bounds]), weight[:, first : first + step]
            product = add("Conv", [part, constant(own)], node) if is_conv else add("MatMul", [part, constant(own.T)])
            total = add("Add", [total, product]) if total else product
            total = add("Cast", [add("Cast", [total], to=T.FLOAT16)], to=T.FLOAT)
        if len(node.input) > 2:
            total = add("Add", [total, constant(graph.array(node.input[2]).reshape(-1, *[1] * (weight.ndim - 2)))])
        nodes.append(helper.make_node("Identity", [total], node.output))
    replace_nodes(graph.graph, nodes)
    return graph
