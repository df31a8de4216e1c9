"""What the searches for a node share: trial builds of parts of a graph, their bounds, and the search over prefixes."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.graph.cutting import Cut, Cutter
from tritongen.graph.nodes import nodes_of
from tritongen.graph.source import MODEL_FILE
from tritongen.plans import trtexec
from tritongen.plans.builds import PlanBuild
from tritongen.records.interface import ShapeRange
from tritongen.runners.jobs import Job, execute

_QDQ = ("QuantizeLinear", "DequantizeLinear")


class OutOfBudget(Exception):
    pass


class Trials:
    """Runs the jobs of one search, from any number of threads, until its builds or its time are spent."""

    def __init__(
        self, max_builds: int, seconds: float, update: progress.Update, cancelled: threading.Event | None = None
    ) -> None:
        self._max_builds = max_builds
        self._seconds = seconds
        self._update = update
        self._start = time.monotonic()
        self._lock = threading.Lock()
        self._begun = 0
        self.cancelled = cancelled or threading.Event()
        self.builds = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def is_half_spent(self) -> bool:
        return 2 * self.builds >= self._max_builds or 2 * self.elapsed >= self._seconds

    def build(self, plan_build: PlanBuild, cut: Cut, folder: Path) -> tuple[Job, dict[str, Any]]:
        """Build the cut with the runner, the builder and the options of `plan_build`. The job's files stay."""
        with self._lock:
            if self._begun >= self._max_builds:
                raise OutOfBudget
            self._begun += 1
        self.check_time()
        (folder / "model").mkdir()
        cut.save(folder / "model" / MODEL_FILE)
        job = dataclasses.replace(
            plan_build.job(),
            name=f"{plan_build.name}-cut",
            folder=folder / "job",
            request=_request(plan_build, cut),
            model=folder / "model",
            files=plan_build.files,
        )
        response = self.execute(plan_build, job)
        with self._lock:
            self.builds += 1
            self._update(self.builds, None)
        return job, response

    def execute(self, plan_build: PlanBuild, job: Job) -> dict[str, Any]:
        self.check_time()
        bounded = dataclasses.replace(job, timeout=self._seconds - self.elapsed, cancelled=self.cancelled)
        response = execute(plan_build.environment.runner, bounded)
        self.check_time()  # A job that was stopped says nothing about its graph.
        return response

    def check_time(self) -> None:
        if self.elapsed >= self._seconds or self.cancelled.is_set():
            raise OutOfBudget


def cutter_for(plan_build: PlanBuild) -> Cutter:
    request = plan_build.request
    profiles = [
        {name: ShapeRange(**sizes) for name, sizes in profile.items() if name not in request["shape_tensors"]}
        for profile in request["profiles"]
    ]
    return Cutter(plan_build.graph.model.path, profiles)


def has_qdq(cut: Cut) -> bool:
    return any(node.op_type in _QDQ for node in nodes_of(cut.model.graph))


def narrowing_ranges(
    count: int, fail: Callable[[list[int]], Sequence[bool | None]], width: int = 1
) -> Iterator[tuple[int, int]]:
    """Search for the first of `count` prefixes that fails, given that the last one does, trying `width` at a time.

    Before each round, and at the end, it yields the first and the last index that may be the one. They stay apart if
    `fail` gives None, for "cannot tell", for all prefixes between them.
    """
    low, high = 0, count - 1
    undecided: set[int] = set()
    while True:
        yield low, high
        remaining = [index for index in range(low, high) if index not in undecided]
        if not remaining:
            return
        tried = sorted({remaining[len(remaining) * part // (width + 1)] for part in range(1, width + 1)})
        outcomes = dict(zip(tried, fail(tried), strict=True))
        undecided |= {index for index in tried if outcomes[index] is None}
        high = next((index for index in tried if outcomes[index]), high)
        low = max((index + 1 for index in tried if index < high and outcomes[index] is False), default=low)


def _request(plan_build: PlanBuild, cut: Cut) -> dict[str, Any]:
    whole, environment = plan_build.request, plan_build.environment
    inputs = [value.name for value in cut.model.graph.input]
    # trtexec refuses shapes for a graph that has no dynamic input.
    needs_profile = any(
        value.name in whole["shape_tensors"] or not all(dim.dim_value > 0 for dim in value.type.tensor_type.shape.dim)
        for value in cut.model.graph.input
    )
    profiles = [
        {name: sizes for name, sizes in original.items() if name in inputs}
        | {name: sizes.model_dump() for name, sizes in added.items()}
        for original, added in zip(whole["profiles"], cut.profiles, strict=True)
    ]
    request = {**whole, "profiles": profiles if needs_profile else [{}], "timing_cache": False}
    if not whole["calibration"] and not has_qdq(cut):  # With no scales, the API refuses INT8 and trtexec makes some up.
        request["precision_flags"] = [flag for flag in whole["precision_flags"] if flag not in ("INT8", "FP8")]
    if "command" in request:
        request["command"] = trtexec.command(environment.program, environment.toolchain.version, request, inputs)
    return request
