"""Runs uv, and tells a network that is down from requirements that cannot be met."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tritongen.errors import Unavailable
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir
from tritongen.files.digests import digest_of
from tritongen.processes import spawn

WHEELS_VARIABLE = "TRITONGEN_WHEELS"
_OUTAGE_MINUTES = 5
_SHORT_WAITS = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "5"}
_NETWORK_FAULT = re.compile("error sending request|Request failed after")
_UNMET = re.compile("No solution found|Failed to build|Failed to parse")


class InstallFailed(Unavailable):
    def __init__(self, reason: str) -> None:
        self.reason = reason.rstrip(".")
        message = f"The embedded server's packages cannot be installed: {self.reason}."
        remedy = f"Check the network and the disk. Offline, set {WHEELS_VARIABLE} to a folder of wheels."
        super().__init__("embedded-setup-failed", "Triton", message, remedy)


class Unsatisfiable(InstallFailed):
    """The requirements conflict, or one of them has no release that can be installed."""


def index_options() -> list[str]:
    if wheels := os.environ.get(WHEELS_VARIABLE):
        return ["--offline", "--no-index", "--find-links", wheels]
    index = None if {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys() else os.environ.get("PIP_INDEX_URL")
    return ["--default-index", index] if index else []


def run_uv(arguments: Sequence[str | Path], folder: Path, *, has_fallback: bool = False) -> None:
    """Run uv. With `has_fallback`, it waits only briefly for the network, and not at all soon after an outage."""
    outage = _outage_file(str(arguments[0]))
    if has_fallback and _is_recent(outage):
        raise InstallFailed(f"the network did not answer, and is tried again after {_OUTAGE_MINUTES} minutes")
    log = folder / "setup.log"
    variables = dict(os.environ)
    if has_fallback:
        variables = _SHORT_WAITS | variables
    with spawn([_program(), "--quiet", *arguments], log, env=variables) as process:
        if process.wait() == 0:
            return
    reason = _reason(log.read_text(errors="replace"))
    if _NETWORK_FAULT.search(reason):
        write_file(outage, "{}")
    elif _UNMET.search(reason):
        raise Unsatisfiable(reason.removeprefix("No solution found when resolving dependencies: ")[:600])
    raise InstallFailed(reason[:600])


def _program() -> str:
    from uv import find_uv_bin

    try:
        return find_uv_bin()
    except FileNotFoundError:
        return shutil.which("uv") or "uv"


def _reason(log: str) -> str:
    """Return uv's error as one line, without the passwords of its URLs."""
    text = re.sub(r"\s+cause: ", ": ", log.strip().removeprefix("error: "))
    return re.sub(r"://[^/\s]*@", "://", " ".join(text.split()))


def _outage_file(command: str) -> Path:
    """Return the file that marks a recent network outage for this command and these settings.

    Packages and Pythons come from different hosts, and any of these variables may name another host.
    """
    settings = {
        name: value for name, value in os.environ.items() if re.match(r"UV_|PIP_|\w+_PROXY", name, re.IGNORECASE)
    }
    return cache_dir("probes") / f"{digest_of(['outage', command, index_options(), settings])}.json"


def _is_recent(outage: Path) -> bool:
    with suppress(OSError):
        return 0 <= time.time() - outage.stat().st_mtime < 60 * _OUTAGE_MINUTES
    return False
