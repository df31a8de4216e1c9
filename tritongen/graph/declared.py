"""A graph's inputs and outputs as its file declares them, and copies with those declarations corrected."""

from dataclasses import dataclass

import onnx

from tritongen.datatypes import FROM_ONNX
from tritongen.errors import BadInput
from tritongen.graph.adapting import adapt
from tritongen.graph.nodes import nodes_of
from tritongen.graph.onnx_file import tensors_of
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision
from tritongen.records.interface import GraphEdits, Tensor

Dims = tuple[int | str, ...]
"""A size, or the name of an axis. Axes of one name have one size."""

_NAMELESS = {"", "?", "-1", "None", "none", "unk", "dynamic"}
_TYPE_NEEDS_IR = {17: 9, 18: 9, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13}


@dataclass(frozen=True)
class Declared:
    name: str
    datatype: str
    dims: Dims | None
    """The sizes, or None where not even the rank is declared."""

    @property
    def tensor(self) -> Tensor:
        shape = tuple(size if isinstance(size, int) else -1 for size in self.dims or ())
        return Tensor(name=self.name, datatype=self.datatype, shape=shape)


def declared_inputs(model: onnx.ModelProto, subject: str) -> list[Declared]:
    """Return the graph's inputs, without the weights that older exporters also list there."""
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [_declared(value, "Input", subject) for value in model.graph.input if value.name not in weights]


def declared_outputs(model: onnx.ModelProto, subject: str) -> list[Declared]:
    return [_declared(value, "Output", subject) for value in model.graph.output]


def _declared(value: onnx.ValueInfoProto, role: str, subject: str) -> Declared:
    kind = str(value.type.WhichOneof("value") or "untyped value").removesuffix("_type")
    if kind != "tensor":
        raise BadInput(
            "non-tensor-io",
            subject,
            f"{role} '{value.name}' is a {kind}, and Triton loads only models whose inputs and outputs are "
            "all tensors, whether the config lists them or not.",
            "Export the model without it (with skl2onnx, set the option zipmap=False).",
        )
    tensor = value.type.tensor_type
    if tensor.elem_type not in FROM_ONNX:
        message = f"{role} '{value.name}' has ONNX element type {tensor.elem_type}, which Triton cannot carry."
        raise BadInput("unsupported-type", subject, message, "Cast it inside the graph.")
    dims: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dims.append(dim.dim_value)
        else:
            dims.append(axis_name(value.name, axis) if dim.dim_param in _NAMELESS else dim.dim_param)
    return Declared(value.name, FROM_ONNX[tensor.elem_type], tuple(dims) if tensor.HasField("shape") else None)


def axis_name(tensor: str, axis: int) -> str:
    return f"{tensor}[{axis}]"


def least_ir_version(model: onnx.ModelProto) -> int:
    """Return the oldest IR version that has everything this model uses."""
    casts = (
        attribute.i
        for node in nodes_of(model.graph)
        for attribute in node.attribute
        if attribute.name in ("to", "output_dtype")
    )
    types = {*casts, *(tensor.data_type for tensor in tensors_of(model))}
    needs = [_TYPE_NEEDS_IR.get(kind, model.ir_version if kind > 26 else 0) for kind in types]
    needs.append(onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True))
    for function in model.functions:
        needs.append(9 if function.attribute_proto else 8)
        if function.overload:
            needs.append(10)
    return int(min(model.ir_version, max(4, *needs)))


def precision_of(model: onnx.ModelProto) -> Precision:
    """Return the lowest precision that the graph already computes in."""
    nodes = list(nodes_of(model.graph))
    types = {tensor.data_type for tensor in tensors_of(model)}
    types |= {value.type.tensor_type.elem_type for value in [*model.graph.input, *model.graph.output]}
    types |= {a.i for node in nodes if node.op_type == "Cast" for a in node.attribute if a.name == "to"}
    has_qdq = any("uantize" in node.op_type or node.op_type.startswith("QLinear") for node in nodes)
    for name, traits in reversed(PRECISIONS.items()):
        if traits.is_quantized == has_qdq and onnx.TensorProto.DataType.Value(traits.onnx_type) in types:
            return name
    return "int8" if has_qdq else "fp32"


def redeclare(model: onnx.ModelProto, edits: GraphEdits) -> None:
    model.ir_version = edits.ir_version or model.ir_version
    if edits.shapes:
        del model.graph.value_info[:]  # Inferred from the declarations that are being replaced.
    for value in [*model.graph.input, *model.graph.output]:
        if value.name in edits.shapes:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, edits.shapes[value.name]))
    adapt(model, edits.adapters)
