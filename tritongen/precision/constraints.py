"""What a weakly typed TensorRT must be told about each node that stays in FP32."""

from collections.abc import Collection, Mapping
from typing import Any

from tritongen.graph.plugins import fp32_output_types
from tritongen.graph.shape_tensors import deciding_sizes
from tritongen.precision.editable_graph import EditableGraph

_READ_FLOATS = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
"""These operators give no floats, but their layers take a precision for the values that they compare."""


def constraints(graph: EditableGraph, in_fp32: Collection[str]) -> dict[str, Any]:
    """Return the keys of a build request that keep these nodes in FP32.

    TensorRT refuses a precision for a layer that computes on integers or sizes, so those get none. It finds no
    format for an NMS plugin that is given one, so that gets the types of its outputs.
    """
    model, floats = graph.to_proto(), graph.floats()
    sizes, plugins = deciding_sizes(model), fp32_output_types(model)
    computing_floats = set()
    for node in graph.nodes():
        value = node.inputs[0] if node.op_type in _READ_FLOATS else node.outputs[0]
        if node.name not in plugins and value in floats and node.outputs[0].name not in sizes:
            computing_floats.add(node.name)
    layers: dict[str, Any] = {"fp32_layers": [name for name in in_fp32 if name in computing_floats]}
    return layers | {"output_types": plugins} if plugins else layers


def unconstrained(graph: EditableGraph, in_fp32: Collection[str], request_keys: Mapping[str, Any]) -> list[str]:
    """Return the FP32 nodes that `constraints` left out, except Shape and Size, which read no values."""
    constrained = {name for layers in request_keys.values() for name in layers}
    reading = {node.name for node in graph.nodes() if node.op_type not in ("Shape", "Size")}
    return [name for name in in_fp32 if name in reading and name not in constrained]
