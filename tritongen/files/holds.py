"""Tells a prune which entries of the cache running processes use.

Each entry stands for one byte of a single file. A process that uses the entry has a read lock on that byte until it
ends, and a prune needs the write lock. So one descriptor serves any number of entries, and the kernel frees the locks
of a killed process. The locks belong to the open file and not to the process, so threads exclude each other too.
"""

import fcntl
import hashlib
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HOLDS = ".tritongen-holds"
ARE_SUPPORTED = hasattr(fcntl, "F_OFD_SETLK")
_FLOCK = struct.Struct("hhqqi4x")
_MAX_CACHES = 32
_descriptors: dict[tuple[int, int], int] = {}
"""The open lock files, last used last. The key is device and inode, since a cache may be deleted and made again."""
_lock = threading.Lock()


def hold(root: Path, name: str) -> None:
    """Mark an entry as in use until this process ends.

    This waits while a prune moves the entry away. A cache that cannot be locked still works, but cannot be pruned.
    """
    if ARE_SUPPORTED:
        with suppress(OSError), _lock:
            fcntl.fcntl(_descriptor(root / HOLDS), fcntl.F_OFD_SETLKW, _request(fcntl.F_RDLCK, name))


def is_held(root: Path, name: str) -> bool:
    with suppress(OSError), _opened(root / HOLDS, os.O_RDONLY) as descriptor:
        if ARE_SUPPORTED:
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _request(fcntl.F_WRLCK, name))
            return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    return False


@contextmanager
def claimed(root: Path, name: str) -> Iterator[bool]:
    """Yield whether the entry was free. If so, nobody can begin to use it until the block ends."""
    with _opened(root / HOLDS, os.O_RDWR | os.O_CREAT) as descriptor:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _request(fcntl.F_WRLCK, name))
            is_free = True
        except (BlockingIOError, PermissionError):
            is_free = False
        yield is_free


def _request(kind: int, name: str) -> bytes:
    offset = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _descriptor(path: Path) -> int:
    with _opened(path, os.O_RDONLY | os.O_CREAT) as opened:
        status = os.fstat(opened)
        file = status.st_dev, status.st_ino
        _descriptors[file] = _descriptors.pop(file) if file in _descriptors else os.dup(opened)
    if len(_descriptors) > _MAX_CACHES:
        os.close(_descriptors.pop(next(iter(_descriptors))))
    return _descriptors[file]
