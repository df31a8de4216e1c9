"""Outputs appear whole or not at all: stage, then rename."""

import ctypes
import fcntl
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_FICLONE = 0x40049409


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file's content in one step, and keep its permissions."""
    staged = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}")
    try:
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        with suppress(FileNotFoundError):
            shutil.copymode(path, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, as a reflink if possible. With a hard link, a later edit of one file would change the other."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer, suppress(OSError):
        fcntl.ioctl(writer, _FICLONE, reader.fileno())
        return
    shutil.copyfile(source, target)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the file system cannot, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
