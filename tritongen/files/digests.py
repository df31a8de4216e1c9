"""SHA-256 of files and of settings."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from tritongen.files.cache import memo_file, remember
from tritongen.files.walking import files_under

_WORTH_REMEMBERING = 1 << 20
_CLOCK_TICK_NS = 20_000_000


def digest_of(value: object) -> str:
    """Return the digest of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. A large file's is cached by its inode, size and change time, which every write moves."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    memo = memo_file("digests", digest_of([stat.st_dev, stat.st_ino, *_state(stat)]))
    with suppress(OSError):
        if len(known := memo.read_text()) == 64:
            return known
    # A second write within one tick of the file system's clock would leave the change time as it is.
    time.sleep(min(_CLOCK_TICK_NS, max(0, stat.st_ctime_ns + _CLOCK_TICK_NS - time.time_ns())) / 1e9)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if _state(path.stat()) == _state(stat):
        remember(memo, digest)
    return digest


def path_digest(path: Path) -> str:
    """Return the digest of a file, or of a folder's file names and contents."""
    if not path.is_dir():
        return file_digest(path)
    files = (file for file in files_under(path) if file.is_file())
    return digest_of({file.relative_to(path).as_posix(): file_digest(file) for file in files})


def _state(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def code_digest(*packages: str) -> str:
    """Return the digest of some of tritongen's subpackages.

    In a cache key, it retires entries when that code changes.
    """
    root = Path(__file__).parent.parent
    files = {name: sorted((root / name).rglob("*.py")) for name in packages}
    if missing := [name for name, paths in files.items() if not paths]:
        raise ModuleNotFoundError(f"tritongen has no package {missing[0]}, so a change to it would not be noticed")
    return digest_of([file_digest(file) for paths in files.values() for file in paths])
