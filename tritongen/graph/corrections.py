"""Declarations that no config can work around: refused, or with `fix_graph` corrected in a copy."""

from collections.abc import Sequence

import onnx

from tritongen.errors import BadInput, TargetRefuses
from tritongen.findings import Finding
from tritongen.graph.declared import Declared, Dims, axis_name, least_ir_version
from tritongen.graph.onnx_file import opset_of
from tritongen.graph.probe_request import ProbeRequest
from tritongen.records.interface import GraphEdits
from tritongen.targets.backends import ONNXRUNTIME
from tritongen.targets.releases import oldest_loading, release

FIX_GRAPH = "Pass --fix-graph (`fix_graph: true`) to serve a copy"


def corrections(
    model: onnx.ModelProto, inputs: Sequence[Declared], outputs: Sequence[Declared], request: ProbeRequest
) -> tuple[GraphEdits, list[Finding]]:
    shapes = _zero_axes([*inputs, *outputs], request) | _missing_ranks(inputs, request)
    edits = GraphEdits(ir_version=_ir_version(model, request), shapes=shapes)
    _check_release(model, [*inputs, *outputs], request)
    changes = [f"'{name}' is declared as {list(dims)}" for name, dims in shapes.items()]
    if edits.ir_version:
        changes.append(f"the IR version is {edits.ir_version} instead of {model.ir_version}")
    return edits, [fixed(request.name, changes)] if changes else []


def fixed(subject: str, changes: Sequence[str]) -> Finding:
    return Finding("graph-fixed", "info", subject, f"In the served copy, {'; '.join(changes)}.")


def _zero_axes(tensors: Sequence[Declared], request: ProbeRequest) -> dict[str, Dims]:
    zeroed = [tensor for tensor in tensors if 0 in (tensor.dims or ())]
    if zeroed and not request.fix_graph:
        raise BadInput(
            "dim-zero",
            request.name,
            f"'{zeroed[0].name}' is declared as {list(zeroed[0].dims or ())}. ONNX Runtime takes a size of 0 to "
            "mean empty, not any size, and Triton rejects it.",
            f"{FIX_GRAPH} in which that axis is dynamic, or export it with a named axis.",
        )
    shapes: dict[str, Dims] = {}
    for tensor in zeroed:
        dims = tensor.dims or ()
        names = ["batch", *(axis_name(tensor.name, axis) for axis in range(1, len(dims)))]
        shapes[tensor.name] = tuple(name if dim == 0 else dim for dim, name in zip(dims, names, strict=True))
    return shapes


def _missing_ranks(inputs: Sequence[Declared], request: ProbeRequest) -> dict[str, Dims]:
    """Return a shape for each input of unknown rank, which Triton would take for a scalar."""
    shapes: dict[str, Dims] = {}
    for tensor in inputs:
        if tensor.dims is not None:
            continue
        sizes = request.profiles[0].get(tensor.name) if request.profiles else None
        if sizes is None:
            message = f"Input '{tensor.name}' declares no shape, not even a rank."
            raise BadInput("shape-needed", request.name, message, f"Give it with --shape {tensor.name}=SHAPE.")
        shapes[tensor.name] = tuple(
            low if axis and low == high else axis_name(tensor.name, axis)
            for axis, (low, high) in enumerate(zip(sizes.min, sizes.max, strict=True))
        )
    return shapes


def _ir_version(model: onnx.ModelProto, request: ProbeRequest) -> int | None:
    runtime = request.runtime
    if runtime is None or runtime.max_ir_version is None or model.ir_version <= runtime.max_ir_version:
        return None
    restampable = least_ir_version(model) <= runtime.max_ir_version
    if restampable and request.fix_graph:
        return runtime.max_ir_version
    offer = f"{FIX_GRAPH} stamped {runtime.max_ir_version}; nothing in the graph needs more. " if restampable else ""
    raise TargetRefuses(
        "ir-version-too-new",
        request.name,
        f"The model has IR version {model.ir_version}, but ONNX Runtime {runtime.onnxruntime} in Triton "
        f"{runtime.name} loads up to IR version {runtime.max_ir_version}.",
        offer + _newer_release(model),
    )


def _check_release(model: onnx.ModelProto, tensors: Sequence[Declared], request: ProbeRequest) -> None:
    runtime = request.runtime
    if runtime is None:
        return
    if ONNXRUNTIME.name in runtime.lacks:
        message = f"Triton {runtime.name} shipped without the ONNX Runtime backend."
        raise TargetRefuses("backend-not-in-release", request.name, message, "Choose another release with --triton.")
    if runtime.max_opset and opset_of(model) > runtime.max_opset:
        message = f"The model has opset {opset_of(model)}, but Triton {runtime.name} loads up to {runtime.max_opset}."
        remedy = f"Export it with opset {runtime.max_opset}. {_newer_release(model)}"
        raise TargetRefuses("opset-too-new", request.name, message, remedy)
    for tensor in tensors:
        for applies, what, since in [
            (tensor.dims == (), "a scalar", release("23.10")),
            (tensor.datatype == "BF16", "BF16", release("26.03")),
        ]:
            if applies and "" < runtime.name < since.name:
                message = f"'{tensor.name}' is {what}, which the ONNX Runtime backend of {runtime.name} rejects."
                remedy = f"Target --triton {since.name} or later, or change that tensor at export."
                raise TargetRefuses("release-too-old", request.name, message, remedy)


def _newer_release(model: onnx.ModelProto) -> str:
    oldest = oldest_loading(model.ir_version, opset_of(model))
    return f"Triton {oldest.name} and later load it as it is." if oldest else "No known release loads it as it is."
