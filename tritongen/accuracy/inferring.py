"""Infers an output's kind from the reference's answers, where the spec does not state it. Names play no part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tritongen.accuracy.boxes import has_corners
from tritongen.accuracy.kinds import KINDS
from tritongen.accuracy.meaning import LARGEST_LOGIT, MASKED_BELOW, WIDE, Meaning, softmax
from tritongen.data.arrays import Array, is_float
from tritongen.errors import BadInput
from tritongen.records.checks import Kind, OutputKind

_MOST_VALUES = 1 << 18
_MOST_MASK_CLASSES = 200
_EMBEDDING_WIDTHS = range(64, 8193, 32)
_STATED = "the spec says so"


@dataclass(frozen=True)
class Survey:
    """The reference's first answers for one output, each with its rows on axis 0 and at least one more axis."""

    name: str
    arrays: Sequence[Array]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The answers' shape, with -1 where they differ in size."""
        sizes = zip(*(array.shape for array in self.arrays), strict=False)
        return (-1, *(seen[0] if len(set(seen)) == 1 else -1 for seen in list(sizes)[1:]))

    @cached_property
    def values(self) -> Array:
        """A sample of the finite values, which includes the lowest and the highest."""
        finite = [array[np.isfinite(array)] for array in self.arrays]
        ends = [float(end) for flat in finite if flat.size for end in (flat.min(), flat.max())]
        return np.concatenate([ends, *map(self._thinned, finite)])

    @cached_property
    def channel_axis(self) -> int | None:
        """The last axis, or for an image in NCHW order, the one after the rows. None for a plain picture or series."""
        shape, last = self.shape, len(self.shape) - 1
        if last < 3:
            return None if shape[last] < 0 else last
        is_square = shape[1] == shape[2] != shape[-1]
        is_narrow = shape[-1] != shape[-2] and shape[-1] > 0 and (is_square or 2 * shape[-1] <= shape[1])
        axis = last if shape[1] < 0 or is_narrow else 1
        return None if shape[axis] < 0 else axis

    def along(self, axis: int) -> Array:
        """Return a selection of the values as [observations, channels]."""
        size = self.shape[axis]
        matrix = np.concatenate([self._thinned(np.moveaxis(a, axis, -1).reshape(-1, size)) for a in self.arrays])
        return np.asarray(np.nan_to_num(matrix, posinf=0, neginf=MASKED_BELOW))

    def _thinned(self, array: Array) -> Array:
        # An odd step does not land on the same few channels every time.
        return array[:: array.size * len(self.arrays) // _MOST_VALUES | 1].astype(np.float64)


def meaning_of(survey: Survey, stated: OutputKind | None, has_classes: bool) -> Meaning:
    """Return an output's meaning. `has_classes` is true if a label file or a task metric shows it to hold classes."""
    if not is_float(survey.arrays[0]):
        meaning = _of_integers(survey)
        return replace(meaning, kind=stated.kind, reason=_STATED) if stated else meaning
    with np.errstate(all="ignore"):  # An infinite spread or length only rules a kind out.
        meaning = _of_floats(survey, has_classes)
        meaning = _as_stated(survey, meaning, stated) if stated else meaning
    values = survey.values
    unmasked = values[values > MASKED_BELOW]
    return replace(meaning, has_masked_scores=0 < unmasked.size < values.size and np.abs(unmasked).max() < 1000)


def _of_integers(survey: Survey) -> Meaning:
    if survey.arrays[0].dtype.kind in "OUS":
        return Meaning("classes", "it is text")
    if len(survey.shape) == 2:
        return Meaning("classes", "it holds a whole number for each row or position")
    if len(np.unique(survey.values)) <= _MOST_MASK_CLASSES:
        return Meaning("mask", "it is a map of a few whole numbers")
    if survey.arrays[0].dtype in (np.uint8, np.int16):
        return Meaning("values", "it looks like an image or a sound", survey.channel_axis)
    return Meaning("classes", "it is a map of many whole numbers")


def _of_floats(survey: Survey, has_classes: bool) -> Meaning:
    """Infer what an output of floats means. The first rule that fits wins."""
    shape, axis, values = survey.shape, survey.channel_axis, survey.values
    top: Kind = "mask" if len(shape) > 3 else "classes"
    if softmax_axis := _softmax_axis(survey):
        return Meaning(top, "its values sum to 1", softmax_axis, is_softmax=True, probabilities=np.array(True))
    matrix = survey.along(axis) if axis else values[:, None]
    width = matrix.shape[1]
    if width > 1 and np.allclose(np.linalg.norm(matrix, axis=1), 1, atol=5e-3):
        return Meaning("embedding", "its vectors have length 1", axis)
    if len(shape) == 3 and shape[1] > 2 and width == 2 and (matrix >= 0).mean() > 0.95:
        return Meaning("keypoints", "it holds pairs of coordinates", axis)
    is_signal = width > 2 and _neighbours_are_alike(matrix)
    if _are_probabilities(values) and not is_signal:
        crossing: Kind = "mask" if len(shape) > 3 else "scores"
        return Meaning(crossing, "its values lie between 0 and 1", axis, 0.5, probabilities=np.array(True))
    if mixed := _scores_beside_other_channels(survey):
        return Meaning("scores", "some of its channels lie between 0 and 1", mixed[0], 0.5, probabilities=mixed[1])
    if width == 1:
        return Meaning("values", "it has one channel", axis)
    if has_classes:
        return Meaning(top, "it has labels", axis)
    if len(shape) <= 3 and width == 4 and has_corners(matrix) and (matrix >= 0).mean() > 0.9:
        return Meaning("regression", "it holds the corners of boxes", axis, box_format="xyxy")
    if width in _EMBEDDING_WIDTHS and not is_signal:
        return Meaning("embedding", f"its {width} channels are a usual width for one", axis)
    if not is_signal and _look_like_logits(matrix):
        return Meaning(top, "one of its channels is usually well ahead, and not always the same", axis)
    return Meaning("regression", "its channels do not compete for the highest value", axis)


def _as_stated(survey: Survey, inferred: Meaning, stated: OutputKind) -> Meaning:
    rank = len(survey.shape)
    if stated.axis is not None and (stated.axis % rank == 0 or not -rank < stated.axis < rank):
        message = f"`output_kinds` gives it the axis {stated.axis}, but it has {rank} axes, and axis 0 holds its rows."
        raise BadInput("spec-invalid", survey.name, message, f"Choose an axis from 1 to {rank - 1}.")
    axis = inferred.axis if stated.axis is None else stated.axis % rank
    kind = KINDS[stated.kind]
    kind.check_shape(survey.name, survey.shape)
    meaning = replace(
        inferred,
        kind=stated.kind,
        reason=_STATED,
        axis=axis,
        threshold=None,
        is_softmax=inferred.is_softmax and axis == inferred.axis,
        box_format=stated.box_format or inferred.box_format,
    )
    if not kind.holds_scores:
        meaning = replace(meaning, probabilities=None, is_softmax=False)
    elif _are_probabilities(survey.values):
        meaning = replace(meaning, probabilities=np.array(True))
    return kind.with_options(meaning, stated, inferred, survey.shape)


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


def _neighbours_are_alike(matrix: Array) -> bool:
    """Do neighbouring channels rise and fall together, as the steps of a forecast or the colours of an image do?"""
    centred = matrix - matrix.mean(axis=0)
    return len(matrix) >= 8 and bool((centred[:, 1:] * centred[:, :-1]).mean() > 0.8 * np.square(centred).mean())


def _look_like_logits(matrix: Array) -> bool:
    """Would a softmax be surer of its winner than it is of standardised values, and do the winners differ?"""
    behind = matrix.max(axis=1, keepdims=True) - matrix
    is_in_range = np.quantile(behind[matrix > MASKED_BELOW], 0.9) < 2 * LARGEST_LOGIT
    is_sure = softmax(matrix).max(axis=1).mean() > 1.1 / np.sqrt(matrix.shape[1])
    narrow, wide = np.quantile(matrix.std(axis=0), [0.3, 0.9], method="nearest")
    has_one_scale = wide <= 10 * narrow or not narrow
    return bool(is_in_range and is_sure and has_one_scale and len(np.unique(matrix.argmax(axis=1))) > 1)


def _scores_beside_other_channels(survey: Survey) -> tuple[int, Array] | None:
    """Find an axis that holds both coordinates and probabilities, as in a detector's head."""
    rank = len(survey.shape)
    for axis in sorted((axis for axis in range(1, rank) if survey.shape[axis] > 1), key=survey.shape.__getitem__):
        matrix = survey.along(axis)
        low, high = matrix.min(axis=0), matrix.max(axis=0)
        # A channel that a ReLU has nearly silenced lies there too, but is mostly exactly 0.
        inside = (low >= 0) & (high <= 1 + 1e-6) & (high > low) & ((matrix > 0).mean(axis=0) > 0.9)
        # Among many logits, some stay between 0 and 1 by chance. Scores stand together.
        is_block = len(inside) <= WIDE or (len(inside) <= 2 * inside.sum() and np.abs(np.diff(inside)).sum() <= 2)
        if len(matrix) >= 32 and is_block and inside.any() and np.abs(matrix).max() > 1.01:
            return axis, inside.reshape([-1 if other == axis else 1 for other in range(rank)])
    return None
