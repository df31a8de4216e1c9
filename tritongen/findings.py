"""One thing worth telling the user, in the same form for every command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """An error, a warning or a note. `code` is stable, so programs can match on it; `message` is not.

    Each code is listed in `finding_codes.py`, or in `linting/rules.py` if it is a lint rule.
    """

    code: str
    severity: Severity
    subject: str
    message: str
    remedy: str = ""
    file: str | None = None
    line: int | None = None
    column: int | None = None
    fix: str | None = None
    """The line as it should be."""

    def __post_init__(self) -> None:
        """Escape bytes that are not UTF-8, from a file or its name, since JSON cannot hold them."""
        for key, value in vars(self).items():
            if isinstance(value, str) and not value.isascii():
                object.__setattr__(self, key, value.encode(errors="backslashreplace").decode())


def listed(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
