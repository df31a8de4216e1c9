"""The judge on arrays: what must not hide, and what must not raise an alarm."""

import numpy as np
import pytest
from judged import score, scores

from tritongen.accuracy.baseline import Outputs
from tritongen.accuracy.chance import guess_of
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.limits import limits_for
from tritongen.errors import BadInput
from tritongen.graph.reference import scores_key
from tritongen.spec.schema import Checks

LOW = ["fp16", "int8"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def half(array):
    return array.astype(np.float16).astype(np.float32)


HEAD = sigmoid(2 * normal(64, 50, 6)) * np.float32([640] * 4 + [1] * 2)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("y", normal(64, 10), "classes"),
        ("y", softmax(normal(64, 10)), "classes"),
        ("logits", normal(64, 12, 256), "classes"),
        ("y", normal(64, 10).argmax(1), "classes"),
        ("logits", 0.6 * normal(1, 1000) + 0.1 * normal(16, 1000, seed=1), "classes"),
        ("y", sigmoid(normal(64, 5)), "scores"),
        ("y", np.concatenate([normal(64, 50, 4), sigmoid(normal(64, 50, 20))], axis=2), "scores"),
        ("y", HEAD, "scores"),
        ("y", HEAD.transpose(0, 2, 1), "scores"),
        ("y", normal(16, 5, 12, 12), "mask"),
        ("y", normal(16, 12, 12) > 1, "mask"),
        ("y", normal(64, 384), "embedding"),
        ("last_hidden_state", normal(64, 7, 20), "embedding"),
        ("y", normal(64, 1), "regression"),
        ("y", normal(64, 3) * np.float32([1, 300, 1e4]), "regression"),
        ("y", sigmoid(normal(16, 3, 12, 12)), "values"),
        ("y", np.array([f"word {n}" for n in range(16)], object), "values"),
    ],
)
def test_kinds_are_inferred(name, values, kind):
    found = score(values, values, "fp32", name)
    assert (found.kind, found.passed, found.unproven) == (kind, True, None)


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_scores_cannot_hide_beside_coordinates(order, precision):
    wrong = HEAD.copy()
    wrong[..., 5] *= 0.6
    found = score(wrong.transpose(order), HEAD.transpose(order), precision)
    assert (found.passed, found.channel) == (False, (order.index(2), 5))
    assert score(half(HEAD).transpose(order), HEAD.transpose(order), precision).passed


@pytest.mark.parametrize("precision", LOW)
def test_an_offset_hides_nothing(precision):
    logits, level = normal(200, 10) + 1000, normal(200, 1) + 1000
    assert "top class changes" in score(logits + 0.3 * normal(200, 10, seed=1), logits, precision).detail
    assert not score(level + 0.2, level, precision).passed


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("ending", [lambda logits: logits, softmax])
def test_one_class_in_a_thousand(ending, precision):
    logits = 2 * normal(64, 1000)
    wrong = logits.copy()
    wrong[:, 417] -= 2
    found = score(ending(wrong), ending(logits), precision)
    assert (found.passed, found.channel) == (False, (1, 417))
    assert score(half(ending(half(logits))), ending(logits), precision).passed


@pytest.mark.parametrize("precision", LOW)
def test_one_wrong_sample_under_an_offset_is_named(precision):
    values = normal(600, 20) + 500
    wrong = values.copy()
    wrong[577] = values[3]
    found = score(wrong, values, precision)
    assert (found.passed, found.sample) == (False, 577)


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize(
    "quiet", [100 + 0.02 * normal(200), np.full(200, 3.3), 1e-7 * normal(200), np.maximum(normal(200) - 2.6, 0)]
)
def test_a_channel_that_hardly_varies_raises_no_alarm(quiet, precision):
    values = np.column_stack([normal(200, 5, seed=1), quiet]).astype(np.float32)
    found = score(half(values + 2e-5 * normal(200, 6, seed=2)), values, precision)
    assert found.passed, found.detail


def test_a_regression_row_near_zero_raises_no_alarm():
    values = normal(2000, 1)
    assert score(values + 0.02 * normal(2000, 1, seed=1), values, "int8").passed
    assert not score(values + 0.15 * normal(2000, 1, seed=1), values, "int8").passed


def test_a_flip_between_near_ties_is_no_fault():
    logits = normal(200, 10)
    logits[::4, :2] = [4.001, 4]
    flipped = logits.copy()
    flipped[::4, :2] = [4, 4.001]
    found = score(flipped, logits, "fp16")
    assert (found.passed, found.changed) == (True, 0)


@pytest.mark.parametrize("precision", LOW)
def test_rare_positives_count(precision):
    classes = normal(32, 24, 24, 4).argmax(-1)
    classes[:, 0, :2] = 4
    found = score(np.where(classes == 4, 0, classes), classes, precision)
    assert (found.passed, found.agreement > 0.99, "class 4 becomes 0" in found.detail) == (False, True, True)
    ones = normal(32, 24, 24) > 2.6
    assert not score(np.zeros_like(ones), ones, precision).passed


def test_masked_scores_hide_nothing():
    logits = normal(64, 30)
    wrong = np.where(np.arange(30) < 10, logits + normal(64, 30, seed=1), -1e9)
    masked = np.where(np.arange(30) < 10, logits, -1e9)
    assert not score(wrong, masked, "int8", "logits").passed
    assert score(np.maximum(masked, -16000), masked, "fp16", "logits").passed


def boxes(image):
    random = np.random.default_rng(image)
    corners = random.permutation(8)[: 2 + image % 4, None] * 80 + random.uniform(0, 9, (2 + image % 4, 2))
    rest = np.column_stack([random.uniform(0.31, 1, len(corners)), random.integers(0, 3, len(corners))])
    return np.hstack([corners, corners + 50.5, rest]).astype(np.float32)


def as_table(rows):
    return {"y": rows}


def as_padded_outputs(rows):
    table = np.vstack([rows, np.zeros((8 - len(rows), 6), np.float32)])[None]
    parts = {"count": np.int32([[len(rows)]]), "boxes": table[..., :4], "scores": table[..., 4]}
    return parts | {"classes": table[..., 5].astype(np.int32)}


def with_row(*row):
    return lambda rows: np.vstack([rows, np.float32(row)])


@pytest.mark.parametrize("form", [as_table, as_padded_outputs])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda rows: half(rows)[::-1], None),
        (with_row(700.5, 0.5, 750.5, 50.5, 0.3, 1), None),
        (with_row(700.5, 0.5, 750.5, 50.5, 0.9, 1), "with score 0.90 is new"),
        (lambda rows: rows[rows[:, 5] != 2], "of class 2"),
        (lambda rows: rows + np.float32([3, 0, 3, 0, 0, 0]), "differ in overlap"),
        (lambda rows: rows * np.float32([1, 1, 1, 1, 0.9, 1]), "differ in score"),
    ],
)
def test_detections_are_matched_by_overlap(change, said, form):
    pairs = [(form(change(boxes(image))), form(boxes(image))) for image in range(40)]
    found = worst_score(scores(pairs, "fp16", by_row=form is as_padded_outputs))
    assert (found.kind, found.passed) == ("detections", said is None), describe(found)
    assert (said or "") in found.detail


def test_what_goes_with_a_box_is_compared_for_the_matched_box():
    def outputs(image, order, factor):
        rows = boxes(image)
        return {"y": rows[::order], "points": factor * normal(len(rows), 17, 2, seed=image)[::order]}

    for factor in (1, -1):
        found = scores([(outputs(n, -1, factor), outputs(n, 1, 1)) for n in range(20)], "fp16", by_row=False)
        assert [result.passed for result in found] == [True, factor == 1]


@pytest.mark.parametrize(
    ("values", "said"), [(np.ones((16, 4), np.float32), "same answer"), (np.zeros((16, 0, 4), np.float32), "empty")]
)
def test_a_reference_that_never_varies_proves_nothing(values, said):
    assert said in score(values, values, "fp32").unproven
    assert score(values, values, "fp32", output_kinds={"y": "constant"}).unproven is None


def test_the_spec_overrides_the_kind_and_its_threshold():
    values = 0.2 + 0.04 * sigmoid(normal(400, 1))
    wrong = values - 0.002 * (values > 0.22)
    assert score(wrong, values, "fp16", tolerance={"max_channel_error": 1}).passed
    stated = {"y": {"kind": "scores", "threshold": 0.21}}
    assert "falls below 0.21" in score(values - 0.02, values, "fp16", output_kinds=stated).detail
    logits = normal(200, 10)
    noisy = logits + 0.2 * normal(200, 10, seed=1)
    loose = {"max_error": 0.5}
    assert not score(noisy, logits, "int8", tolerance=loose).passed
    assert score(noisy, logits, "int8", tolerance=loose, output_kinds={"y": "values"}).passed


@pytest.mark.parametrize("stated", [{"kind": "classes", "axis": 2}, {"kind": "classes", "axis": 0}, "detections"])
def test_a_kind_that_cannot_be_is_refused(stated):
    with pytest.raises(BadInput, match="output_kinds"):
        score(normal(16, 3), normal(16, 3), "fp32", output_kinds={"y": stated})


def test_a_score_near_chance():
    truth = np.arange(200) % 10
    assert guess_of((truth + 1) % 10, truth) == ("failed", pytest.approx(0.1), 1)
    assert guess_of(np.random.default_rng(0).permutation(truth), truth).status == "failed"
    assert guess_of(np.where(np.arange(200) % 3, truth, 0), truth) is None
    assert guess_of(np.zeros(50, int), np.zeros(50, int)) is None


def test_a_box_with_its_corners_swapped_is_lost():
    tables = [as_table(boxes(image)) for image in range(30)]
    swapped = [{name: a[..., [2, 3, 0, 1, 4, 5]] for name, a in table.items()} for table in tables]
    assert "lost or new" in scores(list(zip(swapped, tables, strict=True)), "fp32", by_row=False)[0].detail


def test_boxes_in_fixed_places_are_judged_by_their_overlap():
    queries = np.concatenate([sigmoid(normal(64, 20, 2)), 0.12 * sigmoid(normal(64, 20, 2, seed=1))], axis=2)
    assert score(half(queries), queries, "fp16", "pred_boxes").passed
    assert "IoU" in score(queries + np.float32([0.03, 0.03, 0, 0]), queries, "int8", "pred_boxes").detail


@pytest.mark.parametrize(("precision", "gain"), [("fp16", 0), ("int8", -1)])
def test_a_narrow_channel_beside_a_wide_one(precision, gain):
    weather, mean = normal(304, 2) * np.float32([8, 3000]), np.float32([1013, 5000])
    assert score(half(weather + mean), weather + mean, precision).passed
    assert score(weather * np.float32([gain, 1]) + mean, weather + mean, precision).channel == (1, 0)


def test_the_last_token_cannot_hide_among_the_others():
    logits = normal(64, 128, 60)
    tokens = logits.argmax(2)
    judge = Judge(Outputs(["tokens"], True), limits_for("fp16", "fp32", False, Checks()))
    found = np.concatenate([tokens[:, :-1], tokens[:, -2:-1]], axis=1)
    judge.add({"x": logits}, {"tokens": found}, {"tokens": tokens, scores_key("tokens"): logits})
    assert "at position 127" in judge.scores()[0].detail


def test_sums_and_lengths_of_one_are_kept():
    probabilities, vectors = softmax(3 * normal(64, 10)), normal(64, 96)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert "sum to 0.75" in score(0.75 * probabilities, probabilities, "int8").detail
    assert "length 1.25" in score(1.25 * vectors, vectors, "int8").detail


def test_in_fp32_an_axis_as_long_as_the_attention_mask_is_judged_whole():
    steps, mask = normal(64, 24, 30), np.tile(np.arange(24) < 15, (64, 1))
    judge = Judge(Outputs(["logits"], True), limits_for("fp32", "fp32", False, Checks()))
    judge.add({"attention_mask": mask}, {"logits": np.where(mask[..., None], steps, -steps)}, {"logits": steps})
    assert not judge.scores()[0].passed


def test_pixels_are_judged_by_their_distance():
    image = 128 + 60 * normal(16, 3, 16, 16)
    ours, theirs = (np.clip(a, 0, 255).astype(np.uint8) for a in (image + 0.1, image))
    assert [score(ours, theirs, precision).passed for precision in ("fp16", "fp32")] == [True, False]
    assert not score(np.where(theirs == 255, 0, theirs), theirs, "fp16").passed


def test_huge_values_do_not_overflow():
    values = normal(64, 3).astype(np.float64) * 1e200
    assert [score(values * gain, values, "fp32").passed for gain in (1, 1.01)] == [True, False]
