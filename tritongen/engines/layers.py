"""One entry of TensorRT's layer info as a `Layer`. Every difference between 8.x, 10.x, 11.x and RTX is here."""

import re
from collections.abc import Mapping
from typing import Any

from tritongen.records.engine import Layer, Role

BITS = {"tf32": 32, "fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4}
_TYPES = {
    "bf16": r"\b(bf16|bfloat16)\b",
    "fp16": r"\b(fp16|half|float16)\b",
    "fp8": r"\b(fp8|e4m3)",
    "fp4": r"\b(fp4|e2m1)",
    "int8": r"\bint8\b",
    "int4": r"\bint4\b",
    "fp32": r"\b(fp32|float|float32)\b",
}
_TACTIC_TYPES = {
    "fp8": "e4m3",
    "int8": r"i8i8|i8f|i8i32|int8|i8816",
    "bf16": "bf16",
    "fp16": r"f16f16|fp16|h884|h1688|h16816",
    "fp32": r"f32f32|fp32|scudnn",
}
_IDLE = {"noop", "constant", "shape_call", "signal", "wait", "shapehosttodevice", "devicetoshapehost", "traingraph"}
_PRODUCT = re.compile(r"conv|gemm|correlation|matrixmultiply|fullyconnected|^fc$", re.IGNORECASE)
_FUSED_ATTENTION = re.compile(r"_gem[mv]_mha|(?<![a-z])f?mha_v\d")
_FUSED_PRODUCT = re.compile(r"__myl_(?:[A-Z][a-z]*)*?(?:Fc|Corr|Conv)(?![a-z])")
_ONLY_CONVERTS = re.compile(r"__myl_(?:Mul|Div|Min|Max|Roun|Cast|Resh|Move|Tran)+(?![A-Za-z])")
_ONLY_CASTS = re.compile(r"__myl_(?:Cast|Resh)*Cast(?:Cast|Resh)*(?![A-Za-z])")


def read_layer(entry: Mapping[str, Any] | str) -> Layer:
    if isinstance(entry, str):
        role: Role | None = "attention" if entry.startswith(("_gemm_mha", "_gemv_mha")) else None
        return Layer(name=entry, role=role, nodes=nodes_in(entry))
    name, kind, tactic = (str(entry.get(key) or "") for key in ("Name", "LayerType", "TacticName"))
    inputs, outputs = (_tensors(entry.get(key)) for key in ("Inputs", "Outputs"))
    input_types, output_types = _types_of(inputs), _types_of(outputs)
    role = _role(name, kind, tactic, str(entry.get("Origin", "")), input_types, output_types)
    precision: str | None
    if not input_types:
        precision = next((key for key, sign in _TACTIC_TYPES.items() if re.search(sign, tactic.lower())), None)
    elif role in ("product", "attention"):
        # A product's other inputs are masks and residuals, which stay in a higher precision.
        precision = min(input_types, key=BITS.__getitem__)
    else:
        precision = input_types[0]
    marks = [value for key, value in entry.items() if key.endswith("HasSparseWeights") or key == "AllowSparse"]
    # A node's name may hold brackets, so an item ends only where the next begins.
    items = re.split(r"[\x1e\x1f]|(?=\[ONNX Layer: )", str(entry.get("Metadata") or ""))
    nodes = [item.strip()[13:-1] for item in items if item.startswith("[ONNX Layer: ")]
    return Layer(
        name=name,
        kind=kind or None,
        role=role if kind else None,
        precision="tf32" if precision == "fp32" and "tf32" in tactic else precision,
        output_precision=output_types[0] if output_types else None,
        tactic=tactic if tactic and "STUB" not in tactic else None,
        nodes=tuple(dict.fromkeys(nodes)) or nodes_in(name),
        sparse_weights=any(str(mark).lower() in ("1", "true") for mark in marks) if marks else None,
        channels=_channels(kind, inputs, outputs) if role == "product" else None,
    )


def nodes_in(name: str) -> tuple[str, ...]:
    """Return the ONNX nodes in a layer's name.

    Before 8.6 there is no `Metadata`, and a fused layer is named after its nodes.
    """
    if name.startswith(("Reformatting CopyNode", "__my", "_gem")):
        return ()
    bare = re.sub(r"_myl\d+_\d+$|^\{ForeignNode\[|\]\}$", "", name)
    parts = re.split(r" \+ | \|\| |\.\.\.|, ", bare.replace("PWN(", ""))
    trimmed = (part[: len(part) - max(0, part.count(")") - part.count("("))] for part in parts)
    return tuple(dict.fromkeys(part for part in trimmed if part))


def _role(name: str, kind: str, tactic: str, origin: str, input_types: list[str], output_types: list[str]) -> Role:
    changes_quantization = False
    if input_types and output_types:
        changes_quantization = (BITS[input_types[0]] <= 8) != (BITS[output_types[0]] <= 8)
    if kind.lower() in _IDLE:
        return "idle"
    if kind in ("Reformat", "MyelinReformat"):
        is_qdq = origin == "QDQ" if origin else changes_quantization and not name.startswith("Reformatting")
        return "qdq" if is_qdq else "reformat"
    if _FUSED_ATTENTION.search(tactic) or name.startswith(("_gemm_mha", "_gemv_mha")):
        return "attention"
    if kind == "Myelin":
        return "opaque"
    if _PRODUCT.search(kind) or _FUSED_PRODUCT.match(name):
        return "product"
    if changes_quantization and _ONLY_CONVERTS.match(name):
        return "qdq"
    return "cast" if _ONLY_CASTS.match(name) and input_types[:1] != output_types[:1] else "other"


def _tensors(listed: object) -> list[Mapping[str, Any]]:
    return [tensor for tensor in listed if isinstance(tensor, Mapping)] if isinstance(listed, list) else []


def _types_of(tensors: list[Mapping[str, Any]]) -> list[str]:
    return [datatype for datatype in map(_type_of, tensors) if datatype]


def _type_of(tensor: Mapping[str, Any]) -> str | None:
    text = str(tensor.get("Datatype") or tensor.get("DataType") or tensor.get("Format/Datatype")).lower()
    return next((name for name, pattern in _TYPES.items() if re.search(pattern, text)), None)


def _channels(kind: str, inputs: list[Mapping[str, Any]], outputs: list[Mapping[str, Any]]) -> tuple[int, int] | None:
    """Return a product's numbers of input and output channels, if both are known."""
    axis = 1 if re.search("conv|correlation", kind, re.IGNORECASE) else -1
    shapes = [tensors[0].get("Dimensions") for tensors in (inputs, outputs) if tensors]
    sizes = [shape[axis] for shape in shapes if isinstance(shape, list) and len(shape) > 1]
    return (sizes[0], sizes[1]) if len(sizes) == 2 and all(isinstance(n, int) and n > 0 for n in sizes) else None
