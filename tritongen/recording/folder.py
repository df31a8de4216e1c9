"""A recording's folder: writing one whole, and opening one with every file verified."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.recording.exchanges import Conversation, read_conversations, write_conversation
from tritongen.records.recording import RECORDING_INDEX, RecordedModel, Recording
from tritongen.records.results import ServerInfo

UNKNOWN_DIGEST = "0" * 64
"""The placeholder in a model's entry until its file is complete."""


@dataclass(frozen=True)
class OpenRecording:
    folder: Path
    index: Recording

    def versions_of(self, name: str) -> dict[int, RecordedModel]:
        return {model.version: model for model in self.index.models if model.name == name}

    def conversations(self, model: RecordedModel) -> Iterator[Conversation]:
        return read_conversations(self.folder / model.file)


def open_recording(folder: Path) -> OpenRecording:
    if not (folder / RECORDING_INDEX).is_file():
        message = f"It has no {RECORDING_INDEX}, so it is not a recording, or only a part of one."
        remedy = "Give the folder that `validate --record` wrote, or Triton's trace files."
        raise BadInput("recording-invalid", folder, message if folder.exists() else "There is no such folder.", remedy)
    index = Recording.load(folder / RECORDING_INDEX)
    for model in index.models:
        path = folder / model.file
        if not path.is_file() or file_digest(path) != model.digest:
            state = "was cut short or changed" if path.exists() else "is missing"
            message = f"The file with the answers of {model.name} {state}."
            raise BadInput("recording-invalid", path, message, "Copy the recording again, or record again.")
    return OpenRecording(folder, index)


@dataclass
class RecordingWriter:
    folder: Path
    server: ServerInfo | None = None
    is_traced: bool = False
    models: dict[tuple[str, int], RecordedModel] = field(default_factory=dict)
    """The recorded models, by name and version."""

    def add(self, model: RecordedModel, conversation: Conversation) -> None:
        """Append to the model's file. The first call for a model describes it."""
        key = model.name, model.version
        model = self.models.get(key) or model.updated(file=f"{len(self.models) + 1}.pb")
        with open(self.folder / model.file, "ab", opener=_private) as file:
            write_conversation(file, conversation)
        differs = model.differs_from_itself or any(exchange.differs_from_itself for exchange in conversation)
        self.models[key] = model.updated(requests=model.requests + len(conversation), differs_from_itself=differs)

    def amend(self, name: str, version: int, **fields: object) -> None:
        if (name, version) in self.models:
            self.models[name, version] = self.models[name, version].updated(**fields)

    def close(self) -> OpenRecording:
        models = [model.updated(digest=file_digest(self.folder / model.file)) for model in self.models.values()]
        index = Recording(server=self.server, is_traced=self.is_traced, models=tuple(models))
        with open(self.folder / RECORDING_INDEX, "w", encoding="utf-8", opener=_private) as file:
            file.write(index.to_json())
        return OpenRecording(self.folder, index)


def check_unused(folder: Path, *repositories: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        message = "This exists already, and the server that a recording came from may be gone."
        raise BadInput("output-exists", folder, message, "Choose a new folder, or delete this one.")
    if any(folder.resolve().is_relative_to(repository.resolve()) for repository in repositories):
        message = "This is inside the repository, where Triton would take it for a model."
        raise BadInput("output-invalid", folder, message, "Choose a folder outside it.")


@contextmanager
def new_recording(folder: Path, repository: Path) -> Iterator[RecordingWriter]:
    """Write a recording into a folder that only its owner can read.

    The folder appears when the block ends without an error, unless no model answered.
    """
    check_unused(folder, repository)
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(prefix=f".{target.name[:100]}.", dir=target.parent))
    try:
        writer = RecordingWriter(staged)
        yield writer
        if writer.models:
            writer.close()
            staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
