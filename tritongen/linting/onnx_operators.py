"""A graph's operators against what ONNX Runtime has: their names, their types, and the locale that they need."""

import re
from functools import cache
from pathlib import Path

import onnx

from tritongen.graph.load_errors import NO_KERNEL
from tritongen.graph.nodes import inferred_types, label
from tritongen.graph.session import RunError
from tritongen.graph.weightless import reachable_nodes
from tritongen.linting.model import LintedModel
from tritongen.linting.onnx_trial import Trial
from tritongen.linting.plugins import PLUGIN_DOMAIN
from tritongen.runtimes.release_runtime import OnnxRuntime, onnxruntime_of
from tritongen.targets.onnxruntime_operators import lacks_contrib_operator, max_ml_opset
from tritongen.targets.releases import numbers

_BUILT_IN_LOCALES = {"c", "posix", "c.utf-8", "c.utf8"}
_MAX_REPORTED = 5


def check_release_and_locale(model: LintedModel, proto: onnx.ModelProto, path: Path) -> None:
    """Check what a graph that loads on this machine may still lack on the server."""
    nodes = list(reachable_nodes(proto))
    triton_release = model.target.release
    for node in nodes:
        if node.op_type == "StringNormalizer":
            _check_locale(model, node, path)
    if not triton_release or not triton_release.onnxruntime:
        return
    version = triton_release.onnxruntime
    newer = {n.op_type for n in nodes if n.domain == "com.microsoft" and lacks_contrib_operator(version, n.op_type)}
    for name in sorted(newer):
        message = (
            f"Triton {triton_release.name} has ONNX Runtime {version}, which lacks the operator com.microsoft.{name}."
        )
        remedy = "Use a later release, or optimise the model with that version of ONNX Runtime."
        model.report("operator-unknown", message, remedy, file=path, certain=not _has_library(model))
    if (opset := _opsets(proto).get("ai.onnx.ml", 0)) > (limit := max_ml_opset(version)):
        message = f"The model has ai.onnx.ml opset {opset}, but Triton {triton_release.name} loads up to {limit}."
        model.report("onnx-too-new", message, "Export it for that limit, or use a later release.", file=path)


def _check_locale(model: LintedModel, node: onnx.NodeProto, path: Path) -> None:
    settings = {attribute.name: attribute.i or attribute.s.decode(errors="replace") for attribute in node.attribute}
    locale = str(settings.get("locale", ""))
    leaves_case_alone = settings.get("is_case_sensitive") and settings.get("case_change_action", "NONE") == "NONE"
    if locale.lower() not in _BUILT_IN_LOCALES and not leaves_case_alone:
        message = (
            f"The {label(node)} {'names a locale' if locale else 'has no `locale`'}, so the model loads only on a "
            f"server that has the locale {locale or 'en_US.UTF-8'}."
        )
        remedy = "Install that locale in the server's image (locale-gen), or set the node's `locale` to C.UTF-8."
        model.report("locale-needed", message, remedy, file=path)


def check_loading(model: LintedModel, trial: Trial, path: Path) -> bool:
    """Report why the trial failed. Return whether ONNX Runtime could judge the graph's types."""
    proto = trial.graph
    error = trial.result.error if trial.result else None
    if trial.result and not error:
        return True
    if trial.result and trial.result.has_crashed:
        message = f"ONNX Runtime {trial.runtime.version} did not finish loading the graph: {error}."
        model.report("onnx-invalid", message, "Try it with `tritongen validate`.", file=path, certain=False)
        return False
    if error and re.search(r"Unsupported model IR version|is under development", error):
        _report_too_new(model, proto, path)
        return False
    if unknown := _unknown_nodes(proto, _first_opsets(trial.runtime)):
        for node in unknown[:_MAX_REPORTED]:
            _report_unknown(model, node, path)
    elif error and NO_KERNEL.search(error):
        _report_no_kernel(model, proto, error, path)
    elif error:
        _report_invalid(model, proto, error, path)
    return bool(error) and not unknown


@cache
def _first_opsets(runtime: OnnxRuntime) -> dict[tuple[str, str], int]:
    return runtime.first_opsets()


def _runtime(model: LintedModel) -> OnnxRuntime:
    return onnxruntime_of(model.target.release)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(proto: onnx.ModelProto) -> dict[str, int]:
    imports = [*(entry for function in proto.functions for entry in function.opset_import), *proto.opset_import]
    return {_domain(entry.domain): entry.version for entry in imports}


def _unknown_nodes(proto: onnx.ModelProto, first_opsets: dict[tuple[str, str], int]) -> list[onnx.NodeProto]:
    """Return the first node of each operator that ONNX Runtime does not have in the model's opset."""
    functions = {(function.domain, function.name) for function in proto.functions}
    opsets = _opsets(proto)
    unknown: dict[tuple[str, str], onnx.NodeProto] = {}
    for node in reachable_nodes(proto):
        key = _domain(node.domain), node.op_type
        first = first_opsets.get(key)
        if key not in functions and (first is None or first > opsets.get(key[0], first)):
            unknown.setdefault(key, node)
    return list(unknown.values())


def _report_unknown(model: LintedModel, node: onnx.NodeProto, path: Path) -> None:
    accelerators = model.config.optimization.execution_accelerators.gpu_execution_accelerator
    has_tensorrt = any(entry.name == "tensorrt" for entry in accelerators) and not _is_on_cpu(model)
    if _has_library(model) or (has_tensorrt and node.domain == PLUGIN_DOMAIN):
        return
    runtime = _runtime(model)
    is_listed = node.domain == "com.microsoft" and lacks_contrib_operator(runtime.version, node.op_type)
    if is_listed and runtime.matches_release:
        return  # `check_release_and_locale` has reported it.
    subject = f"The {label(node)}, in the domain '{node.domain or 'ai.onnx'}',"
    is_certain = _knows_the_target(model)
    if first := _first_opsets(runtime).get((_domain(node.domain), node.op_type)):
        message = f"{subject} needs opset {first}, which the model does not import."
        remedy, is_certain = "Export it for that opset.", True
    elif node.domain in ("TRT", PLUGIN_DOMAIN) or node.op_type.endswith("_TRT"):
        message = f"{subject} is a TensorRT plugin, which ONNX Runtime does not have."
        remedy = (
            "Build a plan with `tritongen build --backend tensorrt`, or export the model with standard operators. "
            f"The `tensorrt` accelerator finds plugins only in the domain '{PLUGIN_DOMAIN}'."
        )
        is_certain = not has_tensorrt
    else:
        message = f"{subject} is not an operator of ONNX Runtime {runtime.version}."
        remedy = "Name its library in model_operations.op_library_filename, or export it with standard operators."
        is_certain = is_certain or node.domain not in ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
    model.report("operator-unknown", message, remedy, file=path, certain=is_certain)


def _report_no_kernel(model: LintedModel, proto: onnx.ModelProto, error: str, path: Path) -> None:
    """Report a missing CPU kernel. A GPU has more kernels, mostly for other floats and for com.microsoft."""
    named = re.search(r"for (\w+)\(\d+\) (?:node with name |\(node:)'(.*?)'", error)
    kind, name = named.groups() if named else ("", "")
    same_operator = [node for node in reachable_nodes(proto) if node.op_type == kind]
    nodes = [node for node in same_operator if node.name == name] or same_operator
    types = _types(proto)
    input_types = sorted({types[tensor] for node in nodes for tensor in node.input if tensor in types})
    subject = label(nodes[0]) if len(nodes) == 1 else f"{kind} node"
    if input_types:
        subject += f", which takes {' and '.join(input_types)}"
    message = f"ONNX Runtime has no CPU kernel for the {subject}."
    is_ordinary = (
        input_types
        and not any(node.domain for node in nodes)
        and not re.search(r"float\d|double", " ".join(input_types))
    )
    wants_gpu = model.target.archs or any(group.kind == group.KIND_GPU for group in model.config.instance_group)
    is_certain = _is_on_cpu(model) or bool(is_ordinary and not wants_gpu)
    if not is_certain:
        message += " The model loads only on a GPU, and only if that has one."
    remedy = "Cast its inputs to a type that has a kernel, such as float, or export it for another opset."
    is_certain = is_certain and not _has_library(model) and _knows_the_target(model)
    model.report("kernel-missing", message, remedy, file=path, certain=is_certain)


def _types(proto: onnx.ModelProto) -> dict[str, str]:
    names = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}
    return {tensor: names[kind.elem_type] for tensor, kind in inferred_types(proto).items() if kind.elem_type in names}


def _report_too_new(model: LintedModel, proto: onnx.ModelProto, path: Path) -> None:
    if not model.has_error("onnx-too-new"):
        opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in _opsets(proto).items())
        message = (
            f"The model has IR version {proto.ir_version} and the opsets {opsets}, which is beyond "
            f"ONNX Runtime {_runtime(model).version}."
        )
        remedy = "Export it for an earlier opset, or upgrade onnxruntime to have its operators checked."
        model.report("onnx-too-new", message, remedy, file=path, certain=_knows_the_target(model))


def _report_invalid(model: LintedModel, proto: onnx.ModelProto, error: str, path: Path) -> None:
    reason, is_certain = str(RunError(error)), _knows_the_target(model)
    if re.search(r"Type Error|TypeInferenceError", error):
        model.report("onnx-invalid", f"The graph's types conflict: {reason}", "Add a Cast there.", file=path)
    else:
        # A kernel that refuses its settings may have missed a weight that it expects to be constant.
        is_about_the_graph = "Exception during initialization" not in error
        is_certain = is_certain and (is_about_the_graph or proto.ByteSize() == path.stat().st_size)
        message = f"ONNX Runtime cannot load the graph: {reason}"
        model.report("onnx-invalid", message, "Export the model again.", file=path, certain=is_certain)


def _has_library(model: LintedModel) -> bool:
    """Return whether the config names an operator library. Lint never opens one, since that would run its code."""
    return bool(model.config.model_operations.op_library_filename)


def _is_on_cpu(model: LintedModel) -> bool:
    groups = model.config.instance_group
    return bool(groups) and all(group.kind == group.KIND_CPU for group in groups)


def _knows_the_target(model: LintedModel) -> bool:
    """Return whether the Triton release's ONNX Runtime is known to be no later than the one that was asked."""
    triton_release = model.target.release
    if triton_release is None:
        return True
    return (
        bool(triton_release.onnxruntime)
        and numbers(str(triton_release.onnxruntime))[:2] <= numbers(_runtime(model).version)[:2]
    )
