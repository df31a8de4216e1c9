"""Which files of a folder are its samples."""

import re
from collections.abc import Sequence
from pathlib import Path

from tritongen.data.images import IMAGE_SUFFIXES, has_image_content
from tritongen.data.label_choice import is_label_name
from tritongen.errors import BadInput
from tritongen.files.walking import files_under

ARRAY_SUFFIXES = (".npy", ".npz")
_OTHER_KINDS = ((".parquet",), (".json",), (".jsonl", ".ndjson"), (".csv", ".tsv"))
"""In a folder without images and arrays, the first of these kinds that it has is read."""
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def visible_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's files in natural order, without those that operating systems add."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = [file for file in files_under(path) if not any(map(_is_hidden, file.relative_to(path).parts))]
    for file in files:
        if not file.exists():
            message = f"This link leads to {file.readlink()}, which does not exist."
            raise BadInput("file-missing", file, message, "Mend or remove the link.")
    return sorted((file for file in files if file.is_file()), key=lambda file: _natural(str(file.relative_to(path))))


def image_files(root: Path, files: Sequence[Path]) -> list[Path]:
    """Return the images, whatever their suffixes, unless the samples are arrays."""
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES or _may_be_image(file)]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES and not is_label_name(file.stem)]
    if images and arrays:
        message = f"It holds both images and arrays, such as {images[0].name} and {arrays[0].name}."
        raise BadInput("data-invalid", root, message, "Move the kind that is not the samples out of the folder.")
    return images


def sample_files(files: Sequence[Path]) -> list[Path]:
    kinds = ([file for file in files if file.suffix.lower() in kind] for kind in (ARRAY_SUFFIXES, *_OTHER_KINDS))
    return next(filter(None, kinds), [])


def _may_be_image(file: Path) -> bool:
    is_known = any(file.suffix.lower() in kind for kind in (ARRAY_SUFFIXES, *_OTHER_KINDS))
    return not is_known and has_image_content(file)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _natural(text: str) -> list[object]:
    """Return a sort key that puts 2.png before 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]
