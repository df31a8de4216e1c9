"""Builds the cells that the cache does not hold, in parallel. One cell's failure is only its own."""

import dataclasses
import os
import re
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import BadInput, Failed, TritongenError
from tritongen.files.cache import cache_dir, cached_folder
from tritongen.files.digests import file_digest
from tritongen.findings import Finding
from tritongen.plans.cells import Cell
from tritongen.plans.jobs import LOG, Job, execute
from tritongen.records.interface import Tensor
from tritongen.records.model import PlanRecord
from tritongen.records.results import Build

_RECORD = "record.json"
_KEPT = {"model.plan": "plan", _RECORD: "json", LOG: "log", "layers.json": "layers.json"}


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    build: Build
    plan: PlanRecord | None = None
    finding: Finding | None = None

    @property
    def files(self) -> dict[str, Path]:
        """What goes into the version folder, by name."""
        folder = cache_dir("plans") / self.cell.key
        kept = {f"model.{self.cell.arch}.{suffix}": folder / name for name, suffix in _KEPT.items()}
        return {name: path for name, path in kept.items() if path.exists()}


def build_plans(cells: Sequence[Cell], triton: str | None, *, dry_run: bool = False) -> list[Outcome]:
    cancelled = threading.Event()
    # TensorRT chooses kernels by timing them, so a build has its GPU to itself.
    gpus = {cell.gpu: threading.Lock() for cell in cells if cell.gpu}

    def one(cell: Cell) -> Outcome:
        job = dataclasses.replace(cell.job(), cancelled=cancelled)
        backend, command = cell.workshop.toolchain.library, cell.workshop.runner.command(job)

        def result(status: Any, plan: PlanRecord | None = None, detail: str = "") -> Outcome:
            build = Build(
                name=cell.name,
                model=cell.variant.name,
                backend=backend,
                precision=cell.precision,
                triton=triton,
                arch=cell.arch,
                status=status,
                detail=detail,
                seconds=plan.build_seconds if plan and status == "built" else 0,
                command=command if status in ("to build", "failed") else None,
            )
            return Outcome(cell, build, plan)

        if cell.obstacle:
            return result("not run", detail=cell.obstacle)
        if plan := _cached(cell):
            return result("cached", plan)
        if dry_run:
            return result("to build")
        try:
            with ExitStack() as stack:
                if cell.gpu:
                    stack.enter_context(gpus[cell.gpu])
                stack.enter_context(progress.step(f"Building {cell.name}"))
                folder = cached_folder("plans", cell.key, lambda folder: _build(cell, job, folder))
            return result("built", PlanRecord.load(folder / _RECORD))
        except TritongenError as error:
            return dataclasses.replace(result("failed", detail=error.finding.message), finding=error.finding)

    pool = ThreadPoolExecutor(max(len(gpus), min(4, len(os.sched_getaffinity(0)))))
    try:
        return list(pool.map(one, cells))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _cached(cell: Cell) -> PlanRecord | None:
    folder = cache_dir("plans") / cell.key
    if not folder.is_dir():
        return None
    with suppress(BadInput, OSError):
        record = PlanRecord.load(folder / _RECORD)
        if file_digest(folder / "model.plan") == record.digest:
            return record
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _build(cell: Cell, job: Job, folder: Path) -> None:
    response = execute(cell.workshop.runner, job)
    if response.get("error"):
        raise _failure(cell, job, response)
    record = PlanRecord(
        arch=cell.arch,
        precision=cell.precision,
        file=f"model.{cell.arch}.plan",
        digest="",
        key=cell.key,
        toolchain=cell.workshop.toolchain,
        gpu=(response.get("gpu") or {}).get("name"),
        inputs=_bound(cell.interface.inputs, response["inputs"]),
        outputs=_bound(cell.interface.outputs, response["outputs"]),
        profiles=cell.interface.profiles,
        build_seconds=round(response["seconds"], 2),
    )
    for name in _KEPT:
        if (job.folder / name).exists():
            (job.folder / name).rename(folder / name)
    record = record.model_copy(update={"digest": file_digest(folder / "model.plan")})
    (folder / _RECORD).write_text(record.to_json(), encoding="utf-8")
    shutil.rmtree(job.folder, ignore_errors=True)


def _bound(tensors: Sequence[Tensor], datatypes: dict[str, str]) -> tuple[Tensor, ...]:
    """The tensors that the plan kept, in the types that it gave them."""
    kept = (tensor for tensor in tensors if tensor.name in datatypes)
    return tuple(Tensor(name=t.name, datatype=datatypes[t.name], shape=t.shape or (1,)) for t in kept)


def _failure(cell: Cell, job: Job, response: dict[str, Any]) -> Failed:
    error = " ".join(str(response["error"]).split())[:800]
    named = re.search(r"ONNX Layer: (.+?)\]|ForeignNode\[(.+?)\]|for node (\S+)", error)
    node = response.get("node") or (f"node '{named[named.lastindex or 0]}'" if named else None)
    remedy = f"The log is {job.folder / LOG}. Repeat the build with: {cell.workshop.runner.command(job)}"
    if (cell.workshop.toolchain.library, cell.arch, cell.precision) == ("tensorrt_rtx", "sm75", "fp32"):
        remedy = f"TensorRT-RTX has no FP32 matrix product on sm75, so try --precision fp16. {remedy}"
    return Failed("build-failed", cell.name, f"At ONNX {node}: {error}" if node else error, remedy)
