"""Faults of a detector that gives a count and padded lists, as NMS plugins do."""

import numpy as np
import pytest
from judged import scores
from nms_models import EFFICIENT, efficient_nms

from tritongen.accuracy.judge import describe, worst_score

_RNG = np.random.default_rng(0)
SCENES = {"boxes": _RNG.uniform(0.2, 1, (24, 12, 4)), "scores": _RNG.uniform(0, 1, (24, 12, 2)) ** 3}


def answer(feed=SCENES, **changes):
    found = efficient_nms(feed, EFFICIENT | {"max_output_boxes": 24, "score_threshold": 0.3} | changes)
    return {name: array.astype(np.int32 if name in ("count", "cls") else np.float32) for name, array in found.items()}


def verdict(found, expected, **checks):
    return worst_score(scores([(found, expected)], "fp16", **checks))


@pytest.mark.parametrize("threshold", [0.3, 0.001])
def test_half_precision_passes(threshold):
    """At the lower threshold the plugin lists rejected boxes too, with a score of -32768."""
    rounded = {name: array.astype(np.float16).astype(float) for name, array in SCENES.items()}
    found = verdict(answer(rounded, score_threshold=threshold), answer(score_threshold=threshold))
    assert (found.kind, found.passed) == ("detections", True), describe(found)


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (answer(iou_threshold=0.7), "is new"),
        (answer(iou_threshold=0.3), "is lost"),
        (answer(box_coding=0), "lost or new"),
        (answer() | {"cls": answer()["cls"] + 1}, "lost or new"),
        (answer(score_threshold=0.1), "though the reference gives none below 0.30"),
        (answer() | {"count": answer()["count"] + 1}, "'count' counts more boxes than there are"),
        (answer() | {"count": answer()["count"] - 1}, "is lost"),
    ],
    ids=["high IoU", "low IoU", "box coding", "shifted classes", "low threshold", "high count", "low count"],
)
def test_faults_fail(found, said):
    score = verdict(found, answer())
    assert not score.passed and said in describe(score)


def test_boxes_that_clients_are_said_to_drop_do_not_matter():
    kinds = {"kept": {"kind": "detections", "threshold": 0.3}}
    assert verdict(answer(score_threshold=0.1), answer(), output_kinds=kinds).passed
