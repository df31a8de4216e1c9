"""What an existing model's folder holds. It is only read, and no model is run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.records.model import MODEL_RECORD, ModelRecord
from tritongen.repository.listing import StoredModel
from tritongen.repository.shipping import Shipment, stays_behind
from tritongen.repository.store import CONFIG, read_config, read_records
from tritongen.repository.versions import version_of


@dataclass
class Survey:
    folder: Path
    config: pbtxt.Config
    records: dict[int, ModelRecord] = field(default_factory=dict)
    """Each version's record, if tritongen wrote the folder."""
    files: dict[str, Path | bytes] = field(default_factory=dict)
    """The files by path, with links followed. An empty folder has a `.keep`, as object stores need."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What cannot be carried, with the reason."""
    shipment: Shipment = field(default_factory=lambda: Shipment({}))
    """Tells what was kept out of `files` because it may be secret."""

    @classmethod
    def of(cls, folder: Path) -> "Survey":
        if not folder.is_dir():
            remedy = "Correct `folder`, or write the spec again with `tritongen init`."
            raise BadInput("model-missing", folder, "There is no such model folder.", remedy)
        survey = cls(folder, read_config(folder / CONFIG), read_records(folder))
        survey._walk(folder, "", ())
        survey.shipment = Shipment.of(survey.files)
        survey.files = survey.shipment.files
        return survey

    @property
    def versions(self) -> list[int]:
        numbers = {_version_of(name) for name in self.files}
        return sorted(version for version in numbers if version is not None)

    def files_of(self, version: int | None) -> dict[str, Path | bytes]:
        """Return one version's files or, for None, the files that all versions share."""
        return {name: content for name, content in self.files.items() if _version_of(name) == version}

    def at(self, version: int) -> StoredModel:
        return StoredModel(self.folder, self.records.get(version), self.config, version)

    def findings(self, name: str) -> Iterator[Finding]:
        for path, reason in self.left_out.items():
            message = f"{path} is not carried, because {reason}."
            yield Finding("file-left-out", "warning", name, message, "If the model needs it, put a plain file there.")
        yield from self.shipment.findings(name)

    def _walk(self, folder: Path, prefix: str, within: tuple[Path, ...]) -> None:
        real = folder.resolve()
        if any(outer.is_relative_to(real) for outer in within):
            self.left_out[prefix[:-1]] = "it is a link to a folder that holds it"
            return
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise BadInput("file-unreadable", folder, f"It cannot be read: {error.strerror}.", _PERMIT) from error
        count = len(self.files)
        for path in paths:
            name = prefix + path.name
            if name in (MODEL_RECORD, f"{_version_of(name)}/{MODEL_RECORD}"):  # It is written anew.
                continue
            if not _is_text(name):
                self.left_out[name] = "its name is not UTF-8"
            elif stays_behind(path.name):
                self.files[name] = path  # For the shipment to decide on.
            elif path.is_dir():
                self._walk(path, f"{name}/", (*within, real))
            elif not path.is_file():
                self.left_out[name] = "it is a broken link" if path.is_symlink() else "it is not a regular file"
            elif not os.access(path, os.R_OK):
                raise BadInput("file-unreadable", path, "It cannot be read.", _PERMIT)
            else:
                self.files[name] = path
        if prefix and len(self.files) == count:
            self.files[f"{prefix}.keep"] = b""


_PERMIT = "Check its permissions."


def _version_of(name: str) -> int | None:
    """Return the version that a file belongs to, given its path inside the model's folder."""
    first, slash, _ = name.partition("/")
    version = version_of(first)
    return version if slash and str(version) == first else None


def _is_text(name: str) -> bool:
    with suppress(UnicodeError):
        return bool(name.encode())
    return False
