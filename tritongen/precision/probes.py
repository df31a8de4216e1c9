"""Makes the tensors inside bodies visible. ONNX Runtime returns only what the main graph holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import onnx
from onnx import TensorProto, helper

from tritongen.data.arrays import Feed
from tritongen.errors import BadInput
from tritongen.graph.nodes import replace_nodes
from tritongen.graph.session import RunError
from tritongen.parallel import affordable_threads, in_order, usable_cores
from tritongen.precision.bodies import bodies_of, nodes_of
from tritongen.precision.editable_graph import EditableGraph

NOT_REACHED = -1.0
Body = tuple[str, str]
"""The name of a node, and that of the attribute which holds the body."""


def values(bench: EditableGraph, names: Sequence[str], samples: Iterable[Feed]) -> Iterator[Feed]:
    """FP32 tensors outside of loops, for each sample. One in a branch that the sample does not take is empty."""
    probe, wanted = bench.copy(), set(names)

    def own(graph: onnx.GraphProto) -> dict[str, str]:
        return {name: name for node in graph.node for name in node.output if name in wanted}

    inner = _Lifter(probe, own, np.zeros(0, np.float32)).lift(probe.graph)
    return _run(probe, {name: inner.get(name, name) for name in names}, samples)


def magnitudes(bench: EditableGraph, samples: Iterable[Feed]) -> Iterator[Feed]:
    """The largest magnitude of every FP32 tensor, over all iterations. No activation leaves the graph."""
    probe, types = bench.copy(), bench.types()

    def reduction(name: str, reduced: dict[str, str]) -> list[onnx.NodeProto]:
        if name not in reduced:
            return []
        absolute = probe.fresh(f"{name}/magnitudes")
        return [probe.node("Abs", [name], absolute), probe.node("ReduceMax", [absolute], reduced[name], keepdims=0)]

    def own(graph: onnx.GraphProto) -> dict[str, str]:
        names = [*(value.name for value in graph.input), *(name for node in graph.node for name in node.output)]
        reduced = {name: probe.fresh(f"{name}/peak") for name in names if types.get(name) == TensorProto.FLOAT}
        nodes = [added for value in graph.input for added in reduction(value.name, reduced)]
        for node in graph.node:  # Reduced at once, a tensor is still in the CPU's cache, and is freed early.
            nodes += [node, *(added for name in node.output for added in reduction(name, reduced))]
        replace_nodes(graph, nodes)
        return reduced

    return _run(probe, _Lifter(probe, own, np.float32(NOT_REACHED)).lift(probe.graph), samples)


def unreached_bodies(bench: EditableGraph, samples: Iterable[Feed]) -> set[Body]:
    """The branches that no sample takes, and the loops that none enters."""
    if not any(map(bodies_of, bench.graph.node)):
        return set()
    probe, marks = bench.copy(), dict[str, Body]()
    for node in list(nodes_of(probe.graph)):
        for role, body in bodies_of(node).items():
            marks[mark := probe.fresh("reached")] = node.name, role
            body.node.append(probe.node("Identity", [probe.put(probe.fresh("one"), np.array(1, np.float32))], mark))

    def own(graph: onnx.GraphProto) -> dict[str, str]:
        return {name: name for node in graph.node for name in node.output if name in marks}

    left = set(marks)
    for found in _run(probe, _Lifter(probe, own, np.float32(NOT_REACHED)).lift(probe.graph), samples):
        if not (left := {mark for mark in left if found[mark] == NOT_REACHED}):
            break
    return {marks[mark] for mark in left}


class _Lifter:
    """Passes tensors out of bodies as further outputs. Only scalars can leave a loop, which gives the largest."""

    def __init__(
        self, probe: EditableGraph, own: Callable[[onnx.GraphProto], dict[str, str]], absent: np.ndarray | np.float32
    ) -> None:
        self._probe, self._own = probe, own
        self._absent = probe.put(probe.fresh("absent"), np.asarray(absent))
        self._flat = probe.put(probe.fresh("flat"), np.array([-1], np.int64))
        self._floor = probe.put(probe.fresh("floor"), np.array([NOT_REACHED], np.float32))
        self._shape = None if np.ndim(absent) else ()

    def lift(self, graph: onnx.GraphProto) -> dict[str, str]:
        """From the name of each tensor of the graph or inside it, to the name that it now has in the graph."""
        found, nodes = self._own(graph), []
        for node in graph.node:
            nodes.append(node)
            bodies = list(bodies_of(node).values())
            for body in bodies:
                for name, inner in self.lift(body).items():
                    node.output.append(result := self._probe.fresh(f"{name}/lifted"))
                    for branch in bodies:
                        self._add_output(branch, inner if branch is body else self._absent)
                    if node.op_type != "If":
                        nodes += self._largest(result, result := self._probe.fresh(result))
                        for setting in (held for held in node.attribute if held.name.startswith("scan_output_")):
                            setting.ints.append(0)
                    found[name] = result
        replace_nodes(graph, nodes)
        return found

    def _add_output(self, body: onnx.GraphProto, source: str) -> None:
        name = self._probe.fresh(f"{source}/{len(body.output)}")
        body.node.append(self._probe.node("Identity", [source], name))
        body.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, self._shape))

    def _largest(self, stacked: str, result: str) -> list[onnx.NodeProto]:
        probe = self._probe
        flat, padded = probe.fresh(f"{stacked}/flat"), probe.fresh(f"{stacked}/padded")
        return [
            probe.node("Reshape", [stacked, self._flat], flat),
            probe.node("Concat", [flat, self._floor], padded, axis=0),  # A loop may have no iteration.
            probe.node("ReduceMax", [padded], result, keepdims=0),
        ]


def _run(probe: EditableGraph, outputs: dict[str, str], samples: Iterable[Feed]) -> Iterator[Feed]:
    if not outputs:
        return
    session = probe.session(list(outputs.values()))

    def run(numbered: tuple[int, Feed]) -> Feed:
        index, sample = numbered
        try:
            found = session.run(sample)
        except RunError as error:
            message = f"The model rejects sample {index}: {error}"
            raise BadInput("data-mismatch", probe.subject, message, "Check its sizes and values.") from error
        return {name: found[output] for name, output in outputs.items()}

    numbered = enumerate(samples)
    yield from map(run, islice(numbered, 1))
    following = list(islice(numbered, affordable_threads()))
    if len(following) > 1:  # One sample has too little work for many threads, so each gets its share of the cores.
        session = probe.session(list(outputs.values()), usable_cores() // len(following))
    yield from in_order(run, chain(following, numbered), len(following))
