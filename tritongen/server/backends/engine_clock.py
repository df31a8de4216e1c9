"""Times the engine on the GPU, for the embedded server.

Triton counts all that a Python-based backend does as computing, the copies to and from the GPU included.
"""

from __future__ import annotations

import mmap
import os
import struct
import tempfile
from typing import Any

from cuda.bindings import driver
from cuda_memory import call  # type: ignore[import-not-found]


class EngineClock:
    """Keeps one instance's total in a file, as nanoseconds. Like Triton, it counts a run once for each request."""

    def __init__(self, folder: str, stream: Any) -> None:
        self._stream, self._total = stream, 0
        self._started, self._ended = (call(driver.cuEventCreate, 0) for _ in range(2))
        # Raises now, and not in a request, if the driver is too old for these bindings.
        self.start()
        self.stop()
        call(driver.cuStreamSynchronize, stream)
        self._nanoseconds()
        os.makedirs(folder, exist_ok=True)
        with os.fdopen(tempfile.mkstemp(dir=folder)[0], "r+b") as file:
            file.truncate(8)
            self._shared = mmap.mmap(file.fileno(), 8)

    def start(self) -> None:
        call(driver.cuEventRecord, self._started, self._stream)

    def stop(self) -> None:
        call(driver.cuEventRecord, self._ended, self._stream)

    def count(self, requests: int) -> None:
        """Add the last run, once the stream is synchronised."""
        self._total += requests * self._nanoseconds()
        struct.pack_into("Q", self._shared, 0, self._total)

    def _nanoseconds(self) -> int:
        return int(1e6 * call(driver.cuEventElapsedTime, self._started, self._ended))
