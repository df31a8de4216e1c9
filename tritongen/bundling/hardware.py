"""The GPUs that all the models can share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tritongen.bundling.plans import default_plan
from tritongen.errors import BadInput
from tritongen.repository.listing import StoredModel
from tritongen.targets.arch import capability
from tritongen.targets.jetson import JETSON_ARCHS

_ONLY_ON_GPUS = ("vllm", "tensorrtllm")


@dataclass(frozen=True)
class Hardware:
    gpus: int
    archs: tuple[str, ...] = ()
    """Empty if any architecture will do."""

    @property
    def is_jetson(self) -> bool:
        return any(arch in JETSON_ARCHS for arch in self.archs)


def choose_hardware(models: Sequence[StoredModel], asked: Sequence[str]) -> Hardware:
    """Return the GPUs that the models need. Naming architectures asks for a GPU, even for models that need none."""
    if not asked and not any(map(_needs_gpu, models)):
        return Hardware(0)
    planned = {model.name: _archs(model, asked) for model in models if model.traits.serves == "plans"}
    common = set.intersection(*planned.values()) if planned else set(asked)
    listed = "; ".join(f"{name} has {', '.join(_ordered(archs)) or 'none'}" for name, archs in planned.items())
    if missing := set(asked) - common:
        message = f"Not every model has a plan for {', '.join(_ordered(missing))}: {listed}."
        raise BadInput("arch-unsupported", "--arch", message, "Build those plans, or leave that architecture out.")
    if planned and not common:
        remedy = "Build them for the same GPUs, or give each a bundle of its own with --name."
        raise BadInput("bundle-conflict", "GPU", f"No architecture has a plan of every model: {listed}.", remedy)
    # An instance group that names GPU 1 does not load in a pod that has only GPU 0.
    highest = max((gpu for model in models for group in model.config.instance_group for gpu in group.gpus), default=0)
    hardware = Hardware(highest + 1, _ordered(set(asked) or common))
    if hardware.is_jetson and len(hardware.archs) > 1:
        message = f"One bundle cannot serve {', '.join(hardware.archs)}: a Jetson needs its own image and runtime."
        raise BadInput("bundle-conflict", "GPU", message, "Give each Jetson a bundle of its own with --arch.")
    return hardware


def _needs_gpu(model: StoredModel) -> bool:
    accelerated = model.config.optimization.execution_accelerators.gpu_execution_accelerator
    groups = model.config.instance_group
    is_on_cpu = bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
    is_meant_for_gpu = bool(accelerated) or any(group.gpus or group.kind == group.KIND_MODEL for group in groups)
    return model.needs_gpu or model.backend in _ONLY_ON_GPUS or (is_meant_for_gpu and not is_on_cpu)


def _archs(model: StoredModel, asked: Sequence[str]) -> set[str]:
    """Return the architectures for which every served version has a plan."""
    versions = [model.at(version) for version in model.served_versions]
    names = model.config.cc_model_filenames
    keyed = {f"sm{key.replace('.', '')}": name for key, name in names.items() if re.fullmatch(r"\d+\.\d", key)}
    with_plans = {arch for arch, name in keyed.items() if all((v.version_folder / name).is_file() for v in versions)}
    if not any(default_plan(version).is_file() for version in versions):
        return with_plans
    if not with_plans and not asked:
        message = "Its plan does not tell which architecture it was built for, and loads on no other."
        raise BadInput("bundle-conflict", model.name, message, "Name that architecture with --arch.")
    return with_plans | (set(asked) - keyed.keys())


def _ordered(archs: set[str]) -> tuple[str, ...]:
    return tuple(sorted(archs, key=capability))
