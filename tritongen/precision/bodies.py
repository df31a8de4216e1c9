"""The bodies of If, Loop and Scan nodes, and the values that pass into and out of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tritongen.precision.values import inputs_of


@dataclass(frozen=True)
class Port:
    """One value that an If, Loop or Scan node passes on. It has the same type at all of its ends.

    A value that is carried from one iteration to the next has both a body input and a body output.
    """

    node_input: ir.Value | None
    body_inputs: tuple[ir.Value, ...]
    body_outputs: tuple[ir.Value, ...]
    node_output: ir.Value | None

    @property
    def sources(self) -> list[ir.Value]:
        return [value for value in (self.node_input, *self.body_outputs) if value is not None]

    @property
    def targets(self) -> list[ir.Value]:
        return [value for value in (self.node_output, *self.body_inputs) if value is not None and value.name]


def convertible_bodies(node: ir.Node) -> dict[str, ir.Graph]:
    """Return the bodies of If, Loop or Scan by attribute. Opset 8's Scan and other operators are not converted."""
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return {}
    bodies = {name: body.as_graph() for name, body in node.attributes.items() if body.type == ir.AttributeType.GRAPH}
    if node.op_type == "Scan" and len(bodies["body"].inputs) < len(node.inputs):
        return {}
    return bodies


def all_bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def convertible_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes in the order in which they finish: those of a body come before the node that holds it."""
    for node in graph:
        yield from nodes_inside(node)
        yield node


def nodes_inside(node: ir.Node) -> Iterator[ir.Node]:
    for body in convertible_bodies(node).values():
        yield from convertible_nodes(body)


def read_by(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and those of every node inside it."""
    readers = [node, *(inner for body in all_bodies(node) for inner in body.all_nodes())]
    return [value for reader in readers for value in inputs_of(reader)]


def ports_of(node: ir.Node) -> list[Port]:
    bodies = list(convertible_bodies(node).values())
    if not bodies:
        return []
    if node.op_type == "If":
        return [Port(None, (), tuple(body.outputs[i] for body in bodies), out) for i, out in enumerate(node.outputs)]
    # A Loop's first two inputs are its count and its condition, and its body's first output is the next condition.
    first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
    entering = list(zip(node.inputs[first_input:], bodies[0].inputs[first_input:], strict=False))
    leaving = list(zip(bodies[0].outputs[first_output:], node.outputs, strict=False))
    carried = len(entering) - node.attributes.get_int("num_scan_inputs", 0)
    ports = []
    for (node_input, body_input), (body_output, node_output) in zip(entering[:carried], leaving, strict=False):
        ports.append(Port(node_input, (body_input,), (body_output,), node_output))
    ports += [Port(node_input, (body_input,), (), None) for node_input, body_input in entering[carried:]]
    ports += [Port(None, (), (body_output,), node_output) for body_output, node_output in leaving[carried:]]
    return ports
