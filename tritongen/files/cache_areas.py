"""What is in the cache. Its folder may hold a user's files too, so only names that tritongen gives count as entries."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tritongen.files.cache import SCRATCH_PREFIX, WHOLE_AREA

TRASH = ".tritongen-trash"
"""The folder in each area for entries that a prune has taken out of use, and has not yet deleted."""
_DIGEST = "[0-9a-f]{64}"
_COMPANION = r"\.lock|\.partial|\.[0-9a-f]{8}\.etag"


@dataclass(frozen=True)
class Area:
    name: str
    holds: str
    key: str
    """The pattern of its entries' names."""
    has_folders: bool = True
    is_held_whole: bool = False


AREAS = (
    Area("plans", "TensorRT plans", _DIGEST),
    Area("conversions", "models in a lower precision", _DIGEST),
    Area("simulations", "right conversions, which served models are measured against", _DIGEST),
    Area("answers", "the answers of source models and simulations", _DIGEST),
    Area("models", "edited copies of models", _DIGEST),
    Area("samples", "samples passed on by an ensemble's earlier models", _DIGEST),
    Area("requests", "failed requests that hold your samples", _DIGEST),
    Area("downloads", "models given by URL", "[0-9a-f]{32}"),
    Area("exports", "models from the Hub or a saved folder, as ONNX files", _DIGEST),
    Area("destinations", "copies of what is live at a destination", _DIGEST),
    Area("environments", "the embedded server, PyTorch, and each release's ONNX Runtime", "[0-9a-f]{16}"),
    Area("backends", "the embedded server's backends", "[0-9a-f]{16}"),
    Area("pythons", "the Pythons of those environments", r"cpython-3\.\d+\.\d+-linux-\w+-gnu", is_held_whole=True),
    Area("jobs", "running and failed builds", SCRATCH_PREFIX + "[0-9a-f]{32}|.+-[0-9a-f]{12}"),
    Area("kernels", "TensorRT-RTX kernels", r"[0-9a-f]{32}-[0-9.]+-\d+(?:\.\d+){1,3}", has_folders=False),
    Area("servers", "logs of running servers", r"tritongen-[0-9a-f]{12}\.log", has_folders=False),
    Area("interfaces", "what probing a model found", rf"{_DIGEST}\.json", has_folders=False),
    Area("surveys", "what checking samples found", rf"{_DIGEST}\.json", has_folders=False),
    Area("graphs", "lists of external data", rf"{_DIGEST}\.json", has_folders=False),
    Area("probes", "what builders, images and runtimes answered", rf"{_DIGEST}\.json", has_folders=False),
    Area("digests", "digests of large files", _DIGEST, has_folders=False),
    Area("locations", "where sources were last seen", _DIGEST, has_folders=False),
)


@dataclass(frozen=True)
class Entry:
    area: Area
    key: str
    paths: tuple[Path, ...]
    """The entry itself comes first, and then its lock file and the like."""
    size: int
    last_used: float

    @property
    def is_whole(self) -> bool:
        """Whether the entry is complete. If not, it is being filled, or a killed process left it."""
        return self.paths[0].name == self.key

    @property
    def hold(self) -> str:
        return f"{self.area.name}/{WHOLE_AREA if self.area.is_held_whole else self.key}"


def entries_of(root: Path, area: Area) -> Iterator[Entry]:
    folder = root / area.name
    if folder.is_symlink() or not folder.is_dir():
        return
    grouped: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.name == TRASH and not path.is_symlink() and path.is_dir():
            with suppress(FileNotFoundError):
                grouped |= {f"{TRASH}/{trashed.name}": [trashed] for trashed in path.iterdir()}
        elif (match := re.fullmatch(f"({area.key})({_COMPANION})?", path.name)) and _is_ours(area, path, match[2]):
            grouped.setdefault(match[1], []).append(path)
    for key, paths in grouped.items():
        with suppress(FileNotFoundError):  # A running tritongen has just renamed or removed it.
            status = paths[0].lstat()
            # Listing a folder moves its access time, so a folder's use is marked in its modification time.
            used = status.st_mtime if area.has_folders else max(status.st_mtime, status.st_atime)
            yield Entry(area, key, tuple(paths), sum(map(_size, paths)), used)


def _is_ours(area: Area, path: Path, companion: str | None) -> bool:
    if path.is_symlink() or path.is_dir() != (area.has_folders and companion in (None, ".partial")):
        return False
    if area.name == "jobs" and not path.name.startswith(SCRATCH_PREFIX):  # Such a name alone proves little.
        return all(os.path.isfile(path / name) for name in ("request.json", "worker.py"))
    return True


def _size(path: Path) -> int:
    """Return the bytes of a file or a folder. Links count as themselves, and are not followed."""
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
