"""A graph that was quantized elsewhere goes to TensorRT unchanged, once checked for what TensorRT rejects."""

from collections.abc import Iterator

import numpy as np
import onnx

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.graph.nodes import label
from tritongen.graph.onnx_file import load_model
from tritongen.graph.source import Source
from tritongen.graph.weights import read_weight, weight_tensors

_INTEGER_OPERATORS = ("QLinear", "DynamicQuantize", "MatMulInteger", "ConvInteger", "QGemm", "QAttention")


def check_quantized(source: Source, subject: str) -> None:
    if faults := list(_faults(load_model(source.path), source)):
        more = f" {len(faults) - 3} more nodes are like these." if len(faults) > 3 else ""
        message = f"TensorRT rejects its quantization: {'; '.join(faults[:3])}.{more}"
        remedy = "Quantize the FP32 model with --precision int8 --calibration FILE, or export symmetric INT8 Q/DQ."
        raise BadInput("qdq-unsupported", subject, message, remedy)


def _faults(model: onnx.ModelProto, source: Source) -> Iterator[str]:
    weights = weight_tensors(model.graph)
    computed = {value.name for value in model.graph.input} - weights.keys()

    def constant(node: onnx.NodeProto, index: int) -> Array | None:
        if index < len(node.input) and node.input[index] in weights:
            return read_weight(weights[node.input[index]], source.path.parent)
        return None

    for node in model.graph.node:
        if computed & set(node.input):
            computed.update(node.output)
        if node.op_type.startswith(_INTEGER_OPERATORS):
            yield f"{label(node)} is an integer operator, not Q/DQ"
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        scale, zero = constant(node, 1), constant(node, 2)
        is_typed = len(node.input) > 2 or any(attribute.name == "output_dtype" for attribute in node.attribute)
        if node.input[1] in computed:
            yield f"{label(node)} has a scale that is not a constant"
        elif scale is not None and not (np.isfinite(scale) & (scale > 0)).all():
            yield f"{label(node)} has a scale that is not positive"
        elif zero is not None and zero.astype(np.float32).any():
            yield f"{label(node)} is asymmetric: its zero point is not 0"
        elif (zero is not None and zero.dtype == np.uint8) or (node.op_type == "QuantizeLinear" and not is_typed):
            yield f"{label(node)} uses UINT8"
        elif scale is not None and scale.ndim == 1 and scale.size > 1 and node.input[0] in computed:
            yield f"{label(node)} has a scale for each channel of an activation"
