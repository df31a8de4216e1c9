"""How the library says what it is doing. Only the command line puts that on a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger("tritongen")

Update = Callable[[int, int | None], None]
"""Takes the bytes done so far, and their total where it is known."""

Display = Callable[[str], AbstractContextManager[Update]]


@contextmanager
def logged(text: str) -> Iterator[Update]:
    log.info("%s", text)
    yield lambda done, total: None


_display: Display = logged


def step(text: str) -> AbstractContextManager[Update]:
    return _display(text)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    global _display
    previous, _display = _display, display
    try:
        yield
    finally:
        _display = previous
