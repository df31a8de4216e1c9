"""A job is a directory: a request and the worker go in; a response, a plan and a log come out."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar

from tritongen.files.atomic import copy_file
from tritongen.files.digests import file_digest
from tritongen.targets.gpus import Gpu, local_gpus

LOG = "build.log"
RECORDING = "recording.zip"
ANSWERS = "answers.zip"
OUTPUTS = ("response.json", "model.plan", "layers.json", "profile.json", "timing.cache", RECORDING, ANSWERS, LOG)
_REQUEST = "request.json"
Answer = dict[str, Any]
"""What a probe found: `version`, `file` and `archs`, or else `error`."""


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

    linked: Mapping[str, Path] = field(default_factory=dict)
    """More files, for a runner that copies the job: they are read from where they are."""
    arch: str | None = None
    uses_gpu: bool = False
    """With `arch`, this tells a cluster which GPU to find for the job."""

    def write(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for name, path in self._copied().items():
            copy_file(path, self.folder / name)
        (self.folder / _REQUEST).write_bytes(self._request())

    def inputs(self) -> dict[str, Path]:
        """Return every file that the worker reads, once the job is written."""
        return {name: self.folder / name for name in [*self._copied(), _REQUEST]} | self._elsewhere()

    def digests(self) -> dict[str, str]:
        """Return the digest of each input, whether or not the job has been written."""
        digests = {name: file_digest(path) for name, path in (self._copied() | self._elsewhere()).items()}
        return digests | {_REQUEST: hashlib.sha256(self._request()).hexdigest()}

    def _request(self) -> bytes:
        return json.dumps({"schema": 1, **self.request}, indent=1).encode()

    def _copied(self) -> dict[str, Path]:
        return {path.name: path for path in Path(__file__).with_name("worker").glob("[!_]*.py")} | dict(self.files)

    def _elsewhere(self) -> dict[str, Path]:
        root = self.model or Path()
        model = [path for path in root.rglob("*") if path.is_file()] if self.model else []
        return {f"model/{path.relative_to(root).as_posix()}": path for path in model} | dict(self.linked)


def unpack(packed: IO[bytes], folder: Path) -> None:
    """Extract a job's outputs from a tar archive.

    Only those are taken, and only as plain files, whatever the other machine sent.
    """
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        for entry in archive:
            if entry.isfile() and entry.name in OUTPUTS:
                with (folder / entry.name).open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(entry) or io.BytesIO(), file, 1 << 20)


class Runner(ABC):
    """Where jobs run. The defaults are those of a runner on this machine."""

    is_cluster: ClassVar[bool] = False
    """Whether the runner finds a GPU for each job by itself, and shows the job's progress."""
    jobs_in_flight: ClassVar[int] = 1
    """How many jobs it should be given at once, however few cores and GPUs this machine has."""

    @abstractmethod
    def run(self, job: Job) -> str:
        """Run the worker with its output in the job's log, and say how it ended."""

    @abstractmethod
    def command(self, job: Job) -> str:
        """Return a shell command that does the same."""

    def manifest(self, job: Job) -> dict[str, Any] | None:
        """Return what a cluster would be sent for the job."""
        return None

    def gpus(self, *, may_start: bool = True) -> tuple[Gpu, ...]:
        """Return the GPUs that a job can be given. Without `may_start`, no job is run to find them."""
        return local_gpus()

    def cluster_archs(self) -> list[str]:
        """Return the architectures of a cluster's nodes."""
        return []


class ImageRunner(Runner):
    """A runner whose jobs run in a container image."""

    @abstractmethod
    def probe(self, request: dict[str, Any], *, pull: bool) -> Answer | None:
        """Return what the image holds. None if that is not known yet, and without `pull` cannot be found out."""


def execute(runner: Runner, job: Job) -> dict[str, Any]:
    """Run a job, and return the worker's response. If the worker crashed or timed out, its `error` says so."""
    job.write()
    ending = runner.run(job)
    try:
        return dict(json.loads((job.folder / "response.json").read_text()))
    except (OSError, ValueError):
        log = job.folder / LOG
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        # TensorRT-RTX logs that it found no driver, even in a build that needs none.
        lines = [line for line in lines if job.request.get("needs_gpu", True) or "catchCudaError" not in line]
        reason = next((line for line in lines if "[E]" in line), lines[-1] if lines else "nothing")
        return {"error": f"The builder {ending}. Its log says: {reason[:400]}"}
