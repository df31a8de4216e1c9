"""The index of a recording: what each model was, and which file holds its requests and answers."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from tritongen.records.base import Precision, Record, RecordModel
from tritongen.records.model import Digest, FolderName
from tritongen.records.results import ServedModel, ServerInfo
from tritongen.version import __version__

RECORDING_INDEX = "recording.json"


class RecordedModel(RecordModel):
    name: FolderName
    version: int
    file: FolderName
    digest: Digest
    """The file's SHA-256."""
    interface: ServedModel
    arithmetic: Precision | Literal["tf32"]
    """The coarsest precision that the answers passed through."""
    requests: int
    sample_origin: Literal["real", "generated"]
    takes_sequences: bool = False
    differs_from_itself: bool = False
    """Whether a request that was sent twice got two different answers."""
    has_failed: bool = False
    """Whether the model failed its validation when it was recorded."""


class Recording(Record):
    kind: Literal["recording"] = "recording"
    tritongen: str = __version__
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    server: ServerInfo | None = None
    is_traced: bool = False
    """Whether it was read from Triton's traces, which give the shapes that the model sees, and floats with six digits.
    """
    models: tuple[RecordedModel, ...]
