"""The Jinja templates: inside the package when installed from a wheel, beside it in a checkout."""

import json
import os
import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def quoted(text: str) -> str:
    """Return a protobuf text-format string. Anything unprintable is written as the octal of its UTF-8 bytes."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    body = (c if c.isprintable() else "".join(f"\\{byte:03o}" for byte in os.fsencode(c)) for c in escaped)
    return f'"{"".join(body)}"'


def _one_line(text: object) -> str:
    """Replace unprintable characters by spaces, so that the text cannot end the comment that it is put in."""
    return "".join(c if c.isprintable() else " " for c in str(text))


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    package = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([package / "templates", package.parent / "templates"]),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2", "xml.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["pbtxt"] = quoted
    environment.filters["comment"] = _one_line
    environment.filters["yaml"] = lambda value: json.dumps(value, ensure_ascii=not str(value).isprintable())
    environment.filters["python"] = ascii
    environment.filters["shell"] = lambda text: shlex.quote(_one_line(text))
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
