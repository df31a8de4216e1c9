"""How the library says what it is doing. Only the command line puts that on a terminal."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger("tritongen")

BYTES = "bytes"
SECONDS_BETWEEN_LINES = 5.0

Update = Callable[[int, int | None], None]
"""Takes the amount done so far, and the total where it is known."""

Display = Callable[[str, str], AbstractContextManager[Update]]
"""Takes a step's text, and the unit of its amounts."""


def state(done: int, total: int | None, unit: str, seconds: float) -> str:
    """As in `120 of 600 samples, about 2 min left`."""
    if not total or not 0 < done <= total:
        return f"{done:,} {unit}"
    left = seconds / done * (total - done)
    return f"{done:,} of {total:,} {unit}, about {f'{left / 60:.0f} min' if left >= 90 else f'{left:.0f} s'} left"


@contextmanager
def logged(text: str, unit: str) -> Iterator[Update]:
    started = last_line = time.monotonic()

    def update(done: int, total: int | None) -> None:
        nonlocal last_line
        if (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES and done != total:
            last_line = now
            log.info("%s: %s", text, state(done, total, unit, now - started))

    log.info("%s", text)
    yield update


_display: Display = logged


def step(text: str, unit: str = BYTES) -> AbstractContextManager[Update]:
    return _display(text, unit)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    global _display
    previous, _display = _display, display
    try:
        yield
    finally:
        _display = previous
