"""Finds a detector's list of boxes among a model's outputs, and reads it as one table for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritongen.accuracy.boxes import corners, has_corners
from tritongen.accuracy.meaning import MASKED_BELOW
from tritongen.data.arrays import Array, Feed, is_float, shapes_of
from tritongen.errors import BadInput, suggest
from tritongen.records.checks import BoxFormat, OutputKind

_LAST_BOX_COLUMN = 3
"""At most an image's number, a class and a score or an index stand before a box."""


@dataclass(frozen=True)
class Layout:
    """The outputs that have a row for each detection, joined side by side into one table."""

    widths: Mapping[str, int]
    """The columns of each output, starting with the one that holds the boxes."""
    has_image_axis: bool
    box: int | None = None
    """The first of four columns. None for a list of whole numbers, such as the indices that a detector kept."""
    box_format: BoxFormat = "xyxy"
    score: int | None = None
    keys: tuple[int, ...] = ()
    """The columns in which two detections must be equal to match, such as the class."""
    count: str | None = None
    """The output that says how many rows are in use."""
    reason: str = ""

    @property
    def name(self) -> str:
        return next(iter(self.widths))

    @property
    def outputs(self) -> list[str]:
        return [*self.widths, *filter(None, [self.count])]

    def tables(self, outputs: Feed) -> list[Array]:
        """Return a table for each image, without padding rows. Raise ValueError if the outputs do not fit together."""
        tables = self._counted_rows(outputs)
        if self.score is not None:
            return [table[~(table[:, self.score] <= 0)] for table in tables]
        return [table[table.any(axis=1)] for table in tables] if self.box is not None else tables

    def counts_padding(self, outputs: Feed) -> bool:
        """Does a count reach past an image's last box? A client that trusts it then reads padding as detections."""
        if not self.count or self.score is None or self.box is None:
            return False
        rows = np.concatenate(self._counted_rows(outputs))
        is_padding = (rows[:, self.score] <= 0) & (np.ptp(rows[:, self.box : self.box + 4], axis=1) == 0)
        return bool(is_padding.any() or outputs[self.count].max(initial=0) > self._sizes(outputs[self.name])[1])

    def boxes(self, table: Array) -> Array:
        assert self.box is not None
        return corners(table[:, self.box : self.box + 4], self.box_format)

    def extras(self, table: Array) -> Feed:
        """Return each output's columns other than the box, the score and the keys, such as a mask or key points."""
        used = {self.score, *self.keys, *(range(self.box, self.box + 4) if self.box is not None else ())}
        owners = np.repeat(list(self.widths), list(self.widths.values()))
        is_extra = ~np.isin(np.arange(len(owners)), [column for column in used if column is not None])
        return {name: table[:, columns] for name in self.widths if (columns := is_extra & (owners == name)).any()}

    def _counted_rows(self, outputs: Feed) -> list[Array]:
        images, length = self._sizes(outputs[self.name])
        parts = [outputs[name].astype(np.float64).reshape(images, length, n) for name, n in self.widths.items()]
        tables = list(np.concatenate(parts, axis=2))
        if not self.count:
            return tables
        counts = outputs[self.count].reshape(images)
        return [table[: max(int(count), 0)] for table, count in zip(tables, counts, strict=True)]

    def _sizes(self, boxes: Array) -> tuple[int, int]:
        if boxes.ndim != 2 + self.has_image_axis:
            raise ValueError(f"'{self.name}' has {boxes.ndim} axes")
        return (boxes.shape[0], boxes.shape[1]) if self.has_image_axis else (1, boxes.shape[0])


def find_layout(
    answers: Sequence[tuple[Feed, Feed]], outputs: Sequence[str], stated: Mapping[str, OutputKind], by_row: bool
) -> Layout | None:
    """Return the layout of the model's detections, if it has any.

    `answers` pairs requests with the reference's outputs.
    """
    named = [name for name in outputs if name in stated and stated[name].kind == "detections"]
    free = [name for name in outputs if name not in stated or name in named]
    # An output of four columns is tried first, since it can only be the boxes.
    for name in named or sorted(free, key=lambda name: answers[0][1][name].shape[-1:] != (4,)):
        layout = _layout_around(name, answers, free, stated.get(name), by_row)
        if layout:
            return layout
    if named:
        message = "`output_kinds` calls it detections, but it is not a list of boxes with four coordinates each."
        raise BadInput("spec-invalid", named[0], message, "Name the output of shape [images, boxes, 4 or more].")
    return None


def _layout_around(
    name: str, answers: Sequence[tuple[Feed, Feed]], free: Sequence[str], stated: OutputKind | None, by_row: bool
) -> Layout | None:
    """Return the layout that has its boxes in the output `name`, or None if that output is no list of detections."""
    arrays = [outputs[name] for _, outputs in answers]
    first, rank = arrays[0], arrays[0].ndim
    ranks = (3,) if by_row else (2, 3)
    if rank not in ranks or first.dtype.kind in "OUS":
        return None
    if len({(array.ndim, array.shape[-1:]) for array in arrays}) > 1 or not (stated or 2 <= first.shape[-1] <= 128):
        return None
    widths = {name: first.shape[-1]}
    for other in free:
        if other == name or answers[0][1][other].dtype.kind in "OUS":
            continue
        tails = {outputs[other].shape[rank - 1 :] for _, outputs in answers}
        if len(tails) == 1 and all(o[other].shape[: rank - 1] == o[name].shape[:-1] for _, o in answers):
            widths[other] = int(np.prod(tails.pop()))
    layout = Layout(widths, rank == 3)
    table = np.concatenate([table for _, outputs in answers for table in layout.tables(outputs)])
    varies = _varies_with_values(answers, name)
    if not is_float(first) and not stated:
        is_set = varies and rank == 2 and len(widths) == 1
        return replace(layout, keys=tuple(range(widths[name])), reason="it lists indices") if is_set else None
    if widths[name] < 4 or not (len(table) or stated):
        return None
    layout = _with_columns(layout, table[np.isfinite(table).all(axis=1) & table.any(axis=1)], stated)
    layout = replace(layout, count=_count_output(layout, answers, free))
    reason = "the spec says so" if stated else _why_detections(layout, answers, varies)
    return replace(layout, reason=reason) if reason else None


def _varies_with_values(answers: Sequence[tuple[Feed, Feed]], name: str) -> bool:
    """Do requests of one shape get lists of different lengths?"""
    lengths: dict[str, set[int]] = {}
    for feed, outputs in answers:
        lengths.setdefault(repr(shapes_of(feed)), set()).add(outputs[name].shape[-2])
    return any(len(seen) > 1 for seen in lengths.values())


def _with_columns(layout: Layout, table: Array, stated: OutputKind | None) -> Layout:
    """Return the layout with its columns of boxes, scores and keys, as the spec states or the values suggest."""
    columns = layout.widths[layout.name]
    is_whole = (table == np.round(table)).all(axis=0)
    starts = [start for start in range(min(columns - 4, _LAST_BOX_COLUMN) + 1) if not is_whole[start : start + 4].any()]
    with_corners = [start for start in starts or [0] if has_corners(table[:, start : start + 4])]
    box = (with_corners or starts or [0])[0]
    if stated and stated.box_column is not None:
        box = stated.box_column
    is_sized = (table[:, box + 2 : box + 4] >= 0).all()
    box_format: BoxFormat = "cxcywh" if is_sized and not has_corners(table[:, box : box + 4]) else "xyxy"

    # Only narrow outputs hold scores and classes; a wide one holds masks or features.
    offsets = dict(zip(layout.widths, np.cumsum([0, *layout.widths.values()]).tolist(), strict=False))
    narrow = [*range(min(columns, 7)), *(offsets[name] for name, width in layout.widths.items() if width == 1)]
    others = [column for column in narrow if not box <= column < box + 4]
    is_rejected = (table == -1) | (table < MASKED_BELOW)
    is_score = ~is_whole & (table <= 1).all(axis=0) & ((table >= 0) | is_rejected).all(axis=0)
    score = next((column for column in others if is_score[column]), None)
    if stated and stated.scores:
        if stated.scores not in offsets:
            message = f"Its `scores`, '{stated.scores}', is not an output with one value for each box."
            raise BadInput("spec-invalid", layout.name, message, suggest(stated.scores, offsets))
        score = offsets[stated.scores]
    if stated and stated.score_column is not None:
        score = stated.score_column
    if box + 4 > columns or (score or 0) >= table.shape[1]:
        message = f"`output_kinds` names a column past the {columns} that it has."
        raise BadInput("spec-invalid", layout.name, message, "Count the columns from 0.")
    keys = tuple(column for column in others if is_whole[column] and column != score)
    return replace(layout, box=box, box_format=(stated and stated.box_format) or box_format, score=score, keys=keys)


def _count_output(layout: Layout, answers: Sequence[tuple[Feed, Feed]], free: Sequence[str]) -> str | None:
    """Return the output that says how many rows of each table are in use, if there is one."""
    used = [[len(table) for table in layout.tables(outputs)] for _, outputs in answers]
    for name in free:
        if name in layout.widths:
            continue
        counts = [outputs[name].ravel().tolist() for _, outputs in answers]
        # A count may also leave out rows that are not blank.
        could_count = answers[0][1][name].dtype.kind in "iu" and list(map(len, counts)) == list(map(len, used))
        if counts == used or (could_count and _are_the_best(layout, answers, counts)):
            return name
    return None


def _are_the_best(layout: Layout, answers: Sequence[tuple[Feed, Feed]], counts: Sequence[Sequence[int]]) -> bool:
    """Does one score divide the rows that these counts include from those that they leave out?"""
    if layout.score is None:
        return False
    scores = [table[:, layout.score] for _, outputs in answers for table in layout.tables(outputs)]
    pairs = list(zip(scores, (count for request in counts for count in request), strict=True))
    kept, left = np.concatenate([row[:n] for row, n in pairs]), np.concatenate([row[n:] for row, n in pairs])
    return bool(kept.size and kept.min() >= left.max(initial=0))


def _why_detections(layout: Layout, answers: Sequence[tuple[Feed, Feed]], varies: bool) -> str | None:
    """Return why the table is a list of detections, or None if it is not.

    A detector's raw head also has boxes and scores, but each in a fixed place, where it can be compared as it is.
    """
    if varies:
        return "the number of its boxes depends on the image"
    if layout.score is None:
        return None
    tables = [table for _, outputs in answers for table in layout.tables(outputs)]
    steps = np.concatenate([np.diff(table[:, layout.score]) for table in tables])
    if layout.count:
        return f"'{layout.count}' counts its boxes"
    if len(steps) >= 16 and (steps <= 0).all():
        return "its boxes are sorted by their scores"
    is_uneven = len(set(map(len, tables))) > 1 and layout.box_format == "xyxy"
    if is_uneven and has_corners(np.concatenate(tables)[:, layout.box :][:, :4]):
        return "the number of its boxes depends on the image"
    return None
