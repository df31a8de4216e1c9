"""The right answer for each sample: a text or CSV file, an array, or COCO annotations."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from tritongen.errors import BadInput, suggest
from tritongen.files.text import parse_json, read_text, require_file

LABEL_COLUMNS = ("label", "labels", "class", "class_id", "class_name", "target", "category", "y")
_FILE_COLUMNS = ("file", "filename", "file_name", "image", "path", "name")


@dataclass
class Targets:
    path: Path
    in_order: list[Any] = field(default_factory=list)
    by_file: dict[str, Any] = field(default_factory=dict)
    coco: dict[str, Any] | None = None

    def of(self, index: int, file: Path) -> Any:
        tails = ("/".join(file.parts[-count:]) for count in range(len(file.parts), 0, -1))
        if key := next((key for key in [*tails, file.stem] if key in self.by_file), None):
            return self.by_file[key]
        if self.by_file and not (self.coco and file.suffix in (".npz", ".npy", ".py", ".json")):
            raise BadInput("targets-mismatch", self.path, f"It has no label for {file.name}.", "Label every sample.")
        if index >= len(self.in_order):
            self.check_count(index + 1, "at least ")
        return self.in_order[index]

    def check_count(self, samples: int, qualifier: str = "") -> None:
        if samples != len(self.in_order) and (not self.by_file or qualifier):
            message = f"Expected {qualifier}{samples} labels, one for each sample; found {len(self.in_order)}."
            raise BadInput("targets-mismatch", self.path, message, "Check that it belongs to these samples.")


def read_targets(path: Path) -> Targets:
    require_file(path, "a file of labels")
    try:
        if path.suffix.lower() == ".npy":
            return Targets(path, list(np.load(path, allow_pickle=False)))
        text = read_text(path, "a file of labels")
        if path.suffix.lower() != ".json":
            return _table(path, text)
        content = parse_json(text)
        if isinstance(content, list):
            return Targets(path, content)
        images = {image.get("file_name", str(image["id"])): image["id"] for image in content["images"]}
        return Targets(path, list(images.values()), images, content)
    except (ValueError, KeyError, TypeError, EOFError, csv.Error) as error:
        message = f"It cannot be read as labels: {'it has no ' * isinstance(error, KeyError)}{error}."
        raise BadInput("targets-invalid", path, message, "Give one label a line, a CSV file, or COCO JSON.") from error


def _table(path: Path, text: str) -> Targets:
    lines = [
        line
        for line in text.split("\n")
        if re.search(r"[^\s,;]", line) and not line.lstrip('" ').startswith(("#", "sep="))
    ]
    if not lines:
        raise ValueError("it is empty")
    delimiter = max(",;\t", key=lambda mark: sum(mark in line for line in lines))
    if not any(delimiter in line for line in lines) and all(
        "." in line.split()[0] and " " in line.strip() for line in lines
    ):
        delimiter = " "  # As ImageNet's lists have it: a file, a space, a class.
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    # A title may have such a word too, but the header has more of them, or is as wide as the rows.
    words = {n: {cell.lower() for cell in row} for n, row in enumerate(rows[:10])}
    header = max(
        (n for n in words if words[n] & set(LABEL_COLUMNS)),
        key=lambda n: (len(words[n] & {*LABEL_COLUMNS, *_FILE_COLUMNS}), len(rows[n]) == len(rows[-1])),
        default=None,
    )
    if header is None:
        rows = [[cell for cell in row if cell] for row in rows]
        if max(map(len, rows), default=0) not in (1, 2) or len(set(map(len, rows))) > 1:
            raise ValueError("name the column with the labels 'label' in a header")
        label, file = -1, 0 if len(rows[0]) == 2 and not rows[0][0].isdecimal() else None
    else:
        names, rows = [cell.lower() for cell in rows[header]], rows[header + 1 :]
        label = next(names.index(name) for name in LABEL_COLUMNS if name in names)
        file = next((names.index(name) for name in _FILE_COLUMNS if name in names), None)
    for row in (row for row in rows if len(row) <= max(label, file or 0) or not row[label]):
        raise ValueError(f"the row {row} has no label")
    by_file = {} if file is None else {PureWindowsPath(row[file]).as_posix(): row[label] for row in rows}
    return Targets(path, [row[label] for row in rows], by_file)


def class_index(label: Any, names: Sequence[str], count: int, subject: object) -> int:
    """From a number, a one-hot row, or a name in the model's label file."""
    array = np.asarray(label)
    if array.size == count > 1 and array.dtype.kind in "fiub":
        return int(array.argmax())
    text = str(array.item() if array.size == 1 else label).strip()
    lowered = [name.lower() for name in names]
    if isinstance(label, str) and text.lower() in lowered:
        return list(names).index(text) if text in names else lowered.index(text.lower())
    whole = text.replace(",", ".").removesuffix(".0")
    if whole.isdecimal() and int(whole) < count:
        return int(whole)
    remedy = (
        suggest(text, names[:20])
        if names and not whole.isdecimal()
        else "Count classes from 0, or name them in `labels`."
    )
    raise BadInput("targets-mismatch", subject, f"Expected a class from 0 to {count - 1}, found '{text[:60]}'.", remedy)
