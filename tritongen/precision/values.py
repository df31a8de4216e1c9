"""Typed access to onnx-ir's nodes and values, in which any name and any input may be None."""

import copy

import onnx_ir as ir

from tritongen.data.arrays import Array


def name_of(item: ir.Node | ir.Value | None) -> str:
    return "" if item is None else item.name or ""


def input_of(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def outputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the node's outputs, without the optional ones that are left out."""
    return [value for value in node.outputs if value.name]


def values_of(node: ir.Node) -> list[ir.Value]:
    return inputs_of(node) + outputs_of(node)


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    """Return the graph's inputs and the outputs of its nodes, but nothing inside a body."""
    return [*graph.inputs, *(value for node in graph for value in outputs_of(node))]


def is_weight(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def dims_of(weight: ir.Value) -> tuple[int, ...]:
    assert weight.const_value is not None
    return tuple(weight.const_value.shape.numpy())


def array_of(weight: ir.Value) -> Array:
    assert weight.const_value is not None
    return read_tensor(weight.const_value)


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    """Return a tensor's values. An external tensor is mapped from its file."""
    # An external tensor that has been read holds its file open, and a model may have thousands. The copy closes it.
    return copy.copy(tensor).numpy()


def rename_apart(value: ir.Value, name: str) -> ir.Value:
    """Rename a value, and return a new one that takes over its old name, its declared type and its readers.

    The caller then adds the nodes that lead from the renamed value to the new one.
    """
    successor = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.name = name
    value.type = value.shape = None
    value.replace_all_uses_with(successor, replace_graph_outputs=True)
    return successor


def replace_output(graph: ir.Graph, index: int, value: ir.Value) -> None:
    """Make `value` an output of the graph, declared like the output that it replaces."""
    replaced = graph.outputs[index]
    value.type, value.shape = replaced.type, replaced.shape
    graph.outputs[index] = value
    if not replaced.is_graph_input() and not replaced.is_graph_output():
        replaced.type = replaced.shape = None
