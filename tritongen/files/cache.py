"""Where tritongen keeps what it can make again. Deleting any of it loses nothing."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

from tritongen.errors import Unavailable


def cache_dir(*parts: str) -> Path:
    root = Path(os.environ.get("TRITONGEN_CACHE") or platformdirs.user_cache_dir("tritongen"))
    path = root.absolute().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unavailable(
            "cache-unwritable",
            root,
            f"The cache cannot be created: {error.strerror}.",
            "Set TRITONGEN_CACHE to a folder that you can write to.",
        ) from error
    return path


def cached_folder(area: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled on first use. It appears whole or not at all."""
    folder = cache_dir(area) / key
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
