"""The reference's answers, stored by the digest of their inputs.

CPUs differ in their last bits. Hosts that share the results folder, or a copy, compare with the very same numbers.
"""

import hashlib
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Feed, to_bytes
from tritongen.files.atomic import write_file

MAX_BYTES = 256 << 20
"""Written in one run. Beyond that, answers are computed each time."""


class FrozenReference:
    def __init__(self, answer: Callable[[Feed], Feed], folder: Path | None) -> None:
        self._answer, self._folder, self._written = answer, folder, 0
        self._outputs = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Of all answers given so far."""
        return self._outputs.hexdigest()

    def run(self, feed: Feed) -> Feed:
        key = hashlib.sha256()
        _update(key, feed)
        path = self._folder / f"{key.hexdigest()[:32]}.npz" if self._folder else None
        outputs = _load(path) if path and path.exists() else None
        if outputs is None:
            outputs = self._answer(feed)
            if path and self._written < MAX_BYTES and all(array.dtype.kind in "fiub" for array in outputs.values()):
                content = io.BytesIO()
                np.savez(content, np.array(list(outputs)), *outputs.values())
                self._written += content.tell()
                with suppress(OSError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_file(path, content.getvalue())
        _update(self._outputs, outputs)
        return outputs


def _load(path: Path) -> Feed | None:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path, allow_pickle=False) as stored:
        names, *arrays = stored.values()
        return dict(zip(names.tolist(), arrays, strict=True))
    return None


def _update(digest: "hashlib._Hash", arrays: Feed) -> None:
    for name, array in arrays.items():
        digest.update(repr((name, array.shape)).encode() + to_bytes(array))
