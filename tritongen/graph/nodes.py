"""Walking a graph's nodes, with those in the bodies of If, Loop and Scan, and what can be inferred about them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from tritongen.graph.onnx_file import bodies_of, graphs_of
from tritongen.graph.skeleton import load_skeleton
from tritongen.records.base import Shape

if TYPE_CHECKING:
    import onnx_ir as ir


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield each node after those that it needs, so the nodes of a body come before the node that holds it."""
    for node in graph.node:
        for body in bodies_of(node):
            yield from nodes_of(body)
        yield node


def reads(node: onnx.NodeProto) -> set[str]:
    """Return the node's inputs, and what its bodies take from the graph around them."""
    names = set(node.input)
    for body in bodies_of(node):
        used = {value.name for value in body.output}.union(*map(reads, body.node))
        defined = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        names |= used - defined.union(*(inner.output for inner in body.node))
    return names - {""}


def needed_for(nodes: Sequence[onnx.NodeProto], tensors: Iterable[str]) -> list[int]:
    """Return the indices, in order, of the nodes that these tensors are computed by."""
    wanted, indices = set(tensors), []
    for index in reversed(range(len(nodes))):
        if wanted.intersection(nodes[index].output):
            indices.append(index)
            wanted |= reads(nodes[index])
    return indices[::-1]


def is_standard(node: "onnx.NodeProto | ir.Node") -> bool:
    return node.domain in ("", "ai.onnx")


def first_output(node: onnx.NodeProto) -> str:
    """Return the node's first output. Unlike a name, that identifies a node in every model."""
    return str(next(filter(None, node.output), ""))


def label(node: onnx.NodeProto) -> str:
    """Return the words for a node in a message."""
    if node.name:
        return f"{node.op_type} node '{node.name}'"
    return f"{node.op_type} node with output '{first_output(node)}'"


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def rename_inside(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors except in the graph's inputs and outputs, so that nodes can be put between those and the rest."""
    for body in graphs_of(graph):
        for node in body.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in [*body.value_info, *(body.output if body is not graph else ())]:
            value.name = names.get(value.name, value.name)


def inferred(path: Path, shapes: Mapping[str, Shape] | None = None) -> dict[str, onnx.TypeProto.Tensor]:
    """Return the type of each tensor that ONNX's inference reaches. With the inputs' `shapes`, it finds sizes too."""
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
    return inferred_types(model, propagates_sizes=bool(shapes))


def inferred_types(model: onnx.ModelProto, *, propagates_sizes: bool = False) -> dict[str, onnx.TypeProto.Tensor]:
    """Return the type of each tensor that is declared or inferred, in bodies too."""
    # Inference gives up on a node of an undeclared domain, with several unrelated exceptions. Declarations still hold.
    with suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model, data_prop=propagates_sizes)
    types: dict[str, onnx.TypeProto.Tensor] = {}
    for graph in graphs_of(model.graph):
        types |= {value.name: value.type.tensor_type for value in [*graph.input, *graph.output, *graph.value_info]}
        for weight in graph.initializer:
            types[weight.name] = onnx.helper.make_tensor_type_proto(weight.data_type, weight.dims).tensor_type
    return {name: kind for name, kind in types.items() if kind.elem_type}


def known_shape(kind: onnx.TypeProto.Tensor | None) -> Shape | None:
    """Return the shape, or None unless every size is known."""
    if kind is None or not kind.HasField("shape") or not all(dim.HasField("dim_value") for dim in kind.shape.dim):
        return None
    return tuple(dim.dim_value for dim in kind.shape.dim)
