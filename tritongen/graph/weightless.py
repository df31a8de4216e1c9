"""A copy of a graph that ONNX Runtime can try to load without the weights."""

import math
from collections.abc import Iterator

import onnx
from onnx import helper

from tritongen.graph.onnx_file import bodies_of, external_tensors, graphs_of
from tritongen.graph.skeleton import has_data


def reachable_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the graph, of its bodies, and of the functions that it calls."""
    uncalled = {(function.domain, function.name, function.overload): function for function in model.functions}
    pending = [model.graph.node]
    for nodes in pending:
        for node in nodes:
            yield node
            pending += [body.node for body in bodies_of(node)]
            if uncalled and (function := uncalled.pop((node.domain, node.op_type, node.overload), None)):
                pending.append(function.node)


def lacks_attribute_data(model: onnx.ModelProto) -> bool:
    """Return whether a skeleton has dropped a large tensor that is a node's setting, such as a forest's thresholds."""
    return any(
        _is_absent_value(attribute)
        for node in model.graph.node
        if node.op_type != "Constant"
        for attribute in node.attribute
    )


def weightless(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return a copy in which each weight that is not in memory is an input. None if one cannot be made so."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    declared = {value.name for value in copy.graph.input}
    for number, graph in enumerate(list(graphs_of(copy.graph))):
        for name, tensor in _take_absent(graph):
            # Two bodies may each have a weight of this name.
            outer = f"{name} (body {number})" if number else name
            if number:
                _rename(graph, name, outer)
            if outer not in declared:
                copy.graph.input.append(helper.make_tensor_value_info(outer, tensor.data_type, tensor.dims))
    if external_tensors(copy):
        return None
    for node in reachable_nodes(copy):
        if node.op_type == "StringNormalizer":  # This machine's locales say nothing of the server's.
            kept = [attribute for attribute in node.attribute if attribute.name != "locale"]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute("locale", "C")])
    return copy


def _is_absent(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == tensor.EXTERNAL or (math.prod(tensor.dims) > 0 and not has_data(tensor))


def _take_absent(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for index in reversed(range(len(graph.initializer))):
        if _is_absent(graph.initializer[index]):
            tensor = graph.initializer.pop(index)
            yield tensor.name, tensor
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.output and node.attribute and _is_absent_value(node.attribute[0]):
            node = graph.node.pop(index)
            yield node.output[0], node.attribute[0].t


def _is_absent_value(attribute: onnx.AttributeProto) -> bool:
    return attribute.type == attribute.TENSOR and _is_absent(attribute.t)


def _rename(body: onnx.GraphProto, old: str, new: str) -> None:
    for graph in graphs_of(body):
        for node in graph.node:
            node.input[:] = [new if name == old else name for name in node.input]
        if any(value.name == old for value in graph.output):  # A body may not return an outer value as it is.
            graph.node.append(helper.make_node("Identity", [new], [old]))
