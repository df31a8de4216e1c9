"""Input files: that they are what they should be, and text as editors and Windows tools save it."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput

MAX_TEXT_BYTES = 256 << 20
LFS_POINTER = b"version https://git-lfs"


def require_file(path: Path, what: str) -> None:
    """Refuse anything but a readable regular file that holds its real content."""
    if path.is_dir():
        raise BadInput("file-missing", path, f"This is a folder, not {what}.", "Give the file's path.")
    if not path.is_file():
        raise BadInput("file-missing", path, f"There is no such file; expected {what}.", "Check the path.")
    try:
        pointer = is_lfs_pointer(path)
    except OSError as error:
        message = f"It cannot be read: {error.strerror}."
        raise BadInput("file-unreadable", path, message, "Check its permissions.") from error
    if pointer:
        raise BadInput("git-lfs-pointer", path, f"This is a Git LFS pointer, not {what}.", "Run `git lfs pull`.")


def require_model(path: Path) -> None:
    require_file(path, "an ONNX model")
    if path.stat().st_size >= 2**31:
        message = "It is over 2 GB, which no single ONNX file can be."
        raise BadInput("onnx-invalid", path, message, "Export it with external data.")


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def encoding_of(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(raw) >= 2 and (raw[0] == 0) != (raw[1] == 0):
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8-sig" if raw.startswith(codecs.BOM_UTF8) else "utf-8"


def read_text(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8 or UTF-16 text, with or without a BOM. Any line ending becomes a line feed."""
    require_file(path, what)
    if path.stat().st_size > limit:
        message = f"It is larger than the {limit >> 20} MiB allowed for {what}."
        raise BadInput("file-too-large", path, message, "Check that this is the right file.")
    raw = path.read_bytes()
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        message = f"Line {line} is not UTF-8 or UTF-16 text; expected {what}."
        raise BadInput("file-encoding", path, message, "Save it as UTF-8.", file=str(path), line=line) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, *, strict: bool = True) -> Any:
    """Parse JSON. The ValueError names the common mistakes of hand-written JSON."""
    try:
        return json.loads(text, strict=strict)
    except json.JSONDecodeError as error:
        before = text[: error.pos].rstrip()
        after = text[error.pos :]
        if after.startswith(("//", "/*", "#")):
            raise ValueError(f"line {error.lineno} has a comment, which JSON does not allow") from error
        # Python's versions point either at the comma or at the bracket after it.
        if re.match(r",\s*[]}]", after if after.startswith(",") else before[-1:] + after):
            raise ValueError(f"line {error.lineno} has a comma before a closing bracket") from error
        raise
