"""Puts adapters at the ends of a graph."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from tritongen.datatypes import DATATYPES
from tritongen.graph.nodes import rename_inside
from tritongen.records.sequencing import Adapter


def adapt(model: onnx.ModelProto, adapters: Sequence[Adapter]) -> None:
    graph, inner = model.graph, {adapter.name: f"{adapter.name}__source" for adapter in adapters}
    rename_inside(graph, inner)
    by_name = {adapter.name: adapter for adapter in adapters}
    for is_input, values in ((True, graph.input), (False, graph.output)):
        for value in [value for value in values if value.name in by_name]:
            adapter, source_type = by_name[value.name], value.type.tensor_type.elem_type
            ends = (adapter.served_name, inner[adapter.name])
            nodes = _nodes(graph, adapter, source_type, *(ends if is_input else ends[::-1]))
            for index, node in enumerate(nodes, 0 if is_input else len(graph.node)):
                graph.node.insert(index, node)
            if adapter.keeps_output:
                graph.node.append(helper.make_node("Identity", [ends[1]], [value.name], f"{value.name}__kept"))
                graph.output.append(value)
            value.CopyFrom(
                helper.make_tensor_value_info(adapter.served_name, DATATYPES[adapter.datatype].onnx, adapter.dims)
            )


def _nodes(
    graph: onnx.GraphProto, adapter: Adapter, source_type: int, source: str, target: str
) -> list[onnx.NodeProto]:
    nodes = []
    if DATATYPES[adapter.datatype].onnx != source_type:
        nodes.append(helper.make_node("Cast", [""], [""], to=source_type))
    if adapter.order:
        nodes.append(helper.make_node("Transpose", [""], [""], perm=adapter.order))
    if adapter.reshape is not None:
        shape = helper.make_tensor(f"{adapter.name}__shape", TensorProto.INT64, [len(adapter.reshape)], adapter.reshape)
        graph.initializer.append(shape)
        nodes.append(helper.make_node("Reshape", ["", shape.name], [""]))
    nodes = nodes or [helper.make_node("Identity", [""], [""])]
    for node in nodes:
        node.name = f"{adapter.name}__{node.op_type.lower()}"
        node.input[0], node.output[0] = source, node.name
        source = node.name
    nodes[-1].output[0] = target
    return nodes
