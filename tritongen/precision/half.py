"""Rewrites a graph to compute in FP16 or BF16, with its bodies. Its inputs and outputs keep their names and types."""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx_ir as ir

from tritongen.precision.bodies import Port, convertible_bodies, ports_of, read_by
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import HalfForm, element_type, half_form
from tritongen.precision.values import array_of, input_of, inputs_of, name_of, read_tensor, rename_apart, replace_output
from tritongen.precisions import PRECISIONS, half_precision_of
from tritongen.records.base import Precision

_FLOAT = ir.DataType.FLOAT
_TF32_MEAN_LOSS = 2.0**-11 / (2 * np.log(2))
"""Half a step of a 10-bit mantissa, as a share of values that are spread evenly on a logarithmic scale."""
_HALF_TYPES = {element_type(half_precision_of(precision)) for precision in PRECISIONS}
_NOT_EMULATED = ("Resize", "QuantizeLinear", "DequantizeLinear")


def half_forms(graph: EditableGraph, precision: Precision, keep: Collection[str]) -> dict[str, HalfForm]:
    """Return the nodes that are converted, by name. If, Loop and Scan compute nothing, and are not among them."""
    floats = graph.floats()
    nodes = [node for node in graph.nodes() if name_of(node) not in keep and not convertible_bodies(node)]
    return {name_of(node): form for node in nodes if (form := half_form(node, graph.opset, precision, floats))}


def to_half(graph: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
    _HalfRewrite(graph, precision, keep).convert(graph.main)


def emulate_half(graph: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
    """Make an FP32 graph round and overflow as `to_half` would. ONNX Runtime lacks BF16, and skips FP16 casts."""
    half, forms = element_type(precision), half_forms(graph, precision, keep)

    @cache
    def rounded_weight(weight: ir.Value) -> ir.Value:
        with np.errstate(over="ignore"):
            return graph.add_weight(f"{weight.name}/rounded", array_of(weight).astype(half.numpy()).astype(np.float32))

    def convert(scope: ir.Graph) -> None:
        rounded: dict[ir.Value, ir.Value] = {}
        for node in scope:
            for body in convertible_bodies(node).values():
                convert(body)
            if node.name not in forms or node.op_type in _NOT_EMULATED:
                continue
            for index in forms[node.name].inputs:
                value = input_of(node, index)
                if value.is_initializer():
                    rounded[value] = rounded_weight(value)
                elif value not in rounded:
                    narrow = graph.insert_before(node, "Cast", [value], f"{value.name}/{precision}", to=half)
                    rounded[value] = graph.insert_before(node, "Cast", [narrow], f"{value.name}/rounded", to=_FLOAT)
                node.replace_input_with(index, rounded[value])

    convert(graph.main)


def emulate_truncation(graph: EditableGraph) -> None:
    """Shrink the input of each FP32 matrix product by as much as cutting it to TF32 does on average.

    Some of TensorRT's kernels cut both inputs, and others round. This lies between the two.
    """
    floats = graph.floats()
    factor = graph.add_weight("truncation", np.array(1 - _TF32_MEAN_LOSS, np.float32))
    for node in graph.nodes():
        if node.op_type in ("Gemm", "MatMul") and (value := input_of(node, 0)) in floats:
            node.replace_input_with(0, graph.insert_before(node, "Mul", [value, factor], f"{value.name}/truncated"))


def emulate_half_types(graph: EditableGraph) -> None:
    """Compute a graph's FP16 and BF16 tensors in FP32, each rounded to its type. Its interface stays as it is.

    ONNX Runtime's CPU computes most FP16 nodes in FP32 and passes the results on unrounded, so nothing overflows.
    """
    halves = {value: kind for value, kind in graph.types().items() if kind in _HALF_TYPES}
    nodes, interface = graph.nodes(), {*graph.main.inputs, *graph.main.outputs}

    def widen_for_readers(value: ir.Value) -> ir.Node:
        uses, cast = value.uses(), graph.new_node("Cast", [value], f"{value.name}/fp32", to=_FLOAT)
        for reader, index in uses:
            reader.replace_input_with(index, cast.outputs[0])
        return cast

    for value in halves:
        if value.is_initializer():
            graph.set_weight(value, array_of(value).astype(np.float32))
        elif value.type is not None and value not in interface:
            value.type = ir.TensorType(_FLOAT)
    if nodes:
        graph.main[0].prepend([widen_for_readers(value) for value in graph.main.inputs if value in halves])
    for node in nodes:
        casts = []
        for value in filter(halves.__contains__, node.outputs):
            _set_output_type(node, _FLOAT)
            result = rename_apart(value, graph.unique_name(f"{value.name}/unrounded"))
            if value in interface:
                casts += [graph.new_node("Cast", [value], result, to=halves[value]), widen_for_readers(result)]
            else:
                narrow = graph.new_node("Cast", [value], f"{result.name}/narrow", to=halves[value])
                casts += [narrow, graph.new_node("Cast", narrow.outputs, result, to=_FLOAT)]
        node.append(casts)


class _HalfRewrite:
    """Converts the nodes in order. A tensor keeps its name in FP32, and gets another in half precision.

    A Cast goes into the graph that makes the tensor, so a loop does not repeat it and branches share it.
    """

    def __init__(self, graph: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
        self._graph, self._precision = graph, precision
        self._half = element_type(precision)
        self._forms = half_forms(graph, precision, keep)
        ports = self._ports_in_half(keep)
        self._arrive_in_half = {value for port in ports for value in port.targets}
        self._leave_in_half = {value.name for port in ports for value in port.body_outputs}
        self._halves: dict[ir.Value, ir.Value] = {}
        self._not_yet_in_float: set[ir.Value] = set()
        self._current: dict[ir.Graph, ir.Node] = {}
        """The node that is being converted in each graph. A Cast goes just before it."""

    def convert(self, scope: ir.Graph) -> None:
        for value in self._arrive_in_half.intersection(scope.inputs):
            shape = value.shape
            self._make_in_half(value)
            value.type, value.shape = ir.TensorType(self._half), shape
        for node in scope:
            self._current[scope] = node
            self._convert_node(node)
        self._current.pop(scope, None)
        for index, value in enumerate(scope.outputs):
            if value.name in self._leave_in_half:
                replace_output(scope, index, self._in_half(value))
                scope.outputs[index].type = ir.TensorType(self._half)
            else:
                self._provide_in_float(value)

    def _convert_node(self, node: ir.Node) -> None:
        if bodies := list(convertible_bodies(node).values()):
            # The bodies of Loop and Scan take one input for each of the node's, and If's take none.
            form = HalfForm(
                tuple(index for index, value in enumerate(bodies[0].inputs) if value in self._arrive_in_half),
                tuple(index for index, value in enumerate(node.outputs) if value in self._arrive_in_half),
            )
            for body in bodies:
                self.convert(body)
        elif node.name in self._forms:
            form = self._forms[node.name]
            if form.outputs:
                _set_output_type(node, self._half)
        else:
            for value in read_by(node):
                self._provide_in_float(value)
            return
        for index, operand in enumerate(node.inputs):
            if index in form.inputs:
                node.replace_input_with(index, self._in_half(input_of(node, index)))
            elif operand is not None:
                self._provide_in_float(operand)
        for index in form.outputs:
            self._make_in_half(node.outputs[index])

    def _ports_in_half(self, keep: Collection[str]) -> list[Port]:
        """Return the ports that lose nothing in half precision, since no node at their ends needs or gives FP32."""
        floats = self._graph.floats()
        half_ports: list[Port] = []
        made_in_half: set[ir.Value | None] = set()
        needed_in_float: set[ir.Value | None] = set()

        def is_half(port: Port) -> bool:
            return (
                floats.issuperset([*port.body_inputs, *port.body_outputs])
                and made_in_half.issuperset(port.body_outputs)
                and needed_in_float.isdisjoint(port.body_inputs)
            )

        for node in self._graph.nodes():
            if form := self._forms.get(name_of(node)):
                made_in_half.update(node.outputs[index] for index in form.outputs)
                needed_in_float.update(value for index, value in enumerate(node.inputs) if index not in form.inputs)
            elif convertible_bodies(node):
                ports = [port for port in ports_of(node) if name_of(node) not in keep and is_half(port)]
                half_ports += ports
                made_in_half.update(port.node_output for port in ports)
                needed_in_float.update(set(inputs_of(node)) - {port.node_input for port in ports})
            else:
                needed_in_float.update(read_by(node))
        return half_ports

    def _make_in_half(self, value: ir.Value) -> None:
        """Give the value's readers an FP32 value in its place. A Cast makes that one only once a reader needs it."""
        in_float = rename_apart(value, self._graph.unique_name(f"{value.name}/{self._precision}"))
        self._halves[in_float] = value
        self._not_yet_in_float.add(in_float)

    def _in_half(self, value: ir.Value) -> ir.Value:
        if value not in self._halves:
            name = f"{value.name}/{self._precision}"
            if value.is_initializer():
                self._halves[value] = self._graph.add_weight(name, array_of(value).astype(self._half.numpy()))
            else:
                self._halves[value] = self._cast(value, name, self._half)
        return self._halves[value]

    def _provide_in_float(self, value: ir.Value) -> None:
        if value in self._not_yet_in_float:
            self._not_yet_in_float.remove(value)
            self._cast(self._halves[value], value, _FLOAT)

    def _cast(self, source: ir.Value, target: str | ir.Value, to: ir.DataType) -> ir.Value:
        scope, cast = source.graph, self._graph.new_node("Cast", [source], target, to=to)
        assert scope is not None
        if scope in self._current:
            self._current[scope].prepend(cast)
        else:
            scope.append(cast)
        return cast.outputs[0]


def _set_output_type(node: ir.Node, to: ir.DataType) -> None:
    """Set the type of an operator whose output does not follow the type of its inputs."""
    if node.op_type == "Cast":
        node.attributes.add(ir.AttrInt64("to", to))
    elif node.op_type == "ConstantOfShape":
        filling = node.attributes.get_tensor("value")
        array = np.zeros(1) if filling is None else read_tensor(filling)
        node.attributes.add(ir.AttrTensor("value", ir.Tensor(array.astype(to.numpy()))))
