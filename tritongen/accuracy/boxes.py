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
    """Return the IoU of boxes given by their corners. It is 0 if only one of the two has its corners swapped."""
    first, first_signs = _grown(first, rounding)
    second, second_signs = _grown(second, rounding)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = np.maximum(sides, 0).prod(axis=-1)
    union = sum((box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (first, second)) - intersection
    is_same_way = (first_signs * second_signs >= 0).all(axis=-1)
    return np.asarray(np.nan_to_num(intersection / np.maximum(union, 1e-300)) * is_same_way)


def lost_precision(overlaps: Array) -> Array:
    """Return the share of the IoU thresholds 0.5 to 0.95 that a box loses, from its IoU with the reference's box.

    Its distance from the reference's box adds, at a right angle, to that box's own distance from the truth.
    """
    return np.asarray(np.minimum((np.hypot(_USUAL_MISS, 1 - overlaps) - _USUAL_MISS) / (1 - MATCHING_IOU), 1))


def _grown(boxes: Array, rounding: float) -> tuple[Array, Array]:
    """Return the boxes grown by their rounding error, so that a box with hardly any area still matches itself.

    Also return the signs of each width and height, with 0 where rounding could flip the sign.
    """
    first, second = boxes[..., :2], boxes[..., 2:]
    margin = rounding * np.abs(boxes).max(axis=-1, keepdims=True, initial=0) + 1e-9
    grown = np.concatenate([np.minimum(first, second) - margin, np.maximum(first, second) + margin], axis=-1)
    return grown, np.sign(second - first) * (np.abs(second - first) > margin)
