"""Chooses the backend for a model whose settings name none."""

from tritongen import containers
from tritongen.findings import Finding, Severity
from tritongen.plans.toolchains import NoBuilder, find_environment
from tritongen.records.base import Backend
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import Builder, RepositorySettings
from tritongen.targets.gpus import local_gpus


def choose_backend(variant: Variant, repo_settings: RepositorySettings) -> tuple[Backend, list[Finding]]:
    if variant.settings.backend:
        return variant.settings.backend, []
    chosen, reason = _default(variant.settings.builder, repo_settings)
    message = f"Using the {chosen} backend, because {reason}."
    remedy = "Choose another with --backend; tensorrt_rtx builds plans without a GPU."
    ignores_archs = chosen == "onnxruntime" and bool(variant.settings.arch)
    if ignores_archs:
        message += " No plans are built for the architectures given."
    ignores_gpu = chosen == "onnxruntime" and bool(local_gpus()) and _may_serve_rtx(repo_settings)
    if ignores_gpu:
        message += " The embedded server runs that backend on the CPU."
        remedy = "To use the GPU, install tritongen's `rtx` extra, or start Docker."
    severity: Severity = "warning" if ignores_archs or ignores_gpu else "info"
    return chosen, [Finding("backend-chosen", severity, variant.name, message, remedy)]


def _default(builder: Builder, repo_settings: RepositorySettings) -> tuple[Backend, str]:
    """Return the backend and the reason for it."""
    if repo_settings.runner == "kubernetes" or (repo_settings.runner == "docker" and containers.is_remote()):
        return "tensorrt", f"the runner is {repo_settings.runner}"
    if not local_gpus():
        return "onnxruntime", "this machine has no GPU"
    try:
        if not find_environment("tensorrt", builder, repo_settings, pull=False).obstacle:
            return "tensorrt", "a GPU and a TensorRT builder are in reach"
    except NoBuilder:  # The Python that was named lacks classic TensorRT.
        if not _can_use_rtx(builder, repo_settings):
            raise
    if _can_use_rtx(builder, repo_settings):
        return "tensorrt_rtx", "a GPU and TensorRT-RTX are in reach, and classic TensorRT is not"
    if not _may_serve_rtx(repo_settings):
        return "onnxruntime", "classic TensorRT is not in reach, and a stock Triton loads no TensorRT-RTX plans"
    return "onnxruntime", "no TensorRT builder is in reach"


def _may_serve_rtx(repo_settings: RepositorySettings) -> bool:
    """Return whether the server may be the embedded one, the only one known to load TensorRT-RTX plans."""
    names_image = repo_settings.triton or repo_settings.image or repo_settings.runner == "docker"
    return not names_image and repo_settings.server_kind in (None, "embedded")


def _can_use_rtx(builder: Builder, repo_settings: RepositorySettings) -> bool:
    if not _may_serve_rtx(repo_settings) or builder.trtexec or builder.kind == "trtexec":
        return False
    try:
        find_environment("tensorrt_rtx", builder, repo_settings, pull=False)
    except NoBuilder:
        return False
    return True
