"""Chooses how a model's interface is found: by running it, by running it with its plugins replaced, or as declared."""

from pathlib import Path

from tritongen.errors import BadInput
from tritongen.graph.analysis import analyse
from tritongen.graph.declared_interface import declared_interface
from tritongen.graph.load_errors import Unloadable
from tritongen.graph.nodes import label
from tritongen.graph.onnx_file import load_model
from tritongen.graph.plugins import plugin_nodes, why_not_replaced
from tritongen.graph.probe_request import ProbeRequest
from tritongen.graph.source import Source
from tritongen.records.interface import Interface
from tritongen.targets.backends import ONNXRUNTIME, TENSORRT, TENSORRT_RTX

_MAY_BUILD = {TENSORRT.name: ("operator", "kernel"), TENSORRT_RTX.name: ("kernel",)}
"""What ONNX Runtime may lack for a graph that this backend builds all the same."""


def probe(source: Source, request: ProbeRequest) -> Interface:
    plugins = _plugins(source.path)
    _check_backend(plugins, request)
    unreplaced = [f"{node} is a TensorRT plugin, and {reason}." for node, reason in plugins.items() if reason]
    try:
        return analyse(source, request).updated(plugins=tuple(plugins))
    except Unloadable as error:
        obstacle = f"ONNX Runtime cannot run it: {unreplaced[0]}" if unreplaced else error.finding.message
        if error.lack in _MAY_BUILD.get(request.backend or "", ()):
            return declared_interface(source, request, obstacle)
        if unreplaced and error.lack:
            remedy = "Only a model in standard operators can be a reference; --backend tensorrt builds this one."
            raise BadInput("onnx-unloadable", source.location, obstacle, remedy) from error
        raise


def _plugins(path: Path) -> dict[str, str | None]:
    """Return each plugin node's label, with the reason if it has no replacement."""
    model = load_model(path)
    return {label(node): why_not_replaced(node, model) for node in plugin_nodes(model)}


def _check_backend(plugins: dict[str, str | None], request: ProbeRequest) -> None:
    is_onnx, is_replaceable = request.backend == ONNXRUNTIME.name, not any(plugins.values())
    if not plugins or request.backend in (None, TENSORRT.name) or (is_onnx and is_replaceable and request.fix_graph):
        return
    node = next((node for node, reason in plugins.items() if reason), next(iter(plugins)))
    message = f"{node} is a TensorRT plugin, which {'ONNX Runtime' if is_onnx else 'TensorRT-RTX'} does not have."
    other = (
        "use --backend onnxruntime --fix-graph to serve a copy with standard operators in its place"
        if is_replaceable
        else f"export it without the plugin; {plugins[node]}"
    )
    raise BadInput("plugin-unsupported", request.name, message, f"Use --backend tensorrt, or {other}.")
