"""The copy of a model that TensorRT builds from."""

import math
from collections.abc import Mapping
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.graph.client_tensors import retyped
from tritongen.graph.source import MODEL_FILE, Source, cached_copy
from tritongen.records.interface import Interface
from tritongen.records.model import Toolchain
from tritongen.targets.tensorrt import Feature, supports

_PLAN_TYPES = {"FP32", "FP16", "BF16", "FP64", "INT32", "INT64", "INT8", "UINT8", "BOOL"}


def check_for_plans(name: str, interface: Interface) -> None:
    for tensor in interface.inputs + interface.outputs:
        if tensor.datatype not in _PLAN_TYPES:
            kind = "string" if tensor.datatype == "BYTES" else tensor.datatype
            message = f"'{tensor.name}' is a {kind} tensor, which a TensorRT plan cannot take or give."
            raise BadInput("unsupported-type", name, message, "Serve it with --backend onnxruntime.")
    for tensor in interface.inputs:
        if interface.shape_tensors.get(tensor.name, ()) is not None:
            continue
        example = ":".join("x".join([size] * math.prod(tensor.shape)) for size in ("1", "8", "64"))
        raise BadInput(
            "shape-needed",
            name,
            f"The values of '{tensor.name}' decide the size of a tensor, and a plan serves only the sizes it was "
            "built for.",
            f"Give the smallest, usual and largest values, such as --shape-values {tensor.name}={example}.",
        )
    if interface.unstated:
        # Inputs of equal ranges share their axes, so one of them does for all.
        firsts = {interface.profiles[0][name]: name for name in reversed(interface.unstated)}
        options = " ".join(
            f"--shape {name}={interface.profiles[0][name]}" for name in interface.unstated if name in firsts.values()
        )
        raise BadInput(
            "shape-needed",
            name,
            f"A plan serves only the sizes it was built for, and no range is given for the dynamic axes of "
            f"{', '.join(map(repr, interface.unstated))}.",
            f"Give the smallest, usual and largest shape, such as {options}.",
        )


def _spelled_out(source: Source, toolchain: Toolchain) -> Source:
    """Return a cached copy that TensorRT's parser cannot misread, or `source` itself if it is one already."""
    subject, reads_axes_inputs = source.location, supports(toolchain, Feature.AXES_INPUTS)
    key = digest_of([source.digest, "spelled out", reads_axes_inputs])
    memo = memo_file("graphs", f"{digest_of([key, code_digest('graph')])}.json")
    if memo.is_file():
        return source
    from tritongen.graph.misread import spell_out
    from tritongen.graph.skeleton import load_skeleton

    if not spell_out(load_skeleton(source.path), subject, reads_axes_inputs=reads_axes_inputs):
        remember(memo, "{}")
        return source
    return cached_copy(source, key, lambda model: spell_out(model, subject, reads_axes_inputs=reads_axes_inputs))


def plan_source(source: Source, interface: Interface, renamed: Mapping[str, str], toolchain: Toolchain) -> Source:
    """Return a cached copy under the name that jobs expect, with kernel shapes, and with no scalar input or output.

    Triton's TensorRT backend has no config for a tensor of rank 0. Clients send shape [1] either way.
    """
    scalars = [tensor.name for tensor in interface.inputs + interface.outputs if not tensor.shape]
    source = _spelled_out(retyped(source, interface.client_types), toolchain)

    def fill(folder: Path) -> None:
        source.copy_to(folder)
        _rewrite(folder / MODEL_FILE, scalars, renamed)

    key = digest_of([source.digest, scalars, dict(renamed)])
    folder = verified_folder("models", digest_of([key, code_digest("graph")]), fill)
    return Source(source.location, folder / MODEL_FILE, source.external, key)


def _rewrite(path: Path, scalars: list[str], renamed: Mapping[str, str]) -> None:
    from onnx import TensorProto, helper

    from tritongen.graph.kernel_shapes import state_kernel_shapes
    from tritongen.graph.nodes import rename_inside
    from tritongen.graph.onnx_file import editing
    from tritongen.graph.skeleton import load_skeleton

    if not (scalars or renamed or state_kernel_shapes(load_skeleton(path))):  # Most need no change, nor their weights.
        return
    with editing(path) as model:
        state_kernel_shapes(model)
        graph, inner = model.graph, {name: f"{name}__scalar" for name in scalars}
        rename_inside(graph, {**renamed, **inner})
        for value in graph.input:
            value.name = renamed.get(value.name, value.name)
        for value in [*graph.input, *graph.output]:
            if (name := value.name) not in inner:
                continue
            shape, node_name = f"{name}__shape", f"{name}__reshape"
            if value in graph.input:
                graph.initializer.append(helper.make_tensor(shape, TensorProto.INT64, [0], []))
                graph.node.insert(0, helper.make_node("Reshape", [name, shape], [inner[name]], node_name))
            else:
                graph.initializer.append(helper.make_tensor(shape, TensorProto.INT64, [1], [1]))
                graph.node.append(helper.make_node("Reshape", [inner[name], shape], [name], node_name))
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, [1]))
