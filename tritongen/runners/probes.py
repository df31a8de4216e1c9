"""Asks a Python, a `trtexec` or an image what it holds. Answers are kept for as long as that stays the same."""

import dataclasses
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritongen.errors import Unavailable
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import digest_of
from tritongen.runners.answers import ask
from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import Answer
from tritongen.runners.local import LocalRunner
from tritongen.targets.releases import TritonRelease


def probe_python(python: str, library: str) -> Answer:
    return _probe_host(python, {"builder": "api", "library": library})


def probe_trtexec(program: str | None) -> Answer:
    return _probe_host(sys.executable, {"builder": "trtexec", "program": program})


def as_probed(triton_release: TritonRelease, image: str) -> TritonRelease:
    """Return the Triton release with the versions that the real image reports, if that image is on this machine."""
    with suppress(Unavailable):
        answer = DockerRunner(image).probe({"action": "describe"}, pull=False) or {}
        versions = {key: answer[key] for key in ("server", "tensorrt", "onnxruntime") if answer.get(key)}
        unconfirmed = tuple(key for key in triton_release.unconfirmed if key not in versions)
        lacks = () if "onnxruntime" in versions else triton_release.lacks
        return dataclasses.replace(triton_release, **versions, unconfirmed=unconfirmed, lacks=lacks)
    return triton_release


def _probe_host(python: str, request: dict[str, Any]) -> Answer:
    surroundings = [os.environ.get(name) for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")]
    memo = memo_file("probes", f"{digest_of([python, request, surroundings])}.json")
    with suppress(OSError, ValueError, KeyError):
        known = json.loads(memo.read_text())
        if known["changed"] == Path(known["file"]).stat().st_ctime_ns:
            return dict(known)
    answer = ask(LocalRunner(python), request)
    if "error" not in answer:
        remember(memo, json.dumps(answer | {"changed": Path(answer["file"]).stat().st_ctime_ns}))
    return answer
