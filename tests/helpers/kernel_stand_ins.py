"""Graphs that compute as some GPU kernels do, and as tritongen's own simulation does not. They stand in for plans."""

import numpy as np
import onnx_ir as ir

from tritongen.precision.values import array_of, is_weight

TERMS_PER_STEP = 16
"""A tensor core adds this many products exactly, and then rounds the running sum."""


def sum_in_half(graph):
    """Rewrites an `EditableGraph` so that each layer with weights keeps its running sum in FP16."""
    for node in list(graph.main):
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul") and is_weight(node.inputs[1])
        if is_layer and node.attributes.get_int("group", 1) == 1:
            node.outputs[0].replace_all_uses_with(_stepwise(graph, node), replace_graph_outputs=True)
            graph.main.remove(node, safe=True)
    return graph


def _stepwise(graph, node):
    def add(kind, inputs, **attributes):
        return graph.insert_before(node, kind, inputs, f"{node.name}/{len(graph.main)}", **attributes)

    def constant(array):
        return graph.add_weight(f"part{len(graph.main)}", np.ascontiguousarray(array))

    weight, is_conv, total = array_of(node.inputs[1]), node.op_type == "Conv", None
    if not is_conv and not node.attributes.get_int("transB"):
        weight = weight.T
    step = max(1, round(TERMS_PER_STEP / np.prod(weight.shape[2:])))
    for first in range(0, weight.shape[1], step):
        bounds = [constant(np.int64([n])) for n in (first, first + step, 1 if is_conv else -1)]
        part, terms = add("Slice", [node.inputs[0], *bounds]), weight[:, first : first + step]
        if is_conv:
            product = add("Conv", [part, constant(terms)], **node.attributes)
        else:
            product = add("MatMul", [part, constant(terms.T)])
        total = add("Add", [total, product]) if total else product
        total = add("Cast", [add("Cast", [total], to=ir.DataType.FLOAT16)], to=ir.DataType.FLOAT)
    if len(node.inputs) > 2:
        total = add("Add", [total, constant(array_of(node.inputs[2]).reshape(-1, *[1] * (weight.ndim - 2)))])
    output = node.outputs[0]
    total.name, total.type, total.shape = output.name, output.type, output.shape
    return total
