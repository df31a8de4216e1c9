"""What can be told about an ONNX graph without running it."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper, shape_inference

from tritongen.graph.nodes import label
from tritongen.graph.onnx_file import opset_of
from tritongen.graph.skeleton import has_data
from tritongen.graph.weights import weight_tensors
from tritongen.records.base import Shape

_ROW_BY_ROW = {
    *("Cast", "Identity", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Gelu"),
    *("Erf", "Exp", "Log", "Sqrt", "Abs", "Neg", "Clip"),
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization", "Dropout"),
    *("QuantizeLinear", "DequantizeLinear"),
}
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Greater", "Less", "Equal", "MatMul", "Gemm"}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax", "CumSum", "LayerNormalization", "LpNormalization"}
_SUMMARIES = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare", "ReduceLogSumExp"}


@dataclass(frozen=True)
class Inferred:
    shapes: dict[str, Shape]
    """The shape of every tensor whose rank is known."""
    is_complete: bool
    """False where ONNX Runtime, which also folds constants and knows its own operators, may infer more."""
    type_error: str | None = None


@dataclass(frozen=True)
class Sign:
    """A node that suggests that the model cannot be batched."""

    node: str
    effect: str
    is_certain: bool
    fails: bool = False


def infer(model: onnx.ModelProto) -> Inferred:
    type_error = None
    try:
        model = shape_inference.infer_shapes(model, check_type=True)
    except Exception as error:  # Its C++ raises several unrelated types.
        text = " ".join(str(error).split())
        type_error = text[:300] if "inconsistent type" in text or "unsupported type" in text else None
    shapes = {
        value.name: tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else -1
            for dim in value.type.tensor_type.shape.dim
        )
        for value in [*model.graph.value_info, *model.graph.input, *model.graph.output]
        if value.type.tensor_type.HasField("shape")
    }
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    plain = all(not node.domain and node.op_type not in ("Shape", "If", "Loop", "Scan") for node in model.graph.node)
    known = all(name in shapes for node in model.graph.node for name in node.output if name)
    return Inferred(shapes, plain and known and not model.functions, type_error)


def constants_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    return {name: tensor for name, tensor in weight_tensors(model.graph).items() if has_data(tensor)}


def beyond_fp16(model: onnx.ModelProto) -> list[str]:
    """Return the names of the small FP32 constants that overflow in FP16."""
    floats = {name: t for name, t in constants_of(model).items() if t.data_type == t.FLOAT and np.prod(t.dims) <= 1024}
    return [
        name for name, t in floats.items() if (np.isfinite(a := numpy_helper.to_array(t)) & (np.abs(a) > 65504)).any()
    ]


def batching_signs(model: onnx.ModelProto, inputs: list[str], shapes: dict[str, Shape]) -> list[Sign]:
    """Follow the batch axis from the inputs for as long as it is certain to come first, and no further."""
    batched = set(inputs)
    constants = constants_of(model)
    signs = []
    for node in model.graph.node:
        if not node.input or not node.output:
            continue
        kind, first = node.op_type, node.input[0]
        attributes = {attribute.name: list(attribute.ints) or [attribute.i] for attribute in node.attribute}
        second = constants.get(node.input[1]) if len(node.input) > 1 else None
        operand = (
            numpy_helper.to_array(second).ravel().tolist() if second and second.data_type in _INDEX_TYPES else None
        )
        rank = len(shapes.get(first, ()))
        if kind == "DynamicQuantizeLinear" and first not in constants:
            signs.append(Sign(label(node), "takes one scale from the whole batch, so rows change each other", False))
        elif kind in _BROADCASTING:
            batched_inputs = [name for name in node.input[: 1 if kind in ("MatMul", "Gemm") else 2] if name in batched]
            widest = max(len(shapes.get(name, (0,) * 9)) for name in node.input if name)
            if batched_inputs and len(shapes.get(batched_inputs[0], ())) == widest and attributes.get("transA") != [1]:
                batched.add(node.output[0])
        elif first not in batched:
            continue
        elif (
            kind in _ROW_BY_ROW
            or (kind == "Flatten" and attributes.get("axis", [1]) == [1])
            or (kind == "Transpose" and attributes.get("perm", [1])[0] == 0)
        ):
            batched.add(node.output[0])
        elif kind == "Reshape" and operand and operand[0] > 0:
            fails = min(operand) > 0 and min(shapes.get(first, (0, 0))[1:], default=1) > 0
            signs.append(
                Sign(label(node), f"has a first axis of {operand[0]} baked into its shape {operand}", fails, fails)
            )
        elif kind in _SUMMARIES or kind in _ALONG_AN_AXIS:
            default = [1 if opset_of(model) < 13 and "max" in kind else -1] if kind in _ALONG_AN_AXIS else None
            axes = attributes.get("axes") or attributes.get("axis") or operand or default
            is_whole = axes is None and len(node.input) == 1 and not attributes.get("noop_with_empty_axes", [0])[0]
            if is_whole or {0, -rank} & set(axes or ()):
                signs.append(Sign(label(node), "computes across the batch axis, so rows change each other", True))
            elif axes and rank:
                batched.add(node.output[0])
        elif kind in ("NonZero", "NonMaxSuppression", "Unique"):
            signs.append(Sign(label(node), "gives one row for each find, not for each input row", False))
    return signs
