"""Runs jobs in a subprocess, in this Python or another."""

import os
import shlex
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from tritongen.processes import describe_exit, spawn
from tritongen.runners.jobs import LOG, Job, Runner


@dataclass(frozen=True)
class LocalRunner(Runner):
    python: str

    def run(self, job: Job) -> str:
        if job.model:
            (job.folder / "model").symlink_to(job.model)
        deadline = time.monotonic() + job.timeout
        command = [self.python, str(job.folder / "worker.py")]
        with spawn(command, job.folder / LOG, env=os.environ | _environment(job)) as process:
            while time.monotonic() < deadline and not job.cancelled.is_set():
                with suppress(subprocess.TimeoutExpired):
                    return describe_exit(process.wait(0.1))
        return f"was stopped after its time-out of {job.timeout:g} s"

    def command(self, job: Job) -> str:
        settings = [f"{name}={value}" for name, value in _environment(job).items()]
        if "command" in job.request:
            return f"cd {shlex.quote(str(job.folder))} && {shlex.join([*settings, *job.request['command']])}"
        return shlex.join([*settings, self.python, str(job.folder / "worker.py")])


def _environment(job: Job) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": job.gpu.uuid} if job.gpu else {}
