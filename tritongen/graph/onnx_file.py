"""Reading an ONNX file without its external weights, and checking that those are all there."""

import math
from collections.abc import Iterator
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
    known = next((kind for start, kind in _SIGNATURES.items() if content.lstrip().startswith(start)), None)
    found = "; it is empty" if not content else f"; it looks like {known}" if known else ""
    raise BadInput("onnx-invalid", path, f"This is not an ONNX model{found}.", "Export the model to ONNX.")


def opset_of(model: onnx.ModelProto) -> int:
    return int(max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0))


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, then the bodies of its If, Loop and Scan nodes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                for body in attribute.graphs or [attribute.g]:
                    yield from graphs_of(body)


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = list(graphs_of(model.graph))
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for nodes in [*(graph.node for graph in graphs), *(function.node for function in model.functions)]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            if attribute.type in (attribute.TENSOR, attribute.TENSORS):
                yield from attribute.tensors or [attribute.t]


def external_files(model: onnx.ModelProto, subject: object) -> dict[str, int]:
    """Each external data file, relative to the model, with the least size that it must have."""
    needed: dict[str, int] = {}
    for tensor in tensors_of(model):
        if tensor.data_location != tensor.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePosixPath(entries.get("location", ""))
        sizes = [entries.get("offset", "0"), entries.get("length", str(_least_bytes(tensor)))]
        if not location.parts or location.is_absolute() or ".." in location.parts or "\0" in str(location):
            message = f"Tensor '{tensor.name}' is stored at '{location}', outside the model's folder."
            raise BadInput("external-data-escapes", subject, message, "Save the model with its data beside it.")
        if not all(size.isdecimal() for size in sizes):
            message = f"Tensor '{tensor.name}' has an invalid offset or length: {sizes}."
            raise BadInput("onnx-invalid", subject, message, "Export the model again.")
        needed[str(location)] = max(needed.get(str(location), 0), sum(map(int, sizes)))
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
