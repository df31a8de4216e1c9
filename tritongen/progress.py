"""How the library says what it is doing. Only the command line puts that on a terminal."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

log = logging.getLogger("tritongen")

BYTES = "bytes"
SECONDS_BETWEEN_LINES = 4.0
"""A command may be silent for 5 s. This is less, since a busy machine wakes a thread late."""

Update = Callable[[int, int | None], None]
"""Takes the amount done so far, and the total where it is known."""

Display = Callable[[str, str], AbstractContextManager[Update]]
"""Takes a step's text, and the unit of its amounts."""


def state(done: int, total: int | None, unit: str, seconds: float) -> str:
    """Describe how far a step has come, as in `120 of 600 samples, about 2 min left`."""
    if not total or not 0 < done <= total:
        return f"{done:,} {unit}"
    left = seconds / done * (total - done)
    return f"{done:,} of {total:,} {unit}, about {_duration(left)} left"


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


@dataclass(eq=False)
class _Step:
    text: str
    unit: str = BYTES
    done: int = 0
    total: int | None = None
    started: float = field(default_factory=time.monotonic)

    def line(self) -> str:
        seconds = time.monotonic() - self.started
        if self.done:
            return f"{self.text}: {state(self.done, self.total, self.unit, seconds)}"
        return f"{self.text}: {_duration(seconds)} so far"


@contextmanager
def logged(text: str, unit: str) -> Iterator[Update]:
    """Log one line when the step starts. `never_silent` adds how far it has come."""
    log.info("%s", text)
    yield lambda done, total: None


_display: Display = logged
_open_steps: list[_Step] = []


@contextmanager
def step(text: str, unit: str = BYTES) -> Iterator[Update]:
    open_step = _Step(text, unit)
    _open_steps.append(open_step)
    try:
        with _display(text, unit) as show:

            def update(done: int, total: int | None) -> None:
                open_step.done, open_step.total = done, total
                show(done, total)

            yield update
    finally:
        _open_steps.remove(open_step)


@contextmanager
def never_silent() -> Iterator[None]:
    """Log the state of the latest step, or that work goes on, whenever nothing was shown for a while."""
    whole_command = _Step("Working")
    is_over = threading.Event()
    last_shown = time.monotonic()

    def note_line(_: logging.LogRecord) -> bool:
        nonlocal last_shown
        last_shown = time.monotonic()
        return True

    def watch() -> None:
        nonlocal last_shown
        while not is_over.wait(SECONDS_BETWEEN_LINES / 16):
            latest = [whole_command, *_open_steps][-1]
            if latest is not whole_command and _display is not logged:  # A spinner shows it.
                last_shown = time.monotonic()
            elif time.monotonic() - last_shown >= SECONDS_BETWEEN_LINES:
                last_shown = time.monotonic()
                log.info("%s", latest.line())

    watcher = threading.Thread(target=watch, daemon=True)
    log.addFilter(note_line)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        log.removeFilter(note_line)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    global _display
    previous, _display = _display, display
    try:
        yield
    finally:
        _display = previous
