"""Cached folders whose files are checked by their digests at every use, because a model is built from them."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tritongen.files.cache import cache_entry, cached_folder
from tritongen.files.digests import file_digest
from tritongen.progress import log

_DIGESTS = "digests.json"


def verified_folder(area: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder for `key`, like `cached_folder`, but make a damaged entry again."""

    def fill_and_seal(folder: Path) -> None:
        fill(folder)
        seal(folder)

    folder = cache_entry(area, key)
    if folder.is_dir() and not is_intact(folder):
        from filelock import FileLock

        with FileLock(f"{folder}.lock"):
            if folder.is_dir() and not is_intact(folder):
                if is_sealed(folder):
                    log.warning("The cached copy in %s is damaged, and is made again.", folder)
                shutil.rmtree(folder)
    return cached_folder(area, key, fill_and_seal)


def seal(folder: Path) -> None:
    """Store the digests of a folder's files in the folder."""
    (folder / _DIGESTS).write_text(json.dumps(_digests(folder)))


def is_sealed(folder: Path) -> bool:
    return (folder / _DIGESTS).exists()


def is_intact(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / _DIGESTS).read_bytes()) == _digests(folder))
    return False


def _digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / _DIGESTS)
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
