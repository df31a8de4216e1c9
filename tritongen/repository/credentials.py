"""Finds the files that list a model's packages, and masks the credentials in their URLs."""

import posixpath
import re
from pathlib import Path

from tritongen.files.text import encoding_of
from tritongen.files.urls import without_credentials
from tritongen.repository.contents import Contents

_PACKAGE_LIST = re.compile(
    r"([^/]*[-_.])?(requirements|constraints|reqs)[^/]*(/[^/]+)?\.(txt|in|pip|lock)"
    r"|([^/]*[-_.])?(environment|conda|env)([-_.][^/]*)?\.ya?ml"
    r"|pip\.(conf|ini)|Pipfile(\.lock)?|(pyproject|uv|pixi|pylock[^/]*)\.toml|(poetry|pdm|uv|pixi)\.lock|setup\.(cfg|py)",
    re.IGNORECASE,
)
_INCLUDED = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)


def masked_package_lists(files: Contents) -> dict[str, bytes]:
    """Return the package lists that hold credentials, masked. A file that one includes with `-r` is one too."""
    pending = [name for name in files if _is_package_list(name)]
    seen = set(pending)
    masked = {}
    while pending:
        name = pending.pop()
        text = _text(files[name])
        if (clean := without_credentials(text)) != text:
            masked[name] = clean.encode()
        included = {
            posixpath.normpath(posixpath.join(posixpath.dirname(name), target)) for target in _INCLUDED.findall(text)
        }
        pending += (included & files.keys()) - seen
        seen |= included
    return masked


def _is_package_list(name: str) -> bool:
    """Return whether the file lists packages, by its name alone or with its folder, as in requirements/base.txt."""
    parts = name.split("/")
    return "site-packages" not in parts and any(_PACKAGE_LIST.fullmatch("/".join(parts[-n:])) for n in (1, 2))


def _text(content: Path | bytes) -> str:
    raw = content if isinstance(content, bytes) else content.read_bytes()
    return raw.decode(encoding_of(raw), errors="replace")
