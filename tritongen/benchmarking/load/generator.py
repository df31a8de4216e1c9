"""A load shared between this process and any number of others."""

import dataclasses
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Self

from tritongen.benchmarking.load.driver import Driver, Load, Window

_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {Driver.__module__} import serve_parent; serve_parent()"


class Generator:
    def __init__(self, load: Load, processes: int = 1) -> None:
        self.processes = processes = min(processes, load.concurrency or processes)
        shares = [
            dataclasses.replace(
                load, concurrency=(load.concurrency + n) // processes, rate=load.rate / processes, phase=n / processes
            )
            for n in range(processes)
        ]
        self._own = Driver(shares[0])
        # A child exits when its stdin closes, so it cannot outlive this process.
        self._children = [
            subprocess.Popen(
                [sys.executable, "-c", _CHILD, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,
            )
            for _ in shares[1:]
        ]
        for child, share in zip(self._children, shares[1:], strict=True):
            _tell(child, share)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._own.close()
        for child in self._children:
            child.kill()
            with suppress(BrokenPipeError):
                child.communicate()

    def advance(self, seconds: float | None) -> Window:
        """With None for `seconds`, it stops sending and waits for the outstanding replies."""
        for child in self._children:
            _tell(child, seconds)
        window = self._own.drain() if seconds is None else self._own.advance(seconds)
        for child in self._children:
            assert child.stdout
            other = pickle.load(child.stdout) if child.stdout.peek(1) else ConnectionError("a load process ended")  # type: ignore[attr-defined]
            if isinstance(other, OSError):
                raise other
            window.latencies += other.latencies
            window.replies += other.replies
            window.errors, window.busy = window.errors + other.errors, max(window.busy, other.busy)
        return window


def _tell(child: "subprocess.Popen[bytes]", message: object) -> None:
    assert child.stdin
    pickle.dump(message, child.stdin)
    child.stdin.flush()
