"""Checks that a built plan is what was asked for, and makes its record from the worker's response."""

from collections.abc import Iterator, Sequence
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


def plan_record(plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> PlanRecord:
    """Return the record of a build that reported no error. Raise if the plan is not what was asked for."""
    if error := _discrepancy(plan_build, job, response):
        raise Failed("build-failed", plan_build.name, error, how_to_repeat(plan_build, job))
    bindings = response.get("bindings") or plan_build.request["profiles"][0]
    return PlanRecord(
        arch=plan_build.arch,
        precision=plan_build.graph.precision,
        file=f"model.{plan_build.arch}.plan",
        digest=file_digest(job.folder / "model.plan"),
        key=plan_build.key,
        toolchain=plan_build.environment.toolchain,
        gpu=(response.get("gpu") or {}).get("name"),
        inputs=bound_tensors(plan_build, plan_build.interface.inputs, response),
        outputs=bound_tensors(plan_build, plan_build.interface.outputs, response),
        profiles=plan_build.interface.profiles,
        options=plan_options(plan_build.builder),
        opt_shapes={
            name: sizes["opt"] for name, sizes in plan_build.request["profiles"][0].items() if name in bindings
        },
    )


def how_to_repeat(plan_build: PlanBuild, job: Job) -> str:
    return f"The log is {job.folder / LOG}. Repeat the build with: {plan_build.environment.runner.command(job)}"


def bound_tensors(plan_build: PlanBuild, tensors: Sequence[Tensor], response: dict[str, Any]) -> tuple[Tensor, ...]:
    """Return the tensors that the plan kept, in the types that it gave them. trtexec reports only their names."""
    datatypes, bindings = response.get("datatypes", {}), response.get("bindings")
    bound = []
    for tensor in tensors:
        name = plan_build.renamed.get(tensor.name, tensor.name)
        if bindings is None or name in bindings:
            is_input = tensor in plan_build.interface.inputs
            toolchain = plan_build.environment.toolchain
            declared = plan_build.interface.as_served(tensor).datatype
            datatype = datatypes.get(name) or bound_datatype(declared, toolchain, is_input=is_input)
            bound.append(Tensor(name=name, datatype=datatype, shape=tensor.shape or (1,)))
    return tuple(bound)


def _discrepancy(plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> str | None:
    expected = plan_build.environment.toolchain.version
    gpu = response.get("gpu")
    plan = job.folder / "model.plan"
    if plan_build.request["needs_gpu"] and (not gpu or gpu["arch"] != plan_build.request["arch"]):
        actual = f"{gpu['name']} ({gpu['arch']})" if gpu else "a GPU that it does not name"
        return f"The plan is for {plan_build.request['arch']}, but TensorRT built it on {actual}."
    if not loads_plan(expected, response["version"]):
        return f"TensorRT {expected} was expected, but {response['version']} built the plan."
    header = read_plan_header(plan) if plan.is_file() else None
    if header is None or (header.size or 0) > plan.stat().st_size:
        return "The builder reported success, but left no whole plan. The disk may be full."
    return next(_wrong_shapes(plan_build, response), None)


def _wrong_shapes(plan_build: PlanBuild, response: dict[str, Any]) -> Iterator[str]:
    """Describe each shape of the plan, as far as the builder could read it back, that the config will contradict."""
    interface = plan_build.interface
    for name in response.get("defaulted", ()):
        yield f"TensorRT needed a range for '{name}' that it was not given, and built the plan for a size of 1."
    for tensor in interface.inputs + interface.outputs:
        name = plan_build.renamed.get(tensor.name, tensor.name)
        served = tensor.shape or (1,)
        actual = response.get("shapes", {}).get(name, served)
        ranges = [profile[tensor.name] for profile in interface.profiles if tensor.shape and tensor.name in profile]
        for wanted in [served, *(sizes.min for sizes in ranges), *(sizes.max for sizes in ranges)]:
            if len(actual) != len(wanted) or any(
                a != b and -1 not in (a, b) for a, b in zip(actual, wanted, strict=True)
            ):
                yield f"The plan has the shape {list(actual)} for '{name}', but it is to be served as {list(wanted)}."
    for asked, built in zip(plan_build.request["profiles"], response.get("ranges", ()), strict=False):
        for name in asked:
            if name not in built or name in interface.shape_tensors:
                continue
            if (wanted_ends := [list(asked[name][end]) for end in ("min", "opt", "max")]) != built[name]:
                yield f"The plan takes '{name}' at {built[name]} (min, opt, max), not at {wanted_ends}."
