"""Reads a label file, which has one class name a line."""

from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.text import read_text


def read_class_names(path: Path) -> list[str]:
    names = [line.strip() for line in read_text(path, "a label file").rstrip().split("\n")]
    if "" in names:
        line = names.index("") + 1
        message = f"Line {line} is empty, and Triton would take it for the name of class {line - 1}."
        raise BadInput("labels-invalid", path, message, "Delete the line, or name that class.")
    return names
