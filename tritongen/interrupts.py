"""Ctrl-C for native code. Python acts on a signal only once such a call returns, which can take minutes."""

import os
import signal
import threading
from collections.abc import Callable

_stops: list[Callable[[], None]] | None = None


def watch() -> None:
    """Call the registered functions at the first signal. Only a program that ends on any signal may use this.

    A library must leave signals alone.
    """
    global _stops
    _stops = stops = list[Callable[[], None]]()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def wait() -> None:
        os.read(reader, 1)
        for stop in stops:
            stop()

    threading.Thread(target=wait, daemon=True).start()


def also(stop: Callable[[], None]) -> None:
    """Have `stop` called at the first signal, if signals are watched."""
    if _stops is not None:
        _stops.append(stop)
