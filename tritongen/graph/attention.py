"""Attention blocks spelled out in a graph: a product, an optional scale and mask, Softmax, and another product."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx

from tritongen.graph.weights import weight_tensors
from tritongen.precisions import PRECISIONS, FusedAttention

_BEFORE = {"Add", "Mul", "Div", "Where", "Cast", "Sub"}
_AFTER = {"Cast", "Identity", "Dropout", "QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class Attention:
    scores: onnx.NodeProto
    softmax: onnx.NodeProto
    values: onnx.NodeProto


def attention_blocks(graph: onnx.GraphProto, outer_weights: Iterable[str] = ()) -> list[Attention]:
    producers = {name: node for node in graph.node for name in node.output}
    weights = {*weight_tensors(graph), *outer_weights}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def before(name: str, depth: int) -> onnx.NodeProto | None:
        node = producers.get(name)
        if node is None or node.op_type == "MatMul":
            return node if node and node.input[1] not in weights else None
        product = (before(source, depth - 1) for source in node.input) if depth and node.op_type in _BEFORE else ()
        return next(filter(None, product), None)

    def after(name: str, depth: int) -> onnx.NodeProto | None:
        for node in readers[name]:
            if node.op_type == "MatMul" and node.input[0] == name and node.input[1] not in weights:
                return node
            if depth and node.op_type in _AFTER and (product := after(node.output[0], depth - 1)):
                return product
        return None

    softmaxes = (node for node in graph.node if node.op_type == "Softmax")
    ends = ((before(node.input[0], 6), node, after(node.output[0], 5)) for node in softmaxes)
    return [Attention(scores, softmax, values) for scores, softmax, values in ends if scores and values]


def fusion_obstacle(precision: str, head: int | None, sequence: int | None) -> str | None:
    """Name a condition for a fused kernel that NVIDIA publishes and that is not met. The builder may have others."""
    conditions = next(
        (traits.fused_attention for name, traits in PRECISIONS.items() if name == precision), FusedAttention()
    )
    sizes, longest = conditions.head_sizes, conditions.longest_sequence
    if head is not None and head not in sizes:
        if isinstance(sizes, range):
            return f"the head size is {head}, not a multiple of {sizes.step} from {sizes[0]} to {sizes[-1]}"
        return f"the head size is {head}, not {', '.join(map(str, sizes[:-1]))} or {sizes[-1]}"
    if sequence is not None and sequence < conditions.shortest_sequence:
        return f"the sequence is {sequence} long, under {conditions.shortest_sequence}"
    if sequence is not None and longest and sequence > longest:
        return f"the sequence is {sequence} long, over {longest}"
    return None
