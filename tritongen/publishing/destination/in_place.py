"""Writes a model file by file, where no folder can be swapped in: in an object store, and at a mount point.

The config always names the versions to serve, and is written last. Files are sent without appearing, and then appear
together, so the time in which a new model's folder is incomplete does not grow with its size.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from tritongen import progress
from tritongen.errors import TritongenError
from tritongen.files.stores import FileStore, Pending
from tritongen.publishing.destination.change import Change, Switch, shared_file_names
from tritongen.publishing.destination.history import serving, version_in
from tritongen.publishing.destination.reading import UNFINISHED, Published
from tritongen.records.model import HISTORY, MODEL_RECORD
from tritongen.repository.store import CONFIG

_CLOCK_TICK_SECONDS = 1.05
_TRIES, _PARALLEL_COMMITS = 3, 32


class InPlaceWriter:
    def __init__(self, place: FileStore, renew_lock: Callable[[], None]) -> None:
        self._place, self._renew_lock = place, renew_lock
        self._pending: dict[str, dict[str, Pending]] = {}
        """By model and key, the files that were sent and have not appeared yet."""

    def __enter__(self) -> Self:
        self._place.remove_leftovers()
        return self

    def __exit__(self, *_: object) -> None:
        for file in (file for files in self._pending.values() for file in files.values()):
            with suppress(TritongenError):
                file.discard()

    def prepare(self, switch: Switch) -> None:
        change, model = switch.change, switch.change.model
        with progress.step(f"Uploading {model.name}"):
            if model.served:
                self._pin(change)
                self._retire(switch)
            for key in sorted(self._needed(switch) & model.archived - change.uploads.keys(), key=_is_record):
                self._copy(model, key, self._place, f"{model.name}/{key}")
            for key, source in change.copies.items():
                self._copy(model, source, *self._location(switch, key))
            files = dict(change.uploads) | ({} if model.served else change.switch(switch.config))
            if model.archive is None and not model.served:
                files |= change.history
            self._pending[model.name] = pending = {}
            for key, content in files.items():
                store, full_key = self._location(switch, key)
                pending[key] = store.send(full_key, content)

    def switch(self, switches: Sequence[Switch]) -> None:
        for switch in switches:
            self._switch(switch)
        self._make_noticed(switches)

    def _switch(self, switch: Switch) -> None:
        change, model = switch.change, switch.change.model
        self._renew_lock()
        if model.served:
            self._commit(model, _is_record)
            self._commit(model, lambda key: False)
            self._put(switch, change.history)
        else:
            self._commit_first_release(switch)
        self._put_config(switch)
        self._remove(model, [UNFINISHED, *change.removals])
        if model.archive and HISTORY in model.sizes and HISTORY not in model.archived:
            self._place.remove(f"{model.name}/{HISTORY}")

    def discard(self, model: Published) -> None:
        self._place.remove(model.name)
        self._remove(model, [HISTORY, UNFINISHED])

    def _commit_first_release(self, switch: Switch) -> None:
        model = switch.change.model
        is_new = not model.history
        if model.archive:
            self._put(switch, ({UNFINISHED: b""} if is_new else {}) | switch.change.history)
        served = [key for key in switch.change.release.files if version_in(key) is not None]
        try:
            if len(served) == 1 and served[0].endswith("/model.onnx"):
                # Triton can load this file by itself, so the folder is whole at every moment.
                self._commit(model, lambda key: key not in served)
                self._commit(model, lambda key: key == CONFIG)
            self._commit(model, lambda key: version_in(key) is not None and _is_record(key))
            self._commit(model, lambda key: False)
        except BaseException:
            with suppress(TritongenError, OSError):  # Half a model would make the whole server unready.
                if is_new:
                    self.discard(model)
            raise

    def _commit(self, model: Published, waits: Callable[[str], bool]) -> None:
        """Make the model's pending files appear, all at once, but for those that have to wait."""
        pending = self._pending.get(model.name, {})
        files = [pending.pop(key) for key in list(pending) if not waits(key)]
        if self._place.is_local:  # A rename takes less time than a thread does to start.
            for file in files:
                file.commit()
            return
        with ThreadPoolExecutor(_PARALLEL_COMMITS) as pool:
            list(pool.map(lambda file: file.commit(), files))

    def _put_config(self, switch: Switch) -> None:
        files = switch.change.switch(switch.config)
        # Beside a new record, Triton loads the model anew. It would otherwise update the live model in place.
        self._put(switch, {key: files[key] for key in (MODEL_RECORD, CONFIG)})

    def _make_noticed(self, switches: Sequence[Switch]) -> None:
        """Write each config again, until its folder's newest time is later than when the config was first there.

        Triton reads a model again only if that time has risen, and a store counts whole seconds. So a poll that came
        just before the config, or a load that failed then, would otherwise stand for ever.
        """
        first = {switch.change.model.name: self._newest_time(switch) for switch in switches}
        for _ in range(_TRIES):
            if not switches:
                return
            time.sleep(_CLOCK_TICK_SECONDS)
            self._renew_lock()
            for switch in switches:
                self._put_config(switch)
            switches = [switch for switch in switches if self._newest_time(switch) <= first[switch.change.model.name]]

    def _newest_time(self, switch: Switch) -> float:
        return max(written for _, written in self._place.listing(switch.change.model.name).values())

    def _pin(self, change: Change) -> None:
        """Have the config name what is served now, so that a version is not served merely because it is there."""
        model = change.model
        config = model.config if model.config is not None else type(change.release.parsed)()
        coming = set(change.release.versions) - set(model.served)
        policy = config.version_policy
        if coming and (not policy.HasField("specific") or coming & set(policy.specific.versions)):
            if model.live and MODEL_RECORD not in model.sizes:  # From here on, it is no longer as it was inherited.
                inherited = Change(model, model.live)
                self._put(Switch(inherited, config), inherited.history)
                self._place.put(f"{model.name}/{MODEL_RECORD}", inherited.switch(config)[MODEL_RECORD])
            self._place.put(f"{model.name}/{CONFIG}", change.switch(serving(config, model.served))[CONFIG])

    def _retire(self, switch: Switch) -> None:
        """Move to the archive what neither the old config nor the new one serves. A replica may be loading the old."""
        model, live = switch.change.model, switch.change.model.live
        if not (model.archive and live and switch.change.is_new):
            return
        once_used = {name for release in model.history for name in shared_file_names(release)}
        kept = self._needed(switch) | live.files.keys() | model.keys_of(model.served) | model.archived
        for key in sorted(model.sizes.keys() - kept, key=_is_record):
            if version_in(key) in model.unfinished:
                self._place.remove(f"{model.name}/{key}")
            elif version_in(key) is not None or key in once_used:
                self._copy(model, key, model.archive.store, model.archive.key(model.name, key))
                self._place.remove(f"{model.name}/{key}")
                model.archived.add(key)

    def _needed(self, switch: Switch) -> set[str]:
        """Return the files that Triton has to find in the model's folder."""
        change, versions = switch.change, switch.config.version_policy.specific.versions
        new = {key for key in (*change.uploads, *change.copies) if version_in(key) in versions}
        return {CONFIG, MODEL_RECORD, *change.release.files, *change.model.keys_of(versions), *new}

    def _location(self, switch: Switch, key: str) -> tuple[FileStore, str]:
        model = switch.change.model
        if model.archive and key not in self._needed(switch):
            return model.archive.store, model.archive.key(model.name, key)
        return self._place, f"{model.name}/{key}"

    def _copy(self, model: Published, key: str, target: FileStore, target_key: str) -> None:
        source, source_key = model.location(key)
        source.copy(source_key, target, target_key)

    def _put(self, switch: Switch, contents: Mapping[str, Path | bytes]) -> None:
        for key, content in contents.items():
            store, full_key = self._location(switch, key)
            store.put(full_key, content)

    def _remove(self, model: Published, keys: Collection[str]) -> None:
        for key in keys:
            if model.archive:
                model.archive.store.remove(model.archive.key(model.name, key))
            if key in model.sizes:
                self._place.remove(f"{model.name}/{key}")
        if self._place.is_local:
            for version in {version_in(key) for key in keys} - {None}:
                self._place.remove(f"{model.name}/{version}")


def _is_record(key: str) -> bool:
    """Return whether the file is a record. Records are written last, since a newer file counts as changed by hand."""
    return key.endswith(MODEL_RECORD)
