"""A graph being rewritten. Its weights stay in files, so copies are cheap and no size is too large."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, shape_inference, version_converter

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file
from tritongen.graph.onnx_file import graphs_of, load_model, opset_of, tensors_of
from tritongen.graph.session import Session
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.graph.weights import node_name, read_weight

_INLINE_BYTES = 1024
_DATA_FILE = "model.data"


class EditableGraph:
    def __init__(self, model: onnx.ModelProto, folder: Path, subject: str) -> None:
        self.model, self.graph, self.folder, self.subject = model, model.graph, folder, subject
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._names = {
            name for graph in graphs_of(model.graph) for node in graph.node for name in [node.name, *node.output]
        }
        self._names |= {*self.weights, *(value.name for value in model.graph.input)}
        self._file = folder / f"{uuid.uuid4().hex}.data"

    @classmethod
    def open(cls, source: Source, folder: Path, subject: str) -> "EditableGraph":
        """With every node named, and every constant that a layer reads as its weight an initializer."""
        model = load_model(source.path)
        for name in source.external:
            copy_file(source.files[name], folder / name)
        bench = cls(inliner.inline_local_functions(model) if model.functions else model, folder, subject)
        graph, names, nodes = bench.graph, set(), []
        for tensor in graph.initializer:
            bench._move_out(tensor)
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            if node.output[0] not in outputs and (array := bench._folded(node)) is not None:
                bench.put(node.output[0], array)
                continue
            node.name = bench.fresh(node_name(node)) if node_name(node) in names else node_name(node)
            names.add(node.name)
            nodes.append(node)
        inputs = [value for value in graph.input if value.name not in bench.weights]
        del graph.input[:], graph.value_info[:]
        graph.input.extend(inputs)
        bench.model.ir_version = max(bench.model.ir_version, 4)
        bench.set_nodes(nodes)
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
        tensor = numpy_helper.from_array(np.asarray(array), name)
        self._move_out(tensor)
        if name not in self.weights:
            self.weights[name] = self.graph.initializer.add()
        self.weights[name].CopyFrom(tensor)
        return name

    def node(self, kind: str, inputs: Sequence[str], output: str, **attributes: int) -> onnx.NodeProto:
        return helper.make_node(kind, inputs, [output], self.fresh(f"{output}/{kind}"), None, None, None, **attributes)

    def set_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        copies = onnx.GraphProto(node=nodes)
        del self.graph.node[:]
        self.graph.node.extend(copies.node)

    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        found = defaultdict(list)
        for node in self.graph.node:
            for name in node.input:
                found[name].append(node)
        return found

    def types(self) -> dict[str, int]:
        """The element type of each tensor whose type can be inferred."""
        graph = shape_inference.infer_shapes(self.model).graph
        values = [*graph.input, *graph.value_info, *graph.output]
        return {v.name: v.type.tensor_type.elem_type for v in values} | {
            n: t.data_type for n, t in self.weights.items()
        }

    def at_least(self, opset: int) -> "EditableGraph":
        if opset_of(self.model) >= opset:
            return self
        try:
            model = version_converter.convert_version(self.model, opset)
        except Exception as error:  # Its C++ raises several unrelated types.
            message = (
                f"This precision needs opset {opset}, and the graph cannot be raised from {opset_of(self.model)}: "
                f"{error}"
            )
            raise BadInput("opset-too-old", self.subject, message, f"Export it with opset {opset}.") from error
        model.ir_version = max(model.ir_version, 9 if opset >= 19 else 7)
        del model.graph.value_info[:]
        # The converter rewrites declared shapes with what it infers; the interface must stay as it was.
        for new, old in zip(
            [*model.graph.input, *model.graph.output], [*self.graph.input, *self.graph.output], strict=True
        ):
            new.CopyFrom(old)
        for node in model.graph.node:
            node.name = node_name(node)
        return EditableGraph(model, self.folder, self.subject)

    def session(self, exposed: Sequence[str] = ()) -> Session:
        """With only `exposed` as its outputs, if any are given. Nothing is fused, so Q/DQ is computed as written."""
        probe = self.copy()
        if exposed:
            del probe.graph.output[:]
            probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)
        probe._drop_unused()
        path = self.folder / f"{uuid.uuid4().hex}.onnx"
        path.write_bytes(probe.model.SerializeToString())
        return Session(path, self.subject, basic=True)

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
