"""Reads what a Python model's own environment holds, from a folder or an archive such as conda-pack writes."""

import gzip
import re
import tarfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

_PYTHON = re.compile(r"lib/python(\d+\.\d+)/.")
_NUMPY = re.compile(r"lib/python[\d.]+/site-packages/numpy-(\d+\.\d+)[^/]*-info")


@dataclass(frozen=True)
class PythonEnvironment:
    has_activate_script: bool
    pythons: frozenset[str]
    """The versions that have a folder in `lib`. Conda's Python 3.10 also has one named python3.1."""
    numpy: str | None
    outside_path: str | None
    """An entry of the archive that would be unpacked outside the environment."""


def read_environment(path: Path) -> PythonEnvironment | None:
    """Read only the names of its files. Return None for a file that is not a whole tar archive, plain or in gzip."""
    if path.is_dir():
        patterns = ("bin/activate", "lib/python*/*", "lib/python*/site-packages/numpy-*")
        return _from_names(file.relative_to(path).as_posix() for pattern in patterns for file in path.glob(pattern))
    stat = path.stat()
    return _read_archive(path.resolve(), (stat.st_size, stat.st_ctime_ns))


@cache
def _read_archive(path: Path, revision: tuple[int, int]) -> PythonEnvironment | None:
    """List an archive. Results are cached by `revision`, since models share archives and listing decompresses all."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    try:
        with tarfile.open(path, "r:gz" if is_gzip else "r:") as archive:
            return _from_names(member.name for member in archive)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        return None


def _from_names(names: Iterable[str]) -> PythonEnvironment:
    has_activate_script = False
    pythons = set()
    numpy = outside_path = None
    for path in map(PurePosixPath, names):
        name = str(path)
        if name == "bin/activate":
            has_activate_script = True
        if path.is_absolute() or ".." in path.parts:
            outside_path = name
        if match := _PYTHON.match(name):
            pythons.add(match[1])
        if match := _NUMPY.match(name):
            numpy = match[1]
    return PythonEnvironment(has_activate_script, frozenset(pythons), numpy, outside_path)
