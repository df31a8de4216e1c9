"""Cuts a graph down to some of its nodes, as a model of its own."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tritongen.data.arrays import Feed, numpy_type
from tritongen.errors import BadInput
from tritongen.files.cache import scratch_folder
from tritongen.graph.nodes import first_output, inferred, needed_for, reads
from tritongen.graph.onnx_file import bodies_of, external_tensors, load_model
from tritongen.graph.session import RunError, Session
from tritongen.graph.source import MODEL_FILE
from tritongen.graph.weights import attribute
from tritongen.records.interface import Profile, ShapeRange

NodePath = tuple[int, ...]
"""The index of a node. For one in a body, that is followed by the index of the body and its place there."""

_Ranges = dict[str, list[ShapeRange]]
"""For each tensor, its range in each profile."""

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ENDS = ("min", "opt", "max")


@dataclass(frozen=True)
class Cut:
    model: onnx.ModelProto
    profiles: list[Profile]
    """The ranges of the inputs that took the place of removed nodes."""
    folder: Path
    """The folder that holds the source's external data."""

    def save(self, path: Path) -> None:
        """Write the cut. The external weights that it uses go into one file beside it."""
        model, data = onnx.ModelProto(), path.with_suffix(".data")
        model.CopyFrom(self.model)
        data.unlink(missing_ok=True)
        if tensors := external_tensors(model):
            import onnx_ir as ir

            sources = [ir.serde.deserialize_tensor(tensor, self.folder) for tensor in tensors]
            copies = ir.external_data.convert_tensors_to_external(sources, data.parent, data.name)
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.CopyFrom(ir.serde.serialize_tensor(copy))
        path.write_bytes(model.SerializeToString())


class Cutter:
    def __init__(self, path: Path, profiles: Sequence[Profile]) -> None:
        """`profiles` hold the ranges of the dynamic inputs."""
        self._path, self._profiles, self.model = path, profiles, load_model(path)
        self.nodes = dict(_places(self.model.graph))
        """Every node by its path, in the order of `nodes_of`."""
        self.types = inferred(path)
        self._ranges: dict[NodePath, _Ranges] = {}

    def up_to(self, place: NodePath) -> Cut:
        """Cut out this node and all that come before it."""
        return self._cut(_until(self.model.graph, place, keeps_all=True), {})

    def around(self, place: NodePath, depth: float) -> Cut:
        """Cut out this node, and those that lead to it within `depth` steps, or that no input can replace."""
        nodes = _until(self.model.graph, place, keeps_all=False)
        if depth < math.inf and place not in self._ranges:
            self._ranges[place] = self._measure(nodes[:-1])
        ranges = self._ranges.get(place, {})
        return self._cut(_leading_to_last(nodes, depth, ranges), ranges)

    def whole(self) -> Cut:
        return Cut(self.model, [{} for _ in self._profiles], self._path.parent)

    def ends(self) -> list[NodePath]:
        """Return the nodes at which a prefix can be judged: those that compute floats from the inputs, or an output.

        Sizes and quantized values are left out, since TensorRT gives them as outputs only in some cases.
        """
        graph = self.model.graph
        computed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        outputs = {value.name for value in graph.output}
        needed = {name for index in needed_for(graph.node, outputs) for name in reads(graph.node[index])}
        ends: list[NodePath] = []
        for index, node in enumerate(graph.node):
            is_computed = node.op_type not in ("Shape", "Size") and bool(reads(node) & computed)
            if is_computed:
                computed.update(node.output)
            kind = self.types.get(_loose_ends([node])[0])
            is_judged = is_computed and needed.intersection(node.output) and kind and kind.elem_type in _FLOATS
            if is_judged or outputs.intersection(node.output):
                ends.append((index,))
        return ends

    def between(self, before: Sequence[NodePath], after: Sequence[NodePath]) -> list[NodePath]:
        """Return the nodes that `leading_to(after)` has and `leading_to(before)` lacks, except constants."""
        added = sorted(set(self._needed_by(after)) - set(self._needed_by(before)))
        return [(index,) for index in added if self.model.graph.node[index].op_type != "Constant"]

    def leading_to(self, ends: Sequence[NodePath]) -> Cut:
        """Cut out these nodes of the main graph and all that they need. No inner tensor becomes an output."""
        nodes = [self.model.graph.node[index] for index in self._needed_by(ends)]
        cut = self._cut(nodes, {})
        made = {name for node in nodes for name in node.output} - {value.name for value in cut.model.graph.output}
        cut.model.graph.output.extend(value for value in self.model.graph.output if value.name in made)
        return cut

    def _needed_by(self, ends: Sequence[NodePath]) -> list[int]:
        nodes = self.model.graph.node
        return needed_for(nodes, (name for (index,) in ends for name in nodes[index].output if name))

    def trivial(self) -> Cut:
        """Return a graph that every working builder can build."""
        x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4])] for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "trivial", x, y)
        model = helper.make_model(graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)
        return Cut(model, [{} for _ in self._profiles], self._path.parent)

    def holders(self, place: NodePath) -> list[onnx.NodeProto]:
        """Return the If, Loop and Scan nodes around a node, from the inside out."""
        return [self.nodes[place[:length]] for length in range(len(place) - 2, 0, -2)]

    def _measure(self, nodes: list[onnx.NodeProto]) -> _Ranges:
        """Run the nodes at each profile's ends, for the tensors that an input can replace. Integers may be sizes."""
        graph = self.model.graph
        computed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        taps = []
        for node in nodes:
            if node.op_type != "Shape" and reads(node) & computed:
                computed.update(node.output)
                taps += [name for name in node.output if name in self.types and self.types[name].elem_type in _FLOATS]
        if not taps:
            return {}
        cut = self._cut([*nodes, *(helper.make_node("Shape", [name], [f"{name}__shape"]) for name in taps)], {})
        del cut.model.graph.output[:]
        cut.model.graph.output.extend(
            helper.make_tensor_value_info(f"{n}__shape", TensorProto.INT64, None) for n in taps
        )
        try:
            with scratch_folder() as folder:
                cut.save(folder / MODEL_FILE)
                session = Session(folder / MODEL_FILE, "cut", basic=True)
                runs = [[session.run(_ones(session, profile, end)) for end in _ENDS] for profile in self._profiles]
        except (BadInput, RunError):  # The nodes then keep the graph's own inputs.
            return {}
        ranges = {}
        for name in taps:
            shapes = [[tuple(run[f"{name}__shape"].tolist()) for run in ends] for ends in runs]
            if len({len(shape) for ends in shapes for shape in ends}) == 1 and shapes[0][0]:
                ranges[name] = [ShapeRange(min=low, opt=usual, max=high) for low, usual, high in shapes]
        return ranges

    def _cut(self, nodes: list[onnx.NodeProto], ranges: _Ranges) -> Cut:
        whole, used = self.model.graph, set[str]().union(*map(reads, nodes))
        inputs = [value for value in whole.input if value.name in used]
        weights = [tensor for tensor in whole.initializer if tensor.name in used]
        sparse = [tensor for tensor in whole.sparse_initializer if tensor.values.name in used]
        made = {name for node in whole.node for name in node.output} - {name for node in nodes for name in node.output}
        replaced = sorted(used & made)
        inputs += [
            helper.make_tensor_value_info(name, self.types[name].elem_type, _dims(ranges[name])) for name in replaced
        ]
        outputs = [self._output(name) for name in _loose_ends(nodes)]
        if bodies_of(nodes[-1]) and nodes[-1] not in whole.node:  # Its body was cut.
            shape: list[int | None] = [1] if nodes[-1].op_type == "If" else [None, 1]
            outputs[-1] = helper.make_tensor_value_info(outputs[-1].name, TensorProto.FLOAT, shape)
        graph = helper.make_graph(nodes, "cut", inputs, outputs, weights, sparse_initializer=sparse)
        model = helper.make_model(
            graph,
            ir_version=self.model.ir_version,
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
        )
        profiles = [{name: ranges[name][index] for name in replaced} for index in range(len(self._profiles))]
        return Cut(model, profiles, self._path.parent)

    def _output(self, name: str) -> onnx.ValueInfoProto:
        kind = self.types.get(name) or onnx.TypeProto.Tensor(elem_type=TensorProto.FLOAT)
        shape = [None] * len(kind.shape.dim) if kind.HasField("shape") else None
        return helper.make_tensor_value_info(name, kind.elem_type, shape)


def _places(graph: onnx.GraphProto) -> Iterator[tuple[NodePath, onnx.NodeProto]]:
    for index, node in enumerate(graph.node):
        for number, body in enumerate(bodies_of(node)):
            yield from (((index, number, *place), inner) for place, inner in _places(body))
        yield (index,), node


def _until(graph: onnx.GraphProto, place: NodePath, *, keeps_all: bool) -> list[onnx.NodeProto]:
    last = graph.node[place[0]]
    if len(place) > 1:
        last = _with_body(last, place[1], _until(bodies_of(last)[place[1]], place[2:], keeps_all=keeps_all))
    nodes = [*graph.node[: place[0]], last]
    if not keeps_all:
        return _leading_to_last(nodes, math.inf, ())
    used = set[str]().union(*map(reads, nodes))
    return [node for node in nodes[:-1] if node.op_type != "Constant" or node.output[0] in used] + [last]


def _leading_to_last(
    nodes: Sequence[onnx.NodeProto], depth: float, replaceable: Collection[str]
) -> list[onnx.NodeProto]:
    kept, steps = [nodes[-1]], dict.fromkeys(reads(nodes[-1]), 1)
    for node in reversed(nodes[:-1]):
        wanted = {name: steps[name] for name in node.output if name in steps}
        if any(away <= depth or name not in replaceable for name, away in wanted.items()):
            kept.append(node)
            away = min(wanted.values()) + 1
            steps |= {name: min(away, steps.get(name, away)) for name in reads(node)}
    return kept[::-1]


def _loose_ends(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Return an output of each node that no other node reads. TensorRT skips a node that leads to no output."""
    used = set[str]().union(*map(reads, nodes))
    ends = (node for node in nodes if used.isdisjoint(node.output))
    return [node.output[-1] if bodies_of(node) else first_output(node) for node in ends]


def _with_body(holder: onnx.NodeProto, number: int, nodes: list[onnx.NodeProto]) -> onnx.NodeProto:
    """Return a copy of an If, Loop or Scan in which these nodes are the body, since some fail only inside one.

    What a loop carries passes through unchanged, and the last output is a number that depends on all the nodes.
    """
    body, stem = bodies_of(holder)[number], f"{first_output(holder)}__cut"
    counters = 1 if holder.op_type == "Loop" else 0
    carried = body.input[counters : len(body.input) - attribute(holder, "num_scan_inputs", 0)]
    outputs = [helper.make_value_info(f"{stem}_{value.name}", value.type) for value in carried]
    passed = [helper.make_node("Identity", [value.name], [f"{stem}_{value.name}"]) for value in carried]
    used = set[str]().union(*map(reads, nodes))
    weights = [tensor for tensor in body.initializer if tensor.name in used]
    total = helper.make_tensor_value_info(f"{stem}_total", TensorProto.FLOAT, [1])
    shortened = helper.make_graph(
        [*nodes, *passed, *_total(_loose_ends(nodes), total.name)], body.name, body.input, [*outputs, total], weights
    )
    zero = helper.make_node("Constant", [], [total.name], value=helper.make_tensor("", TensorProto.FLOAT, [1], [0]))
    bodies = [helper.make_graph([zero], "other", [], [total])] * len(bodies_of(holder))
    bodies[number] = shortened
    names = [setting.name for setting in holder.attribute if setting.type == setting.GRAPH]
    count = len(carried) - counters + 1  # A Loop does not return its condition.
    copy = helper.make_node(holder.op_type, holder.input, [f"{stem}_{n}" for n in range(count)], holder.name)
    copy.attribute.extend(map(helper.make_attribute, names, bodies))
    copy.attribute.extend(a for a in holder.attribute if a.name not in names and not a.name.startswith("scan_output"))
    return copy


def _total(tensors: Sequence[str], name: str) -> Iterator[onnx.NodeProto]:
    yield helper.make_node("Constant", [], [f"{name}_flat"], value=helper.make_tensor("", TensorProto.INT64, [1], [-1]))
    for index, tensor in enumerate(tensors):
        yield helper.make_node("Cast", [tensor], [f"{name}_{index}_float"], to=TensorProto.FLOAT)
        yield helper.make_node("Reshape", [f"{name}_{index}_float", f"{name}_flat"], [f"{name}_{index}_flat"])
        yield helper.make_node("ReduceMax", [f"{name}_{index}_flat"], [f"{name}_{index}"])
    yield helper.make_node("Sum", [f"{name}_{index}" for index in range(len(tensors))], [name])


def _ones(session: Session, profile: Profile, end: str) -> Feed:
    """Return a feed of ones. Only shapes are measured, and 1 is valid as an index, a length and a mask."""
    shapes = {tensor.name: tensor.shape for tensor in session.inputs} | {n: getattr(r, end) for n, r in profile.items()}
    return {tensor.name: np.ones(shapes[tensor.name], numpy_type(tensor.datatype)) for tensor in session.inputs}


def _dims(ranges: Sequence[ShapeRange]) -> list[int | str]:
    """A dynamic axis is named after its range, so that the saved graph shows it."""
    sizes = zip(*(shape for sizes in ranges for shape in (sizes.min, sizes.opt, sizes.max)), strict=True)
    return [axis[0] if len(set(axis)) == 1 else f"from_{min(axis)}_to_{max(axis)}" for axis in sizes]
