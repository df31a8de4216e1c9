"""The bodies of If, Loop and Scan nodes, and the values that pass into and out of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.weights import attribute


@dataclass(frozen=True)
class Port:
    """One value that an If, Loop or Scan node passes on. It has the same type at all of its ends."""

    given: str
    """The node's input, if it has one."""
    inputs: tuple[onnx.ValueInfoProto, ...]
    outputs: tuple[onnx.ValueInfoProto, ...]
    """Those of the bodies. A value that is carried from one iteration to the next has both."""
    result: str
    """The node's output, if it has one."""

    @property
    def sources(self) -> list[str]:
        return [name for name in (self.given, *(value.name for value in self.outputs)) if name]

    @property
    def targets(self) -> list[str]:
        return [name for name in (self.result, *(value.name for value in self.inputs)) if name]


def bodies_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """The bodies that are converted, by attribute. Those of other operators, and of opset 8's Scan, are not."""
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return {}
    bodies = {held.name: held.g for held in node.attribute if held.type == held.GRAPH}
    return {} if node.op_type == "Scan" and len(bodies["body"].input) < len(node.input) else bodies


def holds_graphs(node: onnx.NodeProto) -> bool:
    return any(held.type in (held.GRAPH, held.GRAPHS) for held in node.attribute)


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """In the order in which they finish: the nodes of a body come before the node that holds it."""
    for node in graph.node:
        yield from nodes_inside(node)
        yield node


def nodes_inside(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for body in bodies_of(node).values():
        yield from nodes_of(body)


def scopes_of(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, then the bodies that are converted."""
    return [graph, *(body for node in nodes_of(graph) for body in bodies_of(node).values())]


def innermost_first(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The order in which to replace the nodes of each graph, since that copies the bodies that they hold."""
    return [*scopes_of(graph)[1:], graph]


def read_by(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what any graph inside it reads."""
    inner = (graph for held in node.attribute for body in held.graphs or [held.g] for graph in graphs_of(body))
    return [*node.input, *(name for graph in inner for reader in graph.node for name in reader.input)]


def ports_of(node: onnx.NodeProto) -> list[Port]:
    bodies = list(bodies_of(node).values())
    if not bodies:
        return []
    if node.op_type == "If":
        return [Port("", (), tuple(body.output[i] for body in bodies), name) for i, name in enumerate(node.output)]
    # A Loop's first two inputs are its count and its condition, and its body's first output is the next condition.
    first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
    taken = list(zip(node.input[first_input:], bodies[0].input[first_input:], strict=False))
    made = list(zip(bodies[0].output[first_output:], node.output, strict=False))
    carried = len(taken) - attribute(node, "num_scan_inputs", 0)
    return [
        *(Port(given, (i,), (o,), result) for (given, i), (o, result) in zip(taken[:carried], made, strict=False)),
        *(Port(given, (value,), (), "") for given, value in taken[carried:]),
        *(Port("", (), (value,), result) for value, result in made[carried:]),
    ]


def name_apart(graph: onnx.GraphProto, fresh: Callable[[str], str]) -> None:
    """Renames the tensors of bodies until no two of the model share a name, as those of two branches often do."""
    taken = set(defined_in(graph))

    def visit(parent: onnx.GraphProto, outer: dict[str, str]) -> None:
        for body in (held.g for node in parent.node for held in node.attribute if held.type == held.GRAPH):
            names = outer | {name: fresh(name) if name in taken else name for name in defined_in(body)}
            taken.update(names.values())
            for value in [*body.input, *body.output, *body.value_info]:
                value.name = names.get(value.name, value.name)
            for weight in body.initializer:
                weight.name = names[weight.name]
            for tensors in (tensors for node in body.node for tensors in (node.input, node.output)):
                tensors[:] = [names.get(name, name) for name in tensors]
            visit(body, names)

    visit(graph, {})


def give_outputs_nodes(body: onnx.GraphProto, fresh: Callable[[str], str]) -> None:
    """An output that is a weight gets an Identity, as does a float that is also an input or another output.

    Each can then change its type alone. TensorRT refuses an Identity on the condition that a counted Loop passes on.
    """
    made, weights = {name for node in body.node for name in node.output}, {weight.name for weight in body.initializer}
    for value in body.output:
        may_be_float = value.type.tensor_type.elem_type in (TensorProto.UNDEFINED, TensorProto.FLOAT)
        if value.name in weights or (may_be_float and value.name not in made):
            body.node.append(helper.make_node("Identity", [value.name], [fresh(f"{value.name}/output")]))
            value.name = body.node[-1].output[0]
        made.discard(value.name)


def defined_in(graph: onnx.GraphProto) -> list[str]:
    names = [*(value.name for value in graph.input), *(weight.name for weight in graph.initializer)]
    return list(dict.fromkeys([*names, *(name for node in graph.node for name in node.output if name)]))
