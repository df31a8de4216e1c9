"""Decides, before anything runs, what becomes of each plan: its cache key, its GPU, or why it cannot be built."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tritongen.errors import TargetRefuses
from tritongen.files.cache import cache_entry
from tritongen.files.digests import digest_of, file_digest
from tritongen.plans.requests import PreparedGraph, make_request, plugin_files
from tritongen.plans.toolchains import BuildEnvironment
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision
from tritongen.records.interface import Interface
from tritongen.runners.jobs import Job
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import Builder
from tritongen.targets.arch import capability
from tritongen.targets.backends import backend
from tritongen.targets.gpus import Gpu
from tritongen.targets.releases import builds_for


@dataclass(frozen=True)
class PlanBuild:
    """One plan to build: a variant's graph for one GPU architecture."""

    name: str
    variant: Variant
    arch: str
    environment: BuildEnvironment
    graph: PreparedGraph
    interface: Interface
    renamed: Mapping[str, str]
    gpus: Sequence[Gpu]

    @property
    def builder(self) -> Builder:
        return self.variant.settings.builder

    @cached_property
    def gpu(self) -> Gpu | None:
        """The GPU to build on. A hardware-compatible plan is the same for every architecture, so one GPU builds all."""
        if self.builder.hardware_compatibility == "ampere_plus":
            return next((gpu for gpu in self.gpus if capability(gpu.arch) >= (8, 0)), None)
        return next((gpu for gpu in self.gpus if gpu.arch == self.arch), None)

    @property
    def obstacle(self) -> str | None:
        """Why this host cannot build the plan, if it cannot."""
        offline = self.environment.offline_archs
        if self.gpu is not None or self.arch in offline or self.environment.is_cluster:
            return self.environment.obstacle
        without = f", and without one TensorRT-RTX builds only for {', '.join(offline)}" if offline else ""
        return f"this machine has no {self.arch} GPU{without}"

    @cached_property
    def request(self) -> dict[str, Any]:
        return make_request(self.environment, self.builder, self.graph, self.interface, self.renamed) | {
            "arch": self.gpu.arch if self.gpu else self.arch,
            "needs_gpu": self.gpu is not None or self.arch not in self.environment.offline_archs,
        }

    @cached_property
    def files(self) -> dict[str, Path]:
        calibration = self.graph.calibration
        return plugin_files(self.builder) | ({"calibration.cache": calibration} if calibration else {})

    @cached_property
    def key(self) -> str:
        """The plan's cache key. It leaves out the timing cache and the path of trtexec, which do not shape a plan."""
        request = {key: value for key, value in self.request.items() if key not in ("command", "timing_cache")}
        files = {name: file_digest(path) for name, path in self.files.items()}
        toolchain = self.environment.toolchain.model_dump()
        return digest_of([self.graph.model.digest, request, files, toolchain, self.gpu and self.gpu.name])

    @property
    def timing_cache(self) -> Path | None:
        """The file of kernel timings. Each GPU and TensorRT version has its own, since timings hold only for those."""
        folder = self.builder.timing_cache
        gpu = re.sub(r"\W+", "-", self.gpu.name if self.gpu else self.arch)
        return folder / f"{gpu}-{self.environment.toolchain.version}.cache" if folder else None

    def job(self) -> Job:
        folder = cache_entry("jobs", f"{self.name}-{self.key[:12]}")
        timings = {"timing.cache": self.timing_cache} if self.timing_cache and self.timing_cache.is_file() else {}
        model = self.graph.model.path.parent
        return Job(
            self.name,
            folder,
            self.request,
            model,
            self.files | timings,
            self.gpu,
            self.builder.timeout,
            arch=self.arch,
            uses_gpu=True,
        )


def default_archs(environment: BuildEnvironment, precision: Precision, gpus: Sequence[Gpu]) -> list[str]:
    """Return the architectures of the available GPUs, or else all that need no GPU to build, except Turing in FP32."""
    if environment.is_cluster:
        return sorted(environment.runner.cluster_archs(), key=capability)
    offline = [arch for arch in environment.offline_archs if capability(arch) >= PRECISIONS[precision].least_capability]
    offline = [arch for arch in offline if arch != "sm75" or precision != "fp32"]
    return sorted({gpu.arch for gpu in gpus} or offline, key=capability)


def check_arch(name: str, arch: str, environment: BuildEnvironment, builder: Builder) -> None:
    toolchain = environment.toolchain
    # The release table knows the architectures only of the TensorRT in NGC's images.
    if backend(toolchain.library).is_in_stock_images and not builds_for(toolchain.version, arch):
        message = f"TensorRT {toolchain.version} does not support {arch}."
        remedy = "Volta ends with --triton 24.09, Pascal with 24.04; Blackwell starts with 25.01, Thor with 25.08."
        raise TargetRefuses("arch-unsupported", name, message, remedy)
    if builder.hardware_compatibility == "ampere_plus" and capability(arch) < (8, 0):
        message = f"An ampere_plus plan does not run on {arch}."
        raise TargetRefuses("arch-unsupported", name, message, "Build that architecture in a variant without it.")


def check_precision(name: str, arch: str, precision: Precision) -> None:
    if capability(arch) < (least := PRECISIONS[precision].least_capability):
        message = f"{arch} has no {precision.upper()}, which starts with SM {least[0]}.{least[1]}."
        remedy = (
            f"Serve another precision there, with `arch_precision: {{{arch}: fp16}}` or --arch-precision {arch}=fp16."
        )
        raise TargetRefuses("precision-unsupported", name, message, remedy)
