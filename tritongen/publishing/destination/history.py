"""A model's releases as the destination stores them: each with all that is needed to serve it again."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import SerializeAsAny

from tritongen import pbtxt
from tritongen.records.base import Record
from tritongen.records.model import MODEL_RECORD, Digest, InsidePath, ModelRecord
from tritongen.records.releases import Release
from tritongen.records.results import Measurement
from tritongen.repository.config import render


class StoredRelease(Release):
    config: str
    files: dict[InsidePath, Digest]
    """The digests of its files, as far as they are known, without the config and the records."""
    record: SerializeAsAny[ModelRecord]
    """The build record of its highest version."""
    previous: int | None = None
    """The release that a rollback returns to."""
    steps: dict[str, int] = {}
    """For an ensemble, the release of each step that it went live with."""
    following: tuple[int, ...] = ()
    """The steps that ask for a model's default version. Its config pins them, so that they change with it."""
    flat_config: str | None = None
    """For an ensemble that holds others, the config that is served, in which their steps stand in their place."""
    measurements: tuple[Measurement, ...] = ()
    measured_on: str = ""
    answers: InsidePath | None = None
    """The file with its answers to a few generated requests, by which `--verify` checks a server."""

    @property
    def parsed(self) -> pbtxt.Config:
        return pbtxt.parse(self.config)

    @property
    def as_served(self) -> pbtxt.Config:
        return pbtxt.parse(self.flat_config or self.config)

    @property
    def contents(self) -> list[dict[str, str]]:
        """The digests of its shared files, and then those of each version's, whatever the versions' numbers."""
        return [shared_files(self.files), *(files_of_version(self.files, version) for version in sorted(self.versions))]

    @property
    def is_scored(self) -> bool:
        return any(proof.scores for proof in self.evidence)

    def with_config(self, config: pbtxt.Config) -> "StoredRelease":
        is_same = config == self.parsed
        return self if is_same else self.updated(config=render(config, self.record.interface.batching))


class History(Record):
    kind: Literal["releases"] = "releases"
    releases: tuple[StoredRelease, ...]


def version_in(key: str) -> int | None:
    """Return the version whose folder holds the file, or None for a shared file."""
    match = re.match(r"(0|[1-9][0-9]{0,17})/", key)
    return int(match[1]) if match else None


def files_of_version(files: Mapping[str, str], version: int) -> dict[str, str]:
    """Return the files of one version, keyed by their paths inside its folder."""
    return {key.partition("/")[2]: value for key, value in files.items() if version_in(key) == version}


def shared_files(files: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in files.items() if version_in(key) is None}


def is_served_file(name: str) -> bool:
    """Return whether a file in a version's folder is part of the model. Build logs and records are not."""
    return not re.fullmatch(r"model\.sm\d+\.log", name) and name != MODEL_RECORD and "__pycache__" not in name


def serving(config: pbtxt.Config, versions: Collection[int] | None) -> pbtxt.Config:
    """Return a copy of the config that serves exactly these versions. With None, Triton serves the highest."""
    copy = type(config)()
    copy.CopyFrom(config)
    copy.ClearField("version_policy")
    if versions is not None:
        copy.version_policy.specific.versions[:] = sorted(versions)
    return copy
