"""Asks a Python, a `trtexec` or an image what it holds. Answers are kept for as long as that stays the same."""

import dataclasses
import json
import math
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tritongen import containers
from tritongen.errors import Unavailable
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir
from tritongen.files.digests import digest_of
from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import Job, Runner, execute
from tritongen.runners.kubernetes.runner import KubernetesRunner
from tritongen.runners.local import LocalRunner
from tritongen.targets.gpus import Gpu
from tritongen.targets.releases import Release

_A_DAY = 86400
Answer = dict[str, Any]
"""`version`, `file` and `archs`, or else `error`."""


def probe_python(python: str, library: str) -> Answer:
    return _probe_host(python, {"builder": "api", "library": library})


def probe_trtexec(program: str | None) -> Answer:
    return _probe_host(sys.executable, {"builder": "trtexec", "program": program})


def probe_image(image: str, request: dict[str, Any], *, pull: bool) -> Answer | None:
    """None if the image is not here and may not be pulled."""
    client = containers.connect()
    found = containers.ensure_image(client, image) if pull else containers.local_image(client, image)
    if found is None:
        return None
    return _remembered(DockerRunner(image), found.id, request)


def probe_in_cluster(runner: KubernetesRunner, request: dict[str, Any], *, may_start: bool) -> Answer | None:
    """A tag may move, so its answer is kept for a day. None if it takes a Job, and none may be started."""
    seconds = math.inf if "@" in runner.image else _A_DAY
    return _remembered(runner if may_start else None, runner.image, request, seconds)


def _remembered(runner: Runner | None, image: str, request: dict[str, Any], seconds: float = math.inf) -> Answer | None:
    memo = cache_dir("probes") / f"{digest_of([image, request])}.json"
    with suppress(OSError, ValueError):
        if time.time() - memo.stat().st_mtime < seconds:
            return dict(json.loads(memo.read_text()))
    answer = _ask(runner, request) if runner else None
    if answer and "error" not in answer:
        write_file(memo, json.dumps(answer))
    return answer


@cache
def _gpus_at(host: str | None, image: str) -> tuple[Gpu, ...]:
    with suppress(Unavailable):
        containers.ensure_image(containers.connect(), image)
        return tuple(Gpu(**fields) for fields in _ask(DockerRunner(image), {"action": "gpus"}).get("gpus", ()))
    return ()


def remote_gpus(image: str) -> tuple[Gpu, ...]:
    """Those that a container sees on the Docker host."""
    return _gpus_at(os.environ.get("DOCKER_HOST"), image)


def as_probed(release: Release, image: str) -> Release:
    """The table's row, overridden by the real image if that is on this machine."""
    with suppress(Unavailable):
        answer = probe_image(image, {"action": "describe"}, pull=False) or {}
        found = {key: answer[key] for key in ("server", "tensorrt", "onnxruntime") if answer.get(key)}
        unconfirmed = tuple(key for key in release.unconfirmed if key not in found)
        lacks = () if "onnxruntime" in found else release.lacks
        return dataclasses.replace(release, **found, unconfirmed=unconfirmed, lacks=lacks)
    return release


def _probe_host(python: str, request: dict[str, Any]) -> Answer:
    surroundings = [os.environ.get(name) for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")]
    memo = cache_dir("probes") / f"{digest_of([python, request, surroundings])}.json"
    with suppress(OSError, ValueError, KeyError):
        known = json.loads(memo.read_text())
        if known["changed"] == Path(known["file"]).stat().st_ctime_ns:
            return dict(known)
    answer = _ask(LocalRunner(python), request)
    if "error" not in answer:
        write_file(memo, json.dumps(answer | {"changed": Path(answer["file"]).stat().st_ctime_ns}))
    return answer


def _ask(runner: Runner, request: dict[str, Any]) -> Answer:
    with tempfile.TemporaryDirectory(dir=cache_dir("jobs")) as folder:
        return execute(runner, Job("probe", Path(folder, "probe"), {"action": "probe", **request}))
