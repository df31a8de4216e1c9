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
    """Return the served versions, lowest first. A version without a record cannot be verified, and is left out."""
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


def plan_candidate(model: StoredModel, published: Published, planned: Mapping[str, Candidate]) -> Candidate:
    """Plan a model's next release. For an ensemble, `planned` holds the candidates of its steps."""
    assert model.record
    versions = versions_to_publish(model)
    files = _Files()
    numbers = _place_versions(versions, published, files)
    config = _place_shared_files(model, published, files)
    served = tuple(
        sorted({version for key in files.digests if (version := version_in(key)) is not None} | {*numbers.values()})
    )
    for step in config.ensemble_scheduling.step:
        if step.model_name in planned:
            step.model_version = planned[step.model_name].numbers.get(step.model_version, step.model_version)
    release = StoredRelease(
        **next_entry(published, "publish"),
        versions=served,
        config=_config_text(model, with_policy(config, served, published)),
        files=files.digests,
        record=versions[-1].record or model.record,
        previous=published.live.number if published.live else None,
        following=tuple(index for index, step in enumerate(config.ensemble_scheduling.step) if step.model_version < 0),
    )
    # Each version keeps its own record, so that `validate` finds its source when it is no longer the highest.
    for new in versions:
        if numbers[new.version] not in published.stored_versions:
            alone = release.updated(record=new.record or release.record, versions=(numbers[new.version],))
            record = record_at_destination(alone, release.config)
            files.uploads[f"{record.version}/{MODEL_RECORD}"] = record.to_json().encode()
    return Candidate(Change(published, release, files.uploads, files.copies), numbers, files.sources)


def _place_versions(versions: Sequence[StoredModel], published: Published, files: _Files) -> dict[int, int]:
    """Add each version's files to `files`, and return the number that each version gets at the destination."""
    numbers: dict[int, int] = {}
    for version in versions:
        assert version.record
        digests = files_of_version(version.record.files, version.version)
        paths = {name: version.version_folder / name for name in digests if is_served_file(name)}
        number, is_there = _number(version.version, paths, digests, published, above=max(numbers.values(), default=0))
        numbers[version.version] = number
        # Above a changed version it needs a new number to stay the default, and clients may name the one that it has.
        live = published.live.versions if published.live and len(versions) > 1 else ()
        for placed_number in {
            number,
            *(placed_number for placed_number in live if published.holds(placed_number, paths, digests)),
        }:
            for name, path in paths.items():
                files.add(f"{placed_number}/{name}", path, digests[name], is_there=is_there or placed_number != number)
    return numbers


def _place_shared_files(model: StoredModel, published: Published, files: _Files) -> pbtxt.Config:
    """Add the files that versions share, and return the config that names them.

    A file that is named by its digest cannot change what the live config reads.
    """
    record = model.record
    fields = pbtxt.to_mapping(model.config)
    assert record
    for name, digest in shared_files(record.files).items():
        if name == CONFIG:
            continue
        key = name
        hashed_name = content_name(name, digest)
        existing_digest = published.digest(name)
        is_taken = existing_digest != digest and (existing_digest is not None or hashed_name in published.sizes)
        # A model that was taken over keeps its names while it can, since its code may open the files too.
        if is_taken or (name in record.labels.values() and not record.is_taken_over):
            renamed = _with_file_renamed(fields, name, hashed_name)
            if renamed != fields:
                key = hashed_name
            fields = renamed
        if key == name and existing_digest and existing_digest != digest:
            files.copies[content_name(name, existing_digest)] = name  # For a rollback.
        files.add(key, model.folder / name, digest, is_there=published.digest(key) == digest)
    return pbtxt.from_mapping(fields)


def next_entry(published: Published, action: str) -> dict[str, Any]:
    """Return the fields that every new release gets."""
    return {"number": len(published.history) + 1, "action": action, "time": datetime.now(UTC), "host": platform.node()}


def with_policy(config: pbtxt.Config, versions: tuple[int, ...], published: Published) -> pbtxt.Config:
    """Return the config with a version policy that serves exactly `versions`.

    Where files are written in place, the policy always names the versions, so that one that is being uploaded is not
    served.
    """
    existing = {*versions, *published.stored_versions}
    unpinned = (config, serving(config, None)) if swaps_folders(published.place) else ()
    fitting = (other for other in unpinned if set(chosen_versions(other, existing)) == set(versions))
    return next(fitting, serving(config, versions))


def _config_text(model: StoredModel, config: pbtxt.Config) -> str:
    """Return the config as text: the model's own file, with its comments, if that says the same."""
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
    built_as: int, paths: Mapping[str, Path], digests: Mapping[str, str], published: Published, *, above: int
) -> tuple[int, bool]:
    """Return a version's number at the destination, and whether its files are there already.

    The versions keep their order, since clients that name none get the highest. A number is never given to other bytes.
    """
    live = published.live.versions if published.live else ()
    preferred = [*([built_as] if built_as in live else []), *live, built_as, *published.stored_versions[::-1]]
    taken = {*published.stored_versions, *(version for release in published.history for version in release.versions)}
    for number in dict.fromkeys(preferred):
        if number > above and published.holds(number, paths, digests):
            return number, True
    if built_as > above and built_as not in taken:
        return built_as, False
    return max(built_as, above, *taken) + 1, False


def _with_file_renamed(fields: Any, old: str, new: str) -> Any:
    """Return a copy of a config in which the fields that name this file have its new name."""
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
