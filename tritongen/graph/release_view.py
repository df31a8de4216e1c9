"""A model as the ONNX Runtime of the target release sees it. The probe's trials still run on tritongen's own."""

import re
from pathlib import Path

from tritongen.errors import TargetRefuses
from tritongen.findings import Finding
from tritongen.graph.load_errors import NO_KERNEL
from tritongen.graph.onnx_file import load_model
from tritongen.graph.plugins import plugin_nodes, replace_plugins
from tritongen.graph.probe_request import ProbeRequest
from tritongen.graph.session import RunError
from tritongen.graph.skeleton import load_skeleton
from tritongen.graph.weightless import weightless
from tritongen.records.interface import Tensor
from tritongen.runtimes.release_runtime import onnxruntime_of
from tritongen.runtimes.substitutes import owner_of, substitution_finding

_FAULT_OF_THIS_MACHINE = re.compile("Failed to construct locale|bad_alloc|Failed to allocate memory")


def as_release_reports(
    outputs: tuple[Tensor, ...], path: Path, request: ProbeRequest
) -> tuple[tuple[Tensor, ...], list[Finding]]:
    """Return the outputs with the release's shapes. Where it cannot be asked, they stay, and a finding says so."""
    runtime = onnxruntime_of(request.runtime)
    if runtime.substitution:
        return outputs, [substitution_finding(request.name, runtime.substitution)]
    if request.runtime is None or runtime.python is None:
        return outputs, []
    loaded = runtime.load(_as_served(path), "ORT_ENABLE_ALL")
    if loaded.error is None:
        return tuple(tensor.updated(shape=loaded.outputs[tensor.name]) for tensor in outputs), []
    owner = owner_of(request.runtime)
    reason = str(RunError(loaded.error))
    if loaded.has_crashed or NO_KERNEL.search(loaded.error) or _FAULT_OF_THIS_MACHINE.search(loaded.error):
        message = (
            f"ONNX Runtime {runtime.version} of {owner} cannot load it on this machine's CPU, so the output dims "
            f"are those that tritongen's own version reports: {reason}"
        )
        remedy = "It may load on the server's GPU; validate with --server docker. Or choose a later release."
        return outputs, [Finding("runtime-substituted", "warning", request.name, message, remedy)]
    message = f"ONNX Runtime {runtime.version} of {owner} cannot load it: {reason}"
    remedy = "Choose a later release with --triton, or export and optimise the model for that ONNX Runtime."
    raise TargetRefuses("release-cannot-load", request.name, message, remedy)


def _as_served(path: Path) -> Path | bytes:
    """Return the model as it is served, with TensorRT plugins as standard operators."""
    if not plugin_nodes(load_skeleton(path)):
        return path
    model = load_model(path)
    replace_plugins(model)
    return (weightless(model) or model).SerializeToString()
