"""Reads CSV, JSON Lines and Parquet files as named columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tritongen.data.arrays import Array
from tritongen.data.label_choice import is_label_name
from tritongen.errors import BadInput
from tritongen.files.text import MAX_TEXT_BYTES, parse_json, read_text, require_file

TITLE_ROWS = 10
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and the row's cells."""


class Table(NamedTuple):
    columns: dict[str, Any]
    """The columns by name. Each is a list or an array, with a cell for each row."""
    lines: Sequence[int]
    """Where each row starts, for errors."""
    is_text: bool = False
    """Whether numbers are still to be parsed."""
    skipped: tuple[str, ...] = ()


def read_table(path: Path, names: Collection[str]) -> Table:
    """Read a table, given the inputs' `names`. A row of JSON that is no object belongs to the first input."""
    if path.suffix.lower() == ".parquet":
        return read_parquet(path)
    text = read_text(path, "a file of samples")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return table_of_records(list(json_lines(path, text)), next(iter(names)))
    return _delimited(path, text, names)


def read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    require_file(path, "a Parquet file")
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()
        index = (table.schema.pandas_metadata or {}).get("index_columns", ())
        names = [name for name in table.column_names if name not in index or is_label_name(name)]
        return Table({name: table[name].to_numpy() for name in names}, range(1, len(table) + 1))
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise BadInput("data-invalid", path, f"It cannot be read as Parquet: {error}", "Export it again.") from error


def json_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in filled_lines(text):
        try:
            yield number, parse_json(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", str(error).removeprefix("line 1 has "))
            raise invalid(path, number, f"is not JSON: {cause}", "Write one whole object on each line.") from error


def table_of_records(records: Sequence[tuple[int, Any]], default_name: str) -> Table:
    rows = [record if isinstance(record, dict) else {default_name: record} for _, record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    return Table({name: [row.get(name) for row in rows] for name in names}, [line for line, _ in records])


def csv_rows(path: Path, text: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "Put a text with quotes in quotes, and double those inside it."
        raise invalid(path, line, f"is not valid CSV: {error}", remedy) from error


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def parse_numbers(path: Path, columns: dict[str, Sequence[str]], lines: Sequence[int]) -> dict[str, Array]:
    """Parse columns of text as numbers.

    A comma is a decimal comma if no cell has a point, and some cell's comma cannot be a thousands separator.
    """
    cells = [cell for column in columns.values() for cell in column]
    has_decimal_commas = not any("." in cell for cell in cells) and any(
        "," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells
    )
    parsed = {}
    for name, column in columns.items():
        for line, cell in zip(lines, column, strict=True):
            if not is_number(cell) or ("," in cell and not has_decimal_commas):
                remedy = "Write a plain number such as 1234.5, or nan."
                raise invalid(path, line, f"has '{cell[:40]}' in place of a number, in column '{name}'", remedy)
        parsed[name] = np.array([cell.replace(",", ".") for cell in column], np.float64)
        if all(map(_INTEGER.fullmatch, column)):
            with suppress(OverflowError):  # A float holds no more than 53 bits of an id.
                parsed[name] = np.array([int(cell) for cell in column], np.int64)
    return parsed


def parse_labels(path: Path, cells: Sequence[Any], lines: Sequence[int]) -> list[Any]:
    """Parse labels with fractions as floats. Whole numbers stay text, since a class may be named `7`."""
    if all(isinstance(cell, str) and is_number(cell) for cell in cells) and not all(map(_INTEGER.fullmatch, cells)):
        return list(parse_numbers(path, {"label": cells}, lines)["label"])
    return list(cells)


def invalid(path: Path, line: int, cause: str, remedy: str, code: str = "data-invalid") -> BadInput:
    if path.suffix.lower() in (".parquet", ".json"):
        return BadInput(code, path, f"Row {line} {cause}.", remedy)
    return BadInput(code, path, f"Line {line} {cause}.", remedy, file=str(path), line=line)


def _delimited(path: Path, text: str, names: Collection[str]) -> Table:
    """Parse delimited text.

    Titles above the table are skipped. Without a header, the columns are named by their numbers from 1.
    """
    rows = [(line, _trimmed(cells)) for line, cells in csv_rows(path, text, _delimiter(text))]
    if not rows:
        return Table({}, [])
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    # A class may be named `Y` or `gold`, and such a name recurs in the rows of data.
    words = {cell for _, cells in rows[:TITLE_ROWS] for cell in cells if cell in names or is_label_name(cell)}
    headings = {word for word in words if len({tuple(cells) for _, cells in rows if word in cells}) == 1}
    start = next((n for n, (_, cells) in enumerate(rows) if _is_data(cells, width, headings)), len(rows))
    above = [_uncommented(cells) for _, cells in rows[:start]]
    header = next((cells for cells in reversed(above) if len(cells) >= width), None)
    titles = (row for row, cells in zip(rows, above, strict=False) if cells is not header and not _is_comment(row[1]))
    body = rows[start:]
    skipped = [f"line {line}" for line, cells in titles if any(map(is_number, cells))]
    if header is None and len(body) > 1 and _is_numbered_header(body[0][1], body[1][1]):
        (line, header), *body = body
        skipped.append(f"line {line}, which numbers the columns")
    if header is None and any(len(cells) > 1 and any(map(is_label_name, cells)) for cells in above[-1:]):
        raise invalid(path, rows[start - 1][0], f"has fewer cells than the {width} of a row", "Name every column.")
    body = [(line, cells) for line, cells in body if not _is_comment(cells) and _uncommented(cells) != header]
    header = header or [f"column {number + 1}" for number in range(width)]
    for name, count in Counter(header).items():
        if count > 1:
            raise BadInput("data-invalid", path, f"Several columns are named '{name}'.", "Give each its own name.")
    for line, cells in body:
        if len(cells) > len(header):
            raise invalid(path, line, f"has {len(cells)} cells, and the table {len(header)} columns", "Correct it.")
    columns = {name: [cells[n] if n < len(cells) else "" for _, cells in body] for n, name in enumerate(header)}
    filled = {name: cells for name, cells in columns.items() if name or any(cells)}
    return Table(filled, [line for line, _ in body], True, tuple(skipped))


def _delimiter(text: str) -> str:
    """Return the first delimiter that most of the last lines have outside quotes, or else a space."""
    last_lines = [re.sub(r'"[^"]*"', "_", line) for line in text.rstrip().split("\n")[-TITLE_ROWS:] if line.strip()]
    return next((mark for mark in "\t;,|" if 2 * sum(mark in line for line in last_lines) > len(last_lines)), " ")


def _is_data(cells: list[str], width: int, headings: set[str]) -> bool:
    """Is this a row of data? Those have a number or a list, but so may a header with `headings`, and a short title."""
    if _is_comment(cells) or headings.intersection(cells):
        return False
    values = [is_number(cell) or cell.startswith("[") for cell in cells if cell]
    return all(values) or (any(values) and len(cells) >= width)


def _is_numbered_header(first: list[str], second: list[str]) -> bool:
    """Is the first row a header as pandas writes it: 0, 1, 2 and so on, after an empty name for the index?"""
    numbers = [cell for cell in first if is_number(cell)]
    is_unlike_data = len(numbers) > 2 or not first[0] or not any(map(_INTEGER.fullmatch, second))
    return bool(numbers) and numbers == [str(number) for number in range(len(numbers))] and is_unlike_data


def _is_comment(cells: list[str]) -> bool:
    """Is this row a comment? A spreadsheet's `#N/A` or `#DIV/0!` is a broken cell instead."""
    return cells[0].startswith(("#", "sep=")) and not any(map(is_number, cells[1:])) and not cells[0][1:2].isupper()


def _uncommented(cells: list[str]) -> list[str]:
    """Remove a leading `#`, since numpy.savetxt writes its header as a comment."""
    return cells[1:] if cells[0] == "#" and len(cells) > 1 else [cells[0].removeprefix("# "), *cells[1:]]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
