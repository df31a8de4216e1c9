"""Which nodes must stay in FP32 when the rest of the graph goes to FP16 or BF16, and why."""

from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto

from tritongen.graph.onnx_file import opset_of
from tritongen.graph.weights import attribute
from tritongen.precision.bodies import bodies_of, holds_graphs, nodes_inside, ports_of
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import half_form, is_fused, is_standard, spelled_operator
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_HEADROOM = 4
"""Later samples may give values this many times larger than those measured."""
_VARIANCE = {"ReduceMean", "ReduceSum", "Add", "Clip", "Max", "Sqrt", "Reciprocal"}
_TOWARDS_ANGLES = {
    *("Cast", "Range", "ConstantOfShape", "CumSum", "Add", "Sub", "Mul", "Div", "Neg", "Exp", "Log", "Pow"),
    *("Reciprocal", "MatMul", "Einsum", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile"),
    *("Transpose", "Concat", "Slice", "Gather", "Where", "Constant"),
}
_ENDLESS = 2**31 - 1
"""Exporters give a `while` loop the largest integer as its count."""

OVERFLOW = "its values are near or beyond the largest half-precision number"
_SIZES = "it computes sizes or indices"
_ALWAYS = {
    "Range": _SIZES,
    **dict.fromkeys(
        ("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"), "it makes a filter from sizes"
    ),
    "CumSum": "a running sum would lose its small terms",
    **dict.fromkeys(("NonMaxSuppression", "RoiAlign"), "it needs exact coordinates"),
    **dict.fromkeys(("EyeLike", "CastLike", "BitCast"), "converting it would change which type it gives"),
    **dict.fromkeys(
        ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"),
        "it draws random numbers",
    ),
}


def fp32_nodes(bench: EditableGraph, peaks: Mapping[str, float], precision: Precision) -> dict[str, str]:
    """From a node's name to the reason."""
    types, kept, of_shapes = bench.types(), _variances(bench), _from_shapes(bench)
    kept |= _loop_controls(bench, types) | _angles(bench, types)
    obstacles = operator_obstacles(bench, precision)
    floored: set[str] = set()
    counts = {
        node.output[0]
        for node in bench.nodes()
        if node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT
        if types.get(node.input[0]) in (TensorProto.INT32, TensorProto.INT64)
        if peaks.get(node.output[0], 0) > PRECISIONS[precision].exact_integers
    }
    for node in bench.nodes():
        tensors = [name for name in [*node.input, *node.output] if name]
        if node.name not in obstacles and not any(types.get(name) == TensorProto.FLOAT for name in tensors):
            continue
        tiny = [name for name in tensors if 0 < peaks.get(name, 1) < PRECISIONS[precision].smallest]
        if node.name in obstacles:
            kept[node.name] = obstacles[node.name]
        elif any(peaks.get(name, 0) > PRECISIONS[precision].largest / _HEADROOM for name in tensors):
            kept[node.name] = OVERFLOW
        elif node.op_type in _ALWAYS:
            kept[node.name] = _ALWAYS[node.op_type]
        elif node.op_type.startswith("Scatter") and any(
            a.name == "reduction" and a.s != b"none" for a in node.attribute
        ):
            kept[node.name] = "it combines many updates, which ONNX Runtime does not do in half precision"
        elif node.output[0] in of_shapes or counts & set(tensors):
            kept[node.name] = _SIZES
        # A bias that is all but zero loses nothing; an epsilon, or an activation that small, would vanish.
        elif any(name not in bench.weights or bench.array(name).size == 1 for name in tiny):
            kept[node.name] = "its values are too small for FP16"
            floored.update(node.output)
        elif node.op_type == "Log" and node.input[0] in floored:
            kept[node.name] = "the floor of its input is 0 in FP16, and the logarithm of that is infinite"
    return kept


def operator_obstacles(bench: EditableGraph, precision: Precision) -> dict[str, str]:
    """The nodes that could not be converted whatever their values, with the reason."""
    types, opset, found = bench.types(), opset_of(bench.model), {}
    floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    for node in bench.nodes():
        tensors, operator = [name for name in [*node.input, *node.output] if name], spelled_operator(node)
        untyped = any(name not in types for name in tensors)
        if bodies_of(node) or node.op_type in (*_ALWAYS, "Constant") or not (untyped or floats.intersection(tensors)):
            continue
        if holds_graphs(node):
            found[node.name] = f"tritongen does not convert the body of {operator}"
        elif not is_standard(node, opset) and not is_fused(node):
            found[node.name] = f"{operator} is not a standard operator, and is not known to run in {precision.upper()}"
        elif node.domain == "ai.onnx.ml":
            found[node.name] = "it is a classical ML operator, whose thresholds and coefficients are FP32"
        elif untyped:
            found[node.name] = "the type of one of its tensors is not declared, and cannot be inferred"
        elif not all(map(types.get, tensors)):
            found[node.name] = "it takes or gives a sequence, a map or an optional value, and those stay in FP32"
        elif (node.op_type, precision) == ("GRU", "bf16"):
            found[node.name] = "TensorRT-RTX fails to build a GRU in BF16"
        elif not half_form(node, opset, precision, floats):
            found[node.name] = f"{operator} has no {precision.upper()} form"
    return found


def _variances(bench: EditableGraph) -> dict[str, str]:
    """A spelled-out normalisation squares its input, so it overflows on samples that are only a little larger."""
    readers, kept = bench.readers(), dict[str, str]()
    for node in bench.nodes():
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


def _angles(bench: EditableGraph, types: Mapping[str, int]) -> dict[str, str]:
    """A timestep or a position times a frequency is hundreds of radians, which half precision misses by up to two."""
    makers = {name: node for node in bench.nodes() for name in node.output}
    kept: dict[str, str] = {}
    for wave in (node for node in bench.nodes() if node.op_type in ("Sin", "Cos")):
        trail = {wave.name: wave}
        for node in (pending := [wave]):
            sources = (makers[name] for name in node.input if types.get(name) == TensorProto.FLOAT and name in makers)
            found = {source.name: source for source in sources if source.name not in trail}
            trail |= found
            pending += [source for source in found.values() if source.op_type in _TOWARDS_ANGLES]
        # After a layer with weights, the sine is an activation like any other.
        has_layer = any(node.op_type == "MatMul" and node.input[1] in bench.weights for node in pending)
        if len(pending) == len(trail) and not has_layer:
            kept |= dict.fromkeys(trail, "it computes the angles of a position or time embedding")
    return kept


def _from_shapes(bench: EditableGraph) -> set[str]:
    """Tensors computed from sizes and constants alone."""
    found: set[str] = set()
    for node in bench.nodes():
        inputs = [name for name in node.input if name and (name not in bench.weights or bench.array(name).size > 8)]
        if bodies_of(node):
            found.update(port.result for port in ports_of(node) if port.result and found.issuperset(port.sources))
        elif node.op_type in ("Shape", "Size") or (
            inputs and found.issuperset(inputs) and node.op_type != "ConstantOfShape"
        ):
            found.update(filter(None, node.output))
    return found


def _loop_controls(bench: EditableGraph, types: Mapping[str, int]) -> dict[str, str]:
    """In half precision a sum stops growing after some hundred terms, and a loop that waits for a value may not end."""
    kept: dict[str, str] = {}
    for loop in (node for node in bench.nodes() if node.op_type != "If" and bodies_of(node)):
        makers = {name: node for node in nodes_inside(loop) for name in node.output}
        for port in (port for port in ports_of(loop) if port.inputs and port.outputs):
            if types.get(port.inputs[0].name) == TensorProto.FLOAT:
                adders = _adders(port.outputs[0].name, port.inputs[0].name, makers)
                kept |= dict.fromkeys(adders or (), "it adds up over the iterations of a loop")
        count = loop.input[0]
        if loop.op_type == "Loop" and (not count or (count in bench.weights and bench.array(count).max() >= _ENDLESS)):
            kept |= dict.fromkeys(_deciders(loop, makers, types), "it decides when a loop ends")
    return kept


def _adders(name: str, carried: str, makers: Mapping[str, onnx.NodeProto], depth: int = 8) -> list[str] | None:
    """The nodes between a carried value and `name`, if they only add to it or pass it on."""
    if name == carried:
        return []
    node = makers.get(name)
    if node is None or not depth or node.op_type not in ("Add", "Sub", "Sum", "Identity", "Where", "If"):
        return None
    sources = next((port.sources for port in ports_of(node) if port.result == name), node.input)
    paths = [path for source in sources if (path := _adders(source, carried, makers, depth - 1)) is not None]
    return [*(adder for path in paths for adder in path), node.name] if paths else None


def _deciders(loop: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto], types: Mapping[str, int]) -> Iterator[str]:
    """The nodes behind the floats that the condition compares. An integer, such as a chosen token, ends the trail."""
    ports = [port for node in [loop, *nodes_inside(loop)] for port in ports_of(node)]
    passed = {target: port.sources for port in ports for target in port.targets}
    trail = [bodies_of(loop)["body"].output[0].name]
    for name in trail:
        node = None if name in passed else makers.get(name)
        if node and any(types.get(tensor) == TensorProto.FLOAT for tensor in [*node.input, *node.output]):
            yield node.name
        sources = node.input if node else passed.get(name, ())
        trail += [s for s in sources if s not in trail and types.get(s) in (TensorProto.FLOAT, TensorProto.BOOL)]
