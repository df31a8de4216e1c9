"""Reads what a folder or an object store serves now, and how it came to."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.files.stores import FileStore
from tritongen.records.base import Record
from tritongen.records.model import MODEL_RECORD, ModelRecord
from tritongen.releasing.history import (
    HISTORY,
    History,
    StoredRelease,
    files_of_version,
    is_served_file,
    serving,
    version_in,
)
from tritongen.repository.store import CONFIG
from tritongen.repository.versions import chosen_versions

UNFINISHED = "UNFINISHED"
"""In an object store, this file marks a version's folder while that is being uploaded."""
R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Published:
    """One model's folder at the destination. It need not exist."""

    place: FileStore
    name: str
    sizes: Mapping[str, int]
    """Of all its files."""
    times: Mapping[str, float]
    folders: Sequence[int]
    """Its version folders, the lowest first. An ensemble's may be empty."""
    config: pbtxt.Config | None
    """None if there is none, or if it does not parse."""
    history: Sequence[StoredRelease] = ()
    """The oldest first. The last is live."""
    damage: BadInput | None = None
    """Why its history cannot be read. That must not keep the other models from being published or rolled back."""

    @property
    def is_ours(self) -> bool:
        return MODEL_RECORD in self.sizes

    @property
    def live(self) -> StoredRelease | None:
        return self.history[-1] if self.history else None

    @property
    def unfinished(self) -> set[int]:
        return {version for key in self.sizes if (version := version_in(key)) and key == f"{version}/{UNFINISHED}"}

    @property
    def stored_versions(self) -> list[int]:
        return sorted(set(self.folders) - self.unfinished)

    @property
    def served(self) -> list[int]:
        is_unreadable = self.config is None and CONFIG in self.sizes
        config = pbtxt.schema.ModelConfig() if self.config is None else self.config
        return [] if is_unreadable else sorted(chosen_versions(config, self.stored_versions))

    @property
    def step_names(self) -> set[str]:
        steps = self.config.ensemble_scheduling.step if self.config is not None and self.served else ()
        return {step.model_name for step in steps}

    def release(self, number: int | None) -> StoredRelease | None:
        return next((release for release in self.history if release.number == number), None)

    def digest(self, key: str) -> str | None:
        """In an object store, the history gives that of a version's file, unless it is newer than its record."""
        if key not in self.sizes:
            return None
        if self.place.is_local:
            return file_digest(Path(self.place.root, self.name, key))
        known = (release.files[key] for release in self.history[::-1] if key in release.files and version_in(key))
        written = self.times.get(f"{version_in(key)}/{MODEL_RECORD}") or self.times.get(MODEL_RECORD, 0)
        if (digest := next(known, None)) and self.times[key] <= written:
            return digest
        with self.place.open(f"{self.name}/{key}") as file:
            return str(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]

    def version_keys(self, version: int) -> list[str]:
        return [key for key in self.sizes if version_in(key) == version and is_served_file(key.partition("/")[2])]

    def holds(self, version: int, files: Mapping[str, Path], digests: Mapping[str, str]) -> bool:
        """Does that version's folder have exactly these files?"""
        sizes = {f"{version}/{name}": path.stat().st_size for name, path in files.items()}
        has_sizes = version in self.stored_versions and sizes == {
            key: self.sizes[key] for key in self.version_keys(version)
        }
        return has_sizes and all(self.digest(f"{version}/{name}") == digests[name] for name in files)

    def read(self, key: str) -> bytes | None:
        return self.place.read(f"{self.name}/{key}") if key in self.sizes else None

    def fetch(self, key: str, target: Path) -> None:
        self.place.get(f"{self.name}/{key}", target)

    def read_record(self, schema: type[R], key: str) -> R | None:
        content = self.read(key)
        return None if content is None else schema.parse(content.decode(errors="replace"), self.where(key))

    def where(self, key: str = "") -> str:
        return f"{self.place.shown.rstrip('/')}/{self.name}/{key}".rstrip("/")


Destination = dict[str, Published]


def read_destination(place: FileStore, also: Sequence[str] = ()) -> Destination:
    """Every model that is there, and those named in `also` even if they are not."""
    names = sorted({name for name in place.names("") if name and not name.startswith(".")} | set(also))
    models = {name: model for name in names if (model := _read(place, name)).sizes or name in also}
    models = {name: _with_history(model) for name, model in models.items()}
    return {name: _with_steps(model, models) for name, model in models.items()}


def _read(place: FileStore, name: str) -> Published:
    listing = place.listing(name)
    sizes, times = {key: size for key, (size, _) in listing.items()}, {key: at for key, (_, at) in listing.items()}
    try:
        config = pbtxt.parse(_config_text(place, name), allow_unknown=True) if CONFIG in sizes else None
    except (ParseError, ValueError):
        config = None
    entries = (version_in(f"{entry}/") for entry in (place.names(name) if sizes else ()) if entry not in sizes)
    # Some object stores go on listing a folder after its last file is gone.
    held = {version_in(key) for key in sizes}
    folders = sorted(version for version in entries if version is not None and (place.is_local or version in held))
    return Published(place, name, sizes, times, folders, config)


def _config_text(place: FileStore, name: str) -> str:
    return (place.read(f"{name}/{CONFIG}") or b"").decode()


def _with_history(model: Published) -> Published:
    try:
        return replace(model, history=_history(model))
    except BadInput as error:
        return replace(model, damage=error)


def _with_steps(model: Published, models: Destination) -> Published:
    """An ensemble that was found runs with the steps that are live."""
    if not model.live or model.live.action != "found" or model.live.steps:
        return model
    steps = {name: live for name in model.step_names & models.keys() if (live := models[name].live)}
    known = {
        "steps": {name: live.number for name, live in steps.items()},
        "step_versions": {name: max(live.versions) for name, live in steps.items()},
    }
    return replace(model, history=[*model.history[:-1], model.live.model_copy(update=known)])


def _history(model: Published) -> list[StoredRelease]:
    """In an object store, a release is entered before its config is written, so the last may never have gone live."""
    stored = model.read_record(History, HISTORY) if model.is_ours else None
    releases = list(stored.releases) if stored else []
    if not model.is_ours or model.config is None or not model.served:
        # Its last release still counts, so that a broken config neither loses the history nor opens the gate.
        is_first_upload = model.config is not None and list(model.config.version_policy.specific.versions) == [0]
        return releases[:-1] if is_first_upload else releases
    for kept in (releases,) if model.place.is_local else (releases, releases[:-1]):
        if kept and _is_live(kept[-1], model):
            return kept
    return [*releases, _found(model, releases)]


def _is_live(release: StoredRelease, model: Published) -> bool:
    """While an ensemble changes, its steps serve their old versions too."""
    return set(release.versions) <= set(model.served) and serving(release.parsed, None) == serving(model.config, None)


def _found(model: Published, earlier: Sequence[StoredRelease]) -> StoredRelease:
    record = model.read_record(ModelRecord, MODEL_RECORD)
    assert record and model.config
    files = {key: digest for key, digest in record.files.items() if version_in(key) is None and key != CONFIG}
    own = files_of_version(record.files, record.version) if record.version in model.served else {}
    files |= {f"{record.version}/{name}": digest for name, digest in own.items() if is_served_file(name)}
    steps = model.config.ensemble_scheduling.step
    return StoredRelease(
        number=len(earlier) + 1,
        action="found",
        time=datetime.fromtimestamp(model.times[CONFIG], UTC),
        versions=tuple(model.served),
        config=_config_text(model.place, model.name),
        files=files,
        record=record,
        previous=len(earlier) or None,
        following=tuple(index for index, step in enumerate(steps) if step.model_version < 0),
    )


def check_ours(model: Published) -> None:
    if model.damage:
        raise model.damage
    if model.sizes and not model.is_ours:
        message = "This exists, and tritongen did not write it, so it will not be replaced."
        raise BadInput("folder-not-ours", model.where(), message, "Publish elsewhere, or move it away.")
    if model.config is None and CONFIG in model.sizes and not model.live:
        raise BadInput("folder-not-ours", model.where(CONFIG), "The config there cannot be read.", "Mend it.")
