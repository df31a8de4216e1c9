"""Builds the cells that the cache does not hold, in parallel. One cell's failure is only its own."""

import dataclasses
import os
import shutil
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import BadInput, TritongenError
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir, cached_folder
from tritongen.files.digests import file_digest
from tritongen.files.verified import is_intact, is_sealed, seal
from tritongen.findings import Finding
from tritongen.plans.builds import PlanBuild
from tritongen.plans.responses import plan_record
from tritongen.records.model import PlanRecord
from tritongen.records.results import Build
from tritongen.runners.jobs import LOG, Job, execute

_RECORD = "record.json"
_KEPT = {"model.plan": "plan", LOG: "log", "layers.json": "layers.json"}


@dataclass(frozen=True)
class PlanResult:
    cell: PlanBuild
    build: Build
    plan: PlanRecord | None = None
    finding: Finding | None = None

    @property
    def manifest(self) -> dict[str, Any] | None:
        is_due = self.build.status == "to build"
        return self.cell.environment.runner.manifest(self.cell.job()) if is_due else None

    @property
    def files(self) -> dict[str, Path | bytes]:
        """What goes into the version folder, by name."""
        if self.plan is None:
            return {}
        folder, stem = cache_dir("plans") / self.cell.key, f"model.{self.cell.arch}"
        kept = {f"{stem}.{suffix}": folder / name for name, suffix in _KEPT.items() if (folder / name).exists()}
        return {f"{stem}.json": self.plan.to_json().encode(), **kept}


def build_plans(cells: Sequence[PlanBuild], triton: str | None, *, dry_run: bool = False) -> list[PlanResult]:
    cancelled = threading.Event()
    # TensorRT chooses kernels by timing them, so a build has its GPU to itself.
    gpus = {cell.gpu: threading.Lock() for cell in cells if cell.gpu}

    def one(cell: PlanBuild) -> PlanResult:
        job = dataclasses.replace(cell.job(), cancelled=cancelled)

        def result(status: Any, plan: PlanRecord | None = None, detail: str = "", seconds: float = 0) -> PlanResult:
            build = Build(
                name=cell.name,
                model=cell.variant.name,
                backend=cell.environment.toolchain.library,
                precision=cell.blueprint.precision,
                triton=triton,
                tensorrt=cell.environment.toolchain.version,
                arch=cell.arch,
                gpu=cell.gpu.name if cell.gpu else None,
                status=status,
                detail=detail,
                seconds=seconds,
                command=cell.environment.runner.command(job)
                if (dry_run or status == "failed") and not cell.is_refused
                else None,
            )
            own = {"arch": cell.arch, "file": f"model.{cell.arch}.plan", "precision": cell.blueprint.precision}
            return PlanResult(cell, build, plan and plan.model_copy(update=own))

        if cell.is_refused:
            return result("failed", detail="The converted graph missed its accuracy budget.")
        if cell.obstacle:
            return result("not run", detail=cell.obstacle)
        if plan := _cached(cell):
            return result("cached", plan)
        if dry_run:
            return result("to build")
        try:
            shown = nullcontext() if cell.environment.is_cluster else progress.step(f"Building {cell.name}")
            with gpus[cell.gpu] if cell.gpu else nullcontext(), shown:
                started = time.monotonic()
                folder = cached_folder("plans", cell.key, lambda folder: _build(cell, job, folder))
            return result("built", PlanRecord.load(folder / _RECORD), seconds=time.monotonic() - started)
        except TritongenError as error:
            if error.finding.code == "no-node":
                absent = dataclasses.replace(error.finding, severity="warning")
                return dataclasses.replace(result("not run", detail=absent.message), finding=absent)
            if error.exit_code > 1 and cell.environment.is_cluster:  # It holds for every cell.
                cancelled.set()
                raise
            return dataclasses.replace(result("failed", detail=error.finding.message), finding=error.finding)

    in_flight = max((cell.environment.runner.jobs_in_flight for cell in cells), default=1)
    pool = ThreadPoolExecutor(max(len(gpus), in_flight, min(4, len(os.sched_getaffinity(0)))))
    try:
        # Each GPU's first cell, then each one's second, so that no thread waits while another GPU is idle.
        turns = [sum(other.gpu == cell.gpu for other in cells[:n]) if gpus else 0 for n, cell in enumerate(cells)]
        futures = {n: pool.submit(one, cells[n]) for n in sorted(range(len(cells)), key=turns.__getitem__)}
        return [futures[n].result() for n in range(len(cells))]
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def built_here(key: str, plan: Path) -> PlanRecord | None:
    """The cache's own record of the plan, if this machine built these very bytes."""
    with suppress(BadInput, OSError):
        record = PlanRecord.load(cache_dir("plans") / Path(key).name / _RECORD)
        return record if key.isalnum() and record.digest == file_digest(plan) else None
    return None


def _cached(cell: PlanBuild) -> PlanRecord | None:
    folder = cache_dir("plans") / cell.key
    if not folder.is_dir():
        return None
    with suppress(BadInput, OSError):
        record = PlanRecord.load(folder / _RECORD)
        # An entry from before the cache kept digests has only its plan's.
        if file_digest(folder / "model.plan") == record.digest and (is_intact(folder) or not is_sealed(folder)):
            return record
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _build(cell: PlanBuild, job: Job, folder: Path) -> None:
    record = plan_record(cell, job, execute(cell.environment.runner, job))
    for name in _KEPT:
        if (job.folder / name).exists():
            (job.folder / name).rename(folder / name)
    (folder / _RECORD).write_text(record.to_json(), encoding="utf-8")
    seal(folder)
    if cell.timing_cache and (job.folder / "timing.cache").exists():
        cell.timing_cache.parent.mkdir(parents=True, exist_ok=True)
        write_file(cell.timing_cache, (job.folder / "timing.cache").read_bytes())
    shutil.rmtree(job.folder, ignore_errors=True)
