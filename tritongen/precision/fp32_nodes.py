"""Which nodes must stay in FP32 when the rest of the graph goes to FP16 or BF16, and why."""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from tritongen.precision.bodies import all_bodies, convertible_bodies, nodes_inside, ports_of
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import half_form, is_defined_by_onnx, is_fused, spelled_operator
from tritongen.precision.values import array_of, inputs_of, is_weight, name_of, outputs_of, values_of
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


def fp32_nodes(graph: EditableGraph, peaks: Mapping[str, float], precision: Precision) -> dict[str, str]:
    """Return the reason for each node that stays in FP32, by the node's name."""
    traits, types, floats = PRECISIONS[precision], graph.types(), graph.floats()
    reasons = _variances(graph) | _loop_controls(graph, types) | _angles(graph, floats)
    obstacles, from_shapes = operator_obstacles(graph, precision), _from_shapes(graph)
    floored: set[ir.Value] = set()
    large_counts = {
        node.outputs[0]
        for node in graph.nodes()
        if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
        if types.get(inputs_of(node)[0]) in (ir.DataType.INT32, ir.DataType.INT64)
        if peaks.get(name_of(node.outputs[0]), 0) > traits.exact_integers
    }
    for node in graph.nodes():
        name, values = name_of(node), values_of(node)
        tiny = [value for value in values if 0 < peaks.get(name_of(value), 1) < traits.smallest]
        if name in obstacles:
            reasons[name] = obstacles[name]
        elif floats.isdisjoint(values):
            continue
        elif any(peaks.get(name_of(value), 0) > traits.largest / _HEADROOM for value in values):
            reasons[name] = OVERFLOW
        elif node.op_type in _ALWAYS:
            reasons[name] = _ALWAYS[node.op_type]
        elif node.op_type.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
            reasons[name] = "it combines many updates, which ONNX Runtime does not do in half precision"
        elif node.outputs[0] in from_shapes or large_counts.intersection(values):
            reasons[name] = _SIZES
        # A bias that is all but zero loses nothing; an epsilon, or an activation that small, would vanish.
        elif any(not is_weight(value) or array_of(value).size == 1 for value in tiny):
            reasons[name] = "its values are too small for FP16"
            floored.update(node.outputs)
        elif node.op_type == "Log" and node.inputs[0] in floored:
            reasons[name] = "the floor of its input is 0 in FP16, and the logarithm of that is infinite"
    return reasons


def operator_obstacles(graph: EditableGraph, precision: Precision) -> dict[str, str]:
    """Return the nodes that cannot be converted whatever their values, with the reason."""
    types, floats, reasons = graph.types(), graph.floats(), {}
    for node in graph.nodes():
        name, values, operator = name_of(node), values_of(node), spelled_operator(node)
        is_untyped = any(value not in types for value in values)
        may_have_floats = is_untyped or not floats.isdisjoint(values)
        if convertible_bodies(node) or node.op_type in (*_ALWAYS, "Constant") or not may_have_floats:
            continue
        if list(all_bodies(node)):
            reasons[name] = f"tritongen does not convert the body of {operator}"
        elif not is_defined_by_onnx(node, graph.opset) and not is_fused(node):
            reasons[name] = f"{operator} is not a standard operator, and is not known to run in {precision.upper()}"
        elif node.domain == "ai.onnx.ml":
            reasons[name] = "it is a classical ML operator, whose thresholds and coefficients are FP32"
        elif is_untyped:
            reasons[name] = "the type of one of its tensors is not declared, and cannot be inferred"
        elif not all(map(types.get, values)):
            reasons[name] = "it takes or gives a sequence, a map or an optional value, and those stay in FP32"
        elif (node.op_type, precision) == ("GRU", "bf16"):
            reasons[name] = "TensorRT-RTX fails to build a GRU in BF16"
        elif not half_form(node, graph.opset, precision, floats):
            reasons[name] = f"{operator} has no {precision.upper()} form"
    return reasons


def _variances(graph: EditableGraph) -> dict[str, str]:
    """Find spelled-out normalisations. They square their input, so they overflow on samples only a little larger."""
    reasons: dict[str, str] = {}
    for node in graph.nodes():
        is_square = node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
        if is_square and any(reader.op_type.startswith("Reduce") for reader in node.successors()):
            chain = [node]
            for link in chain:
                reasons[name_of(link)] = "it is part of a variance"
                if link.op_type not in ("Sqrt", "Reciprocal") and len(chain) < 8:
                    chain += [reader for reader, _ in link.outputs[0].uses() if reader.op_type in _VARIANCE]
    return reasons


def _angles(graph: EditableGraph, floats: Collection[ir.Value]) -> dict[str, str]:
    """Find positions or timesteps times frequencies. Half precision misses their hundreds of radians by up to two."""
    reasons: dict[str, str] = {}
    for wave in graph.nodes():
        if wave.op_type not in ("Sin", "Cos"):
            continue
        trail = [wave]
        for node in trail:
            for value in inputs_of(node):
                if value in floats and (source := value.producer()) and source not in trail:
                    trail.append(source)
            if node is not wave and node.op_type not in _TOWARDS_ANGLES:
                break
            if node.op_type == "MatMul" and is_weight(node.inputs[1]):
                break  # After a layer with weights, the sine is an activation like any other.
        else:
            reasons |= dict.fromkeys(map(name_of, trail), "it computes the angles of a position or time embedding")
    return reasons


def _from_shapes(graph: EditableGraph) -> set[ir.Value]:
    """Return the values that are computed from sizes and small constants alone."""
    sizes: set[ir.Value] = set()
    for node in graph.nodes():
        inputs = [value for value in inputs_of(node) if not value.const_value or value.const_value.size > 8]
        if convertible_bodies(node):
            for port in ports_of(node):
                if port.node_output is not None and sizes.issuperset(port.sources):
                    sizes.add(port.node_output)
        elif node.op_type in ("Shape", "Size") or (
            inputs and sizes.issuperset(inputs) and node.op_type != "ConstantOfShape"
        ):
            sizes.update(outputs_of(node))
    return sizes


def _loop_controls(graph: EditableGraph, types: Mapping[ir.Value, int]) -> dict[str, str]:
    """Find the sums and the conditions of loops.

    In half precision a sum stops growing after some hundred terms, and a loop that waits for a value may not end.
    """
    reasons: dict[str, str] = {}
    for loop in graph.nodes():
        if loop.op_type == "If" or not convertible_bodies(loop):
            continue
        inside = set(nodes_inside(loop))
        for port in ports_of(loop):
            if port.body_inputs and port.body_outputs and types.get(port.body_inputs[0]) == ir.DataType.FLOAT:
                adders = _adders(port.body_outputs[0], port.body_inputs[0], inside)
                reasons |= dict.fromkeys(adders or (), "it adds up over the iterations of a loop")
        count = loop.inputs[0]
        if loop.op_type == "Loop" and (count is None or (is_weight(count) and array_of(count).max() >= _ENDLESS)):
            reasons |= dict.fromkeys(_deciders(loop, inside, types), "it decides when a loop ends")
    return reasons


def _adders(value: ir.Value, carried: ir.Value, inside: Collection[ir.Node], depth: int = 8) -> list[str] | None:
    """Return the nodes that lead from a carried value to `value`, if they only add to it or pass it on."""
    if value is carried:
        return []
    node = value.producer()
    if node is None or node not in inside or not depth:
        return None
    if node.op_type not in ("Add", "Sub", "Sum", "Identity", "Where", "If"):
        return None
    sources = next((port.sources for port in ports_of(node) if port.node_output is value), inputs_of(node))
    paths = [path for source in sources if (path := _adders(source, carried, inside, depth - 1)) is not None]
    return [*(adder for path in paths for adder in path), name_of(node)] if paths else None


def _deciders(loop: ir.Node, inside: Collection[ir.Node], types: Mapping[ir.Value, int]) -> Iterator[str]:
    """Yield the nodes behind the floats that the condition compares. An integer, such as a token, ends the trail."""
    ports = [port for node in [loop, *nodes_inside(loop)] for port in ports_of(node)]
    passed_from = {target: port.sources for port in ports for target in port.targets}
    trail = [convertible_bodies(loop)["body"].outputs[0]]
    for value in trail:
        sources = passed_from.get(value, [])
        if value not in passed_from and (node := value.producer()) and node in inside:
            sources = inputs_of(node)
            if any(types.get(end) == ir.DataType.FLOAT for end in values_of(node)):
                yield name_of(node)
        trail += [s for s in sources if s not in trail and types.get(s) in (ir.DataType.FLOAT, ir.DataType.BOOL)]
