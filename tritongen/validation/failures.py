"""The file that holds the request which failed a check.

It is an `.npz` with the request's inputs under their own names, so any client can load it. Beside them it holds a note,
the right answer, the wrong one, and the requests that were sent before it or with it.

CI uploads the results folder. So if the user's samples were sent, it gets only the note, as JSON, which refers to the
samples. The `.npz` then goes into the cache, where only its owner can read it.
"""

import hashlib
import io
import shlex
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tritongen.accuracy.answers import comparable
from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.data.samples import Samples
from tritongen.errors import BadInput, Unavailable
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_entry
from tritongen.files.text import require_file
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.base import RecordModel
from tritongen.records.model import Digest, FileRef
from tritongen.records.results import OutputScore
from tritongen.records.sequencing import Mark
from tritongen.repository.references import refer_to_file

_NOTE = "tritongen/failure"
_CACHED_FILE = "request.npz"
_UNREADABLE = (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)
SampleOption = Literal["data", "targets", "expected"]


class SampleFile(RecordModel):
    file: FileRef
    function: str | None = None


class Note(RecordModel):
    """What a saved failure says about itself, beside its tensors."""

    model: str
    version: int | None
    check: str
    score: OutputScore | None
    """None where the server refused the request."""
    companions: int
    at_once: bool
    marks: tuple[Mark, ...] = ()
    samples: dict[SampleOption, SampleFile] = {}
    """The user's files that the request was made from. With `check`, they lead to it again."""
    cache_key: Digest | None = None
    """Where the request is, if this file does not hold it."""


@dataclass(frozen=True)
class Failure:
    feed: Feed
    found: Feed
    expected: Feed
    companions: Sequence[Feed] = ()
    """The requests that came before it, or with `at_once`, together with it."""
    at_once: bool = False
    marks: Sequence[Mark] = ()
    """For sequences, the place of each companion, and then of the request itself."""


def save_failure(loaded: LoadedModel, check: str, score: OutputScore | None, failure: Failure) -> str | None:
    """Save the failure, and return the command that replays it. Return None if it cannot be saved."""
    subject = loaded.subject
    if subject.results is None:
        return None
    known = {"model": subject.name, "version": loaded.evidence.version, "check": check, "score": score}
    sent = {"companions": len(failure.companions), "at_once": failure.at_once, "marks": failure.marks}
    note = Note.model_validate(known | sent | {"samples": _sample_files(subject)})
    content = _archive(note, failure)
    key = hashlib.sha256(content).hexdigest()
    path = _path_in(subject.results, note, key)
    command = None
    if note.samples:
        _cache(key, content)
        path = path.with_suffix(".json")
        content = note.updated(cache_key=key).model_dump_json(indent=2).encode()
    with suppress(OSError):
        _write(path, content)
        server = loaded.endpoint.info
        where = {"embedded": [], "docker": ["--image", server.detail]}.get(server.kind, ["--server", server.detail])
        repository = subject.stored.folder.parent
        command = shlex.join(["tritongen", "validate", str(repository), "--replay", str(path), *where])
    keep_whole(subject, note, failure)
    return command


def keep_whole(subject: ModelUnderTest, note: Note, failure: Failure) -> None:
    """Write the whole file into the folder of `--keep-samples`, if there is one."""
    if subject.samples_folder:
        content = _archive(note, failure)
        _write(_path_in(subject.samples_folder, note, hashlib.sha256(content).hexdigest()), content)


def read_failure(path: Path) -> tuple[Note, Failure | None]:
    """Return a saved note and its failure.

    The failure is None if the file only refers to the request, and this machine's cache does not have it.
    """
    require_file(path, "a saved request")
    try:
        if zipfile.is_zipfile(path):
            return _read_archive(path)
        note = Note.model_validate_json(path.read_bytes())
    except _UNREADABLE as error:
        remedy = "Give a file from the `failures` folder of the results; samples go in --data."
        raise BadInput("replay-invalid", path, "This is not a request that a failed check saved.", remedy) from error
    if note.cache_key:
        with suppress(OSError, *_UNREADABLE):
            return _read_archive(cache_entry("requests", note.cache_key) / _CACHED_FILE)
    return note, None


def _sample_files(subject: ModelUnderTest) -> dict[SampleOption, SampleFile]:
    if subject.data is None:
        return {}
    by_option: dict[SampleOption, Samples | None] = {
        "data": subject.data,
        "targets": Samples(subject.targets) if subject.targets else None,
        "expected": subject.expected,
    }
    return {
        option: SampleFile(file=refer_to_file(samples.file, subject.stored.folder), function=samples.function)
        for option, samples in by_option.items()
        if samples
    }


def _archive(note: Note, failure: Failure) -> bytes:
    parts = {"": failure.feed, "found/": failure.found, "expected/": failure.expected}
    parts |= {f"companion {index}/": feed for index, feed in enumerate(failure.companions)}
    arrays = {prefix + name: array for prefix, feed in parts.items() for name, array in feed.items()}
    return npz_bytes(arrays | {_NOTE: np.array(note.model_dump_json())})


def npz_bytes(arrays: Feed) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez would take an input named `file` for its own argument.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array))
    return content.getvalue()


def _path_in(folder: Path, note: Note, key: str) -> Path:
    return folder / "failures" / f"{note.model}-{key[:8]}.npz"


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, content)


def _cache(key: str, content: bytes) -> None:
    with suppress(OSError, Unavailable):  # A replay then goes by the samples.
        folder = cache_entry("requests", key)
        folder.mkdir(0o700, exist_ok=True)
        write_file(folder / _CACHED_FILE, content)


def _read_archive(path: Path) -> tuple[Note, Failure]:
    with np.load(path, allow_pickle=False) as stored:
        arrays = {name: _restored(array) for name, array in stored.items()}
    note = Note.model_validate_json(arrays.pop(_NOTE).item())

    def taken(prefix: str) -> Feed:
        return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}

    found, expected = taken("found/"), taken("expected/")
    companions = [taken(f"companion {index}/") for index in range(note.companions)]
    return note, Failure(arrays, found, expected, companions, note.at_once, note.marks)


def _storable(array: Array) -> Array:
    """Return the array in a type that NumPy stores without pickle, which rules out objects and bfloat16."""
    if array.dtype == object:
        return comparable(array).astype(bytes)
    return array.astype(np.float32) if array.dtype == numpy_type("BF16") else array


def _restored(array: Array) -> Array:
    return array.astype(object) if array.dtype.kind == "S" else array
