"""Reads the right answer for each sample, from a text or CSV file, an array, or COCO annotations."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from tritongen.data.columns import (
    TITLE_ROWS,
    Table,
    filled_lines,
    is_number,
    parse_labels,
    read_table,
    table_of_records,
)
from tritongen.data.label_choice import is_index_name, is_label_name, label_names
from tritongen.errors import BadInput, suggest
from tritongen.files.text import parse_json, read_text, require_file

_FILE_COLUMNS = ("file", "filename", "file_name", "image", "path", "name")


class FolderLabel(str):
    """The name of an image's folder. The class may also be named by one of the folders above that."""

    folders: Sequence[str]

    @classmethod
    def of(cls, folders: Sequence[str]) -> "FolderLabel":
        label = cls(folders[-1])
        label.folders = folders
        return label


@dataclass
class Targets:
    path: Path
    in_order: list[Any] = field(default_factory=list)
    by_file: dict[str, Any] = field(default_factory=dict)
    coco: dict[str, Any] | None = None

    def of(self, index: int, file: Path) -> Any:
        """Return a sample's label: by the name of its file, or else by its index."""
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
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return Targets(path, list(arrays[_label_column(arrays.files)]))
        if path.suffix.lower() in (".parquet", ".jsonl", ".ndjson"):
            return _of_columns(path, read_table(path, ["label"]))
        text = read_text(path, "a file of labels")
        if path.suffix.lower() != ".json":
            return _of_columns(path, _table(text))
        content = parse_json(text)
        if isinstance(content, list):
            is_table = content and isinstance(content[0], dict) and label_names(content[0])
            table = table_of_records(list(enumerate(content, 1)), "label")
            return _of_columns(path, table) if is_table else Targets(path, content)
        images = {image.get("file_name", str(image["id"])): image["id"] for image in content["images"]}
        return Targets(path, list(images.values()), images, content)
    except (ValueError, KeyError, TypeError, EOFError, csv.Error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        message = f"It cannot be read as labels: {cause}."
        raise BadInput("targets-invalid", path, message, "Give one label a line, a CSV file, or COCO JSON.") from error


def _label_column(names: Sequence[str]) -> str:
    candidates = label_names(names) or [name for name in names if not is_index_name(name) and name not in _FILE_COLUMNS]
    if len(candidates) != 1:
        raise ValueError(f"name the column with the labels 'label'; there are {list(names)}")
    return candidates[0]


def _of_columns(path: Path, table: Table) -> Targets:
    cells = table.columns[_label_column(list(table.columns))]
    for line, cell in zip(table.lines, cells, strict=True):
        if cell is None or (isinstance(cell, str) and not cell):
            raise ValueError(f"line {line} has no label")
    labels = parse_labels(path, cells, table.lines) if table.is_text else list(cells)
    columns = {name.lower(): column for name, column in table.columns.items()}
    files = next((columns[name] for name in _FILE_COLUMNS if name in columns), ())
    by_file: dict[str, Any] = {}
    for file, label in zip(files, labels, strict=False):
        if isinstance(file, str) and by_file.setdefault(PureWindowsPath(file).as_posix(), label) is not label:
            earlier = by_file[PureWindowsPath(file).as_posix()]
            if not np.array_equal(earlier, label):
                raise ValueError(f"it gives {file} two labels, {earlier} and {label}")
    return Targets(path, labels, by_file)


def _table(text: str) -> Table:
    """Parse a text file of labels, with or without a header."""
    numbers = [n for n, line in filled_lines(text) if re.search(r"[^\s,;]", line) and not _is_comment(line)]
    all_lines = text.split("\n")
    lines = [all_lines[number - 1] for number in numbers]
    if not lines:
        raise ValueError("it is empty")
    reader = csv.reader(lines, delimiter=_delimiter(lines), skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    if len(rows) != len(lines):
        raise ValueError("a quote is not closed on its line")
    # A title may have such a word too, but the header has more of them, or is as wide as the rows.
    header = max(
        (n for n, row in enumerate(rows[:TITLE_ROWS]) if _is_header(row, rows[:n], rows[n + 1 :])),
        key=lambda n: (
            sum(is_label_name(c) or c.lower() in _FILE_COLUMNS for c in rows[n]),
            len(rows[n]) == len(rows[-1]),
        ),
        default=None,
    )
    if header is None:
        return _without_header([[cell for cell in row if cell] for row in rows], numbers)
    names, rows, numbers = rows[header], rows[header + 1 :], numbers[header + 1 :]
    for number, row in zip(numbers, rows, strict=True):
        if any(row[len(names) :]):
            raise ValueError(f"line {number} has more cells than the header")
    return Table(
        {name: [row[n] if n < len(row) else "" for row in rows] for n, name in enumerate(names)}, numbers, True
    )


def _delimiter(lines: Sequence[str]) -> str:
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    if any(delimiter in line for line in lines):
        return delimiter
    # ImageNet's lists have a file, a space and a class. numpy.savetxt uses spaces too.
    is_spaced = all(
        " " in line.strip() and ("." in line.split()[0] or all(map(is_number, line.split()))) for line in lines
    )
    return " " if is_spaced else delimiter


def _is_comment(line: str) -> bool:
    return line.lstrip('" ').startswith(("#", "sep="))


def _is_header(row: Sequence[str], above: Sequence[Sequence[str]], below: Sequence[Sequence[str]]) -> bool:
    """Is this row the header?

    A class may be named `Y` or `gold` too, but such a name recurs in its column, or stands beside a file's name.
    """
    if not above and len(row) == 2 and not row[0] and all(other[0].isdecimal() for other in below):
        return True  # pandas gives a Series' index no name.
    names = [(n, cell) for n, cell in enumerate(row) if is_label_name(cell)]
    is_unique = any(not any(other[n : n + 1] == [cell] and other != row for other in below) for n, cell in names)
    return is_unique and not any("." in cell for cell in row) and (len(row) > 1 or row not in [*above, *below])


def _without_header(rows: list[list[str]], lines: Sequence[int]) -> Table:
    """Read a label on each line, alone or after a file or an index; or a row of numbers, such as a one-hot row."""
    widths, firsts = set(map(len, rows)), [row[0] for row in rows]
    has_index = all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(rows)
    if len(widths) == 1 and widths != {1} and not has_index and all(is_number(cell) for row in rows for cell in row):
        values = np.array(rows, np.float64)
        is_one_hot = np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()
        if not is_one_hot and all(map(str.isdecimal, firsts)):
            raise ValueError(f"line {lines[0]} may hold several cells or a decimal comma; name the column 'label'")
        return Table({"label": list(values)}, lines)
    if widths not in ({1}, {2}):
        raise ValueError("name the column with the labels 'label' in a header")
    files = {"file": firsts} if widths == {2} and not firsts[0].isdecimal() else {}
    return Table({"label": [row[-1] for row in rows], **files}, lines, True)


def is_class(label: Any, classes: int) -> bool:
    """Is the label a class: a name, a whole number, or a row of probabilities such as a one-hot row?"""
    array = np.asarray(label)
    if array.dtype.kind not in "fiub":
        return True
    if array.size == 1:
        return bool(array == np.round(array))
    return array.size == classes and bool(array.min() >= 0 and abs(array.sum() - 1) < 0.01)


def class_index(label: Any, names: Sequence[str], count: int, subject: object) -> int:
    """Return the class that a label means, given a number, a one-hot row, or a name in the model's label file."""
    array = np.asarray(label)
    if array.size == count > 1 and array.dtype.kind in "fiub" and (array == array.max()).sum() == 1:
        return int(array.argmax())
    value = array.item() if array.size == 1 else label
    is_name = isinstance(value, str | bytes)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    texts = [text.strip() for text in (label.folders if isinstance(label, FolderLabel) else [text])]
    indexes = {_named(text, names) for text in texts if is_name} - {None}
    indexes = indexes or {_numbered(text, count) for text in texts} - {None}
    if len(indexes) == 1 and (index := indexes.pop()) is not None:
        return index
    text = "/".join(texts)
    remedy = "Count classes from 0, or name them in `labels`."
    if len(indexes) > 1:
        remedy = "Several of these folders name a class. Rename the others, or give --targets."
    elif names and not is_number(text):
        remedy = suggest(text, names[:20])
    raise BadInput("targets-mismatch", subject, f"Expected a class from 0 to {count - 1}, found '{text[:60]}'.", remedy)


def _named(text: str, names: Sequence[str]) -> int | None:
    """Return the index of a class name. Names are normalized, since macOS spells a folder's accents in another way."""
    if text in names:
        return names.index(text)
    wanted = unicodedata.normalize("NFC", text).lower()
    return next((n for n, name in enumerate(names) if unicodedata.normalize("NFC", name).lower() == wanted), None)


def _numbered(text: str, count: int) -> int | None:
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    number = float(text.replace(",", ".")) if is_number(text) else -1.0
    return int(number) if number.is_integer() and 0 <= number < count else None
