"""Handles graphs that have TensorRT plugins, and graphs that ONNX Runtime cannot run at all."""

from pathlib import Path

from tritongen.errors import TargetRefuses
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.findings import Finding
from tritongen.graph.source import MODEL_FILE, Source, open_source
from tritongen.plans.requests import PreparedGraph
from tritongen.preparing.conversion_request import ConversionRequest
from tritongen.preparing.graphs import prepare_graph
from tritongen.records.interface import Interface
from tritongen.records.model import FileRef, Toolchain
from tritongen.repository.references import refer
from tritongen.spec.matrix import Variant
from tritongen.targets.backends import TENSORRT
from tritongen.targets.releases import plugins_dropped
from tritongen.targets.tensorrt import Feature

_GIVE_A_REFERENCE = (
    "Give an ONNX model that computes the same in standard operators with --reference (`reference` in a spec), or the "
    "outputs that your samples should get with --data and --expected."
)


def without_plugins(source: Source, interface: Interface) -> Source:
    """Return a copy with standard operators in place of plugins, for the ONNX Runtime backend.

    The copy is made after any conversion, so that NMS stays in FP32.
    """

    def fill(folder: Path) -> None:
        from tritongen.graph.onnx_file import load_model
        from tritongen.graph.plugins import replace_plugins

        source.copy_to(folder)
        model = load_model(folder / MODEL_FILE)
        replace_plugins(model)
        (folder / MODEL_FILE).write_bytes(model.SerializeToString())

    if not interface.plugins:
        return source
    folder = verified_folder("models", digest_of([source.digest, "without plugins", code_digest("graph")]), fill)
    copy = open_source(str(folder / MODEL_FILE))
    return Source(source.location, copy.path, copy.external, copy.digest)


def check_plugins_kept(variant: Variant, source: Source, interface: Interface, toolchain: Toolchain) -> None:
    """Refuse a plugin that this TensorRT has dropped, unless the user's own libraries may provide it."""
    if variant.settings.builder.plugins or not (interface.plugins or interface.obstacle):
        return
    from tritongen.graph.onnx_file import graphs_of
    from tritongen.graph.skeleton import load_skeleton

    model = load_skeleton(source.path)
    used = {node.op_type for graph in graphs_of(model.graph) for node in graph.node}
    used -= {function.name for function in model.functions}
    dropped = plugins_dropped(toolchain.version) if toolchain.library == TENSORRT.name else {}
    if unavailable := sorted(used & dropped.keys()):
        name = unavailable[0]
        message = f"It needs the plugin {name}, which TensorRT dropped in {dropped[name]}; this is {toolchain.version}."
        remedy = (
            "Export it without that plugin, give a library that has it in `builder: {plugins: [FILE]}`, or target an "
            "earlier release."
        )
        raise TargetRefuses("plugin-unsupported", variant.name, message, remedy)


def recorded_reference(variant: Variant, folder: Path) -> FileRef | None:
    if not variant.settings.reference:
        return None
    reference = open_source(variant.settings.reference)
    return refer(reference.location, reference.path, reference.digest, folder)


def reference_findings(variant: Variant, interface: Interface, *, serves_onnx: bool) -> list[Finding]:
    """Report what the answers will be compared with, if that is not the unchanged source model."""
    name, settings, plugins = variant.name, variant.settings, " and ".join(interface.plugins)
    if plugins and serves_onnx:
        return [Finding("graph-fixed", "info", name, f"In the served copy, standard operators replace {plugins}.")]
    if plugins and not settings.reference:
        message = f"The plans use TensorRT's plugin for {plugins}. The reference has standard operators in its place."
        return [Finding("plugin-replaced", "info", name, message)]
    if not interface.obstacle:
        return []
    if settings.reference or settings.expected:
        evidence = "the reference model" if settings.reference else "the expected outputs"
        message = f"{interface.obstacle} It is built as declared, to be validated against {evidence}."
        return [Finding("interface-declared", "info", name, message)]
    message = f"{interface.obstacle} It is built as declared. There is no reference, so its validation is inconclusive."
    return [Finding("reference-none", "warning", name, message, _GIVE_A_REFERENCE)]


def unconverted_graph(request: ConversionRequest) -> PreparedGraph:
    """Prepare a graph that ONNX Runtime cannot run.

    No range can be measured, so only TensorRT can lower its precision.
    """
    name, precision = request.variant.name, request.precision
    source_precision = request.interface.precision
    if precision in ("fp32", source_precision):
        return prepare_graph(request)
    if (source_precision, precision) != ("fp32", "fp16") or not request.target_has(Feature.PRECISION_FLAGS):
        message = f"Converting to {precision} needs the ranges that a run would show. {request.interface.obstacle}"
        remedy = f"Export it in {precision}, which is then built as it is. TensorRT 8 and 10 can also build it in fp16."
        raise TargetRefuses("precision-unsupported", name, message, remedy)
    message = "TensorRT chooses the layers that run in FP16. Nothing is simulated, so only validation shows overflows."
    finding = Finding("precision-by-flag", "warning", name, message, "Validate it on real samples.")
    return PreparedGraph(request.source, precision, frozenset({precision}), findings=(finding,))
