"""The types that operators take and give: ONNX's own, and those that only ONNX Runtime knows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx import TensorProto, defs, helper, shape_inference
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tritongen.graph.nodes import is_standard, replace_nodes
from tritongen.graph.onnx_file import bodies_of, graphs_of, opset_of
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
        """Return FP32 for an output that may be any of several floats, since the graph is FP32."""
        is_float = "tensor(float)" in self.types and all("float" in name or "double" in name for name in self.types)
        return TensorProto.FLOAT if is_float else None


def is_defined_by_onnx(node: ir.Node | onnx.NodeProto, opset: int) -> bool:
    """Return whether ONNX defines the operator. ONNX Runtime puts a few of its own into ONNX's domain."""
    if is_standard(node):
        return bool(defs.has(node.op_type, opset))
    return bool(defs.has(node.op_type, node.domain))


def is_fused(node: ir.Node) -> bool:
    return node.domain in ("", "com.microsoft") and node.op_type in _FUSED


def spelled_operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def half_form(node: ir.Node, opset: int, precision: Precision, floats: Collection[ir.Value]) -> HalfForm | None:
    """Return which of the node's FP32 values change. None if it has none, or cannot compute in this precision."""
    if precision == "bf16":
        if node.op_type in _WITHOUT_BF16:
            return None
        # ONNX lists BF16 for convolutions and pools only from opset 22, but TensorRT reads it at any opset.
        opset = defs.onnx_opset_version()
    if not is_fused(node) and (node.domain or not is_defined_by_onnx(node, opset)):
        return None
    takes, gives = _parameters(node, opset, len(node.inputs), len(node.outputs))
    if node.op_type in _ONLY_FIRST_IS_DATA:
        takes = takes[:1]
    half = _SPELLED[precision]
    inputs = [i for i, parameter in enumerate(takes) if node.inputs[i] in floats and half in parameter.types]
    variables = {takes[index].variable for index in inputs}
    # An output with a type variable of its own follows the inputs too. Only a norm's statistics are set otherwise.
    if node.op_type in _SET_BY_ATTRIBUTE or (inputs and not node.op_type.endswith("Normalization")):
        variables |= {parameter.variable for parameter in gives if half in parameter.types}
    outputs = [i for i, parameter in enumerate(gives) if node.outputs[i] in floats and parameter.variable in variables]
    return HalfForm(tuple(inputs), tuple(outputs)) if inputs or outputs else None


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the element type of each value that ONNX can infer, or 0 for one that is no tensor. It edits `model`."""
    opset = opset_of(model)
    model.graph.input.append(helper.make_tensor_value_info(_ANYTHING, TensorProto.INT64, None))
    for graph in reversed(list(graphs_of(model.graph))):  # Replacing nodes copies them, so bodies come first.
        declared = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
        replace_nodes(graph, [new for node in graph.node for new in _stand_ins(node, opset, declared)])
    return {
        value.name: value.type.tensor_type.elem_type
        for graph in graphs_of(shape_inference.infer_shapes(model).graph)
        for value in [*graph.input, *graph.value_info, *graph.output]
        if value.type.tensor_type.elem_type or _holds_tensors(value.type)
    } | {tensor.name: tensor.data_type for tensor in model.graph.initializer}


def _holds_tensors(kind: onnx.TypeProto) -> bool:
    return kind.WhichOneof("value") not in (None, "tensor_type")


def _stand_ins(node: onnx.NodeProto, opset: int, declared: dict[str, int]) -> list[onnx.NodeProto]:
    """Return nodes that give the same types, in any shape.

    ONNX's inference stops at an operator that it does not know, and at a shape that it rejects but ONNX Runtime runs.
    It is left only the nodes whose signature does not tell their types, such as Cast and Loop.
    """
    takes, gives = _parameters(node, opset, len(node.input), len(node.output))
    alike = {taken.variable: name for taken, name in zip(takes, node.input, strict=False) if name and taken.is_tensor}
    is_known, nodes = is_defined_by_onnx(node, opset), []
    for index, name in enumerate(node.output):
        if not name:
            continue
        output = gives[index] if gives else _Parameter("", ())
        if output.variable in alike and not bodies_of(node):
            nodes.append(helper.make_node("Reshape", [alike[output.variable], _ANYTHING], [name]))
        elif kind := output.only_type or (None if is_known else declared.get(name) or output.usual_float):
            nodes.append(helper.make_node("Cast", [_ANYTHING], [name], to=kind))
        elif is_known:
            return [node]
    return nodes


def _parameters(
    node: ir.Node | onnx.NodeProto, opset: int, input_count: int, output_count: int
) -> tuple[list[_Parameter], list[_Parameter]]:
    """Return a parameter for each input and each output of the node, or none if the operator is unknown."""
    takes, gives = _signature(node.domain, node.op_type, defs.onnx_opset_version() if node.domain else opset)
    return _stretched(takes, input_count), _stretched(gives, output_count)


@cache
def _signature(domain: str, op_type: str, opset: int) -> list[list[_Parameter]]:
    if defs.has(op_type, opset, domain):
        schema = defs.get_schema(op_type, opset, domain)
        return [[_Parameter(p.type_str, p.types) for p in side] for side in (schema.inputs, schema.outputs)]
    if known := _runtime_schemas().get((domain, op_type)):
        return [[_Parameter(p.typeStr, p.types) for p in side] for side in (known.inputs, known.outputs)]
    return [[], []]


def _stretched(parameters: Sequence[_Parameter], count: int) -> list[_Parameter]:
    """Return `count` parameters. The last one of a signature may stand for any number of tensors."""
    return [parameters[min(index, len(parameters) - 1)] for index in range(count)] if parameters else []


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    """Return each operator's oldest schema. Where ONNX took an operator over, that one is ONNX Runtime's own."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: -schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


def element_type(precision: Precision) -> ir.DataType:
    return ir.DataType[PRECISIONS[precision].onnx_type]
