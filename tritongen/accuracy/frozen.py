"""The reference's answers, stored by the digest of their inputs.

CPUs differ in their last bits. Hosts that share the results folder, or a copy, compare with the very same numbers.
The answers that one run adds go into one ZIP file, which holds an `.npz` file for each batch.
"""

import hashlib
import io
import uuid
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import numpy as np

from tritongen.data.arrays import Feed, to_bytes

MAX_BYTES = 256 << 20
"""Written in one run. Beyond that, answers are computed each time."""
_UNREADABLE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


class FrozenReference:
    def __init__(self, answer: Callable[[Feed], Feed], folder: Path | None) -> None:
        self._answer, self._folder, self._written = answer, folder, 0
        self._inputs, self._outputs = hashlib.sha256(), hashlib.sha256()
        self._stack, self._stored = ExitStack(), dict[str, zipfile.ZipFile]()
        self._new: zipfile.ZipFile | None = None

    def __enter__(self) -> Self:
        for path in sorted(self._folder.glob("*.zip")) if self._folder else ():
            with suppress(*_UNREADABLE):
                archive = self._stack.enter_context(zipfile.ZipFile(path))
                self._stored = dict.fromkeys(archive.namelist(), archive) | self._stored
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if self._new:
            partial = Path(str(self._new.filename))
            with suppress(OSError):
                self._new.close()
                partial.rename(partial.with_name(f"answers-{self.inputs_digest[:16]}-{partial.stem[1:]}.zip"))
            partial.unlink(missing_ok=True)

    @property
    def digest(self) -> str:
        """Of all answers given so far."""
        return self._outputs.hexdigest()

    @property
    def inputs_digest(self) -> str:
        return self._inputs.hexdigest()

    def run(self, feed: Feed, given: Feed | None = None) -> Feed:
        """`given` is the answer, where the user supplied it."""
        key = hashlib.sha256()
        _update(key, feed)
        self._inputs.update(key.digest())
        name = f"{key.hexdigest()[:32]}.npz"
        outputs = given or self._load(name)
        if outputs is None:
            outputs = self._answer(feed)
            if self._written < MAX_BYTES and all(array.dtype.kind in "fiub" for array in outputs.values()):
                self._store(name, outputs)
        _update(self._outputs, outputs)
        return outputs

    def _load(self, name: str) -> Feed | None:
        """Earlier releases wrote each batch's file straight into the folder."""
        if self._folder is None:
            return None
        with suppress(*_UNREADABLE):
            content = self._stored[name].read(name) if name in self._stored else (self._folder / name).read_bytes()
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
            self._new = self._new or zipfile.ZipFile(self._folder / f".{uuid.uuid4().hex[:8]}.partial", "w")
            self._new.writestr(name, content.getvalue())


def _update(digest: "hashlib._Hash", arrays: Feed) -> None:
    for name, array in arrays.items():
        digest.update(repr((name, array.shape)).encode() + to_bytes(array))
