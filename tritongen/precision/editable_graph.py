"""A graph that is being rewritten. Its weights stay in files, so copies are cheap and no size is too large."""

import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file
from tritongen.graph.onnx_file import external_tensors, graphs_of, load_model
from tritongen.graph.session import Session
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.graph.weights import weight_tensors
from tritongen.precision.bodies import convertible_bodies, convertible_nodes
from tritongen.precision.importing import normalized, to_ir, with_opset
from tritongen.precision.operators import tensor_types
from tritongen.precision.values import array_of, defined_in, is_weight, name_of, read_tensor, replace_output

REPEATED = "#"
"""Where nodes share a name, as in two branches, the second one is called NAME#2."""
_INLINE_BYTES = 1024
_ALIGNMENT = 64
_DATA_FILE = "model.data"


class EditableGraph:
    """A model in onnx-ir. Every node and value has a name of its own, which it keeps in every copy."""

    def __init__(self, model: ir.Model, folder: Path, subject: str) -> None:
        self.model, self.folder, self.subject = model, folder, subject
        self.main = model.graph
        self.opset = max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))
        self._names = {node.name for node in self.main.all_nodes()}
        for graph in model.graphs():
            self._names.update(graph.initializers, map(name_of, defined_in(graph)))
        self._types: dict[str, int] | None = None
        self._file = _new_data_file(folder)

    @classmethod
    def open(cls, source: Source, folder: Path, subject: str) -> "EditableGraph":
        """Read a model, and inline its functions. `folder` gets the files of its weights.

        Every constant that a layer reads as its weight, in a body too, becomes an initializer of the main graph.
        """
        for name in source.external:
            copy_file(source.files[name], folder / name)
        model, file = normalized(load_model(source.path)), _new_data_file(folder)
        for body in graphs_of(model.graph):
            outputs = {value.name for value in body.output}
            for name, tensor in weight_tensors(body).items():
                if name not in outputs:
                    _move_out(tensor, file)
        graph = cls(to_ir(model, folder), folder, subject)
        graph._name_values_apart()
        graph._hoist_constants(graph.main)
        graph._name_nodes_apart()
        return graph

    def with_opset_at_least(self, opset: int) -> "EditableGraph":
        if self.opset >= opset:
            return self
        try:
            model = with_opset(self.to_proto(), opset)
        except Exception as error:  # Its C++ raises several unrelated types.
            message = f"This precision needs opset {opset}, and the graph cannot be raised from {self.opset}: {error}"
            raise BadInput("opset-too-old", self.subject, message, f"Export it with opset {opset}.") from error
        raised = EditableGraph(to_ir(model, self.folder), self.folder, self.subject)
        raised._name_values_apart()
        for node in raised.main:
            for body in convertible_bodies(node).values():
                raised._hoist_constants(body)
        raised._name_nodes_apart()
        return raised

    def copy(self) -> "EditableGraph":
        copy = EditableGraph(self.model.clone(), self.folder, self.subject)
        copy._types = self._types
        return copy

    def discard(self) -> None:
        """Delete the weights that were added to this copy."""
        self._file.unlink(missing_ok=True)

    def nodes(self) -> list[ir.Node]:
        """Return the nodes, with those of each convertible body before the node that holds it."""
        return list(convertible_nodes(self.main))

    def scopes(self) -> list[ir.Graph]:
        """Return the main graph, and then the convertible bodies."""
        return [self.main, *(body for node in self.nodes() for body in convertible_bodies(node).values())]

    def types(self) -> dict[ir.Value, int]:
        """Return the element type of each value whose type can be inferred. It is 0 for one that is no tensor."""
        if self._types is None:
            self._types = tensor_types(self.to_proto())
        values = [*(value for scope in self.scopes() for value in defined_in(scope)), *self.main.initializers.values()]
        return {value: self._types[name_of(value)] for value in values if value.name in self._types}

    def floats(self) -> set[ir.Value]:
        """Return the FP32 values."""
        return {value for value, kind in self.types().items() if kind == ir.DataType.FLOAT}

    def unique_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        self._types = None  # Every edit that changes a type names something, or sets a weight.
        return name

    def add_weight(self, name: str, array: Array) -> ir.Value:
        weight = ir.Value(name=self.unique_name(name))
        self.set_weight(weight, array)
        return weight

    def set_weight(self, weight: ir.Value, array: Array) -> None:
        tensor = numpy_helper.from_array(np.asarray(array), weight.name)
        _move_out(tensor, self._file)
        weight.const_value = ir.serde.deserialize_tensor(tensor, self.folder)
        self.main.register_initializer(weight)
        self._types = None

    def new_node(self, op_type: str, inputs: Sequence[ir.Value], output: str | ir.Value, **attributes: int) -> ir.Node:
        """Return a node that is in no graph yet. An `output` that is a name is made unique."""
        value = ir.Value(name=self.unique_name(output)) if isinstance(output, str) else output
        return ir.node(op_type, inputs, attributes, outputs=[value], name=self.unique_name(f"{value.name}/{op_type}"))

    def insert_before(
        self, reader: ir.Node, op_type: str, inputs: Sequence[ir.Value], output: str, **attributes: int
    ) -> ir.Value:
        """Add a node just before `reader`, and return the new node's output."""
        node = self.new_node(op_type, inputs, output, **attributes)
        reader.prepend(node)
        return node.outputs[0]

    def to_proto(self) -> onnx.ModelProto:
        return ir.serde.serialize_model(self.model)

    def session(self, exposed: Sequence[str] = (), threads: int | None = None) -> Session:
        """Load the graph with no fusions, so that Q/DQ is computed as written. `exposed` replaces its outputs."""
        self._drop_unused_weights()
        model = self.to_proto()
        if exposed:
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)
        path = self.folder / f"{uuid.uuid4().hex}.onnx"
        path.write_bytes(model.SerializeToString())
        return Session(path, self.subject, basic=True, as_listed=bool(exposed), threads=threads)

    def save(self, folder: Path, *, external: bool) -> None:
        """Write the model as one file, or with `external`, its large weights as a second file."""
        self._drop_unused_weights()
        path = folder / MODEL_FILE
        if external:
            ir.save(
                self.model,
                path,
                external_data=_DATA_FILE,
                size_threshold_bytes=_INLINE_BYTES + 1,
                alignment=_ALIGNMENT,
                align_threshold=0,
            )
            if not (folder / _DATA_FILE).stat().st_size:
                (folder / _DATA_FILE).unlink()
            return
        model = self.to_proto()
        for tensor in external_tensors(model):  # onnx-ir's `load_to_model` would hold every weight once more.
            tensor.raw_data = ir.serde.deserialize_tensor(tensor, self.folder).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        path.write_bytes(model.SerializeToString())

    def _drop_unused_weights(self) -> None:
        for name, weight in list(self.main.initializers.items()):
            if not weight.uses() and not weight.is_graph_output():
                del self.main.initializers[name]

    def _name_values_apart(self) -> None:
        """Rename the values of bodies until no two of the model share a name, as those of two branches often do."""
        taken: set[str] = set()
        for graph in self.model.graphs():
            for value in dict.fromkeys([*graph.initializers.values(), *defined_in(graph)]):
                if value.name in taken:
                    value.name = self.unique_name(name_of(value))
                taken.add(name_of(value))

    def _name_nodes_apart(self) -> None:
        counts = Counter[str]()
        for scope in self.scopes():
            for node in scope:
                name = node.name or f"{node.op_type}_{node.outputs[0].name}"
                counts[name] += 1
                node.name = name if counts[name] == 1 else self.unique_name(f"{name}{REPEATED}{counts[name]}")
                self._names.add(node.name)

    def _hoist_constants(self, graph: ir.Graph) -> None:
        """Make the constants of a graph, and of the bodies inside it, initializers of the main graph."""
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        if graph is not self.main:
            self._separate_outputs(graph)
            for name in list(graph.initializers):
                self.main.register_initializer(graph.initializers.pop(name))
        for node in graph:
            for body in convertible_bodies(node).values():
                self._hoist_constants(body)
            if not node.outputs[0].is_graph_output() and (array := _constant_result(node)) is not None:
                weight = ir.Value(name=node.outputs[0].name)
                self.set_weight(weight, array)
                node.outputs[0].replace_all_uses_with(weight)
                graph.remove(node, safe=True)

    def _separate_outputs(self, body: ir.Graph) -> None:
        """Put an Identity before an output that is a weight, or a float that is also an input or an earlier output.

        Each can then change its type alone. TensorRT refuses an Identity on the condition that a counted Loop keeps.
        """
        for index, value in enumerate(body.outputs):
            is_shared = value.is_graph_input() or value in body.outputs[:index]
            may_be_float = not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.FLOAT
            if value.is_initializer() or (is_shared and may_be_float):
                identity = self.new_node("Identity", [value], f"{value.name}/output")
                identity.name = f"Identity_{identity.outputs[0].name}"
                body.append(identity)
                replace_output(body, index, identity.outputs[0])


def _constant_result(node: ir.Node) -> Array | None:
    """Return the output of a Constant, or of a node that only passes a weight on or transposes it."""
    if node.op_type == "Constant":
        name, attribute = next(iter(node.attributes.items()))
        if name == "value":
            return read_tensor(attribute.as_tensor())
        if name in ("value_float", "value_floats"):
            return np.array(attribute.value, np.float32)
    elif node.op_type in ("Identity", "Transpose") and (weight := node.inputs[0]) is not None and is_weight(weight):
        array = array_of(weight)
        return array.transpose(node.attributes.get_ints("perm")) if node.op_type == "Transpose" else array
    return None


def _new_data_file(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.data"


def _move_out(tensor: onnx.TensorProto, path: Path) -> None:
    """Append a large tensor's data to a file, and make the tensor refer to it there."""
    if len(content := tensor.raw_data) > _INLINE_BYTES:
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            set_external_data(tensor, path.name, file.tell(), len(content))
            file.write(content)
        tensor.ClearField("raw_data")
