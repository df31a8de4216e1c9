"""A graph being rewritten. Its weights stay in files, so copies are cheap and no size is too large."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file
from tritongen.graph.nodes import replace_nodes
from tritongen.graph.onnx_file import graphs_of, load_model, opset_of, tensors_of
from tritongen.graph.plugins import import_plugin_domains
from tritongen.graph.session import Session
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.graph.weights import node_name, read_weight
from tritongen.precision.bodies import (
    bodies_of,
    defined_in,
    give_outputs_nodes,
    name_apart,
    nodes_of,
    scopes_of,
)
from tritongen.precision.operators import is_standard, tensor_types

REPEATED = "#"
"""Where nodes share a name, as in two branches, the second one is called NAME#2."""
_OPSET_OF_CAST = 13
_HIDING_DOMAIN = "tritongen.hidden"
_INLINE_BYTES = 1024
_DATA_FILE = "model.data"


class EditableGraph:
    def __init__(self, model: onnx.ModelProto, folder: Path, subject: str) -> None:
        self.model, self.graph, self.folder, self.subject = model, model.graph, folder, subject
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._names = {node.name for graph in graphs_of(model.graph) for node in graph.node}
        self._names |= {name for graph in graphs_of(model.graph) for name in defined_in(graph)}
        self._file = folder / f"{uuid.uuid4().hex}.data"

    @classmethod
    def open(cls, source: Source, folder: Path, subject: str) -> "EditableGraph":
        """With functions inlined, and a name of its own for every node and tensor.

        Every constant that a layer reads as its weight, in a body too, is an initializer of the main graph.
        """
        model = load_model(source.path)
        import_plugin_domains(model)
        for name in source.external:
            copy_file(source.files[name], folder / name)
        bench = cls(inliner.inline_local_functions(model) if model.functions else model, folder, subject)
        if not opset_of(bench.model):  # A model of trees or of ONNX Runtime's operators needs none, but Cast does.
            bench.model.opset_import.append(helper.make_opsetid("", _OPSET_OF_CAST))
        for tensor in bench.graph.initializer:
            bench._move_out(tensor)
        name_apart(bench.graph, bench.fresh)
        bench._tidy(bench.graph)
        bench._name_nodes()
        bench.model.ir_version = max(bench.model.ir_version, 4)
        return bench.copy()  # Protobuf frees the weights' memory only with the whole message.

    def copy(self) -> "EditableGraph":
        return EditableGraph(onnx.ModelProto.FromString(self.model.SerializeToString()), self.folder, self.subject)

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)

    def fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def array(self, name: str) -> Array:
        return read_weight(self.weights[name], self.folder)

    def put(self, name: str, array: Array) -> str:
        self._keep(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, kind: str, inputs: Sequence[str], output: str, **attributes: int) -> onnx.NodeProto:
        return helper.make_node(kind, inputs, [output], self.fresh(f"{output}/{kind}"), None, None, None, **attributes)

    def nodes(self) -> list[onnx.NodeProto]:
        """With those inside bodies."""
        return list(nodes_of(self.graph))

    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes():
            for name in filter(None, node.input):
                found[name].append(node)
        return found

    def types(self) -> dict[str, int]:
        return tensor_types(self.model)

    def at_least(self, opset: int) -> "EditableGraph":
        if opset_of(self.model) >= opset:
            return self
        try:
            model = _with_opset(self.model, opset)
        except Exception as error:  # Its C++ raises several unrelated types.
            message = (
                f"This precision needs opset {opset}, and the graph cannot be raised from {opset_of(self.model)}: "
                f"{error}"
            )
            raise BadInput("opset-too-old", self.subject, message, f"Export it with opset {opset}.") from error
        model.ir_version = max(model.ir_version, 9 if opset >= 19 else 7)
        # The converter rewrites declared shapes with what it infers; the interface must stay as it was.
        for new, old in zip(
            [*model.graph.input, *model.graph.output], [*self.graph.input, *self.graph.output], strict=True
        ):
            new.CopyFrom(old)
        raised = EditableGraph(model, self.folder, self.subject)
        name_apart(raised.graph, raised.fresh)
        for graph in scopes_of(raised.graph):
            raised._forget_shapes(graph)
        for body in (body for node in raised.graph.node for body in bodies_of(node).values()):
            raised._tidy(body)
        raised._name_nodes()
        return raised

    def session(self, exposed: Sequence[str] = (), threads: int | None = None) -> Session:
        """With only `exposed` as its outputs, if any are given. Nothing is fused, so Q/DQ is computed as written."""
        probe = self.copy()
        if exposed:
            del probe.graph.output[:]
            probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)
        probe._drop_unused()
        path = self.folder / f"{uuid.uuid4().hex}.onnx"
        path.write_bytes(probe.model.SerializeToString())
        return Session(path, self.subject, basic=True, as_listed=bool(exposed), threads=threads)

    def save(self, folder: Path, *, external: bool) -> None:
        """Writes one file, or with `external` keeps the weights in a second one."""
        final = self.copy()
        final._drop_unused()
        final._file = folder / _DATA_FILE
        for tensor in (tensor for tensor in tensors_of(final.model) if tensor.data_location == tensor.EXTERNAL):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            with (self.folder / entries["location"]).open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                content = file.read(int(entries.get("length") or read_weight(tensor, self.folder).nbytes))
            tensor.ClearField("data_location")
            del tensor.external_data[:]
            if external:
                final._store(tensor, content)
            else:
                tensor.raw_data = content
        (folder / MODEL_FILE).write_bytes(final.model.SerializeToString())

    def _tidy(self, graph: onnx.GraphProto) -> None:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        del graph.input[:]
        graph.input.extend(inputs)
        if graph is not self.graph:
            give_outputs_nodes(graph, self.fresh)
            for tensor in graph.initializer:
                self._keep(tensor)
            del graph.initializer[:]
        outputs, nodes = {value.name for value in graph.output}, []
        for node in graph.node:
            if node.domain == "ai.onnx":
                node.domain = ""
            for body in bodies_of(node).values():
                self._tidy(body)
            if node.output[0] not in outputs and (array := self._folded(node)) is not None:
                self.put(node.output[0], array)
            else:
                nodes.append(node)
        replace_nodes(graph, nodes)
        self._forget_shapes(graph)

    def _forget_shapes(self, graph: onnx.GraphProto) -> None:
        """Only the declared types of what custom operators give are kept, since nothing else tells those."""
        opset = opset_of(self.model)
        custom = {name for node in graph.node if not is_standard(node, opset) for name in node.output}
        kinds = {value.name: value.type.tensor_type.elem_type for value in graph.value_info if value.name in custom}
        del graph.value_info[:]
        graph.value_info.extend(helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items() if kind)

    def _name_nodes(self) -> None:
        counts = Counter[str]()
        for node in (node for graph in scopes_of(self.graph) for node in graph.node):
            counts[name := node_name(node)] += 1
            node.name = name if counts[name] == 1 else self.fresh(f"{name}{REPEATED}{counts[name]}")

    def _keep(self, tensor: onnx.TensorProto) -> None:
        self._move_out(tensor)
        if tensor.name not in self.weights:
            self.weights[tensor.name] = self.graph.initializer.add()
        self.weights[tensor.name].CopyFrom(tensor)

    def _drop_unused(self) -> None:
        used = {name for graph in graphs_of(self.graph) for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs_of(self.graph) for value in graph.output}
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used:
                del self.graph.initializer[index]

    def _folded(self, node: onnx.NodeProto) -> Array | None:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return read_weight(node.attribute[0].t, self.folder)
        if node.op_type == "Constant" and node.attribute[0].name in ("value_float", "value_floats"):
            return np.array(helper.get_attribute_value(node.attribute[0]), np.float32)
        if node.op_type in ("Identity", "Transpose") and node.input[0] in self.weights:
            order = next((list(attribute.ints) for attribute in node.attribute), None)
            return (
                self.array(node.input[0]).transpose(order) if node.op_type == "Transpose" else self.array(node.input[0])
            )
        return None

    def _move_out(self, tensor: onnx.TensorProto) -> None:
        if len(content := tensor.raw_data) > _INLINE_BYTES:
            tensor.ClearField("raw_data")
            self._store(tensor, content)

    def _store(self, tensor: onnx.TensorProto, content: bytes) -> None:
        with self._file.open("ab") as file:
            file.write(bytes(-file.tell() % 64))
            for key, value in (("location", self._file.name), ("offset", file.tell()), ("length", len(content))):
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)
        tensor.data_location = tensor.EXTERNAL


def _with_opset(source: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The converter refuses ONNX Runtime's own operators in ONNX's domain, but passes over those of other domains."""
    model = onnx.ModelProto.FromString(source.SerializeToString())
    for node in nodes_of(model.graph):
        if not node.domain and not is_standard(node, opset_of(source)):
            node.domain = _HIDING_DOMAIN
    model.opset_import.append(helper.make_opsetid(_HIDING_DOMAIN, 1))
    model = version_converter.convert_version(model, opset)
    model.opset_import.remove(helper.make_opsetid(_HIDING_DOMAIN, 1))
    for node in (node for node in nodes_of(model.graph) if node.domain == _HIDING_DOMAIN):
        node.domain = ""
    return model
