"""Reads samples of text: one on each line, or in the columns of a table, which may also have labels."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tritongen.data.columns import (
    TITLE_ROWS,
    Row,
    csv_rows,
    filled_lines,
    invalid,
    json_lines,
    parse_labels,
    read_parquet,
)
from tritongen.data.label_choice import LabelChoice, choose_labels, is_index_name, is_label_name
from tritongen.data.tables import as_texts
from tritongen.errors import BadInput
from tritongen.files.text import read_text
from tritongen.records.interface import Tensor

_USUAL_COLUMNS: dict[int, list[Sequence[str]]] = {
    1: [("text",), ("sentence",)],
    2: [
        ("text", "text_pair"),
        ("sentence1", "sentence2"),
        ("question1", "question2"),
        ("premise", "hypothesis"),
        ("query", "passage"),
        ("query", "document"),
        ("question", "context"),
    ],
}


class TextSample(NamedTuple):
    texts: tuple[str, ...]
    label: Any = None


class _Entry(NamedTuple):
    line: int
    texts: tuple[str, ...]
    others: dict[str, Any]
    """The other cells of its row, by their columns."""


def read_text_table(
    path: Path, names: Sequence[str], outputs: Sequence[Tensor]
) -> tuple[list[TextSample], LabelChoice]:
    """Read the texts for the inputs in `names`, with their labels. Blank lines are skipped."""
    entries = list(_entries(path, names))
    for index, name in enumerate(names):
        if entries and not any(entry.texts[index] for entry in entries):
            raise BadInput("data-invalid", path, f"Every text for '{name}' is empty.", "Export the file again.")

    def column(name: str | None) -> list[Any]:
        cells = (entry.others.get(name) if name else None for entry in entries)
        # pandas writes NaN for a missing label.
        return [None if isinstance(cell, str | float) and (cell == "" or cell != cell) else cell for cell in cells]

    shapes = {name: (len(entries),) for entry in entries for name in entry.others}
    choice = choose_labels(shapes, lambda name: as_texts(column(name)), len(entries), outputs)
    labels = parse_labels(path, column(choice.name), [entry.line for entry in entries])
    if len({label is None for label in labels}) > 1:
        line = next(entry.line for entry, label in zip(entries, labels, strict=True) if label is None)
        raise invalid(path, line, "has no label, though other lines have one", "Label every sample, or none.")
    return [TextSample(entry.texts, label) for entry, label in zip(entries, labels, strict=True)], choice


def _entries(path: Path, names: Sequence[str]) -> Iterable[_Entry]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        table = read_parquet(path)
        rows = (dict(zip(table.columns, cells, strict=True)) for cells in zip(*table.columns.values(), strict=True))
        return _records(path, enumerate(rows, 1), names)
    text = read_text(path, "a file of texts")
    if suffix in (".csv", ".tsv"):
        return _table(path, text, names)
    return _lines(path, text, names) if suffix == ".txt" else _records(path, json_lines(path, text), names)


def _lines(path: Path, text: str, names: Sequence[str]) -> Iterator[_Entry]:
    if len(names) > 1:
        message = f"It has one text a line, and a sample needs {len(names)}."
        raise BadInput("data-mismatch", path, message, f"Give a CSV or JSON Lines file with {_listed(names)}.")
    return (_Entry(number, (line,), {}) for number, line in filled_lines(text))


def _records(path: Path, records: Iterable[tuple[int, Any]], names: Sequence[str]) -> Iterator[_Entry]:
    for number, content in records:
        row = content if isinstance(content, dict) else {names[0]: content}
        columns = _columns(list(row), names)
        if columns is None:
            raise invalid(path, number, f"has the keys {list(row)}", f"Use {_listed(names)}.", "data-mismatch")
        entry = _entry(number, list(row), list(row.values()), columns)
        for value in entry.texts:
            if not _is_text(value):
                cause = f"has {json.dumps(value, default=str):.40} in place of a text"
                raise invalid(path, number, cause, "Correct or remove it.")
        yield entry


def _entry(line: int, header: Sequence[str], cells: Sequence[Any], columns: Sequence[int]) -> _Entry:
    others = {name: cell for n, (name, cell) in enumerate(zip(header, cells, strict=False)) if n not in columns}
    return _Entry(line, tuple(cells[column] for column in columns), others)


def _table(path: Path, text: str, names: Sequence[str]) -> list[_Entry]:
    """Parse delimited text, with the first delimiter that gives a header and no row with more cells than that."""
    first_line = text.lstrip().partition("\n")[0]
    dialects = [(delimiter, csv.QUOTE_MINIMAL) for delimiter in ",;\t"]
    if path.suffix.lower() == ".tsv" or "\t" in first_line:
        # Many tab-separated data sets quote nothing, and have stray quotes in their texts.
        dialects = [("\t", csv.QUOTE_MINIMAL), ("\t", csv.QUOTE_NONE), *dialects]
    errors = []
    for delimiter, quoting in dialects:
        try:
            if (samples := _below_header(path, csv_rows(path, text, delimiter, quoting), names)) is not None:
                return samples
        except BadInput as error:
            errors.append(error)
    if errors:
        raise errors[0]
    message = f"Expected a header with {_listed(names)}; the first line is '{first_line[:80]}'."
    remedy = "Name the columns in a header, or name the step's input after its column, as in `inputs: {text: COLUMN}`."
    raise BadInput("data-mismatch", path, message, remedy)


def _below_header(path: Path, rows: Iterator[Row], names: Sequence[str]) -> list[_Entry] | None:
    """Return the entries below the header, or None if no row at the top is a header."""
    for _, header in islice(rows, TITLE_ROWS):
        if columns := _columns(header, names):
            break
    else:
        return None
    entries = []
    for line, row in rows:
        if any(row[len(header) :]) or len(row) <= max(columns):
            cause = f"has {len(row)} cells, and the header {len(header)}"
            raise invalid(path, line, cause, "Put a text that holds the separator or a line break in quotes.")
        if row != header:  # Files that were joined repeat it.
            entries.append(_entry(line, header, row, columns))
    return entries


def _columns(header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return the columns of the texts: those with the inputs' names or usual ones, or else all but the label."""
    words = [word.strip().lower() for word in header]
    for wanted in [[name.lower() for name in names], *_USUAL_COLUMNS.get(len(names), [])]:
        if all(words.count(word) == 1 for word in wanted):
            return [words.index(word) for word in wanted]
    others = [index for index, name in enumerate(header) if not (is_label_name(name) or is_index_name(name))]
    return others if len(others) == len(names) and any(map(is_label_name, header)) else None


def _is_text(value: Any) -> bool:
    """Is the value bytes, as in Parquet, or valid text? JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return isinstance(value, bytes) or (isinstance(value, str) and value.encode(errors="replace").decode() == value)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)
