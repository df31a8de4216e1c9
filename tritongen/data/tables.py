"""Reads a table as samples: a row for each, and a column for each input or for each value of the only input."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tritongen.data.arrays import Array
from tritongen.data.chunks import Chunk
from tritongen.data.columns import Table, invalid, is_number, parse_labels, parse_numbers
from tritongen.data.images import read_image
from tritongen.data.label_choice import choose_labels, is_index_name, is_label_name
from tritongen.data.samples import SEQUENCE_ID
from tritongen.errors import BadInput
from tritongen.files.text import parse_json
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor


def table_chunks(
    path: Path, table: Table, inputs: Sequence[Tensor], outputs: Sequence[Tensor], steps: Preprocess | None
) -> Iterator[Chunk]:
    count = len(table.lines)
    if not count:
        return
    sources = _sources(path, table, inputs)
    spare = {name: cells for name, cells in table.columns.items() if all(name not in used for used in sources.values())}
    choice = choose_labels(dict.fromkeys(spare, (count,)), lambda name: as_texts(spare[name]), count, outputs)
    labels = _labels(path, table, choice.name) if choice.name else [None] * count
    rows = [_cells(path, table, sources[tensor.name], tensor, steps) for tensor in inputs]
    joined = next((tuple(names) for names in sources.values() if len(names) > 1), ())
    for index, cells in enumerate(zip(*rows, strict=True)):
        arrays = {tensor.name: _shaped(cell, tensor)[None] for tensor, cell in zip(inputs, cells, strict=True)}
        if SEQUENCE_ID in spare:
            arrays[SEQUENCE_ID] = np.array([spare[SEQUENCE_ID][index]])
        yield Chunk(arrays, path, False, labels[index], choice, table.skipped, joined)


def as_texts(cells: Sequence[Any]) -> Array:
    """Return the cells as short texts, since only a short cell can be a class."""
    return np.array([str(cell)[:100] if np.isscalar(cell) else "" for cell in cells])


def image_columns(table: Table) -> list[str]:
    """Return the columns of images, which Hugging Face stores as their files' `bytes` and `path`."""
    firsts = {name: cells[0] for name, cells in table.columns.items() if len(cells)}
    return [name for name, cell in firsts.items() if isinstance(cell, dict) and "bytes" in cell]


def _sources(path: Path, table: Table, inputs: Sequence[Tensor]) -> dict[str, list[str]]:
    """Return the columns of each input."""
    names = {name.lower(): name for name in table.columns} | {name: name for name in table.columns}
    named = {t.name: [column] for t in inputs if (column := names.get(t.name, names.get(t.name.lower()))) is not None}
    if len(inputs) > 1:
        if len(named) == len(inputs):
            return named
        message = f"Expected columns named {[tensor.name for tensor in inputs]}, found {_listed(list(table.columns))}."
        raise BadInput("data-mismatch", path, message, "Name a column after each input, with a list in each cell.")
    (tensor,) = inputs
    sizes = _sizes(tensor)
    if named and (sizes == [1] or tensor.datatype == "BYTES" or _is_list(table.columns[named[tensor.name][0]][0])):
        return named
    if len(images := image_columns(table)) == 1:
        return {tensor.name: images}
    others = [name for name in table.columns if not (is_index_name(name) or name == SEQUENCE_ID or name[0] == "_")]
    numeric = [name for name in others if any(_is_numeric(cell, table) for cell in table.columns[name])]
    features = [name for name in numeric if not is_label_name(name)]
    if "x" in names and len(features) not in sizes:  # Beside `x`, `y` can be a coordinate.
        features = [name for name in numeric if name in features or name.lower() == "y"]
    lists = [name for name in features if _is_list(table.columns[name][0])]
    if len(lists) == 1:
        return {tensor.name: lists}
    if features and not lists and (len(features) in sizes or not sizes):
        return {tensor.name: features}
    message = (
        f"Input '{tensor.name}' takes {sizes[0] if sizes else 'its'} values a sample as numbers, and there are "
        f"{len(features)} columns of numbers: {_listed(features)}."
    )
    remedy = "In a header, name the labels 'label' and an index 'id'. Texts need a `tokenize` step in an ensemble."
    raise BadInput("data-mismatch", path, message, remedy)


def _cells(path: Path, table: Table, names: list[str], tensor: Tensor, steps: Preprocess | None) -> Iterator[Array]:
    """Yield the input's array for each row."""
    columns = {name: table.columns[name] for name in names}
    if table.is_text and tensor.datatype != "BYTES" and not _is_list(columns[names[0]][0]):
        columns = parse_numbers(path, columns, table.lines)
    for line, cells in zip(table.lines, zip(*columns.values(), strict=True), strict=True):
        cell = cells[0] if len(cells) == 1 else list(cells)
        if isinstance(cell, dict) and (file := cell.get("bytes") or cell.get("path")):
            yield read_image(file if isinstance(file, bytes) else path.parent / file, steps, tensor, path)
            continue
        try:
            array = _array(parse_json(cell) if isinstance(cell, str) and tensor.datatype != "BYTES" else cell)
            if array.dtype.kind in "OU" and tensor.datatype != "BYTES":
                raise ValueError("a value is no number")
        except (ValueError, RecursionError) as error:
            remedy = "Give a number, or a list such as [1, 2] whose rows have one length."
            raise invalid(path, line, f"has {cell!s:.60} for input '{tensor.name}'", remedy) from error
        yield array


def _array(cell: Any) -> Array:
    """Convert a cell to an array. Arrow gives a list of lists as an array of arrays."""
    if cell is None:
        raise ValueError("the cell is empty")
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return np.array([_array(item) for item in cell])
    return np.array(cell, object) if isinstance(cell, bytes) else np.asarray(cell)


def _labels(path: Path, table: Table, name: str) -> list[Any]:
    cells = table.columns[name]
    for line, cell in zip(table.lines, cells, strict=True):
        if cell is None or (isinstance(cell, str) and not cell):
            raise invalid(path, line, f"has no label in '{name}'", "Label every sample, or none.")
    return parse_labels(path, cells, table.lines) if table.is_text else list(cells)


def _sizes(tensor: Tensor) -> list[int]:
    """Return how many values a flat row may have: without the first axis, or with it. Empty if any number may do."""
    shapes = [tensor.shape[1:], tensor.shape] if tensor.shape[:1] in ((), (-1,), (1,)) else [tensor.shape]
    return list(dict.fromkeys(math.prod(shape) for shape in shapes if -1 not in shape))


def _shaped(cell: Array, tensor: Tensor) -> Array:
    shape = tensor.shape[1:] if tensor.shape[:1] in ((-1,), (1,)) else tensor.shape
    return cell.reshape(shape) if cell.ndim <= 1 and cell.size in _sizes(tensor) else cell


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and cell.startswith("["))


def _is_numeric(cell: Any, table: Table) -> bool:
    if isinstance(cell, str):
        return table.is_text and (is_number(cell) or _is_list(cell))
    return isinstance(cell, int | float | np.number | np.bool_) or _is_list(cell)


def _listed(names: Sequence[str]) -> str:
    return str(list(names)) if len(names) <= 12 else f"{list(names[:6])} to {list(names[-3:])}"
