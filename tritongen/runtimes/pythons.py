"""Finds a Python of a given version on this machine, or fetches one."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tritongen import progress
from tritongen.files.cache import WHOLE_AREA, cache_entry, mark_used
from tritongen.runtimes.installer import WHEELS_VARIABLE, InstallFailed, run_uv

_DESCRIBE = """
import json, os, sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
folders = [sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
folders.append(os.path.join(folders[0], sysconfig.get_config_var("MULTIARCH") or ""))
found = [path for path in (os.path.join(f, "libpython%s.so.1.0" % version) for f in folders) if os.path.exists(path)]
print(json.dumps([os.path.realpath(sys.executable), version, found[0] if found else None]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    library: str | None
    """The path of its libpython."""


def describe(python: str) -> Interpreter | None:
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        answer = subprocess.run([python, "-I", "-c", _DESCRIBE], capture_output=True, check=True, timeout=30)
        return Interpreter(*json.loads(answer.stdout))
    return None


def find_python(versions: Sequence[str], *, needs_library: bool, may_download: bool = True) -> Interpreter | None:
    """Return tritongen's own Python if it fits, or else an installed one. Failing that, fetch the first version."""

    def first_fitting(candidates: Iterable[str]) -> Interpreter | None:
        for python in filter(None, map(describe, candidates)):
            if python.version in versions and (python.library or not needs_library):
                return python
        return None

    interpreter = first_fitting(_installed(versions)) or first_fitting(_fetched(versions))
    if interpreter or not may_download or os.environ.get(WHEELS_VARIABLE):
        return interpreter
    folder = _fetched_folder()
    with progress.step(f"Fetching Python {versions[0]}"), suppress(InstallFailed):
        run_uv(["python", "install", "--no-bin", "--install-dir", folder, versions[0]], folder, has_fallback=True)
    return first_fitting(_fetched(versions))


def require_python(versions: Sequence[str], *, needs_library: bool) -> Interpreter:
    if python := find_python(versions, needs_library=needs_library):
        return python
    library = " with a shared library" if needs_library else ""
    raise InstallFailed(f"no Python {' or '.join(versions)}{library} is installed, and none could be fetched")


def _installed(versions: Sequence[str]) -> Iterator[str]:
    yield sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    # A shim is slow, and only leads to one of pyenv's versions.
    folders = [folder for folder in os.get_exec_path() if Path(folder) != pyenv / "shims"]
    for version in versions:
        yield from (os.path.join(folder, f"python{version}") for folder in folders)
        yield from map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python")))


def _fetched(versions: Sequence[str]) -> Iterator[str]:
    for version in versions:
        for python in _fetched_folder().glob(f"*/bin/python{version}"):
            mark_used(python.parent.parent.resolve())
            yield str(python)


def _fetched_folder() -> Path:
    return cache_entry("pythons", WHOLE_AREA).parent
