"""Removes entries from the cache, beside processes that are using others."""

import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tritongen.files.cache_areas import TRASH, Entry
from tritongen.files.holds import claimed


def prune_entries(
    entries: Sequence[Entry], used_before: float | None, max_size: int | None, remove: Callable[[Entry], bool]
) -> list[Entry]:
    """Remove leftovers, old entries, and then the least recently used until the rest fits.

    Return the entries that `remove` removed. With neither limit, every entry is tried.
    """
    size = sum(entry.size for entry in entries)
    removed = []
    for entry in sorted(entries, key=lambda entry: (entry.is_whole, entry.last_used)):
        is_old = used_before is not None and entry.last_used < used_before
        is_over = max_size is not None and size > max_size
        if (is_old or is_over or not entry.is_whole or (used_before, max_size) == (None, None)) and remove(entry):
            size -= entry.size
            removed.append(entry)
    return removed


def remove_entry(root: Path, entry: Entry) -> bool:
    """Remove an entry, or return False if it is in use.

    A folder is renamed before it is emptied, so a half-deleted folder never has an entry's name.
    """
    trash, trashed = root / entry.area.name / TRASH, []
    with claimed(root, entry.hold) as is_free:
        if not is_free:
            return False
        for path in entry.paths:
            with suppress(FileNotFoundError):
                if path.is_symlink() or not path.is_dir():
                    path.unlink()
                elif path.parent == trash:
                    trashed.append(path)
                else:
                    trash.mkdir(exist_ok=True)
                    if trash.is_symlink():
                        raise NotADirectoryError(f"{trash} is a link")
                    trashed.append(path.rename(trash / uuid.uuid4().hex))
    for path in trashed:
        shutil.rmtree(path, ignore_errors=True)  # Another prune may be deleting the same files.
        if os.path.lexists(path):
            with suppress(FileNotFoundError):
                shutil.rmtree(path)
    return True
