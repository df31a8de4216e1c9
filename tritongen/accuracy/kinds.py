"""Infers an output's kind from its name and from the reference's answers, where the spec does not state it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tritongen.accuracy.boxes import has_corners
from tritongen.accuracy.meaning import MASKED_BELOW, Meaning
from tritongen.data.arrays import Array, is_float
from tritongen.errors import BadInput
from tritongen.records.checks import BoxFormat, Kind, OutputKind

_MOST_VALUES = 1 << 18
_MOST_MASK_CLASSES = 200
_FEW_CHANNELS, _LARGEST_LOGIT = 16, 30
_UNLIKE_SPREADS = 20
"""Channels whose spreads differ by this factor are in different units, so no client takes the highest of them."""
_NAMES: dict[Kind, str] = {
    "classes": r"logit|prob|class|score|label",
    "embedding": r"emb|hidden|feat|pool|vector|encod|present|latent",
    "mask": r"mask|seg",
    "regression": r"regress|price|forecast|coord|box",
}


@dataclass(frozen=True)
class Survey:
    """The reference's first answers for one output, each with its rows on axis 0 and at least one more axis."""

    name: str
    arrays: Sequence[Array]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """With -1 where the answers differ in size."""
        sizes = zip(*(array.shape for array in self.arrays), strict=False)
        return (-1, *(seen[0] if len(set(seen)) == 1 else -1 for seen in list(sizes)[1:]))

    @cached_property
    def values(self) -> Array:
        """A selection of the finite ones, which includes the lowest and the highest."""
        finite = [array[np.isfinite(array)] for array in self.arrays]
        ends = [float(end) for flat in finite if flat.size for end in (flat.min(), flat.max())]
        return np.concatenate([ends, *map(self._thinned, finite)])

    def extremes(self, axis: int) -> tuple[Array, Array]:
        """Each channel's lowest value, and its highest."""
        others = tuple(other for other in range(len(self.shape)) if other != axis)
        lows, highs = ([reduce(array, others) for array in self.arrays] for reduce in (np.min, np.max))
        return np.min(lows, axis=0), np.max(highs, axis=0)

    def along(self, axis: int) -> Array:
        """As [observations, channels]."""
        size = self.shape[axis]
        matrix = np.concatenate([self._thinned(np.moveaxis(a, axis, -1).reshape(-1, size)) for a in self.arrays])
        return np.asarray(np.nan_to_num(matrix, posinf=0, neginf=0))

    def _thinned(self, array: Array) -> Array:
        # An odd step does not land on the same few channels every time.
        return array[:: array.size * len(self.arrays) // _MOST_VALUES | 1].astype(np.float64)

    def is_named_as(self, kind: Kind) -> bool:
        return bool(re.search(_NAMES[kind], self.name.lower()))


def meaning_of(survey: Survey, stated: OutputKind | None, class_names: Sequence[str], has_classes: bool) -> Meaning:
    """`has_classes` says that a label file or labelled samples show this output to be about classes."""
    if not is_float(survey.arrays[0]):
        found = _of_integers(survey)
        found = replace(found, kind=stated.kind, reason="the spec says so") if stated else found
    else:
        found = _as_stated(survey, stated) if stated else _of_floats(survey, has_classes)
        found = replace(found, has_masked_scores=_has_masked_scores(survey.values))
    return replace(found, names=class_names)


def _of_integers(survey: Survey) -> Meaning:
    if survey.arrays[0].dtype.kind in "OUS":
        return Meaning("values", "it is text")
    distinct = np.unique(survey.values)
    if set(distinct[:3]) <= {0, 1} and survey.shape[1:] != (1,):
        return Meaning("mask", "it holds only 0 and 1", _channel_axis(survey), threshold=0.5)
    if len(survey.shape) == 2:
        return Meaning("classes", "it holds a whole number for each row or position")
    if len(distinct) <= _MOST_MASK_CLASSES:
        return Meaning("mask", "it is a map of a few whole numbers")
    return Meaning("values", "it is a map of many whole numbers")


def _of_floats(survey: Survey, has_classes: bool) -> Meaning:
    shape, axis = survey.shape, _channel_axis(survey)
    top: Kind = "mask" if len(shape) > 3 else "classes"
    crossing: Kind = "mask" if len(shape) > 3 or survey.is_named_as("mask") else "scores"
    width = shape[axis] if axis else 1
    is_named = has_classes or survey.is_named_as("classes") or survey.is_named_as("mask")
    if not survey.values.size:
        return Meaning("values", "it holds no numbers")
    if softmax := _softmax_axis(survey):
        return Meaning(top, "its values are positive and sum to 1", softmax, is_softmax=True)
    if box_format := _box_format(survey):
        return Meaning("detections", "its name says that each position holds a box", box_format=box_format)
    if not is_named and (reason := _why_embedding(survey)):
        return Meaning("embedding", reason, has_unit_length=_has_unit_length(survey))
    if _are_probabilities(survey.values):
        if len(shape) > 3 and width == 3 and not is_named:
            return Meaning("values", "it looks like an image")
        return Meaning(crossing, "its values lie between 0 and 1", axis, 0.5, probabilities=np.array(True))
    if mixed := _scores_beside_other_channels(survey):
        return Meaning("scores", "some of its channels lie between 0 and 1", mixed[0], 0.5, probabilities=mixed[1])
    if width == 1 or (axis is None and not is_named):
        is_signed = survey.values.min() < 0 < survey.values.max()
        if is_signed and (len(shape) > 2 or is_named):
            return Meaning(crossing, "it has one channel, on both sides of 0", None, 0.0)
        return Meaning("regression" if shape[1:] == (1,) else "values", "it has one channel")
    if is_named:
        return Meaning(top, "it has labels" if has_classes else "its name says so", axis)
    if axis and not survey.is_named_as("regression") and _compete(survey, axis):
        return Meaning(top, "its channels are on one scale, and the highest differs between samples", axis)
    return Meaning("regression" if len(shape) == 2 else "values", "its channels do not compete for the highest value")


def _as_stated(survey: Survey, stated: OutputKind) -> Meaning:
    rank, kind, reason = len(survey.shape), stated.kind, "the spec says so"
    if stated.axis is not None and not 0 < stated.axis % rank == stated.axis + rank * (stated.axis < 0):
        message = f"`output_kinds` gives it the axis {stated.axis}, but it has {rank} axes, and axis 0 holds its rows."
        raise BadInput("spec-invalid", survey.name, message, f"Choose an axis from 1 to {rank - 1}.")
    if kind not in ("classes", "scores", "mask"):
        return Meaning(kind, reason)
    mixed = _scores_beside_other_channels(survey) if kind == "scores" else None
    axis = stated.axis % rank if stated.axis is not None else _softmax_axis(survey) or _channel_axis(survey)
    if kind != "scores" and stated.threshold is None and axis and survey.shape[axis] != 1:
        return Meaning(kind, reason, axis, is_softmax=_softmax_axis(survey) == axis)
    if mixed and stated.axis in (None, mixed[0], mixed[0] - rank):
        return Meaning(kind, reason, mixed[0], _or(stated.threshold, 0.5), probabilities=mixed[1])
    if _are_probabilities(survey.values):
        return Meaning(kind, reason, axis, _or(stated.threshold, 0.5), probabilities=np.array(True))
    return Meaning(kind, reason, axis, _or(stated.threshold, 0.0))


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _channel_axis(survey: Survey) -> int | None:
    """The last axis, or for an image in NCHW order, the one after the rows."""
    shape, last = survey.shape, len(survey.shape) - 1
    if last < 3:
        is_picture = last == 2 and (shape[2] < 0 or shape[1] == shape[2] or survey.is_named_as("mask"))
        return None if is_picture and not survey.is_named_as("classes") else last
    is_square = shape[1] == shape[2] != shape[-1]
    is_last = shape[1] < 0 or (shape[-1] != shape[-2] and shape[-1] > 0 and (is_square or 2 * shape[-1] <= shape[1]))
    return last if is_last else 1


def _softmax_axis(survey: Survey) -> int | None:
    if not _are_probabilities(survey.values):
        return None
    for axis in dict.fromkeys([len(survey.shape) - 1, 1]):
        sums = [array.astype(np.float64).sum(axis) for array in survey.arrays[:8] if array.shape[axis] > 1]
        if sums and all(np.allclose(total, 1, atol=5e-3) for total in sums):
            return axis
    return None


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and 0 < values.max() <= 1 + 1e-6)


def _box_format(survey: Survey) -> BoxFormat | None:
    """Offsets from anchors are named as boxes too, but have neither corners nor sizes."""
    if "box" not in survey.name.lower() or len(survey.shape) > 3 or survey.shape[-1] != 4:
        return None
    boxes = survey.along(-1)
    return "xyxy" if has_corners(boxes) else "cxcywh" if (boxes[:, 2:] >= 0).all() else None


def _has_unit_length(survey: Survey) -> bool:
    return bool(np.allclose(np.linalg.norm(survey.along(-1), axis=1), 1, atol=5e-3))


def _why_embedding(survey: Survey) -> str | None:
    width = survey.shape[-1]
    if len(survey.shape) > 3 or width < 2:
        return None
    if _has_unit_length(survey):
        return "its vectors have length 1"
    if survey.is_named_as("embedding"):
        return "its name says so"
    is_usual_width = width >= 128 and width % 64 == 0 and _channel_axis(survey) is not None
    is_plain = not _are_probabilities(survey.values) and not _scores_beside_other_channels(survey)
    return f"its {width} channels are a usual width for one" if is_usual_width and is_plain else None


def _scores_beside_other_channels(survey: Survey) -> tuple[int, Array] | None:
    """As in a detector's head, where one axis holds both pixel coordinates and probabilities."""
    rank = len(survey.shape)
    for axis in sorted((axis for axis in range(1, rank) if survey.shape[axis] > 1), key=survey.shape.__getitem__):
        low, high = survey.extremes(axis)
        inside = (low >= 0) & (high <= 1 + 1e-6) & (high > low)
        largest = np.maximum(high, -low)[~inside].max(initial=0)
        # Among many logits, some stay between 0 and 1 by chance. Scores stand together, or beside pixels.
        is_block = len(inside) <= 2 * inside.sum() and np.abs(np.diff(inside)).sum() <= 2
        is_few = len(inside) <= _FEW_CHANNELS and "logit" not in survey.name.lower()
        if not inside.any() or largest <= (1 if is_block or is_few else _LARGEST_LOGIT):
            continue
        # A channel that a ReLU has nearly silenced lies there too, but is mostly exactly 0.
        matrix = survey.along(axis)[:, inside]
        if len(matrix) >= 8 and (matrix > 0).mean() > 0.9:
            return axis, inside.reshape([-1 if other == axis else 1 for other in range(rank)])
    return None


def _compete(survey: Survey, axis: int) -> bool:
    width = survey.shape[axis]
    if width < 2 or (len(survey.shape) > 2 and (width > _MOST_MASK_CLASSES or width % 64 == 0)):
        return False
    matrix = survey.along(axis)
    spreads = matrix.std(axis=0)
    narrow, wide = np.quantile(spreads, [0.3, 0.9], method="nearest")
    if len(matrix) < 8 or wide > _UNLIKE_SPREADS * narrow:
        return False
    is_image = len(survey.shape) > 3 and width == 3 and spreads.all() and np.corrcoef(matrix.T).min() > 0.5
    return not is_image and len(np.unique(matrix.argmax(axis=1))) > 1


def _has_masked_scores(values: Array) -> bool:
    is_masked = values < MASKED_BELOW
    return bool(is_masked.any() and not is_masked.all() and np.abs(values[~is_masked]).max() < -MASKED_BELOW / 5)
