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
        self._driver = Driver(shares[0])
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
        self._driver.close()
        for child in self._children:
            child.kill()
            with suppress(BrokenPipeError):
                child.communicate()

    def advance(self, seconds: float | None) -> Window:
        """Run the load for `seconds`. With None, stop sending and wait for the outstanding replies."""
        for child in self._children:
            _tell(child, seconds)
        window = self._driver.drain() if seconds is None else self._driver.advance(seconds)
        for child in self._children:
            assert child.stdout
            if not child.stdout.peek(1):  # type: ignore[attr-defined]
                raise ConnectionError("a load process ended")
            child_window = pickle.load(child.stdout)
            if isinstance(child_window, OSError):
                raise child_window
            window.latencies += child_window.latencies
            window.replies += child_window.replies
            window.errors += child_window.errors
            window.busy = max(window.busy, child_window.busy)
        return window


def _tell(child: "subprocess.Popen[bytes]", message: object) -> None:
    assert child.stdin
    pickle.dump(message, child.stdin)
    child.stdin.flush()
