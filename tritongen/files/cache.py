"""Where tritongen keeps what it can make again. Deleting any of it loses nothing.

If it cannot be written, a memo is worked out again each time, and whatever needs room there stops with `unwritable`.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from tritongen.errors import Unavailable
from tritongen.files.atomic import write_file
from tritongen.files.holds import hold

SCRATCH_PREFIX = "tritongen-scratch-"
WHOLE_AREA = "*"


def cache_root() -> Path:
    return Path(os.environ.get("TRITONGEN_CACHE") or platformdirs.user_cache_dir("tritongen")).absolute()


def cache_dir(*parts: str) -> Path:
    """Return a writable folder of the cache.

    A prune may remove its files at any time, so use `cache_entry` for anything that is not read in one go.
    """
    path = cache_root().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error.strerror) from error
    if not os.access(path, os.W_OK | os.X_OK):
        raise unwritable(path, os.strerror(errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES))
    return path


def unwritable(path: Path, reason: str | None) -> Unavailable:
    remedy = "Set TRITONGEN_CACHE to a folder that you can write to."
    return Unavailable("cache-unwritable", path, f"The cache cannot be written: {reason}.", remedy)


def memo_file(area: str, key: str) -> Path:
    """Return the path of a small result that only saves time. It may not exist yet; `remember` writes it."""
    return cache_root() / area / key


def remember(memo: Path, content: str | bytes) -> None:
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_file(memo, content)


def cache_entry(area: str, key: str) -> Path:
    """Return the path of an entry, which may not exist yet. No prune removes it while this process runs."""
    path = cache_dir(area) / key
    hold(cache_root(), f"{area}/{key}")
    mark_used(path)
    return path


def mark_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry, follow_symlinks=False)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder for the block. If the process is killed, the next prune removes it."""
    folder = cache_entry("jobs", SCRATCH_PREFIX + uuid.uuid4().hex)
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def cached_folder(area: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder for `key`, filled on first use. It appears whole or not at all."""
    folder = cache_entry(area, key)
    if folder.is_dir():
        return folder
    from filelock import FileLock  # Slow to import, and a hit does not need it.

    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            partial = folder.with_name(f"{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
