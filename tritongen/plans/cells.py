"""Decides, before anything runs, what becomes of each plan: its cache key, its GPU, or why it cannot be built."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritongen.files.cache import cache_dir
from tritongen.files.digests import digest_of
from tritongen.graph.source import Source
from tritongen.plans.jobs import Job
from tritongen.plans.toolchains import Workshop
from tritongen.records.base import Precision
from tritongen.records.interface import Interface
from tritongen.spec.matrix import Variant
from tritongen.targets.arch import capability
from tritongen.targets.gpus import Gpu


@dataclass(frozen=True)
class Cell:
    name: str
    variant: Variant
    arch: str
    precision: Precision
    workshop: Workshop
    model: Source
    interface: Interface
    request: dict[str, Any]
    gpu: Gpu | None = None
    files: dict[str, Path] = field(default_factory=dict)
    obstacle: str | None = None
    """Why this host cannot build it."""

    @property
    def key(self) -> str:
        toolchain = self.workshop.toolchain.model_dump()
        return digest_of([self.model.digest, self.request, toolchain, self.gpu and self.gpu.name])

    def job(self) -> Job:
        folder = cache_dir("jobs") / f"{self.name}-{self.key[:12]}"
        timeout = self.variant.settings.builder.timeout
        return Job(self.name, folder, self.request, self.model.path.parent, self.files, self.gpu, timeout)


def default_archs(workshop: Workshop, precision: Precision, gpus: Sequence[Gpu]) -> list[str]:
    """The GPUs present. With none, all that TensorRT-RTX builds for; on Turing it has no FP32 matrix product."""
    offline = [arch for arch in workshop.offline_archs if arch != "sm75" or precision == "fp16"]
    return sorted({gpu.arch for gpu in gpus} or offline, key=capability)


def plan_cell(
    name: str, variant: Variant, arch: str, workshop: Workshop, model: Source, interface: Interface, gpus: Sequence[Gpu]
) -> Cell:
    toolchain = workshop.toolchain
    gpu = next((gpu for gpu in gpus if gpu.arch == arch), None)
    obstacle = None
    if gpu is None and arch not in workshop.offline_archs:
        obstacle = f"this machine has no {arch} GPU"
        if workshop.offline_archs:
            obstacle += f", and without one TensorRT-RTX builds only for {', '.join(workshop.offline_archs)}"
    request = {
        "action": "build",
        "builder": toolchain.builder,
        "library": toolchain.library,
        "arch": arch,
        "needs_gpu": arch not in workshop.offline_archs or gpu is not None,
        "profiles": [
            {name: {end: sizes or (1,) for end, sizes in shapes} for name, shapes in profile.items()}
            for profile in interface.profiles
        ],
    }
    return Cell(name, variant, arch, variant.precision, workshop, model, interface, request, gpu, obstacle=obstacle)
