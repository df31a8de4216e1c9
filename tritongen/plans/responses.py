"""From a worker's response to a plan's record, once the plan has proved to be what was asked for."""

import re
from collections.abc import Sequence
from typing import Any

from tritongen.errors import Failed
from tritongen.files.digests import file_digest
from tritongen.plans.builds import PlanBuild
from tritongen.plans.requests import bound_datatype, plan_options
from tritongen.records.interface import Tensor
from tritongen.records.model import PlanRecord
from tritongen.runners.jobs import LOG, Job
from tritongen.targets.plan_header import read_plan_header
from tritongen.targets.releases import loads_plan
from tritongen.targets.tensorrt import Feature, supports


def plan_record(cell: PlanBuild, job: Job, response: dict[str, Any]) -> PlanRecord:
    if error := response.get("error") or _discrepancy(cell, job, response):
        raise _failure(cell, job, str(error), response.get("node"))
    return PlanRecord(
        arch=cell.arch,
        precision=cell.blueprint.precision,
        file=f"model.{cell.arch}.plan",
        digest=file_digest(job.folder / "model.plan"),
        key=cell.key,
        toolchain=cell.environment.toolchain,
        gpu=(response.get("gpu") or {}).get("name"),
        inputs=bound_tensors(cell, cell.interface.inputs, response),
        outputs=bound_tensors(cell, cell.interface.outputs, response),
        profiles=cell.interface.profiles,
        options=plan_options(cell.builder),
    )


def bound_tensors(cell: PlanBuild, tensors: Sequence[Tensor], response: dict[str, Any]) -> tuple[Tensor, ...]:
    """The tensors that the plan kept, in the types that it gave them. trtexec reports only their names."""
    datatypes, bindings = response.get("datatypes", {}), response.get("bindings")
    bound = []
    for tensor in tensors:
        name = cell.renamed.get(tensor.name, tensor.name)
        if bindings is None or name in bindings:
            datatype = datatypes.get(name) or bound_datatype(tensor.datatype, cell.environment.toolchain)
            bound.append(Tensor(name=name, datatype=datatype, shape=tensor.shape or (1,)))
    return tuple(bound)


def _discrepancy(cell: PlanBuild, job: Job, response: dict[str, Any]) -> str | None:
    expected, gpu, plan = cell.environment.toolchain.version, response.get("gpu"), job.folder / "model.plan"
    if cell.request["needs_gpu"] and (not gpu or gpu["arch"] != cell.request["arch"]):
        found = f"{gpu['name']} ({gpu['arch']})" if gpu else "a GPU that it does not name"
        return f"The plan is for {cell.request['arch']}, but TensorRT built it on {found}."
    if not loads_plan(expected, response["version"]):
        return f"TensorRT {expected} was expected, but {response['version']} built the plan."
    header = read_plan_header(plan) if plan.is_file() else None
    if header is None or (header.size or 0) > plan.stat().st_size:
        return "The builder reported success, but left no whole plan. The disk may be full."
    return None


def _failure(cell: PlanBuild, job: Job, error: str, node: str | None) -> Failed:
    error = " ".join(error.split())[:800]
    named = re.search(r"ONNX Layer: (.+?)\]|ForeignNode\[(.+?)\]|for node (\S+?)\.?(?: |$)", error)
    node = node or (f"node '{named[named.lastindex or 0]}'" if named else None)
    remedy = f"The log is {job.folder / LOG}. Repeat the build with: {cell.environment.runner.command(job)}"
    toolchain = cell.environment.toolchain
    if cell.arch == "sm75" and cell.blueprint.precision != "fp16" and not supports(toolchain, Feature.TURING_FP32):
        remedy = f"On sm75 this TensorRT-RTX has no FP32 matrix product; try --precision fp16. {remedy}"
    elif cell.arch == "sm90" and not supports(toolchain, Feature.HOPPER):
        remedy = f"TensorRT-RTX 1.4 to 1.6 run on Hopper, but 1.7 refuses it. {remedy}"
    return Failed("build-failed", cell.name, f"At ONNX {node}: {error}" if node else error, remedy)
