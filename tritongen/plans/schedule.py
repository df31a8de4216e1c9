"""Builds the plans that the cache does not hold, in parallel. One failed build does not stop the others."""

import dataclasses
import os
import shutil
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import BadInput, NoNode, TritongenError
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir, cache_entry, cached_folder
from tritongen.files.digests import file_digest
from tritongen.files.verified import is_intact, is_sealed, seal
from tritongen.findings import Finding
from tritongen.plans.builds import PlanBuild
from tritongen.plans.failures import Failures
from tritongen.plans.responses import plan_record
from tritongen.records.model import PlanRecord
from tritongen.records.results import Build
from tritongen.runners.jobs import LOG, Job, execute

_RECORD = "record.json"
_KEPT = {"model.plan": "plan", LOG: "log", "layers.json": "layers.json"}


@dataclass(frozen=True)
class PlanResult:
    plan_build: PlanBuild
    build: Build
    plan: PlanRecord | None = None
    finding: Finding | None = None

    @property
    def manifest(self) -> dict[str, Any] | None:
        is_due = self.build.status == "to build"
        return self.plan_build.environment.runner.manifest(self.plan_build.job()) if is_due else None

    @property
    def files(self) -> dict[str, Path | bytes]:
        """The files that go into the version folder, by name."""
        if self.plan is None:
            return {}
        folder, stem = cache_entry("plans", self.plan_build.key), f"model.{self.plan_build.arch}"
        kept = {f"{stem}.{suffix}": folder / name for name, suffix in _KEPT.items() if (folder / name).exists()}
        return {f"{stem}.json": self.plan.to_json().encode(), **kept}


def build_plans(
    plan_builds: Sequence[PlanBuild], triton: str | None, *, dry_run: bool = False, results: Path | None = None
) -> list[PlanResult]:
    """Build the plans. Small graphs that reproduce a failure are saved under `results`, or else beside the logs."""
    cancelled = threading.Event()
    failures = Failures(results)
    # TensorRT chooses kernels by timing them, so a build has its GPU to itself.
    gpu_locks = {plan_build.gpu: threading.Lock() for plan_build in plan_builds if plan_build.gpu}

    def build_one(plan_build: PlanBuild) -> PlanResult:
        job = dataclasses.replace(plan_build.job(), cancelled=cancelled)
        result = partial(_result, plan_build, job, triton, dry_run)
        if not plan_build.graph.is_usable:
            graph = plan_build.graph
            has_nodes = graph.conversion and graph.conversion.nodes
            cause = "missed its accuracy budget" if has_nodes else f"has no node in {graph.precision}"
            return result("failed", detail=f"The converted graph {cause}.")
        if plan_build.obstacle:
            return result("not run", detail=plan_build.obstacle)
        if plan := _cached(plan_build):
            return result("cached", plan)
        if dry_run:
            return result("to build")
        try:
            shown = nullcontext() if plan_build.environment.is_cluster else progress.step(f"Building {plan_build.name}")
            with gpu_locks[plan_build.gpu] if plan_build.gpu else nullcontext(), shown:
                started = time.monotonic()
                folder = cached_folder("plans", plan_build.key, partial(_build, plan_build, job, failures))
            return result("built", PlanRecord.load(folder / _RECORD), seconds=time.monotonic() - started)
        except NoNode as error:
            absent = dataclasses.replace(error.finding, severity="warning")
            return dataclasses.replace(result("not run", detail=absent.message), finding=absent)
        except TritongenError as error:
            if error.exit_code > 1 and plan_build.environment.is_cluster:  # Every other build would meet it too.
                cancelled.set()
                raise
            return dataclasses.replace(result("failed", detail=error.finding.message), finding=error.finding)

    in_flight = max((plan_build.environment.runner.jobs_in_flight for plan_build in plan_builds), default=1)
    pool = ThreadPoolExecutor(max(len(gpu_locks), in_flight, min(4, len(os.sched_getaffinity(0)))))
    try:
        # Submit every GPU's first build before any second one, so that no thread waits while a GPU is idle.
        turns = [
            sum(other.gpu == plan_build.gpu for other in plan_builds[:index]) if gpu_locks else 0
            for index, plan_build in enumerate(plan_builds)
        ]
        order = sorted(range(len(plan_builds)), key=lambda index: turns[index])
        futures = {index: pool.submit(build_one, plan_builds[index]) for index in order}
        return [futures[index].result() for index in range(len(plan_builds))]
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _result(
    plan_build: PlanBuild,
    job: Job,
    triton: str | None,
    dry_run: bool,
    status: Any,
    plan: PlanRecord | None = None,
    detail: str = "",
    seconds: float = 0,
) -> PlanResult:
    environment, arch, precision = plan_build.environment, plan_build.arch, plan_build.graph.precision
    shows_command = (dry_run or status == "failed") and plan_build.graph.is_usable
    build = Build(
        name=plan_build.name,
        model=plan_build.variant.name,
        backend=environment.toolchain.library,
        precision=precision,
        triton=triton,
        tensorrt=environment.toolchain.version,
        arch=arch,
        gpu=plan_build.gpu.name if plan_build.gpu else None,
        status=status,
        detail=detail,
        seconds=seconds,
        command=environment.runner.command(job) if shows_command else None,
    )
    if plan:  # A cached plan may have been built under another architecture's name.
        plan = plan.updated(arch=arch, file=f"model.{arch}.plan", precision=precision)
    return PlanResult(plan_build, build, plan)


def built_here(key: str, plan: Path) -> PlanRecord | None:
    """Return the cache's record of the plan, if this machine built these very bytes."""
    with suppress(BadInput, OSError):
        record = PlanRecord.load(cache_dir("plans") / Path(key).name / _RECORD)
        return record if key.isalnum() and record.digest == file_digest(plan) else None
    return None


def forget_plan(plan_build: PlanBuild) -> None:
    """Have the next command build this plan again."""
    shutil.rmtree(cache_entry("plans", plan_build.key), ignore_errors=True)


def _cached(plan_build: PlanBuild) -> PlanRecord | None:
    folder = cache_entry("plans", plan_build.key)
    if not folder.is_dir():
        return None
    with suppress(BadInput, OSError):
        record = PlanRecord.load(folder / _RECORD)
        # In an entry that is not sealed, only the plan has a digest to check.
        if file_digest(folder / "model.plan") == record.digest and (is_intact(folder) or not is_sealed(folder)):
            return record
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _build(plan_build: PlanBuild, job: Job, failures: Failures, folder: Path) -> None:
    response = execute(plan_build.environment.runner, job)
    if response.get("error"):
        raise failures.explained(plan_build, job, response)
    record = plan_record(plan_build, job, response)
    for name in _KEPT:
        if (job.folder / name).exists():
            (job.folder / name).rename(folder / name)
    (folder / _RECORD).write_text(record.to_json(), encoding="utf-8")
    seal(folder)
    if plan_build.timing_cache and (job.folder / "timing.cache").exists():
        plan_build.timing_cache.parent.mkdir(parents=True, exist_ok=True)
        write_file(plan_build.timing_cache, (job.folder / "timing.cache").read_bytes())
    shutil.rmtree(job.folder, ignore_errors=True)
