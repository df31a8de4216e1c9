"""What is to be done to one model's folder at the destination."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tritongen import pbtxt
from tritongen.publishing.destination.history import History, StoredRelease, serving, shared_files, version_in
from tritongen.publishing.destination.reading import Published
from tritongen.records.model import HISTORY, MODEL_RECORD, ModelRecord
from tritongen.repository.config import model_config, render
from tritongen.repository.store import CONFIG
from tritongen.repository.versions import chosen_versions

_REWRITTEN = ("output", "model_warmup", "ensemble_scheduling", "sequence_batching", "parameters", "version_policy")
"""The fields in which a config at the destination can differ from the one that was built."""


@dataclass(frozen=True)
class Change:
    model: Published
    release: StoredRelease
    """What it serves afterwards. If that is the live release, only what an interruption left undone is written."""
    uploads: Mapping[str, Path | bytes] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)
    """Files to copy within the folder, from the value to the key, in this order and before the uploads."""
    removals: Sequence[str] = ()

    @property
    def is_new(self) -> bool:
        return self.release is not self.model.live

    @property
    def is_needed(self) -> bool:
        """Whether anything has to be written.

        Old versions that are still served beside the release's own are no reason to write.
        """
        config, release = self.model.config, self.release
        is_served = set(release.versions) <= set(self.model.served)
        is_live = is_served and config is not None and serving(config, None) == serving(release.as_served, None)
        is_inherited = not self.is_new and config is None and CONFIG not in self.model.sizes and bool(self.model.served)
        return bool(self.is_new or self.uploads or self.removals or not (is_live or is_inherited))

    @property
    def history(self) -> dict[str, bytes]:
        releases = (*self.model.history, self.release) if self.is_new else tuple(self.model.history)
        return {HISTORY: History(releases=releases).to_json().encode()}

    def switch(self, config: pbtxt.Config) -> dict[str, bytes]:
        """Return the config, which decides what is served, and the record that goes with it."""
        release = self.release
        text = release.config if config == release.parsed else render(config, release.record.interface.batching)
        return {CONFIG: text.encode(), MODEL_RECORD: record_at_destination(release, text).to_json().encode()}


class Switch(NamedTuple):
    change: Change
    config: pbtxt.Config
    """What Triton reads afterwards."""

    @property
    def is_needed(self) -> bool:
        model = self.change.model
        return self.change.is_needed or set(chosen_versions(self.config, model.versions_in_reach)) != set(model.served)


def record_at_destination(release: StoredRelease, config_text: str) -> ModelRecord:
    """Return the record that makes the destination a repository like any other, to validate or publish further."""
    config = pbtxt.parse(config_text)
    version = max(release.versions)
    fields, built = pbtxt.to_mapping(config), pbtxt.to_mapping(model_config(release.record))
    passed = {key: value for key, value in release.record.config.items() if key != "version_policy"}
    passed |= {key: fields[key] for key in _REWRITTEN if key in fields and fields[key] != built.get(key)}
    if "version_policy" in fields:
        passed["version_policy"] = fields["version_policy"]
    files = {key: digest for key, digest in release.files.items() if version_in(key) in (None, version)}
    files[CONFIG] = hashlib.sha256(config_text.encode()).hexdigest()
    labels = {entry.name: entry.label_filename for entry in config.output if entry.label_filename in files}
    several = release.versions if len(release.versions) > 1 else ()
    return release.record.updated(
        version=version, versions=several, config=passed, labels=labels, files=dict(sorted(files.items()))
    )


def shared_file_names(release: StoredRelease) -> set[str]:
    """Return every name that the release's shared files may have at the destination."""
    return {name for key, digest in shared_files(release.files).items() for name in (key, content_name(key, digest))}


def content_name(key: str, digest: str) -> str:
    """Return a shared file's name with its digest in it, so that no other content can have that name."""
    path = Path(key)
    if f".{digest[:12]}" in path.name:
        return key
    return path.with_name(f"{path.stem}.{digest[:12]}{path.suffix}").as_posix()
