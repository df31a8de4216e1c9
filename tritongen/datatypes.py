"""Tensor element types, under the names that Triton's protocol gives them."""

from typing import NamedTuple


class DataType(NamedTuple):
    onnx: int
    numpy: str
    onnxruntime: str


DATATYPES = {
    "FP32": DataType(1, "float32", "float"),
    "UINT8": DataType(2, "uint8", "uint8"),
    "INT8": DataType(3, "int8", "int8"),
    "UINT16": DataType(4, "uint16", "uint16"),
    "INT16": DataType(5, "int16", "int16"),
    "INT32": DataType(6, "int32", "int32"),
    "INT64": DataType(7, "int64", "int64"),
    "BYTES": DataType(8, "object", "string"),
    "BOOL": DataType(9, "bool", "bool"),
    "FP16": DataType(10, "float16", "float16"),
    "FP64": DataType(11, "float64", "double"),
    "UINT32": DataType(12, "uint32", "uint32"),
    "UINT64": DataType(13, "uint64", "uint64"),
    "BF16": DataType(16, "bfloat16", "bfloat16"),
}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})
FROM_ONNX = {kind.onnx: name for name, kind in DATATYPES.items()}


def to_config(datatype: str) -> str:
    """Return a type's name in config.pbtxt, which differs from the protocol's for strings."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def from_config(data_type: str) -> str:
    return "BYTES" if data_type == "TYPE_STRING" else data_type.removeprefix("TYPE_")
