"""Runs jobs in a container: one GPU, no network, and as the caller, so that what it writes is theirs.

A daemon on another machine cannot mount this one's folders, and one that remaps users cannot write to them. There the
job is copied in and out.
"""

import os
import shlex
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tritongen import containers
from tritongen.errors import Unavailable
from tritongen.runners.answers import ask, ask_once
from tritongen.runners.jobs import LOG, OUTPUTS, Answer, ImageRunner, Job, unpack
from tritongen.targets.gpus import Gpu
from tritongen.targets.jetson import JETSON_ARCHS

_WORKER = ["python3", "/job/worker.py"]
_MAPPINGS: dict[str | None, containers.UserMapping] = {}
"""The user mapping of each Docker host that has run a job. `command` asks no daemon, since a dry run needs none."""


@dataclass(frozen=True)
class DockerRunner(ImageRunner):
    image: str

    def run(self, job: Job) -> str:
        from docker.types import Mount

        client = containers.connect()
        mapping = _MAPPINGS[os.environ.get("DOCKER_HOST")] = containers.user_mapping(client)
        mounts = [
            Mount(inside, str(path), type="bind", read_only=is_read_only) for path, inside, is_read_only in _mounts(job)
        ]
        (job.folder / "model").mkdir(exist_ok=True)  # Or the daemon would make the mount point, as root.
        is_bound = not containers.is_remote() and mapping != "remapped" and not job.linked
        # These run in the tools image, whose entry point is tritongen itself.
        is_in_tools = job.request["action"] in ("commands", "gpus")
        settings: dict[str, Any] = {"environment": {"HOME": "/tmp"}}
        if is_in_tools:
            settings |= {"entrypoint": [], "shm_size": containers.SHARED_MEMORY}
        if job.gpu:
            settings = containers.with_gpus(settings, [job.gpu.uuid], is_jetson=job.gpu.arch in JETSON_ARCHS)
        elif job.request["action"] == "gpus":
            settings = containers.with_gpus(settings, (), is_jetson="tegra" in client.info()["KernelVersion"])
        with containers.created(
            client,
            self.image,
            [*_WORKER, "--enter"] if is_in_tools else _WORKER,
            mounts=mounts if is_bound else [],
            working_dir="/job",
            user=containers.caller(mapping),
            network_mode="none",
            **settings,
        ) as container:
            if not is_bound:
                containers.copy_in(container, "/job", job.inputs(), containers.caller(mapping), follows_links=True)
            container.start()
            deadline = time.monotonic() + job.timeout
            while time.monotonic() < deadline and not job.cancelled.wait(0.1):
                if containers.ending(container):
                    break
            (job.folder / LOG).write_bytes(container.logs())
            ending = containers.ending(container)
            if ending and not is_bound:
                _copy_out(container, job)
            return ending or f"was stopped after its time-out of {job.timeout:g} s"

    def command(self, job: Job) -> str:
        words = ["docker", "run", "--rm", "--network", "none", *_user_flags(), "-e", "HOME=/tmp", "-w", "/job"]
        if job.request.get("needs_gpu"):
            words += _gpu_flags(job)
        for path, inside, is_read_only in _mounts(job):
            words += ["-v", f"{path}:{inside}:ro" if is_read_only else f"{path}:{inside}"]
        return shlex.join([*words, self.image, *job.request.get("command", _WORKER)])

    def gpus(self, *, may_start: bool = True) -> tuple[Gpu, ...]:
        if not containers.is_remote():
            return super().gpus()
        return _gpus_at(os.environ.get("DOCKER_HOST"), self.image) if may_start else ()

    def probe(self, request: dict[str, Any], *, pull: bool) -> Answer | None:
        client = containers.connect()
        image = containers.ensure_image(client, self.image) if pull else containers.local_image(client, self.image)
        return None if image is None else ask_once(self, image.id, request)


@cache
def _gpus_at(host: str | None, image: str) -> tuple[Gpu, ...]:
    """Return the GPUs that a container sees on a remote Docker host. `host` only keys the cache."""
    with suppress(Unavailable):
        containers.ensure_image(containers.connect(), image)
        return tuple(Gpu(**fields) for fields in ask(DockerRunner(image), {"action": "gpus"}).get("gpus", ()))
    return ()


def _mounts(job: Job) -> list[tuple[Path, str, bool]]:
    """Return each folder to mount, its path in the container, and whether it is read-only."""
    mounts = [(job.folder.resolve(), "/job", False)]
    if job.model:
        mounts.append((job.model.resolve(), "/job/model", True))
    return mounts


def _gpu_flags(job: Job) -> list[str]:
    if job.request.get("arch") in JETSON_ARCHS:
        variables = [f"--env={name}={value}" for name, value in containers.JETSON_VARIABLES.items()]
        return ["--runtime", "nvidia", "--group-add", containers.VIDEO_GROUP, *variables]
    return ["--gpus", f"device={job.gpu.uuid if job.gpu else 0}"]


def _user_flags() -> list[str]:
    """Return the flags that let a container write to the caller's mounted folder."""
    mapping = _MAPPINGS.get(os.environ.get("DOCKER_HOST"), "none")
    if mapping == "remapped":
        return ["--userns", "host", "--user", containers.caller()]
    return ["--user", containers.caller(mapping)]


def _copy_out(container: Any, job: Job) -> None:
    from docker.errors import NotFound

    for name in OUTPUTS:
        with tempfile.TemporaryFile(dir=job.folder) as packed:
            try:
                packed.writelines(container.get_archive(f"/job/{name}")[0])
            except NotFound:
                continue
            packed.seek(0)
            unpack(packed, job.folder)
