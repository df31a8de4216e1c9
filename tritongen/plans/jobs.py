"""A job is a directory: a request and the worker go in; a response, a plan and a log come out."""

import json
import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tritongen.files.atomic import copy_file
from tritongen.targets.gpus import Gpu

LOG = "build.log"


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    request: Mapping[str, Any]
    model: Path | None = None
    """A folder that the worker reads as `model/`. It is shared between jobs, and not copied if avoidable."""
    files: Mapping[str, Path] = field(default_factory=dict)
    gpu: Gpu | None = None
    timeout: float = 600
    cancelled: threading.Event = field(default_factory=threading.Event)

    def write(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for script in Path(__file__).with_name("worker").glob("[!_]*.py"):
            copy_file(script, self.folder / script.name)
        for name, path in self.files.items():
            copy_file(path, self.folder / name)
        (self.folder / "request.json").write_text(json.dumps({"schema": 1, **self.request}, indent=1))


class Runner(Protocol):
    """Where jobs run."""

    def run(self, job: Job) -> str:
        """Run the worker with its output in the job's log, and say how it ended."""

    def command(self, job: Job) -> str:
        """A shell command that does the same."""


def execute(runner: Runner, job: Job) -> dict[str, Any]:
    """The worker's response. If it crashed or timed out, one with an `error` that says so."""
    job.write()
    ending = runner.run(job)
    try:
        return dict(json.loads((job.folder / "response.json").read_text()))
    except (OSError, ValueError):
        log = job.folder / LOG
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        said = next((line for line in lines if "[E]" in line), lines[-1] if lines else "nothing")
        return {"error": f"The builder {ending}. Its log says: {said[:400]}"}
