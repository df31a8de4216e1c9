"""The types that operators take and give: ONNX's own, and those that only ONNX Runtime knows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto, defs, helper, shape_inference
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tritongen.graph.nodes import replace_nodes
from tritongen.graph.onnx_file import opset_of
from tritongen.precision.bodies import holds_graphs, innermost_first, scopes_of
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_SPELLED = {name: f"tensor({traits.onnx_type.lower()})" for name, traits in PRECISIONS.items()}
_ELEMENT_TYPES = {f"tensor({name.lower()})": kind for name, kind in TensorProto.DataType.items()}
_FUSED = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding", "FusedMatMul"),
    *("EmbedLayerNormalization", "LayerNormalization", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
}
"""ONNX Runtime's operators whose GPU kernels take half precision. The schemas of others promise more than they run."""
_WITHOUT_BF16 = ("DeformConv", "GridSample", "Mish", "NonMaxSuppression", "NonZero", "RoiAlign")
"""TensorRT's parser lists these with FP32 and FP16 only."""
_SET_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")
_ONLY_FIRST_IS_DATA = ("Resize", "Upsample", "Dropout")
_ANYTHING = "tritongen/anything"


@dataclass(frozen=True)
class HalfForm:
    """The positions of a node's FP32 inputs and outputs that become half precision when the node does."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class _Parameter:
    variable: str
    """Parameters with the same type variable have the same type."""
    types: Collection[str]

    @property
    def is_tensor(self) -> bool:
        return all(name in _ELEMENT_TYPES for name in self.types)

    @property
    def only_type(self) -> int | None:
        return _ELEMENT_TYPES.get(next(iter(self.types))) if len(self.types) == 1 else None

    @property
    def usual_float(self) -> int | None:
        """The graph is FP32, so an output that may be any of several floats is FP32 too."""
        is_float = "tensor(float)" in self.types and all("float" in name or "double" in name for name in self.types)
        return TensorProto.FLOAT if is_float else None


def is_standard(node: onnx.NodeProto, opset: int) -> bool:
    """Whether ONNX defines the operator. ONNX Runtime puts a few of its own into ONNX's domain."""
    return bool(defs.has(node.op_type, defs.onnx_opset_version() if node.domain else opset, node.domain))


def is_fused(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "com.microsoft") and node.op_type in _FUSED


def spelled_operator(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def half_form(node: onnx.NodeProto, opset: int, precision: Precision, floats: Collection[str]) -> HalfForm | None:
    """None if the node cannot compute in this precision, or has no FP32 tensor."""
    if precision == "bf16" and node.op_type in _WITHOUT_BF16:
        return None
    # ONNX lists BF16 for convolutions and pools only from opset 22, but TensorRT reads it at any opset.
    opset = defs.onnx_opset_version() if precision == "bf16" else opset
    if not is_fused(node) and (node.domain or not is_standard(node, opset)):
        return None
    takes, gives = _parameters(node, opset)
    takes = takes[:1] if node.op_type in _ONLY_FIRST_IS_DATA else takes
    inputs = [i for i, taken in enumerate(takes) if node.input[i] in floats and _SPELLED[precision] in taken.types]
    variables = {takes[index].variable for index in inputs}
    # An output with a type variable of its own follows the inputs too. Only a norm's statistics are set otherwise.
    if node.op_type in _SET_BY_ATTRIBUTE or (inputs and not node.op_type.endswith("Normalization")):
        variables |= {given.variable for given in gives if _SPELLED[precision] in given.types}
    outputs = [i for i, given in enumerate(gives) if node.output[i] in floats and given.variable in variables]
    return HalfForm(tuple(inputs), tuple(outputs)) if inputs or outputs else None


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    """The element type of each value whose type can be told, in bodies too. It is 0 for one that is not a tensor."""
    typed, opset = onnx.ModelProto.FromString(model.SerializeToString()), opset_of(model)
    typed.graph.input.append(helper.make_tensor_value_info(_ANYTHING, TensorProto.INT64, None))
    for graph in innermost_first(typed.graph):
        declared = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
        replace_nodes(graph, [new for node in graph.node for new in _stand_ins(node, opset, declared)])
    scopes = scopes_of(shape_inference.infer_shapes(typed).graph)
    values = [value for graph in scopes for value in [*graph.input, *graph.value_info, *graph.output]]
    return {
        value.name: value.type.tensor_type.elem_type
        for value in values
        if value.name != _ANYTHING and (value.type.tensor_type.elem_type or _holds_tensors(value.type))
    } | {tensor.name: tensor.data_type for tensor in model.graph.initializer}


def _holds_tensors(kind: onnx.TypeProto) -> bool:
    return kind.WhichOneof("value") not in (None, "tensor_type")


def _stand_ins(node: onnx.NodeProto, opset: int, declared: dict[str, int]) -> list[onnx.NodeProto]:
    """Nodes that give the same types, in any shape.

    ONNX's inference stops at an operator that it does not know, and at a shape that it rejects but ONNX Runtime runs.
    It is left only the nodes whose signature does not tell their types, such as Cast and Loop.
    """
    takes, gives = _parameters(node, opset)
    alike = {taken.variable: name for taken, name in zip(takes, node.input, strict=False) if name and taken.is_tensor}
    is_known, nodes = is_standard(node, opset), []
    for index, name in ((index, name) for index, name in enumerate(node.output) if name):
        given = gives[index] if gives else _Parameter("", ())
        if given.variable in alike and not holds_graphs(node):
            nodes.append(helper.make_node("Reshape", [alike[given.variable], _ANYTHING], [name]))
        elif kind := given.only_type or (None if is_known else declared.get(name) or given.usual_float):
            nodes.append(helper.make_node("Cast", [_ANYTHING], [name], to=kind))
        elif is_known:
            return [node]
    return nodes


def _parameters(node: onnx.NodeProto, opset: int) -> tuple[list[_Parameter], list[_Parameter]]:
    """One for each input and each output of the node; none if the operator is unknown."""
    if is_standard(node, opset):
        schema = defs.get_schema(node.op_type, defs.onnx_opset_version() if node.domain else opset, node.domain)
        takes, gives = ([_Parameter(p.type_str, p.types) for p in side] for side in (schema.inputs, schema.outputs))
    elif known := _runtime_schemas().get((node.domain, node.op_type)):
        takes, gives = ([_Parameter(p.typeStr, p.types) for p in side] for side in (known.inputs, known.outputs))
    else:
        return [], []
    return _stretched(takes, len(node.input)), _stretched(gives, len(node.output))


def _stretched(parameters: Sequence[_Parameter], count: int) -> list[_Parameter]:
    """The last parameter may stand for any number of tensors."""
    return [parameters[min(index, len(parameters) - 1)] for index in range(count)] if parameters else []


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    """The oldest of each: where ONNX took an operator over, that one is ONNX Runtime's own."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: -schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


def element_type(precision: Precision) -> int:
    return TensorProto.DataType.Value(PRECISIONS[precision].onnx_type)
