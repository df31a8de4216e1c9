"""Rewrites a graph to compute in FP16 or BF16. Its inputs and outputs keep their names and types."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, defs, numpy_helper

from tritongen.data.arrays import numpy_type
from tritongen.graph.onnx_file import graphs_of, opset_of
from tritongen.precision.workbench import EditableGraph

_FLOAT = TensorProto.FLOAT
_TYPES = {"fp16": (TensorProto.FLOAT16, "tensor(float16)"), "bf16": (TensorProto.BFLOAT16, "tensor(bfloat16)")}


def to_half(bench: EditableGraph, precision: str, keep: Collection[str]) -> int:
    """Returns the number of nodes converted. A tensor keeps its name in FP32, and gets another in half."""
    half, spelled = _TYPES[precision]
    types, nodes, converted = bench.types(), [], 0
    floats = {name for name, kind in types.items() if kind == _FLOAT}
    halves: dict[str, str] = {}
    pending: set[str] = set()  # Tensors that so far exist only in half precision.
    # ONNX lists BF16 for convolutions and pools only from opset 22, but TensorRT reads it at any opset.
    opset = defs.onnx_opset_version() if precision == "bf16" else opset_of(bench.model)

    def in_half(name: str) -> str:
        if name not in halves:
            halves[name] = bench.fresh(f"{name}/{precision}")
            if name in bench.weights:
                bench.put(halves[name], bench.array(name).astype(numpy_type(precision.upper())))
            else:
                nodes.append(bench.node("Cast", [name], halves[name], to=half))
        return halves[name]

    def in_float(name: str) -> None:
        if name in pending:
            pending.remove(name)
            nodes.append(bench.node("Cast", [halves[name]], name, to=_FLOAT))

    for node in onnx.GraphProto(node=bench.graph.node).node:
        takes = _half_inputs(node, opset, spelled) if node.name not in keep else None
        has_floats = any(name in floats for name in [*node.input, *node.output])
        if takes is None or not has_floats or not _retype(node, floats, takes, precision):
            bodies = list(graphs_of(onnx.GraphProto(node=[node])))
            for name in dict.fromkeys(n for body in bodies for inner in body.node for n in inner.input):
                in_float(name)
            nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in floats and takes[index]:
                node.input[index] = in_half(name)
            else:
                in_float(name)
        for index, name in ((index, name) for index, name in enumerate(node.output) if name in floats):
            node.output[index] = halves[name] = bench.fresh(f"{name}/{precision}")
            pending.add(name)
        nodes.append(node)
        converted += 1
    for value in bench.graph.output:
        in_float(value.name)
    bench.set_nodes(nodes)
    return converted


def emulate_half(bench: EditableGraph, precision: str, keep: Collection[str]) -> int:
    """The same rounding and overflow in an FP32 graph: ONNX Runtime has no BF16 kernels, and skips FP16 casts."""
    half, dtype, types = _TYPES[precision][0], numpy_type(precision.upper()), bench.types()
    nodes, rounded, converted = [], dict[str, str](), 0
    for node in onnx.GraphProto(node=bench.graph.node).node:
        is_half = node.name not in keep and node.op_type not in ("Resize", "QuantizeLinear", "DequantizeLinear")
        for index, name in enumerate(node.input):
            if not is_half or types.get(name) != _FLOAT:
                continue
            if name not in rounded:
                rounded[name] = bench.fresh(f"{name}/rounded")
                if name in bench.weights:
                    with np.errstate(over="ignore"):
                        bench.put(rounded[name], bench.array(name).astype(dtype).astype(np.float32))
                else:
                    narrow = bench.fresh(f"{name}/{precision}")
                    nodes += [
                        bench.node("Cast", [name], narrow, to=half),
                        bench.node("Cast", [narrow], rounded[name], to=_FLOAT),
                    ]
            node.input[index] = rounded[name]
        converted += is_half and any(name in rounded.values() for name in node.input)
        nodes.append(node)
    bench.set_nodes(nodes)
    return converted


def _half_inputs(node: onnx.NodeProto, opset: int, spelled: str) -> list[bool] | None:
    """For each input, whether the operator takes it in half precision. None for an unknown operator."""
    try:
        schema = defs.get_schema(node.op_type, opset, node.domain)
    except defs.SchemaError:
        return None
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(node.input))]
    takes = [spelled in parameter.types for parameter in formal]
    if node.op_type in ("Resize", "Upsample", "Dropout"):  # Their other inputs are settings, not data.
        takes[1:] = [False] * (len(takes) - 1)
    return takes


def _retype(node: onnx.NodeProto, floats: set[str], takes: list[bool], precision: str) -> bool:
    """Makes the node give half precision, if it can. Most do once their inputs are."""
    if node.op_type == "Cast":
        if node.output[0] in floats:
            next(attribute for attribute in node.attribute if attribute.name == "to").i = _TYPES[precision][0]
        return True
    if node.op_type == "ConstantOfShape":
        value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1)
        del node.attribute[:]
        tensor = numpy_helper.from_array(value.astype(numpy_type(precision.upper())))
        node.attribute.append(onnx.helper.make_attribute("value", tensor))
        return True
    return any(name in floats and half for name, half in zip(node.input, takes, strict=True))
