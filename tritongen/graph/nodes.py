"""Walking a graph's nodes, with those in the bodies of If, Loop and Scan, and what can be inferred about them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import onnx

from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.skeleton import load_skeleton
from tritongen.records.base import Shape


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Each node comes after those that it needs, so the nodes of a body come before the node that holds it."""
    for node in graph.node:
        for body in bodies_of(node):
            yield from nodes_of(body)
        yield node


def reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its bodies take from the graph around them."""
    names = set(node.input)
    for body in bodies_of(node):
        used = {value.name for value in body.output}.union(*map(reads, body.node))
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        names |= used - own.union(*(inner.output for inner in body.node))
    return names - {""}


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def first_output(node: onnx.NodeProto) -> str:
    """Unlike its name, this identifies a node in every model."""
    return str(next(filter(None, node.output), ""))


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node " + (f"'{node.name}'" if node.name else f"with output '{first_output(node)}'")


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def rename_inside(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Everywhere but in the graph's own inputs and outputs, so that nodes can be put between those and the rest."""
    for body in graphs_of(graph):
        for own in (own for node in body.node for own in (node.input, node.output)):
            own[:] = [names.get(name, name) for name in own]
        for value in [*body.value_info, *(body.output if body is not graph else ())]:
            value.name = names.get(value.name, value.name)


def inferred(path: Path, shapes: Mapping[str, Shape] | None = None) -> dict[str, onnx.TypeProto.Tensor]:
    """The type of each tensor that ONNX's inference reaches. With `shapes` for the inputs, it finds sizes too."""
    model = load_skeleton(path)
    for graph in graphs_of(model.graph) if shapes else ():
        for value in [*graph.value_info, *graph.output]:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        if shapes and value.name in shapes:
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
            )
    # It gives up on a node of an undeclared domain. What the file declares then still holds.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=bool(shapes))
    found: dict[str, onnx.TypeProto.Tensor] = {}
    for graph in graphs_of(model.graph):
        found |= {value.name: value.type.tensor_type for value in [*graph.input, *graph.output, *graph.value_info]}
        found |= {
            t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims).tensor_type for t in graph.initializer
        }
    return {name: kind for name, kind in found.items() if kind.elem_type}


def known_shape(kind: onnx.TypeProto.Tensor | None) -> Shape | None:
    """None unless every size is known."""
    if kind is None or not kind.HasField("shape") or not all(dim.HasField("dim_value") for dim in kind.shape.dim):
        return None
    return tuple(dim.dim_value for dim in kind.shape.dim)
