"""The history of a model at a destination, and how a candidate compares with what is live there."""

from datetime import datetime
from typing import Literal

from pydantic import model_validator

from tritongen.records import older
from tritongen.records.base import RecordModel, Status


class Proof(RecordModel):
    """One validation that a release rests on."""

    model: str | None = None
    version: int | None = None
    """The version's number in the repository that it was published from."""
    is_default: bool = True
    """Whether it validated the version that clients get when they name none."""
    status: Status
    device: str | None = None
    server: str | None = None
    time: datetime
    host: str
    model_digest: str | None = None
    samples_digest: str | None = None
    sample_origin: Literal["real", "generated"] | None = None
    samples: int = 0
    scores: dict[str, float] = {}
    """The task metrics, on those samples."""


class Release(RecordModel):
    """One change to what a model serves."""

    number: int
    action: Literal["publish", "rollback", "found"]
    """`found` is a state that left no entry of its own: an earlier tritongen published it, or someone edited it."""
    time: datetime
    host: str = ""
    versions: tuple[int, ...]
    step_versions: dict[str, int] = {}
    """For an ensemble, the highest version of each step."""
    evidence: tuple[Proof, ...] = ()
    overrides: tuple[str, ...] = ()
    """The objections that an option overrode."""


class LiveModel(RecordModel):
    model: str
    versions: tuple[int, ...]
    """The versions that its config has Triton serve."""
    stored_versions: tuple[int, ...]
    since: datetime | None = None
    evidence: tuple[Proof, ...] = ()
    history: tuple[Release, ...] = ()
    """The releases, the newest first. Empty for a model that tritongen did not publish."""


class LiveDifference(RecordModel):
    """One respect in which a candidate was compared with the live model."""

    aspect: Literal["interface", "accuracy", "decisions", "speed"]
    status: Status
    detail: str
    is_advisory: bool = False
    """True for a speed that nobody set a limit for. If it stays inconclusive, it is only shown."""

    _from_older = model_validator(mode="before")(older.live_difference)


class ClassLoss(RecordModel):
    name: str
    live: float
    candidate: float
    """`live` and `candidate` are the recalls of the class."""
    samples: int


class LiveComparison(RecordModel):
    model: str
    live_version: int
    version: int | None = None
    """The candidate's version in its repository. It is set if several are published."""
    differences: tuple[LiveDifference, ...]
    classes: tuple[ClassLoss, ...] = ()
    """The classes, with those that lost most first."""
