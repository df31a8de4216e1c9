"""What a fault is, and the graph that it edits. A faulty graph still loads, and its outputs keep their types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from running import answerer

PRECISIONS = ("fp32", "fp16", "int8", "fp8")


class NotApplicable(Exception):
    """The graph has no place for this fault."""


@dataclass(frozen=True)
class Fault:
    plant: Callable[["Graph", float, np.random.RandomState], None]
    """Edits the graph in place, or raises `NotApplicable`. The harm should grow with the strength, from next to none
    at 1/64 to severe at 1. The generator chooses the place, and has the same seed at every strength."""
    after_conversion: bool = False
    """Does it edit the converted graph? Otherwise it edits the FP32 graph, which is then converted."""
    graded: bool = True
    """Does it use the strength? Otherwise it is planted once."""
    precisions: tuple[str, ...] = PRECISIONS


def fault(faults, **options):
    """A decorator that adds a function to the dict `faults`, under its name with spaces."""

    def register(function):
        faults[function.__name__.replace("_", " ")] = Fault(function, **options)
        return function

    return register


def needed(found):
    """Returns what a fault looked for. If that is empty, the fault does not apply."""
    if not found:
        raise NotApplicable
    return found


def one_of(choices, random):
    return needed(choices)[random.randint(len(choices))]


def some_of(choices, share, random):
    """A share of the choices, and at least one. A larger share includes a smaller one."""
    order = random.permutation(len(needed(choices)))
    return [choices[index] for index in order[: max(1, round(len(choices) * share))]]


class Layer(NamedTuple):
    """A Conv, Gemm or MatMul with constant weights, in an FP32 graph."""

    node: onnx.NodeProto
    weight: str
    bias: str | None
    output: str
    """With the bias added."""
    channel_axis: int
    """The axis of the weight that counts output channels."""


class Graph:
    def __init__(self, model, feed):
        """`feed` is one request of realistic samples. Every constant of `model` becomes an initializer."""
        self.model, self.feed, self._added, self._pending = model, feed, 0, []
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._fold_constants()

    def nodes(self, *kinds):
        return [node for node in self.model.graph.node if node.op_type in kinds]

    def readers(self, name):
        return [node for node in self.model.graph.node if name in node.input]

    @property
    def layers(self):
        return [self._layer(node) for node in self.nodes("Conv", "Gemm", "MatMul") if node.input[1] in self.constants]

    def array(self, name):
        return numpy_helper.to_array(self.constants[name])

    def values(self, name):
        """What a computed tensor holds when the graph runs on `feed`."""
        outputs = self.model.graph.output
        outputs.append(onnx.ValueInfoProto(name=name))
        if name in self.feed or name in (output.name for output in outputs[:-1]):
            del outputs[-1]
            return (answerer(self.model)(self.feed) | self.feed)[name]
        found = answerer(self.model)(self.feed)[name]
        del outputs[-1]
        return found

    def change(self, name, function):
        """Replaces a constant with `function` of a copy of it."""
        array = self.array(name)
        changed = np.asarray(function(array.copy())).astype(array.dtype)
        self.constants[name].CopyFrom(numpy_helper.from_array(changed, name))

    def rewrite(self, name, function, reader=None):
        """Gives the readers of a tensor, or only `reader`, `function(name)` instead. The function builds with `op`."""
        graph, self._pending = self.model.graph, []
        place = next((index + 1 for index, node in enumerate(graph.node) if name in node.output), 0)
        if reader is None and name in (output.name for output in graph.output):
            outputs = graph.node[place - 1].output
            outputs[list(outputs).index(name)] = before = self._name()
            self._pending.append(helper.make_node("Identity", [function(before)], [name], self._name()))
        else:
            result = function(name)
            for node in [reader] if reader else self.readers(name):
                node.input[:] = [result if read == name else read for read in node.input]
        for offset, node in enumerate(self._pending):
            graph.node.insert(place + offset, node)

    def op(self, kind, *inputs, **attributes):
        """Adds a node within `rewrite`, and returns its output. An input is a tensor's name or a value."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._pending.append(helper.make_node(kind, names, [self._name()], self._name(), **attributes))
        return self._pending[-1].output[0]

    def constant(self, value, name=None):
        """Adds a constant, in FP32 if it is a Python float or FP64, and returns its name."""
        array, name = np.asarray(value), name or self._name()
        self.constants[name] = self.model.graph.initializer.add()
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants[name].CopyFrom(numpy_helper.from_array(array, name))
        return name

    def _name(self):
        self._added += 1
        return f"planted_{self._added}"

    def _layer(self, node):
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        axis = 0 if node.op_type == "Conv" or is_transposed else 1
        bias, output = node.input[2] if len(node.input) > 2 else None, node.output[0]
        for add in (reader for reader in self.readers(output) if reader.op_type == "Add" and not bias):
            if bias := next((name for name in add.input if name in self.constants), None):
                output = add.output[0]
        return Layer(node, node.input[1], bias, output, axis)

    def _fold_constants(self):
        nodes, folded = self.model.graph.node, []
        for index, node in enumerate(nodes):
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constant(numpy_helper.to_array(node.attribute[0].t), node.output[0])
                folded.append(index)
            elif node.op_type == "Identity" and node.input[0] in self.constants:
                self.constant(self.array(node.input[0]), node.output[0])
                folded.append(index)
        for index in reversed(folded):
            del nodes[index]
