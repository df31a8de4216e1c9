"""Changes a destination that a Triton may be polling. All is prepared first, and then each model switches in one write.

A folder is staged beside the destination and swapped in. An object store has no rename, so there the config names the
versions to serve, and is written last.
"""

import itertools
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tritongen import pbtxt, progress
from tritongen.files.atomic import copy_file, write_file
from tritongen.files.cache import scratch_folder
from tritongen.files.stores import FileStore
from tritongen.records.model import MODEL_RECORD
from tritongen.releasing.change import Change
from tritongen.releasing.destination import UNFINISHED
from tritongen.releasing.history import serving, version_in
from tritongen.releasing.lock import Lease, leased
from tritongen.repository.store import CONFIG, Store, flush, locked

DEFAULT_SETTLE_SECONDS = 20.0
"""Triton polls every 15 seconds by default."""
_CLOCK_TICK_SECONDS, _POLL_READS_SECONDS = 1.1, 2.0
Switch = tuple[Change, pbtxt.Config]


class Writer(Protocol):
    def write(self, groups: Sequence[Sequence[Switch]], pause: float) -> None:
        """Gives each model its files, and then, in this order and with a pause between the groups, its config."""


@contextmanager
def writer_of(place: FileStore) -> Iterator[Writer]:
    """Nobody else writes to the destination until this ends."""
    if place.is_local:
        with locked(Path(place.root)) as store:
            yield _FolderWriter(store)
    else:
        with leased(place) as lease:
            yield _ObjectWriter(place, lease)


def apply(writer: Writer, changes: Sequence[Change], overlaps: Mapping[str, pbtxt.Config], settle: float) -> None:
    """A step in `overlaps` serves its old versions too, until Triton has had time to see its ensemble change."""
    needed = [change for change in changes if change.is_needed]
    later = [change for change in needed if change.model.name in overlaps]
    switches = [
        (replace(change, removals=()), overlaps[change.model.name])
        if change in later
        else (change, change.release.parsed)
        for change in needed
    ]
    if not later:
        writer.write([switches], 0)
        return
    # A poll reads one config after another, and must not find a new ensemble after it has read an old step.
    steps, ensembles = (
        [switch for switch in switches if bool(switch[0].release.steps) == kind] for kind in (False, True)
    )
    writer.write([steps, ensembles], min(settle, _POLL_READS_SECONDS))
    with progress.step(f"Waiting {settle:g} s for Triton to poll, before the old steps stop"):
        wait_for_triton(settle)
    writer.write([[(replace(change, uploads={}, copies={}), change.release.parsed) for change in later]], 0)


def wait_for_triton(seconds: float) -> None:
    """Nothing at a destination tells when Triton has read it."""
    time.sleep(seconds)


def _in_turn(groups: Sequence[Sequence[Switch]], pause: float) -> Iterator[Sequence[Switch]]:
    for index, group in enumerate(groups):
        if index:
            wait_for_triton(pause)
        yield group


class _FolderWriter:
    def __init__(self, store: Store) -> None:
        self._store = store

    def write(self, groups: Sequence[Sequence[Switch]], pause: float) -> None:
        staged = {change.model.name: self._stage(change, config) for group in groups for change, config in group}
        for group in _in_turn(groups, pause):
            for name in (change.model.name for change, _ in group):
                self._store.swap(staged[name], self._store.root / name)
        self._store.tidy()

    def _stage(self, change: Change, config: pbtxt.Config) -> Path:
        folder, staged = self._store.root / change.model.name, self._store.staging / "new" / change.model.name
        with progress.step(f"Writing {change.model.name}"):
            if folder.is_dir():
                shutil.copytree(folder, staged, symlinks=True, copy_function=_link)
            contents = {key: folder / source for key, source in change.copies.items()} | dict(change.uploads)
            for key in [*change.removals, *contents]:
                (staged / key).unlink(missing_ok=True)  # It is a link to the file that is live.
            for version in {version_in(key) for key in change.removals} - {None}:
                shutil.rmtree(staged / str(version), ignore_errors=True)
            for key, content in (contents | change.history | change.switch(config)).items():
                (staged / key).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    write_file(staged / key, content)
                else:
                    copy_file(content, staged / key)
                    if os.access(content, os.X_OK):  # Such as a Python model's own stub.
                        (staged / key).chmod(0o755)
            flush(staged)
        return staged


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class _ObjectWriter:
    def __init__(self, place: FileStore, lease: Lease) -> None:
        self._place, self._lease = place, lease

    def write(self, groups: Sequence[Sequence[Switch]], pause: float) -> None:
        switches = [switch for group in groups for switch in group]
        for change, _ in switches:
            with progress.step(f"Uploading {change.model.name}"):
                self._upload(change)
        if switches:  # Triton notices a change by a file's time, which an object store keeps in whole seconds.
            time.sleep(_CLOCK_TICK_SECONDS)
        for group in _in_turn(groups, pause):
            self._lease.renew()
            files = {change.model.name: change.switch(config) for change, config in group}
            for key, name in itertools.product((CONFIG, MODEL_RECORD), files):
                self._place.put(f"{name}/{key}", files[name][key])
        for change, _ in switches:
            self._remove(change.model.name, change.removals)

    def _upload(self, change: Change) -> None:
        model, name = change.model, change.model.name
        versions = {version for key in change.uploads if (version := version_in(key)) is not None}
        if not model.is_ours:
            self._put(name, {MODEL_RECORD: change.switch(change.release.parsed)[MODEL_RECORD]})
        if versions:
            self._pin(change, versions)
            self._remove(name, [key for key in model.sizes if version_in(key) in model.unfinished])
        for key, source in change.copies.items():
            with scratch_folder() as scratch:
                self._place.get(f"{name}/{source}", scratch / "file")
                self._put(name, {key: scratch / "file"})
        markers = {f"{version}/{UNFINISHED}": b"" for version in versions}
        self._put(name, markers | dict(change.uploads))
        for key in markers:
            self._place.remove(f"{name}/{key}")
        self._lease.renew()
        self._put(name, change.history)

    def _pin(self, change: Change, coming: set[int]) -> None:
        """Has the config name what is served now: for a new model, a version that does not exist."""
        config, served = change.model.config, change.model.served
        policy = config.version_policy if config is not None else None
        if policy is None or not policy.HasField("specific") or coming & set(policy.specific.versions):
            pinned = serving(config if config is not None and served else change.release.parsed, served or [0])
            self._put(change.model.name, {CONFIG: change.switch(pinned)[CONFIG]})

    def _put(self, name: str, contents: Mapping[str, Path | bytes]) -> None:
        for key, content in contents.items():
            self._place.put(f"{name}/{key}", content)

    def _remove(self, name: str, keys: Sequence[str]) -> None:
        """A version counts as unfinished until all of it is gone."""
        markers = {f"{version}/{UNFINISHED}": b"" for key in keys if (version := version_in(key)) is not None}
        self._put(name, markers)
        for key in [*(key for key in keys if key not in markers), *markers]:
            self._place.remove(f"{name}/{key}")
