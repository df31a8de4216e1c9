"""TensorRT's NMS plugins in standard operators.

ONNX's NonMaxSuppression does not stand for them: it measures overlaps in one way only, and gives a list of indices
for the whole batch. So this is the greedy search itself, as a Loop that keeps one more box of each image in each turn.

Boxes are FP32 of shape [images, anchors, 1 or classes, 4], and scores [images, anchors, classes].
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tritongen.graph.node_writer import NodeWriter

Attributes = Mapping[str, float]
Suppresses = Callable[[NodeWriter, str, str], str]
"""From the candidates [images, n, 4] and a kept box [images, 1, 4], to which candidates it removes, [images, n, 1]."""

_OUT = float("-inf")
"""The score of a box that takes no part."""
_EFFICIENT_CANDIDATES = 5000
"""EfficientNMS looks at no more boxes than these, on every GPU but those of Jetson TX1 and TX2."""
_DENSE_BELOW, _DENSE_REJECTED = 0.007, -32768.0
"""At a lower score threshold, EfficientNMS does not drop the boxes that miss it, but gives them this score."""


class Kept(NamedTuple):
    """The kept boxes, in the order of the plugins' outputs. Each image's list is sorted by score, and padded."""

    count_of_boxes: str
    boxes: str
    scores: str
    classes: str


def efficient_nms(op: NodeWriter, inputs: Sequence[str], settings: Attributes) -> Kept:
    boxes, scores = op("Reshape", inputs[0], [0, 0, -1, 4]), op("Reshape", inputs[1], [0, 0, -1])
    anchors = op("Reshape", inputs[2], [0, 0, 1, 4]) if len(inputs) > 2 else None
    if settings["box_coding"]:
        boxes = _from_centres(op, boxes, anchors)
    elif anchors:
        boxes = op("Add", *(op("Concat", *_ordered(op, part), axis=-1) for part in (boxes, anchors)))
    threshold, dense_below = np.float32(settings["score_threshold"]), np.float32(_DENSE_BELOW)
    if settings["score_activation"]:
        threshold, dense_below = (
            _logit(threshold) if threshold > 0 else np.float32(_DENSE_REJECTED),
            _logit(dense_below),
        )
    passes = _passing(op, scores, _just_below(threshold), int(settings["background_class"]))
    return _suppress(
        op,
        boxes,
        op("Where", passes, scores, _DENSE_REJECTED if threshold < dense_below else _OUT),
        partial(_overlaps_more, limit=_just_below(np.float32(settings["iou_threshold"]))),
        candidates=_EFFICIENT_CANDIDATES,
        length=int(settings["max_output_boxes"]),
        across_classes=bool(settings["class_agnostic"]),
        are_logits=bool(settings["score_activation"]),
    )


def batched_nms(op: NodeWriter, inputs: Sequence[str], settings: Attributes) -> Kept:
    boxes, scores = op("Reshape", inputs[0], [0, 0, -1, 4]), op("Reshape", inputs[1], [0, 0, -1])
    passes = _passing(op, scores, np.float32(settings["scoreThreshold"]), int(settings["backgroundLabelId"]))
    scores = op("Where", passes, scores, _OUT)
    best, places = op.several(2, "TopK", scores, op.at_most(op.size(scores, 1), int(settings["topK"])), axis=1)
    scores = op("ScatterElements", op("Expand", _OUT, op("Shape", scores)), places, best, axis=1)
    edge = 0.0 if settings["isNormalized"] else 1.0
    suppresses = partial(
        _overlaps_more,
        limit=np.float32(settings["iouThreshold"]),
        edge=edge,
        shared_edge=edge if settings["caffeSemantics"] else 0.0,
    )
    candidates, length = int(settings["topK"] * settings["numClasses"]), int(settings["keepTopK"])
    kept = _suppress(op, boxes, scores, suppresses, candidates=candidates, length=length, no_class=-1)
    return kept._replace(boxes=op("Clip", kept.boxes, 0.0, 1.0)) if settings["clipBoxes"] else kept


def static_batched_nms(op: NodeWriter, inputs: Sequence[str], settings: Attributes) -> Kept:
    """The form for fixed shapes gives its count as [images], not [images, 1]."""
    kept = batched_nms(op, inputs, settings)
    return kept._replace(count_of_boxes=op("Reshape", kept.count_of_boxes, [0]))


def _suppress(
    op: NodeWriter,
    boxes: str,
    scores: str,
    suppresses: Suppresses,
    *,
    candidates: int,
    length: int,
    across_classes: bool = False,
    are_logits: bool = False,
    no_class: int = 0,
) -> Kept:
    # ONNX infers no shape through a Loop. Gathering at these slots gives its result that of [images, length] again.
    slots = op("Where", op("IsNaN", op.part(op("Flatten", boxes), 0, 1)), list(range(length)), list(range(length)))
    boxes, scores, classes = _best_first(op, boxes, scores, candidates)
    places = _search(op, boxes, scores, None if across_classes else classes, suppresses, length)
    places = op("GatherElements", places, slots, axis=1)
    is_used = op("Greater", places, -1)
    scores = op("GatherElements", op("Sigmoid", scores) if are_logits else scores, places, axis=1)
    return Kept(
        op.part(op("CumSum", op("Cast", is_used, to=TensorProto.FLOAT), 1), length - 1, length),
        op("Where", op("Reshape", is_used, [0, 0, 1]), _boxes_at(op, boxes, places), 0.0),
        op("Where", is_used, scores, 0.0),
        op("Where", is_used, op("GatherElements", classes, places, axis=1), no_class),
    )


def _best_first(op: NodeWriter, boxes: str, scores: str, most: int) -> tuple[str, str, str]:
    """Return each image's best pairs of a box and a class, as boxes, scores and classes."""
    class_count, boxes_an_anchor = op.size(scores, 2), op.size(boxes, 2)
    scores = op("Flatten", scores)
    scores, pairs = op.several(2, "TopK", scores, op.at_most(op.size(scores, 1), most))
    # Few boxes pass the threshold, so the lists are cut to the longest one in use.
    in_use = op("CumSum", op("Cast", op("Greater", scores, _OUT), to=TensorProto.FLOAT), 1)
    longest = op("Reshape", op("Cast", op("Max", op("ReduceMax", in_use), 1.0), to=TensorProto.INT64), [1])
    scores, pairs = (op("Slice", part, [0], longest, [1]) for part in (scores, pairs))
    classes = op("Mod", pairs, class_count)
    first_of_anchor = op("Mul", op("Div", pairs, class_count), boxes_an_anchor)
    places = op("Add", first_of_anchor, op("Mod", classes, boxes_an_anchor))
    return _boxes_at(op, op("Reshape", boxes, [0, -1, 4]), places), scores, classes


def _search(op: NodeWriter, boxes: str, scores: str, classes: str | None, suppresses: Suppresses, length: int) -> str:
    """Return the places of the boxes that are kept, as [images, length], with -1 after the last one."""
    body = op.for_body()
    turn, goes_on, left, kept = map(body.fresh, ("turn", "goes_on", "left", "kept"))
    best = body("ArgMax", left, axis=1)  # The first that is left, since they are sorted.
    place = body("Where", body("Greater", body("GatherElements", left, best, axis=1), 0.0), best, -1)
    kept_next = body("Where", body("Equal", list(range(length)), turn), place, kept)
    removed = body("Flatten", suppresses(body, boxes, _boxes_at(body, boxes, best)))
    if classes:
        removed = body("And", removed, body("Equal", classes, body("GatherElements", classes, best, axis=1)))
    is_best = body("Equal", _positions(op, scores, 1), best)
    left_next = body("Where", body("Or", removed, is_best), 0.0, left)
    any_left = body("Greater", body("ReduceMax", left_next, keepdims=0), 0.0)

    value, flag, real, whole = helper.make_tensor_value_info, TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT64
    rows = (None, None)
    graph = helper.make_graph(
        body.nodes,
        body.fresh("body"),
        [value(turn, whole, ()), value(goes_on, flag, ()), value(left, real, rows), value(kept, whole, rows)],
        [value(any_left, flag, ()), value(left_next, real, rows), value(kept_next, whole, rows)],
    )
    all_left = op("Cast", op("Greater", scores, _OUT), to=real)
    none_kept = op("Expand", -1, op("Concat", op.size(scores, 0), [length], axis=0))
    return op.several(2, "Loop", length, np.True_, all_left, none_kept, body=graph)[1]


def _overlaps_more(
    op: NodeWriter, boxes: str, kept: str, limit: np.float32, edge: float = 0.0, shared_edge: float = 0.0
) -> str:
    """Test the overlap. `edge` is added to each side of a box, and `shared_edge` to each side of an intersection."""

    def area(sides: str) -> str:
        return op("Mul", op.part(sides, 0, 1), op.part(sides, 1, 2))

    ours, theirs = _ordered(op, boxes), _ordered(op, kept)
    sides = op("Sub", op("Min", ours[1], theirs[1]), op("Max", ours[0], theirs[0]))
    is_apart = op("Less", op("Min", op.part(sides, 0, 1), op.part(sides, 1, 2)), 0.0)
    shared = area(op("Add", op("Where", is_apart, 0.0, sides), shared_edge))
    both = op("Add", *(area(op("Add", op("Sub", high, low), edge)) for low, high in (ours, theirs)))
    return op("Greater", op("Div", shared, op("Sub", both, shared)), limit)


def _passing(op: NodeWriter, scores: str, above: np.float32, background: int) -> str:
    is_background = op("Equal", _positions(op, scores, 2), background)
    return op("And", op("Greater", scores, above), op("Not", is_background))


def _from_centres(op: NodeWriter, boxes: str, anchors: str | None) -> str:
    centres, sizes = op.part(boxes, 0, 2), op.part(boxes, 2, 4)
    if anchors:
        scale = op.part(anchors, 2, 4)
        centres = op("Add", op("Mul", centres, scale), op.part(anchors, 0, 2))
        sizes = op("Mul", op("Exp", sizes), scale)
    halves = op("Mul", sizes, 0.5)
    return op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=-1)


def _ordered(op: NodeWriter, boxes: str) -> tuple[str, str]:
    """Return the lower corner and the higher one."""
    corners = op.part(boxes, 0, 2), op.part(boxes, 2, 4)
    return op("Min", *corners), op("Max", *corners)


def _boxes_at(op: NodeWriter, boxes: str, places: str) -> str:
    return op("GatherElements", boxes, op("Tile", op("Reshape", places, [0, 0, 1]), [1, 1, 4]), axis=1)


def _positions(op: NodeWriter, tensor: str, axis: int) -> str:
    return op("Range", 0, op("Gather", op("Shape", tensor), axis), 1)


def _just_below(limit: np.float32) -> np.float32:
    """Return the next float below `limit`, for use with Greater. GreaterOrEqual came only with opset 12."""
    return np.float32(np.nextafter(limit, np.float32(_OUT)))


def _logit(probability: np.float32) -> np.float32:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.float32(np.log(probability / (1 - probability)))
