"""Detectors: one that lists its boxes, and one that gives a count and padded lists, as NMS plugins do."""

import numpy as np
import pytest
from arrays import half, normal
from judged import judge_replies
from nms_models import EFFICIENT, efficient_nms

from tritongen.accuracy.judge import describe

_RNG = np.random.default_rng(0)
SCENES = {"boxes": _RNG.uniform(0.2, 1, (24, 12, 4)), "scores": _RNG.uniform(0, 1, (24, 12, 2)) ** 3}


def answer(feed=SCENES, **changes):
    found = efficient_nms(feed, EFFICIENT | {"max_output_boxes": 24, "score_threshold": 0.3} | changes)
    return {name: array.astype(np.int32 if name in ("count", "cls") else np.float32) for name, array in found.items()}


def verdict(found, expected, **checks):
    return judge_replies([(found, expected)], "fp16", **checks).score


@pytest.mark.parametrize("threshold", [0.3, 0.001])
def test_half_precision_passes(threshold):
    """At the lower threshold the plugin lists rejected boxes too, with a score of -32768."""
    rounded = {name: array.astype(np.float16).astype(float) for name, array in SCENES.items()}
    found = verdict(answer(rounded, score_threshold=threshold), answer(score_threshold=threshold))
    assert (found.kind, found.passed) == ("detections", True), describe(found)


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (answer(iou_threshold=0.7), "lost or new"),
        (answer(iou_threshold=0.3), "lost or new"),
        (answer(box_coding=0), "lost or new"),
        (answer() | {"cls": answer()["cls"] + 1}, "lost or new"),
        (answer(score_threshold=0.1), "lost or new"),
        (answer() | {"count": answer()["count"] + 1}, "'count' counts more boxes than there are"),
        (answer() | {"count": answer()["count"] - 1}, "lost or new"),
    ],
    ids=["high IoU", "low IoU", "box coding", "shifted classes", "low threshold", "high count", "low count"],
)
def test_faults_fail(found, said):
    score = verdict(found, answer())
    assert not score.passed and said in describe(score)


def test_boxes_that_clients_are_said_to_drop_do_not_matter():
    kinds = {"kept": {"kind": "detections", "threshold": 0.3}}
    assert verdict(answer(score_threshold=0.1), answer(), output_kinds=kinds).passed


def boxes(image):
    random = np.random.default_rng(image)
    corners = random.permutation(8)[: 2 + image % 4, None] * 80 + random.uniform(0, 9, (2 + image % 4, 2))
    rest = np.column_stack([random.uniform(0.31, 1, len(corners)), random.integers(0, 3, len(corners))])
    return np.hstack([corners, corners + 50.5, rest]).astype(np.float32)


def as_table(rows):
    return {"a": rows}


def as_padded_outputs(rows):
    table = np.vstack([rows, np.zeros((8 - len(rows), 6), np.float32)])[None]
    return {"a": np.int32([[len(rows)]]), "b": table[..., 4], "c": table[..., :4], "d": table[..., 5].astype(np.int32)}


def with_row(*row):
    return lambda rows: np.vstack([rows, np.float32(row)])


@pytest.mark.parametrize("form", [as_table, as_padded_outputs])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda rows: half(rows)[::-1], None),
        (lambda rows: rows[rows[:, 4] > 0.32], None),
        (with_row(700.5, 0.5, 750.5, 50.5, 0.9, 1), "lost or new"),
        (lambda rows: rows[rows[:, 5] != 2], "lost or new"),
        (lambda rows: rows[:, [2, 3, 0, 1, 4, 5]], "lost or new"),
        (lambda rows: rows + np.float32([2, 0, 2, 0, 0, 0]), "the coordinates of its boxes"),
        (lambda rows: rows * np.float32([1, 1, 1, 1, 0.9, 1]), "the scores of its boxes"),
    ],
)
def test_boxes_are_matched_by_overlap(change, said, form):
    replies = [[form(side(boxes(image))) for side in (change, np.copy, half)] for image in range(40)]
    found = judge_replies(replies, "fp16", by_row=form is as_padded_outputs)
    assert (found.score.kind, found.passed) == ("detections", said is None), found
    assert (said or "") in found.score.detail


@pytest.mark.parametrize(("pixels", "status"), [(0.5, "passed"), (3, "failed")])
def test_moved_boxes_cost_precision_long_before_their_iou_is_a_half(pixels, status):
    moved = np.float32([pixels, 0, pixels, 0, 0, 0])
    replies = [[as_table(boxes(image) + shift) for shift in (moved, 0, moved)] for image in range(100)]
    found = judge_replies(replies, "int8", by_row=False)
    assert (found.score.passed, found.budget) == (True, status)


def test_what_goes_with_a_box_is_compared_for_the_matched_box():
    def outputs(image, order, factor):
        rows = boxes(image)
        return {"y": rows[::order], "points": factor * normal(len(rows), 17, 2, seed=image)[::order]}

    for factor in (1, -1):
        found = judge_replies([(outputs(n, -1, factor), outputs(n, 1, 1)) for n in range(20)], "fp16", by_row=False)
        assert [score.passed for score in found.scores] == [True, factor == 1]
