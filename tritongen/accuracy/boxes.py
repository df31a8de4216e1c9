"""The geometry of boxes. Each function takes arrays with four coordinates last."""

import numpy as np

from tritongen.data.arrays import Array
from tritongen.records.checks import BoxFormat

MATCHING_IOU = 0.5
_USUAL_MISS = 0.1
"""A good detector's box has an IoU of about 0.9 with the true one."""


def has_corners(boxes: Array) -> bool:
    return not boxes.size or bool((boxes[..., 2:] >= boxes[..., :2]).all(axis=-1).mean() > 0.98)


def corners(boxes: Array, box_format: BoxFormat) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if box_format != "xyxy":
        first = first - second / 2 if box_format == "cxcywh" else first
        second = first + second
    return np.concatenate([first, second], axis=-1)


def overlap(first: Array, second: Array, rounding: float = 1e-3) -> Array:
    """The intersection over union of boxes given by their corners, and 0 where one has them the other way round."""
    (a, a_way), (b, b_way) = _grown(first, rounding), _grown(second, rounding)
    shared = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(axis=-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (a, b))
    return np.asarray(np.nan_to_num(shared / np.maximum(areas - shared, 1e-300)) * (a_way * b_way >= 0).all(axis=-1))


def lost_precision(overlaps: Array) -> Array:
    """Return the share of the IoU thresholds 0.5 to 0.95 that a box loses, from its IoU with the reference's box.

    Its distance from the reference's box adds, at a right angle, to that box's own distance from the truth.
    """
    return np.asarray(np.minimum((np.hypot(_USUAL_MISS, 1 - overlaps) - _USUAL_MISS) / (1 - MATCHING_IOU), 1))


def _grown(boxes: Array, rounding: float) -> tuple[Array, Array]:
    """Grown by its coordinates' rounding, so that a box with hardly any area still matches itself.

    Beside it are the signs of its width and height, with 0 where rounding could turn them.
    """
    first, second = boxes[..., :2], boxes[..., 2:]
    margin = rounding * np.abs(boxes).max(axis=-1, keepdims=True, initial=0) + 1e-9
    grown = np.concatenate([np.minimum(first, second) - margin, np.maximum(first, second) + margin], axis=-1)
    return grown, np.sign(second - first) * (np.abs(second - first) > margin)
