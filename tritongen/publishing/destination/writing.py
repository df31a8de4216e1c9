"""Changes a destination that a Triton may be polling. All is prepared first, and then each model switches in one write.

A folder is staged beside the destination and swapped in. Where that cannot be, `in_place.py` writes file by file.
"""

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from tritongen import pbtxt, progress
from tritongen.files.atomic import copy_file, write_file
from tritongen.files.stores import FileStore
from tritongen.publishing.destination.change import Change, Switch
from tritongen.publishing.destination.ensembles import pinned_as_it_runs
from tritongen.publishing.destination.history import version_in
from tritongen.publishing.destination.in_place import InPlaceWriter
from tritongen.publishing.destination.lock import leased
from tritongen.publishing.destination.reading import Published, swaps_folders
from tritongen.repository.store import Store, flush, locked

_POLL_READS_SECONDS = 2.0


class Writer(Protocol):
    def prepare(self, switch: Switch) -> None:
        """Do all that takes time, without changing what is served."""

    def switch(self, switches: Sequence[Switch]) -> None:
        """Change what is served, in this order."""

    def discard(self, model: Published) -> None:
        """Remove a model whose first upload never ended."""


@contextmanager
def writer_of(place: FileStore) -> Iterator[Writer]:
    """Lock the destination, and yield a writer for it."""
    if not place.is_local:
        with leased(place) as lease, InPlaceWriter(place, lease.renew) as writer:
            yield writer
        return
    with locked(Path(place.root)) as store, InPlaceWriter(place, lambda: None) as writer:
        yield _FolderWriter(store) if swaps_folders(place) else writer


def apply(writer: Writer, changes: Sequence[Change], configs: Mapping[str, pbtxt.Config], pause: float) -> None:
    """Write the changes, which list the steps first.

    A step in `configs` gets that config, which serves old versions too.
    """
    switches = [Switch(change, configs.get(change.model.name, change.release.as_served)) for change in changes]
    needed = [switch for switch in switches if switch.is_needed]
    steps = [switch for switch in needed if not switch.change.release.steps]
    # An outer ensemble names the inner one's steps itself, and so can go first.
    ensembles = [switch for switch in needed if switch.change.release.steps][::-1]
    pins = [pin for switch in ensembles if steps and (pin := pinned_as_it_runs(switch.change.model))]
    for pin in pins:  # Until its turn, an ensemble that follows its steps' highest versions must keep the old ones.
        writer.prepare(pin)
    writer.switch(pins)
    for switch in needed:
        writer.prepare(switch)
    for is_late, group in ((bool(pins), steps), (bool(steps), ensembles)):
        if is_late and group:  # A poll reads one config after another, and must not see a later change before this one.
            wait_for_triton(min(pause, _POLL_READS_SECONDS))
        writer.switch(group)


def wait_for_triton(seconds: float) -> None:
    """Sleep, since nothing at a destination tells when Triton has read it."""
    time.sleep(seconds)


class _FolderWriter:
    def __init__(self, store: Store) -> None:
        self._store = store

    def prepare(self, switch: Switch) -> None:
        change = switch.change
        folder = self._store.root / change.model.name
        staged = self._staged(switch)
        with progress.step(f"Writing {change.model.name}"):
            shutil.rmtree(staged, ignore_errors=True)
            if folder.is_dir():
                shutil.copytree(folder, staged, symlinks=True, copy_function=_link)
            contents = {key: folder / source for key, source in change.copies.items()} | dict(change.uploads)
            for key in [*change.removals, *contents]:
                (staged / key).unlink(missing_ok=True)  # It is a link to the file that is live.
            for version in {version_in(key) for key in change.removals} - {None}:
                shutil.rmtree(staged / str(version), ignore_errors=True)
            for key, content in (contents | change.history | change.switch(switch.config)).items():
                (staged / key).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    write_file(staged / key, content)
                else:
                    copy_file(content, staged / key)
                    if os.access(content, os.X_OK):  # Such as a Python model's own stub.
                        (staged / key).chmod(0o755)
            flush(staged)

    def switch(self, switches: Sequence[Switch]) -> None:
        for switch in switches:
            self._store.swap(self._staged(switch), self._store.root / switch.change.model.name)

    def discard(self, model: Published) -> None:
        self._store.staging.mkdir(exist_ok=True)
        (self._store.root / model.name).rename(self._store.staging / "discarded")

    def _staged(self, switch: Switch) -> Path:
        return self._store.staging / "new" / switch.change.model.name


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
