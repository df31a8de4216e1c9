"""Reads an ONNX file without its external weights, and checks that those are all there.

This package works on protobuf, not on onnx-ir as `precision` does. Every first build and `lint` go through it, and
onnx-ir is slow to import. It also refuses or repairs some of the malformed graphs that must be diagnosed.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from tritongen.errors import BadInput
from tritongen.files.text import require_file, require_model

_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint",
    b"\x80\x02": "a Python pickle",
    b"\x80\x04": "a Python pickle",
    b"\x1f\x8b": "a gzip archive",
    b"\x89HDF": "an HDF5 file",
    b"ftrt": "a TensorRT plan",
    b"vtrt": "a TensorRT-RTX plan",
    b"<": "a web page",
    b"{": "JSON",
}


def load_model(path: Path) -> onnx.ModelProto:
    require_model(path)
    model, content = onnx.ModelProto(), path.read_bytes()
    try:
        model.ParseFromString(content)
        if model.HasField("graph") and model.opset_import and model.graph.output:
            return model
    except DecodeError:
        pass
    if content.startswith(b"\x08"):
        message = f"The ONNX file is truncated or damaged ({len(content):,} bytes)."
        raise BadInput("onnx-truncated", path, message, "Download or export it again.")
    message = "This is not an ONNX model."
    if not content:
        message = "This is not an ONNX model; it is empty."
    elif kind := next((kind for start, kind in _SIGNATURES.items() if content.lstrip().startswith(start)), None):
        message = f"This is not an ONNX model; it looks like {kind}."
    raise BadInput("onnx-invalid", path, message, "Export the model to ONNX.")


@contextmanager
def editing(path: Path) -> Iterator[onnx.ModelProto]:
    """Load a model, and write it back to its file afterwards. The file must be a copy of the user's."""
    model = load_model(path)
    yield model
    path.write_bytes(model.SerializeToString())


def opset_of(model: onnx.ModelProto) -> int:
    return int(max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0))


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the graphs that a node holds, such as the branches of an If."""
    holders = (attribute for attribute in node.attribute if attribute.type in (attribute.GRAPH, attribute.GRAPHS))
    return [body for attribute in holders for body in attribute.graphs or [attribute.g]]


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and then every body inside it."""
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from graphs_of(body)


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = list(graphs_of(model.graph))
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for nodes in [*(graph.node for graph in graphs), *(function.node for function in model.functions)]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.type in (attribute.TENSOR, attribute.TENSORS):
                    yield from attribute.tensors or [attribute.t]


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in tensors_of(model) if tensor.data_location == tensor.EXTERNAL]


def external_place(tensor: onnx.TensorProto, subject: object) -> tuple[str, int, int]:
    """Return the file, the offset and the length of an external tensor's data. The file is in the model's folder."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePosixPath(entries.get("location", ""))
    sizes = [entries.get("offset", "0"), entries.get("length", str(_least_bytes(tensor)))]
    if not location.parts or location.is_absolute() or ".." in location.parts or "\0" in str(location):
        message = f"Tensor '{tensor.name}' is stored at '{location}', outside the model's folder."
        raise BadInput("external-data-escapes", subject, message, "Save the model with its data beside it.")
    if not all(size.isdecimal() for size in sizes):
        message = f"Tensor '{tensor.name}' has an invalid offset or length: {sizes}."
        raise BadInput("onnx-invalid", subject, message, "Export the model again.")
    return str(location), int(sizes[0]), int(sizes[1])


def external_files(model: onnx.ModelProto, subject: object) -> dict[str, int]:
    """Return each external data file, relative to the model, with the least size that it must have."""
    needed: dict[str, int] = {}
    for tensor in external_tensors(model):
        location, offset, length = external_place(tensor, subject)
        needed[location] = max(needed.get(location, 0), offset + length)
    return needed


def check_external_files(path: Path, needed: dict[str, int]) -> None:
    # A Hugging Face cache links both the model and its data into one folder of blobs.
    folders = (path.parent.resolve(), path.resolve().parent)
    for location, size in needed.items():
        file = path.parent / location
        if not file.is_file():
            message = f"Its external data file '{location}' is missing."
            raise BadInput("external-data-missing", path, message, f"Put it at {file}.")
        if not any(file.resolve().is_relative_to(folder) for folder in folders):
            message = f"Its external data file '{location}' links to a file outside the model's folder."
            raise BadInput("external-data-escapes", path, message, "Replace the link with a copy.")
        require_file(file, "the model's weights")
        if file.stat().st_size < size:
            message = f"'{location}' has {file.stat().st_size:,} bytes, but the model reads up to {size:,}."
            remedy = "Copy it again, and check that it belongs to this model."
            raise BadInput("external-data-short", path, message, remedy)


def _least_bytes(tensor: onnx.TensorProto) -> int:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        return 0
    packed = dtype.name.startswith(("int4", "uint4", "float4", "int2", "uint2", "float6"))
    return int(math.prod(tensor.dims)) // 4 if packed else int(math.prod(tensor.dims)) * int(dtype.itemsize)
