"""Rewrites a graph to compute in FP16 or BF16, with its bodies. Its inputs and outputs keep their names and types."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tritongen.data.arrays import numpy_type
from tritongen.graph.nodes import replace_nodes
from tritongen.graph.onnx_file import opset_of
from tritongen.precision.bodies import Port, bodies_of, innermost_first, ports_of, read_by
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import HalfForm, element_type, half_form
from tritongen.precisions import PRECISIONS, half_precision_of
from tritongen.records.base import Precision

_FLOAT = TensorProto.FLOAT
_TF32_MEAN_LOSS = 2.0**-11 / (2 * np.log(2))
"""Half a step of a 10-bit mantissa, as a share of values that are spread evenly on a logarithmic scale."""
_TYPES = {half: element_type(half) for half in map(half_precision_of, PRECISIONS)}
_NOT_EMULATED = ("Resize", "QuantizeLinear", "DequantizeLinear")


def half_forms(bench: EditableGraph, precision: Precision, keep: Collection[str]) -> dict[str, HalfForm]:
    """The nodes that are converted, by name. If, Loop and Scan compute nothing themselves, and are not among them."""
    opset, floats = opset_of(bench.model), {name for name, kind in bench.types().items() if kind == _FLOAT}
    nodes = (node for node in bench.nodes() if node.name not in keep and not bodies_of(node))
    return {node.name: form for node in nodes if (form := half_form(node, opset, precision, floats))}


def to_half(bench: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
    _HalfRewrite(bench, precision, keep).convert(bench.graph)


def emulate_half(bench: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
    """The same rounding and overflow in an FP32 graph: ONNX Runtime has no BF16 kernels, and skips FP16 casts."""
    dtype, forms, rounded_weights = numpy_type(precision.upper()), half_forms(bench, precision, keep), dict[str, str]()

    def weight(name: str) -> str:
        if name not in rounded_weights:
            with np.errstate(over="ignore"):
                array = bench.array(name).astype(dtype).astype(np.float32)
            rounded_weights[name] = bench.put(bench.fresh(f"{name}/rounded"), array)
        return rounded_weights[name]

    def convert(graph: onnx.GraphProto) -> None:
        nodes, rounded = [], dict[str, str]()
        for node in graph.node:
            for body in bodies_of(node).values():
                convert(body)
            for index in forms[node.name].inputs if node.name in forms and node.op_type not in _NOT_EMULATED else ():
                if (name := node.input[index]) in bench.weights:
                    rounded[name] = weight(name)
                elif name not in rounded:
                    rounded[name], narrow = bench.fresh(f"{name}/rounded"), bench.fresh(f"{name}/{precision}")
                    nodes.append(bench.node("Cast", [name], narrow, to=_TYPES[precision]))
                    nodes.append(bench.node("Cast", [narrow], rounded[name], to=_FLOAT))
                node.input[index] = rounded[name]
            nodes.append(node)
        replace_nodes(graph, nodes)

    convert(bench.graph)


def emulate_truncation(bench: EditableGraph) -> None:
    """Shrink the input of each FP32 matrix product by as much as cutting it to TF32 does on average.

    Some of TensorRT's kernels cut both inputs, and others round. This lies between the two.
    """
    types, factor = bench.types(), bench.put(bench.fresh("truncation"), np.array(1 - _TF32_MEAN_LOSS, np.float32))
    for graph in innermost_first(bench.graph):
        nodes = []
        for node in graph.node:
            if node.op_type in ("Gemm", "MatMul") and types.get(node.input[0]) == _FLOAT:
                nodes.append(bench.node("Mul", [node.input[0], factor], bench.fresh(f"{node.input[0]}/truncated")))
                node.input[0] = nodes[-1].output[0]
            nodes.append(node)
        replace_nodes(graph, nodes)


def emulate_half_types(bench: EditableGraph) -> None:
    """Compute a graph's FP16 and BF16 tensors in FP32, each rounded to its type. Its interface stays as it is.

    ONNX Runtime's CPU computes most FP16 nodes in FP32 and passes the results on unrounded, so nothing overflows.
    """
    halves = {name: kind for name, kind in bench.types().items() if kind in _TYPES.values()}
    for name in halves.keys() & bench.weights.keys():
        bench.put(name, bench.array(name).astype(np.float32))
    wide = {value.name: bench.fresh(f"{value.name}/fp32") for value in [*bench.graph.input, *bench.graph.output]}
    wide = {name: new for name, new in wide.items() if name in halves}
    for graph in innermost_first(bench.graph) if halves else ():
        nodes = []
        for value in [*graph.value_info, *(() if graph is bench.graph else (*graph.input, *graph.output))]:
            if value.name in halves:
                value.type.tensor_type.elem_type = _FLOAT
        for node in graph.node:
            nodes.append(node)
            node.input[:] = [wide.get(name, name) for name in node.input]
            for index, name in ((index, name) for index, name in enumerate(node.output) if name in halves):
                _set_output_type(node, "fp32")
                node.output[index] = bench.fresh(f"{name}/unrounded")
                narrow = name if name in wide else bench.fresh(f"{name}/narrow")
                nodes.append(bench.node("Cast", [node.output[index]], narrow, to=halves[name]))
                nodes.append(bench.node("Cast", [narrow], wide.get(name, name), to=_FLOAT))
        inputs = [value.name for value in graph.input if value.name in wide]
        replace_nodes(graph, [*(bench.node("Cast", [name], wide[name], to=_FLOAT) for name in inputs), *nodes])


class _HalfRewrite:
    """A tensor keeps its name in FP32, and gets another in half precision.

    A Cast goes into the graph that makes the tensor, so a loop does not repeat it and branches share it.
    """

    def __init__(self, bench: EditableGraph, precision: Precision, keep: Collection[str]) -> None:
        self._bench, self._precision, self._half = bench, precision, _TYPES[precision]
        self._forms = half_forms(bench, precision, keep)
        ports = self._ports_in_half(keep)
        self._arrive_in_half = {name for port in ports for name in port.targets}
        self._leave_in_half = {value.name for port in ports for value in port.outputs}
        self._halves: dict[str, str] = {}
        self._only_half: set[str] = set()
        self._homes: dict[str, list[onnx.NodeProto]] = {}
        """For each tensor, the new nodes of the graph that makes it."""

    def convert(self, graph: onnx.GraphProto) -> None:
        nodes: list[onnx.NodeProto] = []
        made = [*(value.name for value in graph.input), *(name for node in graph.node for name in node.output)]
        self._homes |= dict.fromkeys(made, nodes)
        for value in (value for value in graph.input if value.name in self._arrive_in_half):
            value.name, value.type.tensor_type.elem_type = self._made_in_half(value.name), self._half
        for node in graph.node:
            self._convert_node(node)
            nodes.append(node)
        for value in graph.output:
            if value.name in self._leave_in_half:
                value.name, value.type.tensor_type.elem_type = self._in_half(value.name), self._half
            else:
                self._in_float(value.name)
        replace_nodes(graph, nodes)

    def _convert_node(self, node: onnx.NodeProto) -> None:
        if bodies := bodies_of(node):
            # The bodies of Loop and Scan take one input for each of the node's, and If's take none.
            taken = next(iter(bodies.values())).input
            form = HalfForm(
                tuple(index for index, value in enumerate(taken) if value.name in self._arrive_in_half),
                tuple(index for index, name in enumerate(node.output) if name in self._arrive_in_half),
            )
            for body in bodies.values():
                self.convert(body)
        elif node.name in self._forms:
            form = self._forms[node.name]
            if form.outputs:
                _set_output_type(node, self._precision)
        else:
            for name in read_by(node):
                self._in_float(name)
            return
        for index, name in enumerate(node.input):
            node.input[index] = self._in_half(name) if index in form.inputs else self._in_float(name)
        for index in form.outputs:
            node.output[index] = self._made_in_half(node.output[index])

    def _ports_in_half(self, keep: Collection[str]) -> list[Port]:
        """A value enters and leaves a body in half precision where no node needs or gives more, so nothing is lost."""
        nodes, types, found = self._bench.nodes(), self._bench.types(), list[Port]()
        made, needed = set[str](), set[str]()

        def is_half(port: Port) -> bool:
            inside = [value.name for value in [*port.inputs, *port.outputs]]
            return (
                all(types.get(name) == _FLOAT for name in inside)
                and all(value.name in made for value in port.outputs)
                and not any(value.name in needed for value in port.inputs)
            )

        for node in nodes:
            if form := self._forms.get(node.name):
                made.update(node.output[index] for index in form.outputs)
                needed.update(name for index, name in enumerate(node.input) if index not in form.inputs)
                continue
            ports = [port for port in ports_of(node) if node.name not in keep and is_half(port)]
            found += ports
            made.update(port.result for port in ports)
            needed.update(set(node.input) - {port.given for port in ports} if bodies_of(node) else read_by(node))
        return found

    def _made_in_half(self, name: str) -> str:
        self._halves[name] = self._bench.fresh(f"{name}/{self._precision}")
        self._only_half.add(name)
        return self._halves[name]

    def _in_half(self, name: str) -> str:
        if name not in self._halves:
            bench = self._bench
            self._halves[name] = half = bench.fresh(f"{name}/{self._precision}")
            if name in bench.weights:
                bench.put(half, bench.array(name).astype(numpy_type(self._precision.upper())))
            else:
                self._homes[name].append(bench.node("Cast", [name], half, to=self._half))
        return self._halves[name]

    def _in_float(self, name: str) -> str:
        if name in self._only_half:
            self._only_half.remove(name)
            self._homes[name].append(self._bench.node("Cast", [self._halves[name]], name, to=_FLOAT))
        return name


def _set_output_type(node: onnx.NodeProto, precision: Precision) -> None:
    """Other operators give half precision once their inputs are."""
    if node.op_type == "Cast":
        next(attribute for attribute in node.attribute if attribute.name == "to").i = _TYPES.get(precision, _FLOAT)
    elif node.op_type == "ConstantOfShape":
        value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1)
        del node.attribute[:]
        tensor = numpy_helper.from_array(value.astype(numpy_type(precision.upper())))
        node.attribute.append(onnx.helper.make_attribute("value", tensor))
