"""What a weakly typed TensorRT must be told about each node that stays in FP32."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx import TensorProto

from tritongen.graph.plugins import fp32_output_types
from tritongen.graph.shape_tensors import deciding_sizes
from tritongen.precision.editable_graph import EditableGraph

_READ_FLOATS = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
"""They give no floats, but their layers take a precision for the values that they compare."""


def constraints(bench: EditableGraph, in_fp32: Collection[str]) -> dict[str, Any]:
    """As the keys of a build request.

    TensorRT refuses a precision for a layer that computes on integers or sizes, so those get none. It finds no
    format for an NMS plugin that is given one, so that gets the types of its outputs.
    """
    types, sizes, plugins = bench.types(), deciding_sizes(bench.model), fp32_output_types(bench.model)
    compute_floats = set()
    for node in bench.nodes():
        values = node.input[0] if node.op_type in _READ_FLOATS else node.output[0]
        if node.name not in plugins and types.get(values) == TensorProto.FLOAT and node.output[0] not in sizes:
            compute_floats.add(node.name)
    layers: dict[str, Any] = {"fp32_layers": [name for name in in_fp32 if name in compute_floats]}
    return layers | {"output_types": plugins} if plugins else layers


def unconstrained(bench: EditableGraph, in_fp32: Collection[str], given: Mapping[str, Any]) -> list[str]:
    """Those of the nodes that the `given` constraints leave out, except Shape and Size, which read no values."""
    held = {name for layers in given.values() for name in layers}
    reading = {node.name for node in bench.nodes() if node.op_type not in ("Shape", "Size")}
    return [name for name in in_fp32 if name in reading - held]
