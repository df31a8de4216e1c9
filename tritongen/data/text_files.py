"""Samples of text: one on each line, or in the columns of a CSV or JSON Lines file, which may also have labels."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tritongen.data.samples import TEXT_SUFFIXES
from tritongen.data.targets import LABEL_COLUMNS
from tritongen.errors import BadInput
from tritongen.files.text import MAX_TEXT_BYTES, parse_json, read_text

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
_ID_COLUMNS = ("", "id", "idx", "index")
_TITLE_ROWS = 10


class TextSample(NamedTuple):
    texts: tuple[str, ...]
    label: Any = None


def read_text_samples(path: Path, names: Sequence[str]) -> list[TextSample]:
    """`names` are the inputs that the texts are for. Blank lines are skipped."""
    text = read_text(path, "a file of texts")
    samples = list(
        {"lines": _lines, "table": _table, "json": _json_lines}[TEXT_SUFFIXES[path.suffix.lower()]](path, text, names)
    )
    if len({sample.label is None for _, sample in samples}) > 1:
        line = next(line for line, sample in samples if sample.label is None)
        raise _invalid(path, line, "has no label, though other lines have one", "Label every sample, or none.")
    for index in (n for n in range(len(names)) if samples and not any(sample.texts[n] for _, sample in samples)):
        raise BadInput("data-invalid", path, f"Every text for '{names[index]}' is empty.", "Export the file again.")
    return [sample for _, sample in samples]


def _lines(path: Path, text: str, names: Sequence[str]) -> Iterator[tuple[int, TextSample]]:
    if len(names) > 1:
        message = f"It has one text a line, and a sample needs {len(names)}."
        raise BadInput("data-mismatch", path, message, f"Give a CSV or JSON Lines file with {_listed(names)}.")
    return ((number, TextSample((line,))) for number, line in _filled_lines(text))


def _json_lines(path: Path, text: str, names: Sequence[str]) -> Iterator[tuple[int, TextSample]]:
    for number, line in _filled_lines(text):
        try:
            content = parse_json(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", str(error).removeprefix("line 1 has "))
            raise _invalid(path, number, f"is not JSON: {cause}", "Write one whole object on each line.") from error
        row = content if isinstance(content, dict) else {names[0]: content}
        values, columns = list(row.values()), _columns(list(row), names)
        if columns is None:
            raise _invalid(path, number, f"has the keys {list(row)}", f"Use {_listed(names)}.", "data-mismatch")
        texts, label = tuple(values[column] for column in columns), _label_column(list(row), columns)
        for wrong in (value for value in texts if not isinstance(value, str) or not _is_unicode(value)):
            raise _invalid(path, number, f"has {json.dumps(wrong):.40} in place of a text", "Correct or remove it.")
        given = None if label is None else values[label]
        yield number, TextSample(texts, given if given == given else None)  # pandas writes NaN for a missing label.


def _table(path: Path, text: str, names: Sequence[str]) -> list[tuple[int, TextSample]]:
    """The separator is the one under which there is a header, and no row has more cells than that."""
    first_line = text.lstrip().partition("\n")[0]
    dialects = [(mark, csv.QUOTE_MINIMAL) for mark in ",;\t"]
    if path.suffix.lower() == ".tsv" or "\t" in first_line:
        # Many tab-separated data sets quote nothing, and have stray quotes in their texts.
        dialects = [("\t", csv.QUOTE_MINIMAL), ("\t", csv.QUOTE_NONE), *dialects]
    errors = []
    for mark, quoting in dialects:
        try:
            if (samples := _below_header(path, _rows(path, text, mark, quoting), names)) is not None:
                return samples
        except BadInput as error:
            errors.append(error)
    if errors:
        raise errors[0]
    message = f"Expected a header with {_listed(names)}; the first line is '{first_line[:80]}'."
    remedy = "Name the columns in a header, or name the step's input after its column, as in `inputs: {text: COLUMN}`."
    raise BadInput("data-mismatch", path, message, remedy)


def _rows(path: Path, text: str, mark: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "Put a text with quotes in quotes, and double those inside it."
        raise _invalid(path, line, f"is not valid CSV: {error}", remedy) from error


def _below_header(
    path: Path, rows: Iterator[tuple[int, list[str]]], names: Sequence[str]
) -> list[tuple[int, TextSample]] | None:
    """None if no row at the top is a header."""
    top = (row for _, (_, row) in zip(range(_TITLE_ROWS), rows, strict=False))
    header, columns = next(((row, found) for row in top if (found := _columns(row, names))), ([], []))
    if not columns:
        return None
    label, samples = _label_column(header, columns), []
    for line, row in rows:
        if any(row[len(header) :]) or len(row) <= max(columns):
            cause = f"has {len(row)} cells, and the header {len(header)}"
            raise _invalid(path, line, cause, "Put a text that holds the separator or a line break in quotes.")
        if row != header:  # Files that were joined repeat it.
            given = row[label] if label is not None and label < len(row) else ""
            samples.append((line, TextSample(tuple(row[column] for column in columns), given or None)))
    return samples


def _columns(header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """The columns with the inputs' names or with usual ones; or, beside a label, the only ones that are left."""
    words = [word.strip().lower() for word in header]
    for wanted in [[name.lower() for name in names], *_USUAL_COLUMNS.get(len(names), [])]:
        if all(words.count(word) == 1 for word in wanted):
            return [words.index(word) for word in wanted]
    others = [index for index, word in enumerate(words) if word not in (*LABEL_COLUMNS, *_ID_COLUMNS)]
    return others if len(others) == len(names) and set(words) & set(LABEL_COLUMNS) else None


def _label_column(header: Sequence[str], texts: Sequence[int]) -> int | None:
    words = ["" if index in texts else word.strip().lower() for index, word in enumerate(header)]
    return next((words.index(word) for word in LABEL_COLUMNS if word in words), None)


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode() == text


def _listed(names: Sequence[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)


def _invalid(path: Path, line: int, cause: str, remedy: str, code: str = "data-invalid") -> BadInput:
    return BadInput(code, path, f"Line {line} {cause}.", remedy, file=str(path), line=line)
