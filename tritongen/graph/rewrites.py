"""The rewrites of `fix_graph`.

A node is known by its first output. Whether a rewrite is needed, and whether it is equal, is decided elsewhere.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from tritongen.graph.nodes import first_output, inferred, is_standard, nodes_of, reads, replace_nodes
from tritongen.graph.onnx_file import bodies_of, graphs_of, load_model, opset_of

_WIDER: dict[int, int] = {TensorProto.UINT8: TensorProto.FLOAT, TensorProto.BOOL: TensorProto.INT32}
"""Each wide type holds every value of the narrow type. TensorRT 8 casts UINT8 only to a float."""
_MOVES_ONE_TENSOR = {
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split", "Expand", "Tile"),
    *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Resize"),
}
_MOVES_VALUES = {*_MOVES_ONE_TENSOR, "Concat", "Pad", "Where"}
_SAME_FROM_WIDER = {
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL),
}


def is_bare_squeeze(node: onnx.NodeProto) -> bool:
    return is_standard(node) and node.op_type == "Squeeze" and not any(node.input[1:]) and not node.attribute


def give_axes(model: onnx.ModelProto, axes_by_node: Mapping[str, Sequence[int]]) -> None:
    for graph in reversed(list(graphs_of(model.graph))):
        nodes = []
        for node in graph.node:
            if is_bare_squeeze(node) and (axes := axes_by_node.get(first_output(node))) is not None:
                del node.input[1:]
                if not axes:  # An empty list of axes would again mean all of them.
                    node.op_type = "Identity"
                elif opset_of(model) < 13:
                    node.attribute.append(helper.make_attribute("axes", list(axes)))
                else:
                    node.input.append(f"{first_output(node)}__axes")
                    nodes.append(_constant(node.input[1], TensorProto.INT64, [len(axes)], axes))
            nodes.append(node)
        if len(nodes) > len(graph.node):
            replace_nodes(graph, nodes)


def nodes_to_widen(path: Path, without_bool: Collection[str]) -> list[onnx.NodeProto]:
    """Return the nodes that move UINT8 values to or from a Cast, or that give BOOL to an operator that lacks it."""
    model, types = load_model(path), _element_types(path)
    nodes = [node for node in nodes_of(model.graph) if is_standard(node)]
    chosen = {first_output(n) for n in nodes if _moves_values(n) and types.get(_data(n)) == TensorProto.UINT8}
    if chosen and _still_has_uint8(model.graph, types, chosen):
        chosen = set()
    carried: set[str] = set()
    for node in nodes:
        if types.get(_data(node)) != TensorProto.BOOL:
            continue
        if node.op_type in without_bool or (_moves_values(node) and _data(node) in carried):
            chosen.add(first_output(node))
            if _moves_values(node):
                carried.update(node.output)
    return [node for node in nodes if first_output(node) in chosen]


def boolean_origin(path: Path, without_bool: Collection[str], node: onnx.NodeProto) -> onnx.NodeProto:
    """Return the node without BOOL whose result this node only moves, or else this node.

    TensorRT may accept such a node, and fail only once the next one reads it.
    """
    producers = {name: other for other in nodes_to_widen(path, without_bool) for name in other.output}
    origin = producers.get(first_output(node))
    while origin and origin.op_type not in without_bool:
        origin = producers.get(_data(origin))
    return origin or node


def _still_has_uint8(graph: onnx.GraphProto, types: Mapping[str, int], chosen: set[str]) -> bool:
    """Would UINT8 be left between nodes? Arithmetic in it has to stay, because a wider type does not wrap around."""
    copy = onnx.GraphProto(node=graph.node, output=graph.output)
    _widen(copy, types, chosen, {})
    made = {name for node in nodes_of(copy) if node.op_type != "Constant" for name in node.output}
    return any(
        types.get(name) == TensorProto.UINT8 and (name in made or node.op_type not in ("Cast", "Shape", "Size"))
        for node in nodes_of(copy)
        for name in node.input
    )


def widen(model: onnx.ModelProto, path: Path, chosen: Collection[str]) -> None:
    """Run the chosen nodes of the model from `path` in a wider type. Casts stay only where the narrow one is read."""
    _widen(model.graph, _element_types(path), set(chosen), {})


def _widen(graph: onnx.GraphProto, types: Mapping[str, int], chosen: set[str], outer: Mapping[str, str]) -> None:
    wide = dict(outer)
    """Maps a narrow tensor to the one with the same values in the wider type."""
    before_cast: dict[str, str] = {}
    """Maps a tensor that is cast to UINT8 to the one that it is cast from."""
    nodes: list[onnx.NodeProto] = []
    narrowed: set[str] = set()
    for node in graph.node:
        for body in bodies_of(node):
            # TensorRT lets no UINT8 tensor into a body, so it is cast out here.
            inner = {name for other in nodes_of(body) if first_output(other) in chosen for name in other.input}
            for name in sorted((inner & reads(node)) - wide.keys()):
                if types.get(name) == TensorProto.UINT8:
                    wide[name] = f"{first_output(node)}__wide_{name}"
                    nodes.append(_cast(name, wide[name], TensorProto.FLOAT))
            _widen(body, types, chosen, wide)
        narrow = types.get(_data(node), 0)
        if first_output(node) not in chosen or narrow not in _WIDER:
            if _cast_to(node) == TensorProto.UINT8:
                before_cast[node.output[0]] = node.input[0]
            elif _cast_to(node) in _SAME_FROM_WIDER or node.op_type in ("Shape", "Size"):
                node.input[0] = wide.get(node.input[0], node.input[0])
            nodes.append(node)
            continue
        delays_cast = node.op_type in _MOVES_ONE_TENSOR and node.input[0] in before_cast
        if delays_cast:
            narrowed.add(node.input[0])
            node.input[0] = before_cast[node.input[0]]
        else:
            for index, name in enumerate(list(node.input)):
                if types.get(name) == narrow:
                    if name not in wide:
                        wide[name] = f"{first_output(node)}__wide_input_{index}"
                        nodes.append(_cast(name, wide[name], _WIDER[narrow]))
                    node.input[index] = wide[name]
        nodes.append(node)
        for index, name in enumerate(list(node.output)):
            node.output[index] = f"{name}__wide"
            if node.op_type.startswith("Reduce"):  # The maximum of no integers is negative, and of no booleans false.
                nodes.append(_constant(f"{name}__zero", _WIDER[narrow], [], [0]))
                nodes.append(helper.make_node("Greater", [node.output[index], f"{name}__zero"], [name]))
            else:
                nodes.append(_cast(node.output[index], name, narrow))
                if delays_cast:
                    before_cast[name] = node.output[index]
                else:
                    wide[name] = node.output[index]
                narrowed.add(name)
    if wide != outer or narrowed:
        unused = narrowed - {value.name for value in graph.output}.union(*map(reads, nodes))
        replace_nodes(graph, [node for node in nodes if first_output(node) not in unused])


def _moves_values(node: onnx.NodeProto) -> bool:
    mode = next((attribute.s for attribute in node.attribute if attribute.name == "mode"), b"nearest")
    return is_standard(node) and node.op_type in _MOVES_VALUES and (node.op_type != "Resize" or mode == b"nearest")


def _data(node: onnx.NodeProto) -> str:
    """Return the input whose type the operator computes in."""
    index = 1 if node.op_type == "Where" else 0
    return str(node.input[index]) if index < len(node.input) else ""


def _element_types(path: Path) -> dict[str, int]:
    return {name: kind.elem_type for name, kind in inferred(path).items()}


def _cast_to(node: onnx.NodeProto) -> int | None:
    return next((a.i for a in node.attribute if a.name == "to" and node.op_type == "Cast"), None)


def _cast(source: str, target: str, kind: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}__cast", to=kind)


def _constant(name: str, kind: int, dims: Sequence[int], values: Sequence[int]) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, kind, dims, values))
