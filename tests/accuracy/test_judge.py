"""The first question, on arrays: which errors must not hide, and which must not raise an alarm."""

import numpy as np
import pytest
from arrays import HEAD, half, normal, sigmoid, softmax
from judged import NOISE, judge_arrays, judge_replies, noisy

from tritongen.accuracy.judge import Judge
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.reference_stats import Outputs
from tritongen.spec.schema import Checks

LOW = ["fp16", "int8"]


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("shape", [(2000, 1), (600, 3), (300, 1000), (100, 24, 32), (64, 3, 16, 16)])
@pytest.mark.parametrize("seed", range(3))
def test_another_right_conversion_passes(shape, precision, seed):
    """Its error is unrelated to the simulation's, and half as large again."""
    values = normal(*shape, seed=seed)
    found = judge_arrays(noisy(values, 1.5 * NOISE[precision], seed=seed + 10), values, precision)
    assert found.passed, found


def test_the_limit_is_each_models_own():
    values = normal(400, 8)
    served = noisy(values, 0.048, seed=1)
    assert judge_arrays(served, values, "int8", right=noisy(values, 0.04)).score.passed
    exact = judge_arrays(served, values, "int8", right=noisy(values, 0.002)).score
    assert not exact.passed and exact.ratio >= 23
    assert exact.detail.startswith("it has 2") and "times the error that INT8 should have on this model" in exact.detail


@pytest.mark.parametrize(
    ("change", "said"), [(lambda y: 1.04 * y, "a gain of 1.04"), (lambda y: y + 0.04, "a bias of +0.04")]
)
def test_a_gain_or_a_bias_shows_below_the_limit_for_noise(change, said):
    values = normal(400, 24)
    assert judge_arrays(noisy(values, 0.04, seed=1), values, "int8").score.passed
    assert said in judge_arrays(change(values), values, "int8").score.detail


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_scores_cannot_hide_beside_coordinates(order, precision):
    logits, scale = 2 * normal(64, 50, 6), np.float32([640] * 4 + [1] * 2)
    head, right = ((sigmoid(side) * scale).transpose(order) for side in (logits, noisy(logits, NOISE[precision])))
    wrong = (HEAD * np.float32([1] * 5 + [0.6])).transpose(order)
    found = judge_arrays(wrong, head, precision, right).score
    assert (found.passed, found.channel) == (False, (order.index(2), 5))
    assert judge_arrays(half(right), head, precision, right).passed


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("ending", [lambda logits: logits, softmax])
def test_one_class_in_a_thousand(ending, precision):
    logits = 2 * normal(64, 1000)
    wrong, right = logits - 2 * (np.arange(1000) == 417), ending(noisy(logits, NOISE[precision]))
    found = judge_arrays(ending(wrong), ending(logits), precision, right).score
    assert (found.passed, found.channel) == (False, (1, 417))
    assert judge_arrays(half(ending(half(logits))), ending(logits), precision, right).passed


@pytest.mark.parametrize("precision", LOW)
def test_one_wrong_sample_is_named(precision):
    values = normal(600, 20) + 50
    wrong = values.copy()
    wrong[577] = values[3]
    found = judge_arrays(wrong, values, precision).score
    assert (found.passed, found.sample) == (False, 577)


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize(
    "quiet", [100 + 0.02 * normal(200), np.full(200, 3.3), 1e-7 * normal(200), np.maximum(normal(200) - 2.6, 0)]
)
def test_a_channel_that_hardly_varies_raises_no_alarm(quiet, precision):
    values = np.column_stack([normal(200, 5, seed=1), quiet]).astype(np.float32)
    served, right = (half(values + 2e-5 * normal(200, 6, seed=seed)) for seed in (2, 3))
    found = judge_arrays(served, values, precision, right)
    assert found.passed, found


def test_one_unsure_row_of_a_confident_classifier_raises_no_alarm():
    logits = 30 * np.eye(4, dtype=np.float32)[np.arange(400) % 4] + normal(400, 4)
    logits[300] = [1, 1.2, -9, -9]
    noise = 0.1 * normal(400, 4, seed=1)
    right = softmax(logits + noise * (np.arange(400) != 300)[:, None])
    assert judge_arrays(softmax(logits + 0.1 * normal(400, 4, seed=2)), softmax(logits), "int8", right).score.passed


def test_one_dimension_of_an_embedding_fails_nothing_alone():
    vectors = normal(300, 384)
    assert judge_arrays(vectors + 0.3 * normal(300, 1) * (np.arange(384) == 99), vectors, "int8").passed
    assert not judge_arrays(noisy(vectors, 0.1, seed=1), vectors, "int8").score.passed


@pytest.mark.parametrize(("precision", "gain"), [("fp16", 0), ("int8", -1)])
def test_a_narrow_channel_beside_a_wide_one(precision, gain):
    weather, mean = normal(304, 2) * np.float32([8, 3000]), np.float32([113, 5000])
    assert judge_arrays(half(weather + mean), weather + mean, precision).passed
    assert judge_arrays(weather * np.float32([gain, 1]) + mean, weather + mean, precision).score.channel == (1, 0)


def test_a_wrong_position_shows_on_an_axis_whose_size_varies():
    def reply(length, gain):
        values = normal(4, length, 32, seed=length)
        served = noisy(values, 0.1, seed=1)
        served[:, -1] *= gain
        return {"y": served}, {"y": values}, {"y": noisy(values, 0.1)}, {"x": values}

    assert judge_replies([reply(length, 1) for length in range(300, 320)], "int8").score.passed
    assert "worst position" in judge_replies([reply(length, 0) for length in range(300, 320)], "int8").score.detail


def test_masked_scores_hide_nothing():
    logits = 3 * normal(64, 30)
    masked, right, wrong = (np.where(np.arange(30) < 10, noisy(logits, n), -1e9) for n in (0, 0.02, 0.5))
    assert not judge_arrays(wrong, masked, "int8", right).score.passed
    assert judge_arrays(np.maximum(right, -16000), masked, "int8", right).passed
    assert "rules out" in judge_arrays(logits, masked, "int8", right).score.detail


def test_sums_and_lengths_of_one_are_kept():
    logits, vectors = 3 * normal(64, 10), normal(64, 96)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert not judge_arrays(0.92 * softmax(logits), softmax(logits), "fp16", softmax(half(logits))).score.passed
    assert not judge_arrays(1.05 * vectors, vectors, "int8").score.passed


@pytest.mark.parametrize("name", ["attention_mask", "input1"])
def test_padding_is_found_by_its_values_and_left_out_except_in_fp32(name):
    steps, mask = normal(64, 24, 30), np.arange(24) < np.arange(64)[:, None] % 20 + 4
    inputs = {"types": (mask & (np.arange(24) > 2)).astype(np.int64), name: mask.astype(np.int64)}

    def passes(precision, where=mask, **checks):
        served = np.where(where[..., None], steps, -steps)
        return judge_arrays(served, steps, precision, inputs=inputs, **checks).score.passed

    assert (passes("fp16"), passes("fp32"), passes("fp16", inputs["types"] > 0)) == (True, False, False)
    assert not passes("fp16", output_kinds={"y": {"kind": "values", "mask": False}})


def test_a_decision_in_the_graph_may_flip_only_where_its_scores_are_tied():
    logits = 3 * normal(64, 128, 60)
    tokens, right = logits.argmax(2), noisy(logits, NOISE["int8"])

    def judged(served):
        return judge_arrays(served, tokens, "int8", right.argmax(2), scores=(logits, right))

    assert judged(noisy(logits, NOISE["int8"], seed=1).argmax(2)).passed
    assert judged(np.concatenate([tokens[:, :-1], tokens[:, -2:-1]], axis=1)).score.channel == (1, 127)
    assert "60 is not one of its classes" in judged(tokens + 1).score.detail


@pytest.mark.parametrize("precision", ["fp32", *LOW])
def test_whole_numbers_without_scores_are_counted(precision):
    classes = normal(400, 5).argmax(1)
    one, many = (np.where(np.arange(400) % step == 7, 5, classes) for step in (400, 10))
    assert judge_arrays(one, classes, precision).score.passed is (precision != "fp32")
    assert "40 values differ" in judge_arrays(many, classes, precision).score.detail


def test_pixels_are_judged_by_their_distance():
    image = 128 + 60 * normal(16, 3, 16, 16)
    ours, theirs = (np.clip(a, 0, 255).astype(np.uint8) for a in (image + 0.1, image))
    assert [judge_arrays(ours, theirs, precision).passed for precision in ("fp16", "fp32")] == [True, False]
    assert not judge_arrays(np.where(theirs == 255, 0, theirs), theirs, "fp16").passed


def test_huge_values_do_not_overflow():
    values = normal(64, 3).astype(np.float64) * 1e200
    assert [judge_arrays(values * gain, values, "fp32", values).passed for gain in (1, 1.01)] == [True, False]


@pytest.mark.parametrize(
    ("values", "said"), [(np.ones((16, 4), np.float32), "same answer"), (np.zeros((16, 0, 4), np.float32), "empty")]
)
def test_a_reference_that_never_varies_proves_nothing(values, said):
    assert said in judge_arrays(values, values, "fp32").score.unproven
    assert judge_arrays(values, values, "fp32", output_kinds={"y": "constant"}).score.unproven is None


def test_stated_limits_replace_the_simulation_or_add_to_it():
    values = normal(200, 32)
    served = noisy(values, 0.2, seed=1)

    def passes(**tolerance):
        return judge_arrays(served, values, "int8", tolerance=tolerance).passed

    assert [passes(), passes(min_cosine=0.5)] == [False, False]
    assert [passes(max_error=0.5), passes(max_error=0.1), passes(max_error=0.5, min_cosine=0.999)] == [
        True,
        False,
        False,
    ]
    assert [passes(max_channel_error=0.3), passes(max_channel_error=0.1)] == [True, False]


def test_without_a_simulation_a_usual_error_is_assumed():
    values = normal(200, 10)
    verdicts = [judge_replies([({"y": noisy(values, n)}, {"y": values})], "fp16").score.passed for n in (0.002, 0.1)]
    assert verdicts == [True, False]


def test_a_simulation_that_overflows_excuses_nothing():
    values = normal(200, 10)
    assert not judge_arrays(-values, values, "fp16", right=values * np.float32(np.inf)).score.passed


@pytest.mark.parametrize(("error", "calls"), [(0, 0), (0.02, 8)])
def test_only_the_first_samples_of_a_right_model_are_simulated(error, calls):
    judge, simulated = Judge(Outputs(["y"], True), limits_for("int8", Checks())), []
    for seed in range(50):
        values = normal(8, 64, seed=seed)

        def simulate(values=values, seed=seed):
            simulated.append(seed)
            return {"y": values + 0.02 * normal(8, 64, seed=seed + 100)}

        judge.add({"x": values}, {"y": values + error * normal(8, 64, seed=seed + 200)}, {"y": values}, simulate)
    assert (judge.scores()[0].passed, len(simulated)) == (True, calls)


def test_later_samples_with_larger_errors_are_simulated_too():
    values = normal(800, 16) * np.where(np.arange(800) < 600, 1, 300)[:, None].astype(np.float32)
    served, right = (values * (1 + 0.02 * normal(800, 16, seed=seed)) for seed in (1, 2))
    assert judge_arrays(served, values, "int8", right).passed
