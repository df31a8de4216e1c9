"""Copies a model to where a Triton may be polling, as a new version that is served only once it is whole.

A folder is swapped in at once. An object store has no rename, so there the config names the version to serve, and
is written last.
"""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.stores import FileStore
from tritongen.records.model import MODEL_RECORD, ModelRecord
from tritongen.repository.config import model_config, render
from tritongen.repository.contents import Contents
from tritongen.repository.store import CONFIG, check_writable, locked, with_digests

_UNFINISHED = "UNFINISHED"

Renumbered = Mapping[str, Mapping[int, int]]
"""For each model that has been published: from its version here to its version there."""


def check_destination(place: FileStore, name: str) -> None:
    if place.is_local:
        check_writable(Path(place.root), name)
    elif (names := place.names(name)) and MODEL_RECORD not in names:
        message = "This exists, and tritongen did not write it, so it will not be replaced."
        raise BadInput("folder-not-ours", f"{place.shown}/{name}", message, "Publish elsewhere, or move it away.")


def publish_model(folder: Path, record: ModelRecord, place: FileStore, renumbered: Renumbered) -> tuple[int, bool]:
    """Returns the version that it is there, and whether that is new."""
    record = _with_steps_renumbered(record, renumbered)
    if place.is_local:
        with locked(Path(place.root)) as store:
            version, is_new = _version_there(folder, record, place)
            if is_new:
                store.install(*_as_version(folder, record, version, pinned=False))
            return version, is_new
    name, (version, is_new) = record.name, _version_there(folder, record, place)
    if not is_new:
        return version, False
    final, contents = with_digests(*_as_version(folder, record, version, pinned=True))
    config = contents.pop(CONFIG)
    if not place.names(name):
        place.put(f"{name}/{MODEL_RECORD}", final.to_json().encode())
    _pin(place, final, version)
    place.put(f"{name}/{version}/{_UNFINISHED}", b"")
    for key in sorted(contents, key=lambda key: not key.startswith(f"{version}/")):
        place.put(f"{name}/{key}", contents[key])
    place.remove(f"{name}/{version}/{_UNFINISHED}")
    place.put(f"{name}/{CONFIG}", config)
    place.put(f"{name}/{MODEL_RECORD}", final.to_json().encode())
    return version, True


def rehearse(folder: Path, record: ModelRecord, target: Path) -> None:
    """Lays the model out in `target` as it would be published, with links in place of its files."""
    final, contents = with_digests(*_as_version(folder, record, record.version, pinned=False))
    for name, content in (contents | {MODEL_RECORD: final.to_json().encode()}).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes) or not name.startswith(f"{record.version}/"):
            (target / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        else:
            (target / name).symlink_to(content.resolve())


def _with_steps_renumbered(record: ModelRecord, renumbered: Renumbered) -> ModelRecord:
    """A step that pins a version has to name the number which that version has at the destination."""
    config = copy.deepcopy(record.config)
    for step in (config.get("ensemble_scheduling") or {}).get("step", ()):
        if number := renumbered.get(step.get("model_name"), {}).get(int(step.get("model_version", -1))):
            step["model_version"] = number
    return record.model_copy(update={"config": config})


def _versions(place: FileStore, name: str) -> list[int]:
    return sorted(int(entry) for entry in place.names(name) if re.fullmatch("[0-9]+", entry))


def _version_there(folder: Path, record: ModelRecord, place: FileStore) -> tuple[int, bool]:
    name = record.name
    for version in _versions(place, name):
        if place.size(f"{name}/{version}/{_UNFINISHED}") is not None:
            for key in sorted(place.names(f"{name}/{version}"), key=lambda key: key == _UNFINISHED):
                place.remove(f"{name}/{version}/{key}")
    highest = max(_versions(place, name), default=0)
    return (highest, False) if is_published(folder, record, place) else (max(record.version, highest + 1), True)


def is_published(folder: Path, record: ModelRecord, place: FileStore) -> bool:
    """Is the highest version at the destination this very model?"""
    name = record.name
    highest, stored = max(_versions(place, name), default=0), place.read(f"{name}/{MODEL_RECORD}")
    if not (highest and stored):
        return False
    same, contents = with_digests(*_as_version(folder, record, highest, pinned=not place.is_local))
    try:
        has_files = json.loads(stored)["files"] == same.files
    except (ValueError, KeyError, TypeError):
        return False
    return bool(has_files) and place.read(f"{name}/{CONFIG}") == contents[CONFIG]


def ensembles_at(place: FileStore) -> dict[str, set[str]]:
    """Each ensemble at the destination, with the names of its steps."""
    ensembles = {}
    for name in (name for name in place.names("") if name and CONFIG in place.names(name)):
        with suppress(ParseError, ValueError):  # Triton does not serve what it cannot read.
            config = pbtxt.parse((place.read(f"{name}/{CONFIG}") or b"").decode())
            ensembles[name] = {step.model_name for step in config.ensemble_scheduling.step}
    return {name: steps for name, steps in ensembles.items() if steps}


def _as_version(folder: Path, record: ModelRecord, version: int, *, pinned: bool) -> tuple[ModelRecord, Contents]:
    """Label files are named by their content, so that the old config never reads the new labels."""
    labels = {name: f"labels.{record.files[name][:12]}.txt" for name in record.labels.values()}
    contents: Contents = {
        labels.get(name) or re.sub(rf"^{record.version}/", f"{version}/", name): folder / name
        for name in record.files
        if name != CONFIG
    }
    policy = {"version_policy": {"specific": {"versions": [version]}}} if pinned else {}
    changes = {"version": version, "labels": {key: labels[name] for key, name in record.labels.items()}}
    config: dict[str, Any] = {key: value for key, value in record.config.items() if key != "version_policy"} | policy
    if config.get("output"):
        config["output"] = [
            entry | {"label_filename": labels[name]} if (name := entry.get("label_filename")) in labels else entry
            for entry in config["output"]
        ]
    return record.model_copy(update=changes | {"config": config}), contents


def _pin(place: FileStore, record: ModelRecord, coming: int) -> None:
    """Has the config name what is served now: for a new model, a version that does not exist."""
    key, stored = f"{record.name}/{CONFIG}", place.read(f"{record.name}/{CONFIG}")
    try:
        config = pbtxt.parse(stored.decode()) if stored else model_config(record)
    except (ParseError, ValueError) as error:
        message = f"The config there cannot be read: {error}."
        raise BadInput("folder-not-ours", f"{place.shown}/{key}", message, "Mend it, or delete it.") from error
    if stored and config.version_policy.HasField("specific") and coming not in config.version_policy.specific.versions:
        return
    versions = _versions(place, record.name)
    count = len(versions) if config.version_policy.HasField("all") else config.version_policy.latest.num_versions or 1
    config.version_policy.specific.versions[:] = versions[-count:] or [0]
    place.put(key, render(config, record.interface.batching).encode())
