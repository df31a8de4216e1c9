"""Measures a graph's tensors, also those inside bodies. ONNX Runtime returns only what the main graph holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput
from tritongen.graph.session import RunError
from tritongen.parallel import affordable_threads, in_order, usable_cores
from tritongen.precision.bodies import convertible_bodies
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.values import defined_in, name_of

_NOT_REACHED = np.array(-1, np.float32)
Body = tuple[str, str]
"""The name of a node, and that of the attribute which holds the body."""


def values(graph: EditableGraph, names: Sequence[str], samples: Iterable[Feed]) -> Iterator[Feed]:
    """Yield these FP32 tensors for each sample. None may be in a loop. One in a branch that is not taken is empty."""
    probe, wanted = graph.copy(), set(names)

    def select(scope: ir.Graph) -> dict[str, ir.Value]:
        return {name_of(value): value for node in scope for value in node.outputs if value.name in wanted}

    outputs = _Lifter(probe, select, np.zeros(0, np.float32)).output_names()
    return _run(probe, {name: outputs.get(name, name) for name in names}, samples)


def magnitudes(graph: EditableGraph, samples: Iterable[Feed]) -> Iterator[Feed]:
    """Yield the largest magnitude of every FP32 tensor, over all iterations. No activation leaves the graph."""
    probe = graph.copy()
    floats = probe.floats()

    def add_peaks(scope: ir.Graph) -> dict[str, ir.Value]:
        peaks = {}
        for value in filter(floats.__contains__, defined_in(scope)):
            absolute = probe.new_node("Abs", [value], f"{value.name}/magnitudes")
            peak = probe.new_node("ReduceMax", absolute.outputs, f"{value.name}/peak", keepdims=0)
            # Reduced at once, a tensor is still in the CPU's cache, and is freed early.
            if producer := value.producer():
                producer.append([absolute, peak])
            elif len(scope):
                scope[0].prepend([absolute, peak])
            else:
                scope.extend([absolute, peak])
            peaks[name_of(value)] = peak.outputs[0]
        return peaks

    return _run(probe, _Lifter(probe, add_peaks, _NOT_REACHED).output_names(), samples)


def unreached_bodies(graph: EditableGraph, samples: Iterable[Feed]) -> set[Body]:
    """Return the branches that no sample takes, and the loops that no sample enters."""
    if not any(map(convertible_bodies, graph.main)):
        return set()
    probe = graph.copy()
    marked: dict[str, Body] = {}
    marks: dict[ir.Graph, dict[str, ir.Value]] = {probe.main: {}}
    for node in probe.nodes():
        for role, body in convertible_bodies(node).items():
            identity = probe.new_node("Identity", [probe.add_weight("one", np.array(1, np.float32))], "reached")
            body.append(identity)
            name = name_of(identity.outputs[0])
            marked[name] = name_of(node), role
            marks[body] = {name: identity.outputs[0]}
    unreached = set(marked)
    for outputs in _run(probe, _Lifter(probe, marks.__getitem__, _NOT_REACHED).output_names(), samples):
        unreached = {name for name in unreached if outputs[name] == _NOT_REACHED}
        if not unreached:
            break
    return {marked[name] for name in unreached}


class _Lifter:
    """Passes tensors out of bodies as further outputs. Only scalars can leave a loop, which gives the largest."""

    def __init__(self, probe: EditableGraph, select: Callable[[ir.Graph], dict[str, ir.Value]], absent: Array) -> None:
        """`select` names the tensors to measure in one graph. `absent` stands for one in a branch that is not taken."""
        self._probe, self._select = probe, select
        self._absent = probe.add_weight("absent", absent)
        self._flat = probe.add_weight("flat", np.array([-1], np.int64))
        self._floor = probe.add_weight("floor", _NOT_REACHED[None])
        self._shape = None if absent.ndim else ir.Shape(())

    def output_names(self) -> dict[str, str]:
        """Lift all selected tensors, and return the name that each now has in the main graph."""
        return {name: name_of(value) for name, value in self._lift(self._probe.main).items()}

    def _lift(self, scope: ir.Graph) -> dict[str, ir.Value]:
        lifted = self._select(scope)
        for node in list(scope):
            bodies = list(convertible_bodies(node).values())
            for body in bodies:
                for name, inner in self._lift(body).items():
                    for branch in bodies:
                        self._add_output(branch, inner if branch is body else self._absent)
                    node.resize_outputs(len(node.outputs) + 1)
                    node.outputs[-1].name = self._probe.unique_name(f"{name}/lifted")
                    lifted[name] = node.outputs[-1] if node.op_type == "If" else self._largest_of_last_output(node)
        return lifted

    def _add_output(self, body: ir.Graph, source: ir.Value) -> None:
        identity = self._probe.new_node("Identity", [source], f"{source.name}/{len(body.outputs)}")
        body.append(identity)
        body.outputs.append(identity.outputs[0])
        body.outputs[-1].type, body.outputs[-1].shape = ir.TensorType(ir.DataType.FLOAT), self._shape

    def _largest_of_last_output(self, loop: ir.Node) -> ir.Value:
        for name in ("scan_output_axes", "scan_output_directions"):  # A Scan has an entry for each stacked output.
            if name in loop.attributes:
                loop.attributes.add(ir.AttrInt64s(name, [*loop.attributes[name].as_ints(), 0]))
        probe, stacked = self._probe, loop.outputs[-1]
        flat = probe.new_node("Reshape", [stacked, self._flat], f"{stacked.name}/flat")
        # A loop may have no iteration.
        padded = probe.new_node("Concat", [flat.outputs[0], self._floor], f"{stacked.name}/padded", axis=0)
        largest = probe.new_node("ReduceMax", padded.outputs, f"{stacked.name}/largest", keepdims=0)
        loop.append([flat, padded, largest])
        return largest.outputs[0]


def _run(probe: EditableGraph, outputs: dict[str, str], samples: Iterable[Feed]) -> Iterator[Feed]:
    if not outputs:
        return
    session = probe.session(list(outputs.values()))

    def run(numbered: tuple[int, Feed]) -> Feed:
        index, sample = numbered
        try:
            answers = session.run(sample)
        except RunError as error:
            message = f"The model rejects sample {index}: {error}"
            raise BadInput("data-mismatch", probe.subject, message, "Check its sizes and values.") from error
        return {name: answers[output] for name, output in outputs.items()}

    numbered = enumerate(samples)
    yield from map(run, islice(numbered, 1))
    following = list(islice(numbered, affordable_threads()))
    if len(following) > 1:  # One sample has too little work for many threads, so each gets its share of the cores.
        session = probe.session(list(outputs.values()), usable_cores() // len(following))
    yield from in_order(run, chain(following, numbered), len(following))
