"""Detectors that end in TensorRT's NMS plugins, and those plugins in plain NumPy, one box at a time."""

import numpy as np
import zoo
from onnx import TensorProto as T

OUTPUTS = ["count", "kept", "conf", "cls"]
EFFICIENT = {
    "plugin_version": "1",
    "background_class": -1,
    "box_coding": 1,
    "iou_threshold": 0.5,
    "score_threshold": 0.25,
    "max_output_boxes": 5,
    "score_activation": 0,
}
BATCHED = {
    "shareLocation": 1,
    "backgroundLabelId": -1,
    "numClasses": 3,
    "topK": 20,
    "keepTopK": 15,
    "scoreThreshold": 0.25,
    "iouThreshold": 0.4,
    "isNormalized": 1,
}


def with_domain(model, domain):
    if domain:
        model.opset_import.add(domain=domain, version=1)
    return model


def detector(kind="EfficientNMS_TRT", domain="TRT", opset=17, rows="n", **changes):
    """Twenty boxes and three classes from `x`. The boxes have a centre and a size, and many overlap."""
    rng, attributes = np.random.default_rng(0), EFFICIENT | changes
    length = attributes["max_output_boxes"]
    nodes = [
        zoo.op("MatMul", "x wb", "offsets"),
        zoo.op("Sigmoid", "offsets", "boxes"),
        zoo.op("MatMul", "x ws", "raw"),
        zoo.op("Add", "raw bias", "logits"),
        zoo.op("Sigmoid", "logits", "scores"),
        zoo.op(kind, "boxes scores", OUTPUTS, domain=domain, **attributes),
    ]
    shapes, types = [[1], [length, 4], [length], [length]], [T.INT32, T.FLOAT, T.FLOAT, T.INT32]
    outputs = [zoo.io(name, [rows, *shape], kind) for name, shape, kind in zip(OUTPUTS, shapes, types, strict=True)]
    weights = {"wb": zoo.rand(rng, 8, 4), "ws": 2 * zoo.rand(rng, 8, 3), "bias": np.float32(-2)}
    return with_domain(zoo.model(nodes, [zoo.io("x", [rows, 20, 8])], outputs, weights, opset=opset), domain)


def plugin_alone(kind, feed, attributes, opset=17):
    types = {np.float32: T.FLOAT, np.float16: T.FLOAT16}
    inputs = [zoo.io(name, [None] * array.ndim, types[array.dtype.type]) for name, array in feed.items()]
    node = zoo.op(kind, list(feed), OUTPUTS, domain="TRT", **attributes)
    model = zoo.model([node], inputs, [], opset=opset)
    for name in OUTPUTS:
        model.graph.output.add(name=name)
    return with_domain(model, "TRT")


def efficient_nms(feed, given):
    boxes, scores, anchors = feed["boxes"], feed["scores"], feed.get("anchors")
    boxes, scores = boxes.reshape(*boxes.shape[:2], -1, 4), scores.reshape(scores.shape[:3])
    least, is_dense = given["score_threshold"], given["score_threshold"] < 0.007
    if given["score_activation"]:
        least = np.log(least / (1 - least)) if least else -32768
    lists = []
    for image in range(len(boxes)):
        candidates = []
        for (anchor, label), score in np.ndenumerate(scores[image]):
            passes = score >= np.float32(least) and label != given["background_class"]
            if passes or is_dense:
                box = boxes[image, anchor, label if boxes.shape[2] > 1 else 0].astype(float)
                prior = None if anchors is None else anchors[image if len(anchors) > 1 else 0, anchor]
                candidates.append(
                    (float(score) if passes else -32768, label, _decoded(box, prior, given["box_coding"]))
                )
        kept = []
        for score, label, box in sorted(candidates, key=lambda candidate: -candidate[0])[:5000]:
            rivals = [other for _, its, other in kept if given.get("class_agnostic") or its == label]
            if len(kept) < given["max_output_boxes"] and all(_iou(box, b) < given["iou_threshold"] for b in rivals):
                kept.append((0.5 + np.tanh(score / 2) / 2 if given["score_activation"] else score, label, box))
        lists.append(kept)
    return _padded(lists, given["max_output_boxes"], 0)


def batched_nms(feed, given):
    boxes, scores, lists = feed["boxes"], feed["scores"], []
    edge = 0 if given["isNormalized"] else 1
    shared_edge = edge if given.get("caffeSemantics", 1) else 0
    for image in range(len(boxes)):
        found = []
        for label in set(range(given["numClasses"])) - {given["backgroundLabelId"]}:
            kept = []
            for anchor in np.argsort(-scores[image, :, label], kind="stable")[: given["topK"]]:
                score, box = scores[image, anchor, label], boxes[image, anchor, 0 if given["shareLocation"] else label]
                overlaps = [_iou(box, other, edge, shared_edge) for _, _, other in kept]
                if score > given["scoreThreshold"] and max(overlaps, default=0) <= given["iouThreshold"]:
                    kept.append((score, label, box))
            found += [(s, c, box.clip(0, 1) if given.get("clipBoxes", 1) else box) for s, c, box in kept]
        lists.append(sorted(found, key=lambda detection: -detection[0])[: given["keepTopK"]])
    return _padded(lists, given["keepTopK"], -1)


def _decoded(box, anchor, has_centre):
    if not has_centre:
        return box if anchor is None else _ordered(box) + _ordered(anchor)
    y, x, height, width = box
    if anchor is not None:
        y, x = y * anchor[2] + anchor[0], x * anchor[3] + anchor[1]
        height, width = anchor[2] * np.exp(height), anchor[3] * np.exp(width)
    return np.array([y - height / 2, x - width / 2, y + height / 2, x + width / 2])


def _ordered(box):
    return np.array([min(box[0], box[2]), min(box[1], box[3]), max(box[0], box[2]), max(box[1], box[3])], float)


def _iou(first, second, edge=0, shared_edge=0):
    a, b = _ordered(first), _ordered(second)
    height, width = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    height, width = (0, 0) if height < 0 or width < 0 else (height, width)
    shared = (height + shared_edge) * (width + shared_edge)
    areas = sum((box[2] - box[0] + edge) * (box[3] - box[1] + edge) for box in (a, b))
    return shared / (areas - shared) if shared > 0 else 0


def _padded(lists, length, no_class):
    count, boxes = np.array([[len(kept)] for kept in lists]), np.zeros((len(lists), length, 4))
    scores, classes = np.zeros((len(lists), length)), np.full((len(lists), length), no_class)
    for image, kept in enumerate(lists):
        for place, detection in enumerate(kept):
            scores[image, place], classes[image, place], boxes[image, place] = detection
    return dict(zip(OUTPUTS, [count, boxes, scores, classes], strict=True))
