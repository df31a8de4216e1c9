"""Which nodes must stay in FP32 when the rest of the graph goes to FP16 or BF16, and why."""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from tritongen.graph.weights import attribute
from tritongen.precision.workbench import EditableGraph

_LARGEST = {"fp16": 65504 / 4, "bf16": 1e38}
"""With room for samples a few times larger than those measured."""
_SMALLEST = {"fp16": 1e-4, "bf16": 0.0}
_EXACT_INTEGERS = {"fp16": 2048, "bf16": 256}
_ALWAYS = {"If", "Loop", "Scan", "Range", "NonMaxSuppression", "RoiAlign", "CumSum", "EyeLike", "CastLike", "BitCast"}
_VARIANCE = {"ReduceMean", "ReduceSum", "Add", "Clip", "Max", "Sqrt", "Reciprocal"}

OVERFLOW = "its values are near or beyond the largest half-precision number"


def fp32_nodes(bench: EditableGraph, peaks: Mapping[str, float], precision: str) -> dict[str, str]:
    """From a node's name to the reason."""
    types, kept, of_shapes = bench.types(), _variances(bench), _from_shapes(bench)
    counts = {
        node.output[0]
        for node in bench.graph.node
        if node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT
        if types.get(node.input[0]) in (TensorProto.INT32, TensorProto.INT64)
        if peaks.get(node.output[0], 0) > _EXACT_INTEGERS[precision]
    }
    for node in bench.graph.node:
        tensors = [name for name in [*node.input, *node.output] if name]
        if not any(types.get(name, TensorProto.FLOAT) == TensorProto.FLOAT for name in tensors):
            continue
        tiny = [name for name in tensors if 0 < peaks.get(name, 1) < _SMALLEST[precision]]
        if any(peaks.get(name, 0) > _LARGEST[precision] for name in tensors):
            kept[node.name] = OVERFLOW
        elif (
            node.domain
            or node.op_type in _ALWAYS
            or node.op_type.startswith("Random")
            or not all(map(types.get, tensors))
        ):
            kept[node.name] = "the operator has no half-precision form"
        elif node.output[0] in of_shapes or counts & set(tensors):
            kept[node.name] = "it computes sizes or indices"
        # A bias that is all but zero loses nothing; an epsilon, or an activation that small, would vanish.
        elif any(name not in bench.weights or bench.array(name).size == 1 for name in tiny):
            kept[node.name] = "its values are too small for FP16"
    return kept


def _variances(bench: EditableGraph) -> dict[str, str]:
    """A spelled-out normalisation squares its input, so it overflows on samples that are only a little larger."""
    readers, kept = bench.readers(), dict[str, str]()
    for node in bench.graph.node:
        is_square = node.op_type == "Pow" or (node.op_type == "Mul" and node.input[0] == node.input[1])
        if is_square and any(reader.op_type.startswith("Reduce") for reader in readers[node.output[0]]):
            chain: list[onnx.NodeProto] = [node]
            for link in chain:
                following = (
                    readers[link.output[0]] if link.op_type not in ("Sqrt", "Reciprocal") and len(chain) < 8 else []
                )
                chain += [reader for reader in following if reader.op_type in _VARIANCE]
            kept |= {link.name: "it is part of a variance" for link in chain}
    return kept


def _from_shapes(bench: EditableGraph) -> set[str]:
    """Tensors computed from sizes and constants alone."""
    found: set[str] = set()
    for node in bench.graph.node:
        inputs = [name for name in node.input if name and (name not in bench.weights or bench.array(name).size > 8)]
        if node.op_type in ("Shape", "Size") or (
            inputs and found.issuperset(inputs) and node.op_type != "ConstantOfShape"
        ):
            found.update(node.output)
    return found
