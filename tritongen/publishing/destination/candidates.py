"""How a built model goes into its folder at the destination: its versions' numbers, and its files' names."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.text import read_text
from tritongen.publishing.destination.change import Change, content_name, record_at_destination
from tritongen.publishing.destination.history import (
    StoredRelease,
    files_of_version,
    is_served_file,
    serving,
    shared_files,
    version_in,
)
from tritongen.publishing.destination.reading import Published, swaps_folders
from tritongen.records.model import MODEL_RECORD
from tritongen.repository.config import render
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import CONFIG, MAX_CONFIG_BYTES
from tritongen.repository.versions import chosen_versions


@dataclass(frozen=True)
class Candidate:
    change: Change
    numbers: Mapping[int, int]
    """From each version in the repository to its number at the destination."""
    sources: Mapping[str, Path]
    """For each file of the release, the repository's copy."""


def versions_to_publish(model: StoredModel) -> list[StoredModel]:
    """Those that its config serves, the lowest first. One that has no record cannot be verified, and stays behind."""
    served = [version for number in model.served_versions[::-1] if (version := model.at(number)).is_recorded]
    return [model] if not served or [version.version for version in served] == [model.version] else served


@dataclass
class _Files:
    """The files of a release, by their keys at the destination."""

    sources: dict[str, Path] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    uploads: dict[str, Path | bytes] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)

    def add(self, key: str, source: Path, digest: str, *, is_there: bool) -> None:
        self.sources[key], self.digests[key] = source, digest
        if not is_there:
            self.uploads[key] = source


def plan_candidate(model: StoredModel, there: Published, planned: Mapping[str, Candidate]) -> Candidate:
    """`planned` holds its steps, if it is an ensemble."""
    assert model.record
    versions, files = versions_to_publish(model), _Files()
    numbers = _place_versions(versions, there, files)
    config = _place_shared_files(model, there, files)
    served = tuple(
        sorted({version for key in files.digests if (version := version_in(key)) is not None} | {*numbers.values()})
    )
    for step in (step for step in config.ensemble_scheduling.step if step.model_name in planned):
        step.model_version = planned[step.model_name].numbers.get(step.model_version, step.model_version)
    release = StoredRelease(
        **next_entry(there, "publish"),
        versions=served,
        config=_config_text(model, with_policy(config, served, there)),
        files=files.digests,
        record=versions[-1].record or model.record,
        previous=there.live.number if there.live else None,
        following=tuple(index for index, step in enumerate(config.ensemble_scheduling.step) if step.model_version < 0),
    )
    # Each version keeps its own record, so that `validate` finds its source when it is no longer the highest.
    for new in (new for new in versions if numbers[new.version] not in there.stored_versions):
        alone = release.updated(record=new.record or release.record, versions=(numbers[new.version],))
        record = record_at_destination(alone, release.config)
        files.uploads[f"{record.version}/{MODEL_RECORD}"] = record.to_json().encode()
    return Candidate(Change(there, release, files.uploads, files.copies), numbers, files.sources)


def _place_versions(versions: Sequence[StoredModel], there: Published, files: _Files) -> dict[int, int]:
    numbers: dict[int, int] = {}
    for version in versions:
        assert version.record
        digests = files_of_version(version.record.files, version.version)
        paths = {name: version.version_folder / name for name in digests if is_served_file(name)}
        number, is_there = _number(version.version, paths, digests, there, above=max(numbers.values(), default=0))
        numbers[version.version] = number
        # Above a changed version it needs a new number to stay the default, and clients may name the one that it has.
        live = there.live.versions if there.live and len(versions) > 1 else ()
        for own in {number, *(own for own in live if there.holds(own, paths, digests))}:
            for name, path in paths.items():
                files.add(f"{own}/{name}", path, digests[name], is_there=is_there or own != number)
    return numbers


def _place_shared_files(model: StoredModel, there: Published, files: _Files) -> pbtxt.Config:
    """Returns the config that names them. Named by its content, a file cannot change what the live config reads."""
    record, fields = model.record, pbtxt.to_mapping(model.config)
    assert record
    for name, digest in shared_files(record.files).items():
        if name == CONFIG:
            continue
        key, own, standing = name, content_name(name, digest), there.digest(name)
        is_taken = standing != digest and (standing is not None or own in there.sizes)
        # A model that was taken over keeps its names while it can, since its code may open the files too.
        if is_taken or (name in record.labels.values() and not record.is_taken_over):
            renamed = _with_file_renamed(fields, name, own)
            key, fields = own if renamed != fields else name, renamed
        if key == name and standing and standing != digest:
            files.copies[content_name(name, standing)] = name  # For a rollback.
        files.add(key, model.folder / name, digest, is_there=there.digest(key) == digest)
    return pbtxt.from_mapping(fields)


def next_entry(there: Published, action: str) -> dict[str, Any]:
    """The fields that every new release gets."""
    return {"number": len(there.history) + 1, "action": action, "time": datetime.now(UTC), "host": platform.node()}


def with_policy(config: pbtxt.Config, versions: tuple[int, ...], there: Published) -> pbtxt.Config:
    """Written in place, the config always names its versions, so that one that is being uploaded is not served."""
    existing = {*versions, *there.stored_versions}
    unpinned = (config, serving(config, None)) if swaps_folders(there.place) else ()
    fitting = (other for other in unpinned if set(chosen_versions(other, existing)) == set(versions))
    return next(fitting, serving(config, versions))


def _config_text(model: StoredModel, config: pbtxt.Config) -> str:
    """The file itself, with its comments, if that says the same."""
    assert model.record
    path = model.folder / CONFIG
    if path.is_file():
        try:
            if pbtxt.parse(text := read_text(path, "a config", MAX_CONFIG_BYTES)) == config:
                return text
        except ParseError as error:
            message = f"Its config has what tritongen cannot write again: {error}."
            raise BadInput("spec-invalid", model.name, message, "Remove that, or upgrade tritongen.") from error
    return render(config, model.record.interface.batching)


def _number(
    own: int, paths: Mapping[str, Path], digests: Mapping[str, str], there: Published, *, above: int
) -> tuple[int, bool]:
    """Its number at the destination, and whether it is there already.

    The versions keep their order, since clients that name none get the highest. A number is never given to other bytes.
    """
    live = there.live.versions if there.live else ()
    preferred = [*([own] if own in live else []), *live, own, *there.stored_versions[::-1]]
    taken = {*there.stored_versions, *(version for release in there.history for version in release.versions)}
    for number in (number for number in dict.fromkeys(preferred) if number > above):
        if there.holds(number, paths, digests):
            return number, True
    return own if own > above and own not in taken else max(own, above, *taken) + 1, False


def _with_file_renamed(fields: Any, old: str, new: str) -> Any:
    """A copy of a config in which the fields that name this file have its new name."""
    if isinstance(fields, list):
        return [_with_file_renamed(item, old, new) for item in fields]
    if not isinstance(fields, dict):
        return fields
    return dict(_renamed_items(fields, old, new))


def _renamed_items(fields: dict[str, Any], old: str, new: str) -> Iterator[tuple[str, Any]]:
    folders = {"label_filename": "", "input_data_file": "warmup/", "data_file": "initial_state/"}
    for key, value in fields.items():
        if key in folders and f"{folders[key]}{value}" == old:
            yield key, new.removeprefix(folders[key])
        elif key == "string_value" and value == f"$$TRITON_MODEL_DIRECTORY/{old}":
            yield key, f"$$TRITON_MODEL_DIRECTORY/{new}"
        else:
            yield key, _with_file_renamed(value, old, new)
