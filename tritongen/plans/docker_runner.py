"""Runs jobs in a container: one GPU, no network, and the caller's uid, so that what it writes is theirs."""

import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from tritongen import containers
from tritongen.plans.jobs import LOG, Job

_WORKER = ["python3", "/job/worker.py"]


@dataclass(frozen=True)
class DockerRunner:
    image: str

    def run(self, job: Job) -> str:
        from docker.types import Mount

        mounts = [Mount(inside, str(path), type="bind", read_only=fixed) for path, inside, fixed in _mounts(job)]
        (job.folder / "model").mkdir()  # Or the daemon would make the mount point, as root.
        with containers.created(
            containers.connect(),
            self.image,
            _WORKER,
            mounts=mounts,
            working_dir="/job",
            user=_user(),
            environment={"HOME": "/tmp"},
            network_mode="none",
            device_requests=containers.gpu_request([job.gpu.uuid]) if job.gpu else None,
        ) as container:
            container.start()
            deadline = time.monotonic() + job.timeout
            while time.monotonic() < deadline and not job.cancelled.wait(0.1):
                if containers.ending(container):
                    break
            (job.folder / LOG).write_bytes(container.logs())
            return containers.ending(container) or f"was stopped after its time-out of {job.timeout:g} s"

    def command(self, job: Job) -> str:
        words = ["docker", "run", "--rm", "--network", "none", "--user", _user(), "-e", "HOME=/tmp", "-w", "/job"]
        words += ["--gpus", f"device={job.gpu.uuid if job.gpu else 0}"] if job.request.get("needs_gpu") else []
        for path, inside, fixed in _mounts(job):
            words += ["-v", f"{path}:{inside}{':ro' * fixed}"]
        return shlex.join([*words, self.image, *job.request.get("command", _WORKER)])


def _mounts(job: Job) -> list[tuple[Path, str, bool]]:
    return [(job.folder.resolve(), "/job", False), *([(job.model.resolve(), "/job/model", True)] if job.model else [])]


def _user() -> str:
    return f"{os.getuid()}:{os.getgid()}"
