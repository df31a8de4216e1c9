"""The reference's answers, stored by the digest of their inputs.

Answers can give the samples away, so the results folder has none. The cache holds them so that they are computed once.
The folder of `--keep-samples` holds them because CPUs differ in their last bits: hosts that share it, or a copy,
compare with the very same numbers. The answers that one run adds go into one
ZIP file, which holds an `.npz` file for each batch.
"""

import hashlib
import io
import threading
import uuid
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import numpy as np

from tritongen.data.arrays import Feed, to_bytes
from tritongen.files.cache import cache_entry
from tritongen.graph.reference import Reference

MAX_BYTES = 256 << 20
"""Written in one run. Beyond that, answers are computed each time."""
_UNREADABLE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


class StoredAnswers:
    """Calls `answer` once for each request, and stores the result in a folder. It is thread-safe."""

    def __init__(self, answer: Callable[[Feed], Feed], folder: Path | None) -> None:
        self._answer = answer
        self._folder = folder
        self._written = 0
        self._stack = ExitStack()
        self._stored: dict[str, zipfile.ZipFile] = {}
        self._new: zipfile.ZipFile | None = None
        self._lock = threading.Lock()
        self.keeps_answers = folder is not None
        """False once an answer was not stored, for its type or for the limit of bytes."""

    def __enter__(self) -> Self:
        for path in sorted(self._folder.glob("*.zip")) if self._folder else ():
            with suppress(*_UNREADABLE):
                archive = self._stack.enter_context(zipfile.ZipFile(path))
                self._stored = dict.fromkeys(archive.namelist(), archive) | self._stored
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._folder = None  # A thread that still computes stores nothing.
        self._stack.close()
        if self._new:
            partial = Path(str(self._new.filename))
            with suppress(OSError):
                self._new.close()
                partial.rename(partial.with_name(f"answers-{partial.stem[1:]}.zip"))
            partial.unlink(missing_ok=True)

    def run(self, feed: Feed) -> Feed:
        if self._folder is None:
            return self._answer(feed)
        name = f"{feed_digest(feed).hex()[:32]}.npz"
        with self._lock:
            outputs = self._load(name)
        if outputs is None:
            outputs = self._answer(feed)
            with self._lock:
                if self._written < MAX_BYTES and all(array.dtype.kind in "fiub" for array in outputs.values()):
                    self._store(name, outputs)
                else:
                    self.keeps_answers = False
        return outputs

    def _load(self, name: str) -> Feed | None:
        """Return a stored answer, from a ZIP file or from a loose file, as earlier versions of tritongen wrote."""
        if self._folder is None:
            return None
        with suppress(*_UNREADABLE):
            archive = self._stored.get(name)
            content = archive.read(name) if archive else (self._folder / name).read_bytes()
            with np.load(io.BytesIO(content), allow_pickle=False) as stored:
                names, *arrays = stored.values()
                return dict(zip(names.tolist(), arrays, strict=True))
        return None

    def _store(self, name: str, outputs: Feed) -> None:
        if self._folder is None or (self._new and name in self._new.NameToInfo):
            return
        content = io.BytesIO()
        np.savez(content, np.array(list(outputs)), *outputs.values())
        self._written += content.tell()
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._new = self._new or zipfile.ZipFile(self._folder / f".{uuid.uuid4().hex}.partial", "w")
            self._new.writestr(name, content.getvalue())
            self._stored[name] = self._new


def cached_answers(reference: Reference) -> StoredAnswers:
    """Return the store that conversion, validation, `auto` and `upgrade` share. Only its owner can read it."""
    folder = cache_entry("answers", reference.digest)
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
    return StoredAnswers(reference.run, folder)


class FrozenReference(StoredAnswers):
    """Stored answers that also keep digests of all requests and answers, which a validation records."""

    def __init__(self, answer: Callable[[Feed], Feed], folder: Path | None) -> None:
        super().__init__(answer, folder)
        self.inputs = hashlib.sha256()
        self.outputs = hashlib.sha256()

    def run(self, feed: Feed, given: Feed | None = None) -> Feed:
        """Return the answer, and add it to the digests. `given` is the answer, if the user supplied one."""
        outputs = given or super().run(feed)
        self.inputs.update(feed_digest(feed))
        _update(self.outputs, outputs)
        return outputs


def feed_digest(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    _update(digest, feed)
    return digest.digest()


def _update(digest: "hashlib._Hash", arrays: Feed) -> None:
    for name, array in arrays.items():
        digest.update(repr((name, array.shape)).encode())
        digest.update(to_bytes(array))
