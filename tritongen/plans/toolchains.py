"""Finds the TensorRT that will build a variant's plans, and asks it what it is."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tritongen.errors import BadInput, Unavailable
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir
from tritongen.files.digests import digest_of
from tritongen.plans.jobs import Job, Runner, execute
from tritongen.plans.local_runner import LocalRunner
from tritongen.records.model import Toolchain
from tritongen.spec.schema import Builder

Library = Literal["tensorrt", "tensorrt_rtx"]
_EXTRAS = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}


@dataclass(frozen=True)
class Workshop:
    """A TensorRT, and the way to reach it."""

    toolchain: Toolchain
    runner: Runner
    offline_archs: tuple[str, ...] = ()
    """What it builds for without that GPU."""


def find_workshop(library: Library, builder: Builder) -> Workshop:
    python = shutil.which(builder.python or sys.executable)
    if python is None:
        raise BadInput("option-invalid", builder.python, "There is no such Python.", "Give its full path.")
    answer = probe_python(python, library)
    if "error" in answer:
        message = f"{python} cannot import {library}: {answer['error']}"
        remedy = f"Install tritongen's `{_EXTRAS[library]}` extra, or name another Python with --builder-python."
        raise Unavailable("builder-missing", library, message, remedy)
    toolchain = Toolchain(library=library, version=answer["version"])
    return Workshop(toolchain, LocalRunner(python), tuple(answer["archs"]))


def probe(runner: Runner, request: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=cache_dir("jobs")) as folder:
        return execute(runner, Job("probe", Path(folder, "probe"), {"action": "probe", **request}))


def probe_python(python: str, library: Library) -> dict[str, Any]:
    """Importing TensorRT is slow, so the answer is kept for as long as the module's file stays the same."""
    memo = cache_dir("probes") / f"{digest_of([python, library, os.environ.get('PYTHONPATH')])}.json"
    with suppress(OSError, ValueError, KeyError):
        known = json.loads(memo.read_text())
        if known["changed"] == Path(known["file"]).stat().st_ctime_ns:
            return dict(known)
    answer = probe(LocalRunner(python), {"builder": "api", "library": library})
    if "error" not in answer:
        write_file(memo, json.dumps(answer | {"changed": Path(answer["file"]).stat().st_ctime_ns}))
    return answer
