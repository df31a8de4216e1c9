"""The Markdown that the generated pages share."""

import re
from collections.abc import Iterable, Sequence

NOTICE = "<!-- Written by docs/generate.py. Change the code, and run it again. -->"


def page(parts: Iterable[str]) -> str:
    """Join the notice and the parts that are not empty."""
    return "\n\n".join([NOTICE, *filter(None, parts)]) + "\n"


def anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [headers, *rows])
    return "\n".join([head, "|" + "---|" * len(headers), *body])
