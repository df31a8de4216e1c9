"""Reads what a folder or an object store serves now, and how it came to."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.files.stores import FileStore, Listing
from tritongen.publishing.destination.archive import ROOT_FILES, Archive
from tritongen.publishing.destination.history import (
    History,
    StoredRelease,
    files_of_version,
    is_served_file,
    serving,
    version_in,
)
from tritongen.records.base import Record
from tritongen.records.model import HISTORY, MODEL_RECORD, ModelRecord
from tritongen.repository.config import config_fields
from tritongen.repository.store import CONFIG, can_stage_beside
from tritongen.repository.versions import chosen_versions
from tritongen.takeover.inherited import declared_record, folder_digest
from tritongen.targets.backends import FORMS, UNKNOWN, backend_of_platform

UNFINISHED = "UNFINISHED"
"""Marks a model whose first upload has not ended. An older tritongen put it in each version that it was uploading."""
R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Published:
    """One model's folder at the destination. It need not exist."""

    place: FileStore
    name: str
    sizes: Mapping[str, int]
    """The size of each file, including those in the archive."""
    times: Mapping[str, float]
    folders: Sequence[int]
    """Its version folders, the lowest first. An ensemble's may be empty."""
    config: pbtxt.Config | None
    """None if there is none, or if it does not parse."""
    history: Sequence[StoredRelease] = ()
    """The oldest first. The last is live."""
    damage: BadInput | None = None
    """Why its history cannot be read. That must not keep the other models from being published or rolled back."""
    archive: Archive | None = None
    archived: set[str] = field(default_factory=set)
    """The files that only the archive has. A writer adds those that it moves there."""
    is_step: bool = False
    """True if an ensemble at the destination uses it."""

    @property
    def is_ours(self) -> bool:
        return MODEL_RECORD in self.sizes or UNFINISHED in self.sizes or bool(self.history)

    @property
    def is_unfinished(self) -> bool:
        """Whether its first upload never ended. An older tritongen left such a model pinned to version 0."""
        is_pinned_to_nothing = self.config is not None and list(self.config.version_policy.specific.versions) == [0]
        has_begun = bool(self.sizes.keys() - self.archived)
        return has_begun and self.is_ours and (UNFINISHED in self.sizes or (is_pinned_to_nothing and not self.served))

    @property
    def versions_in_reach(self) -> list[int]:
        """The versions in the folder that Triton reads, without the archived ones."""
        held = {version_in(key) for key in self.sizes.keys() - self.archived}
        return [version for version in self.stored_versions if version in held or self.archive is None]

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
        if is_unreadable or UNFINISHED in self.sizes:
            return []
        config = pbtxt.schema.ModelConfig() if self.config is None else self.config
        return sorted(chosen_versions(config, self.versions_in_reach))

    @property
    def step_names(self) -> set[str]:
        steps = self.config.ensemble_scheduling.step if self.config is not None and self.served else ()
        return {step.model_name for step in steps} | (self.live.steps.keys() if self.live and steps else set())

    def release(self, number: int | None) -> StoredRelease | None:
        return next((release for release in self.history if release.number == number), None)

    def digest(self, key: str) -> str | None:
        """Return a file's digest. In an object store the history gives it, unless the file is newer than its record."""
        if key not in self.sizes:
            return None
        if self.place.is_local:
            return file_digest(Path(self.place.root, self.name, key))
        known = (release.files[key] for release in self.history[::-1] if key in release.files and version_in(key))
        written = self.times.get(f"{version_in(key)}/{MODEL_RECORD}") or self.times.get(MODEL_RECORD, 0)
        if (digest := next(known, None)) and (key in self.archived or self.times[key] <= written):
            return digest
        store, full_key = self.location(key)
        with store.open(full_key) as file:
            return str(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]

    def version_keys(self, version: int) -> list[str]:
        return [key for key in self.sizes if version_in(key) == version and is_served_file(key.partition("/")[2])]

    def keys_of(self, versions: Collection[int]) -> set[str]:
        return {key for key in self.sizes if version_in(key) in versions}

    def location(self, key: str) -> tuple[FileStore, str]:
        if self.archive and key in self.archived:
            return self.archive.store, self.archive.key(self.name, key)
        return self.place, f"{self.name}/{key}"

    def holds(self, version: int, files: Mapping[str, Path], digests: Mapping[str, str]) -> bool:
        """Return whether the version's folder has exactly these files."""
        sizes = {f"{version}/{name}": path.stat().st_size for name, path in files.items()}
        has_sizes = version in self.stored_versions and sizes == {
            key: self.sizes[key] for key in self.version_keys(version)
        }
        return has_sizes and all(self.digest(f"{version}/{name}") == digests[name] for name in files)

    def read(self, key: str) -> bytes | None:
        store, full_key = self.location(key)
        return store.read(full_key) if key in self.sizes else None

    def fetch(self, key: str, target: Path) -> None:
        store, full_key = self.location(key)
        store.get(full_key, target)

    def read_record(self, schema: type[R], key: str) -> R | None:
        content = self.read(key)
        return None if content is None else schema.parse(content.decode(errors="replace"), self.where(key))

    def where(self, key: str = "") -> str:
        return f"{self.place.shown.rstrip('/')}/{self.name}/{key}".rstrip("/")


Destination = dict[str, Published]


def swaps_folders(place: FileStore) -> bool:
    """Return whether a model's folder is replaced atomically.

    If not, its config names the versions, and is written last.
    """
    return place.is_local and can_stage_beside(Path(place.root))


def read_destination(
    place: FileStore, also: Sequence[str] = (), inherited: Mapping[str, str | None] | None = None
) -> Destination:
    """Read every model at the destination, and those named in `also` even if they do not exist.

    A model that tritongen did not write gets its first release if its folder has the digest in `inherited`.
    """
    names = sorted({name for name in place.names("") if name and not name.startswith((".", ROOT_FILES))} | set(also))
    archive = Archive.of(place)
    archived = archive.listing() if archive and names else {}
    models = {name: _read(place, name, archive, archived.get(name, {})) for name in names}
    models = {name: model for name, model in models.items() if model.sizes.keys() - model.archived or name in also}
    models = {name: _with_history(model, (inherited or {}).get(name)) for name, model in models.items()}
    models = {name: _with_steps(model, models) for name, model in models.items()}
    steps = {step for model in models.values() if model.is_ours for step in model.step_names}
    return {name: replace(model, is_step=name in steps) for name, model in models.items()}


def _read(place: FileStore, name: str, archive: Archive | None, archived: Listing) -> Published:
    in_folder = place.listing(name)
    # An older tritongen keeps the history in the model's folder, and may have written it last.
    if HISTORY in in_folder and HISTORY in archived and archived[HISTORY][1] >= in_folder[HISTORY][1]:
        del in_folder[HISTORY]
    listing = archived | in_folder
    sizes = {key: size for key, (size, _) in listing.items()}
    times = {key: at for key, (_, at) in listing.items()}
    try:
        config = pbtxt.parse(_config_text(place, name), allow_unknown=True) if CONFIG in sizes else None
    except (ParseError, ValueError):
        config = None
    folders = {version_in(key) for key in sizes}
    if place.is_local and sizes:  # Only there can a version's folder be empty, as an ensemble's may be.
        folders |= {version_in(f"{entry}/") for entry in place.names(name) if entry not in sizes}
    versions = sorted(version for version in folders if version is not None)
    return Published(
        place, name, sizes, times, versions, config, archive=archive, archived=set(archived.keys() - in_folder)
    )


def _config_text(place: FileStore, name: str) -> str:
    return (place.read(f"{name}/{CONFIG}") or b"").decode()


def _with_history(model: Published, inherited: str | None) -> Published:
    try:
        if inherited and model.served and not model.is_ours:
            names = model.sizes.keys() - model.archived
            is_unchanged = folder_digest(names, model.digest) == inherited
            return replace(model, history=[_inherited(model)] if is_unchanged else [])
        return replace(model, history=_history(model))
    except BadInput as error:
        return replace(model, damage=error)


def _with_steps(model: Published, models: Destination) -> Published:
    """Give an ensemble that has no recorded history the live releases of its steps."""
    if not model.live or model.live.action != "found" or model.live.steps:
        return model
    steps = {name: live for name in model.step_names & models.keys() if (live := models[name].live)}
    release = model.live.updated(
        steps={name: live.number for name, live in steps.items()},
        step_versions={name: max(live.versions) for name, live in steps.items()},
    )
    return replace(model, history=[*model.history[:-1], release])


def _history(model: Published) -> list[StoredRelease]:
    """Return the releases that went live.

    In place, a release is entered before its config, so the last may not have.
    """
    if model.is_unfinished or not model.sizes.keys() - model.archived:
        return []
    stored = model.read_record(History, HISTORY) if model.is_ours else None
    releases = list(stored.releases) if stored else []
    if not model.is_ours or model.config is None or not model.served:
        # Its last release still counts, so that a broken config neither loses the history nor opens the gate.
        return releases
    if releases and _is_live(releases[-1], model):
        return releases
    if not swaps_folders(model.place) and len(releases) > 1 and _is_live(releases[-2], model):
        return releases[:-1]
    return [*releases, _found(model, releases)]


def _is_live(release: StoredRelease, model: Published) -> bool:
    """Return whether the folder serves this release.

    An ensemble's steps serve their old versions too, until a server has confirmed the switch.
    """
    if model.config is None:
        return False
    has_config = serving(release.as_served, None) == serving(model.config, None)
    return has_config and set(release.versions) <= set(model.served)


def _found(model: Published, earlier: Sequence[StoredRelease]) -> StoredRelease:
    record = model.read_record(ModelRecord, MODEL_RECORD)
    assert record and model.config
    files = {key: digest for key, digest in record.files.items() if version_in(key) is None and key != CONFIG}
    version_files = files_of_version(record.files, record.version) if record.version in model.served else {}
    files |= {f"{record.version}/{name}": digest for name, digest in version_files.items() if is_served_file(name)}
    return _first_entry(model, record, files, len(earlier))


def _inherited(model: Published) -> StoredRelease:
    keys = [key for version in model.served for key in model.version_keys(version)]
    keys += [key for key in model.sizes.keys() - model.archived if version_in(key) is None and key != CONFIG]
    files = {key: model.digest(key) or "" for key in keys if not key.startswith((".", "__pycache__"))}
    return _first_entry(model, record_without_source(model, max(model.served)), files, 0)


def record_without_source(model: Published, version: int) -> ModelRecord:
    """Return the record of a version that has none of its own. Another version's would name the wrong source."""
    config = model.config if model.config is not None else pbtxt.schema.ModelConfig()
    by_file = (name for name, _, file in FORMS if any(key.startswith(f"{version}/{file}") for key in model.sizes))
    backend = config.backend or backend_of_platform(config.platform) or next(by_file, UNKNOWN.name)
    record = declared_record(model.name, version, backend, config, {})
    return record.updated(config=config_fields(config))


def _first_entry(model: Published, record: ModelRecord, files: dict[str, str], earlier: int) -> StoredRelease:
    """Return the release that the folder serves now, and that no entry describes."""
    steps = model.config.ensemble_scheduling.step if model.config is not None else ()
    return StoredRelease(
        number=earlier + 1,
        action="found",
        time=datetime.fromtimestamp(model.times.get(CONFIG) or max(model.times.values()), UTC),
        versions=tuple(model.served),
        config=_config_text(model.place, model.name),
        files=files,
        record=record,
        previous=earlier or None,
        following=tuple(index for index, step in enumerate(steps) if step.model_version < 0),
    )


def check_ours(model: Published, *, is_inherited: bool = False) -> None:
    if model.damage:
        raise model.damage
    if model.sizes.keys() - model.archived and not model.is_ours:
        message = "This exists, and tritongen did not write it, so it will not be replaced."
        remedy = "Take it over with `tritongen init`, or publish elsewhere."
        if is_inherited:
            message = f"{model.name} has changed there since `init` read it, and that change would be lost."
            remedy = "Run `tritongen init` on the destination again, and carry the change into the spec."
        raise BadInput("folder-not-ours", model.where(), message, remedy)
    if model.config is None and CONFIG in model.sizes and not model.live:
        raise BadInput("folder-not-ours", model.where(CONFIG), "The config there cannot be read.", "Mend it.")
