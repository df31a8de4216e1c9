"""Looks inside a plan, and times it, in a job on this machine's GPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import Failed
from tritongen.files.cache import scratch_folder
from tritongen.plans import trtexec
from tritongen.plans.toolchains import BuildEnvironment
from tritongen.records.model import PlanRecord
from tritongen.runners.jobs import LOG, Job, execute
from tritongen.targets.gpus import Gpu


def profile_plan(
    name: str,
    plan: Path,
    record: PlanRecord | None,
    environment: BuildEnvironment,
    gpu: Gpu,
    plugins: Sequence[Path] = (),
) -> tuple[dict[str, Any], list[str]]:
    """Run the plan, and return the worker's response and the texts of the layer info, the profile and the log."""
    files = {"model.plan": plan} | {path.name: path for path in plugins}
    request: dict[str, Any] = {
        "action": "profile",
        "builder": environment.toolchain.builder,
        "library": environment.toolchain.library,
        "plugins": [path.name for path in plugins],
        "options": record.options if record else {},
        "arch": gpu.arch,
        "needs_gpu": True,
    }
    request["shapes"] = _opt_shapes(record)
    requests = [request]
    if environment.toolchain.builder == "trtexec":
        commands = trtexec.profile_commands(
            environment.program, environment.toolchain.version, request, has_shape_tensors=_has_shape_tensors(record)
        )
        requests = [request | {"command": command} for command in commands]
    texts = []
    with scratch_folder() as scratch, progress.step(f"Timing the layers of {name}"):
        for number, job_request in enumerate(requests):
            job = Job(name, Path(scratch, f"profile{number}"), job_request, None, files, gpu)
            response = execute(environment.runner, job)
            if response.get("error"):
                message = f"Its layers could not be timed: {' '.join(str(response['error']).split())[:400]}"
                remedy = "Name the TensorRT that built it with --trtexec or --builder-python."
                raise Failed("profile-failed", name, message, remedy)
            paths = [job.folder / "layers.json", job.folder / "profile.json"]
            if "command" in job_request:
                paths.append(job.folder / LOG)
            texts += [path.read_text(encoding="utf-8", errors="replace") for path in paths if path.exists()]
    return {"shapes": request["shapes"]} | response, texts


def _has_shape_tensors(record: PlanRecord | None) -> bool:
    """Return whether the plan has a shape tensor: an input of fixed shape, for which `opt_shapes` holds its values."""
    if record is None:
        return False
    fixed = (tensor for tensor in record.inputs if -1 not in tensor.shape)
    return any(record.opt_shapes.get(tensor.name, tensor.shape) != tensor.shape for tensor in fixed)


def _opt_shapes(record: PlanRecord | None) -> Mapping[str, tuple[int, ...]]:
    if record is None:
        return {}
    if record.opt_shapes:
        return record.opt_shapes
    dynamic = {tensor.name for tensor in record.inputs if -1 in tensor.shape}
    return {name: sizes.opt for name, sizes in record.profiles[0].items() if name in dynamic}
