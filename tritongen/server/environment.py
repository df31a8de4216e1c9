"""The cached Python environment of the embedded server.

It is apart from tritongen's own because Triton's Python stub needs NumPy 1.x: under NumPy 2 models load,
and every output comes back empty.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tritongen import progress
from tritongen.errors import Unavailable
from tritongen.files.cache import WHOLE_AREA, cache_entry, cached_folder, mark_used
from tritongen.files.digests import digest_of
from tritongen.processes import spawn
from tritongen.targets.releases import numbers

TRITON_WHEEL = "nvidia-pytriton==0.7.0"
NUMPY = "numpy==1.26.4"
WHEELS_VARIABLE = "TRITONGEN_WHEELS"
_PYTHONS = ("3.12", "3.11", "3.10")
"""The Python versions with both a stub in the Triton wheel and a NumPy 1.x wheel."""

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


@dataclass(frozen=True)
class Environment:
    root: Path
    python: Interpreter

    @property
    def packages(self) -> Path:
        return self.root / "lib" / f"python{self.python.version}" / "site-packages"

    def version_of(self, package: str) -> str:
        return next(self.packages.glob(f"{package}-*.dist-info")).stem.partition("-")[2]


def describe(python: str) -> Interpreter | None:
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        answer = subprocess.run([python, "-I", "-c", _DESCRIBE], capture_output=True, check=True, timeout=30)
        return Interpreter(*json.loads(answer.stdout))
    return None


def server_python(*, may_download: bool = True, preferred: Sequence[str] = ()) -> Interpreter:
    """Triton's stub embeds Python, so it needs one with a shared library. The `preferred` ones are tried first."""
    libc = platform.libc_ver()
    if platform.machine() != "x86_64" or libc[0] != "glibc" or numbers(libc[1]) < (2, 35):
        message = "The embedded server needs x86-64 Linux with glibc 2.35 or later."
        raise Unavailable("embedded-unsupported", "Triton", message, "Use --server docker, a binary or a URL.")
    for candidate in chain(preferred, _candidates(may_download)):
        if (found := describe(candidate)) and found.version in _PYTHONS and found.library:
            return found
    raise Unavailable(
        "embedded-no-python",
        "Triton",
        "The embedded server needs Python 3.10, 3.11 or 3.12 with its shared library, and none was found.",
        "Install one, as with `apt install libpython3.11` or `uv python install 3.12`.",
    )


def _candidates(may_download: bool) -> Iterator[str]:
    yield sys.executable
    for version in _PYTHONS:
        yield from (os.path.join(entry, f"python{version}") for entry in os.get_exec_path())
        pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
        yield from map(str, pyenv.glob(f"versions/{version}.*/bin/python"))
    if not os.environ.get(WHEELS_VARIABLE):
        folder = cache_entry("pythons", WHOLE_AREA).parent
        if may_download and not any(folder.glob("*/bin/python3.12")):
            with progress.step("Fetching a Python for the embedded server"), suppress(Unavailable):
                _uv(["python", "install", "--no-bin", "--install-dir", folder, "3.12"], folder)
        for python in folder.glob("*/bin/python3.12"):
            mark_used(python.parent.parent.resolve())
            yield str(python)


def environment(python: Interpreter, requirements: Sequence[str]) -> Environment:
    def fill(folder: Path) -> None:
        wheels = os.environ.get(WHEELS_VARIABLE)
        install = ["pip", "install", "--python", str(folder / "env"), "--compile-bytecode", *_index_options(wheels)]
        with progress.step("Setting up the embedded Triton, once"):
            _uv(["venv", "--relocatable", "--python", python.executable, folder / "env"], folder)
            _uv([*install, "--no-deps", TRITON_WHEEL], folder)  # Only its server is used, not its Python.
            _uv([*install, NUMPY, *requirements], folder)
        made = Environment(folder / "env", python)
        for program in ("bin/tritonserver", f"python_backend_stubs/{python.version}/triton_python_backend_stub"):
            path = made.packages / "pytriton/tritonserver" / program
            if not os.access(path, os.X_OK):
                path.chmod(0o755)

    key = digest_of([python.executable, python.version, TRITON_WHEEL, NUMPY, sorted(requirements)])[:16]
    return Environment(cached_folder("environments", key, fill) / "env", python)


def _index_options(wheels: str | None) -> list[str]:
    if wheels:
        return ["--offline", "--no-index", "--find-links", wheels]
    index = None if {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys() else os.environ.get("PIP_INDEX_URL")
    return ["--default-index", index] if index else []


def _uv(arguments: Sequence[str | Path], folder: Path) -> None:
    from uv import find_uv_bin

    try:
        program = find_uv_bin()
    except FileNotFoundError:
        program = shutil.which("uv") or "uv"
    log = folder / "setup.log"
    with spawn([program, "--quiet", *arguments], log) as process:
        failed = process.wait()
    if failed:
        reason = re.sub(r"://[^/\s]*@", "://", " ".join(log.read_text(errors="replace").split()))[:600]
        raise Unavailable(
            "embedded-setup-failed",
            "Triton",
            f"The embedded server's packages cannot be installed: {reason}",
            f"Check the network and the disk. Offline, set {WHEELS_VARIABLE} to a folder of wheels.",
        )
