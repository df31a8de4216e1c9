"""The second question, on arrays. The simulation is as wrong as the server, so only the budget can fail."""

import numpy as np
import pytest
from arrays import HEAD, normal, sigmoid, softmax
from judged import judge_arrays, noisy

from tritongen.accuracy.chance import guess_of
from tritongen.errors import BadInput


def estimated(served, values, precision="int8", **checks):
    found = judge_arrays(served, values, precision, right=served, **checks)
    assert found.score.passed, found.score.detail
    return found


CORNERS = 300 + 40 * normal(400, 1) + np.float32([0, 0, 100, 100]) + 10 * normal(400, 4, seed=1)
POINTS = 300 + 90 * normal(400, 1, 2) + 30 * normal(400, 17, 2, seed=1)
FORECAST = np.exp(normal(64, 1)) * (5 + np.sin(np.arange(96) / 4 + normal(64, 1, seed=1))).astype(np.float32)


@pytest.mark.parametrize("name", ["y", "logits", "embedding", "boxes", "forecast"])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (3 * normal(64, 10), "classes"),
        (softmax(normal(64, 10)), "classes"),
        (3 * normal(64, 12, 9), "classes"),
        (normal(64, 10).argmax(1), "classes"),
        (np.array([f"word {n}" for n in range(16)], object), "classes"),
        (sigmoid(normal(64, 5)), "scores"),
        (np.concatenate([normal(64, 50, 4), sigmoid(normal(64, 50, 20))], axis=2), "scores"),
        (HEAD, "scores"),
        (HEAD.transpose(0, 2, 1), "scores"),
        (3 * normal(16, 5, 12, 12), "mask"),
        (normal(16, 12, 12) > 1, "mask"),
        (normal(64, 384), "embedding"),
        (normal(16, 7, 768), "embedding"),
        (POINTS, "keypoints"),
        (CORNERS, "regression"),
        (FORECAST, "regression"),
        (normal(64, 3) * np.float32([1, 300, 1e4]), "regression"),
        (normal(64, 1), "values"),
    ],
)
def test_kinds_are_inferred_from_values_alone(values, kind, name):
    found = judge_arrays(values, values, "fp32", name=name)
    assert (found.score.kind, found.passed, found.score.unproven) == (kind, True, None)
    assert judge_arrays(values, values, "fp32", name=name, output_kinds={name: kind}).estimates == found.estimates


@pytest.mark.parametrize("noise", [0.4, 0.7, 1.0])
@pytest.mark.parametrize("ending", [lambda logits: logits, softmax])
def test_the_estimate_is_near_the_true_loss_of_a_classifier(ending, noise):
    logits = 3 * normal(20000, 20)
    labels = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    served = logits + noise * normal(20000, 20, seed=2)
    true_loss = (logits.argmax(1) == labels).mean() - (served.argmax(1) == labels).mean()
    (estimate,) = estimated(ending(served), ending(logits)).estimates
    assert estimate.drop == pytest.approx(true_loss, abs=0.005)
    assert (estimate.status, estimate.is_estimate, estimate.name) == ("failed", True, "estimated top-1 of 'y'")


def test_a_flip_between_near_ties_costs_next_to_nothing():
    logits = 3 * normal(200, 10)
    logits[::4, :2] = [14.001, 14]
    flipped = logits.copy()
    flipped[::4, :2] = [14, 14.001]
    found = estimated(flipped, logits, "fp16")
    assert (found.passed, found.score.changed) == (True, 0.25)


def test_too_few_samples_are_inconclusive_and_the_number_given_settles_it():
    logits = 3 * normal(4000, 20)
    served = logits + 0.2 * normal(4000, 20, seed=2)
    (few,) = estimated(served[:24], logits[:24]).estimates
    assert few.status == "inconclusive"
    assert estimated(served[: 3 * few.samples_needed], logits[: 3 * few.samples_needed]).budget == "passed"
    assert estimated(logits[:3] + 1e-3, logits[:3], "fp16").budget == "passed"


def test_generated_inputs_cannot_fail_a_quantized_model():
    values = normal(64, 3)
    served = noisy(values, 0.5)
    assert [estimated(served, values, one, is_generated=True).budget for one in ("int8", "fp16")] == [
        "inconclusive",
        "failed",
    ]


def by_query(seed):
    return np.repeat(4 * normal(250, 1), 8, axis=0) + 0.3 * normal(2000, 1, seed=seed)


RARE = 1.5 * normal(4000, 1) - 7
MASK = 3 * normal(64, 1, 24, 24) - 6
CASES = {
    "multi-label": (lambda n: sigmoid(noisy(3 * normal(600, 20) - 4, n)), 0.02, 0.25, {}),
    "rare events": (lambda n: sigmoid(RARE + n), 0.02, 0.6, {}),
    "stated threshold": (lambda n: 40 + 5 * normal(900, 1) + n, 0.02, 1.0, {"kind": "scores", "threshold": 48}),
    "ranking": (lambda n: by_query(1) + n * normal(2000, 1, seed=2), 0.01, 0.2, {"kind": "ranking", "group_size": 8}),
    "small masks": (lambda n: sigmoid(MASK + n), 0.05, 0.7, {}),
    "boxes": (lambda n: CORNERS + n, 0.5, 3, {}),
    "key points": (lambda n: POINTS + n, 0.3, 3, {}),
    "embeddings": (lambda n: noisy(normal(600, 8) @ normal(8, 64, seed=1), n), 0.03, 1.0, {}),
    "regression": (lambda n: noisy(normal(600, 3) * np.float32([1, 300, 1e4]) + 400, n), 0.03, 0.15, {}),
    "values under an offset": (lambda n: 1000 + normal(600, 1) + n, 0.02, 0.2, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_what_clients_decide_by_is_held_to_the_budget(case):
    answer, harmless, harmful, kind = CASES[case]
    checks = {"output_kinds": {"y": kind}} if kind else {}
    assert [estimated(answer(n), answer(0), **checks).budget for n in (harmless, harmful)] == ["passed", "failed"]


def test_a_rare_class_of_a_map_counts():
    ones = normal(32, 24, 24) > 2.6
    assert judge_arrays(np.zeros_like(ones), ones, "int8", right=np.zeros_like(ones)).budget == "failed"


def test_the_budget_can_be_set():
    values = normal(2000, 3)
    budgets = [{}, {"max_drop": 0.001}, {"tolerance": {"max_changed": 0.001}}]
    assert [estimated(noisy(values, 0.07), values, **one).budget for one in budgets] == ["passed", "failed", "failed"]


@pytest.mark.parametrize(
    "stated",
    [
        {"kind": "classes", "axis": 2},
        {"kind": "classes", "axis": 0},
        {"kind": "values", "mask": "absent"},
        "detections",
        "keypoints",
    ],
)
def test_a_kind_that_cannot_be_is_refused(stated):
    with pytest.raises(BadInput, match="output_kinds"):
        judge_arrays(normal(16, 5), normal(16, 5), "fp32", output_kinds={"y": stated})


def test_a_score_near_chance():
    truth = np.arange(200) % 10
    assert guess_of((truth + 1) % 10, truth) == ("failed", pytest.approx(0.1), 1)
    assert guess_of(np.random.default_rng(0).permutation(truth), truth).status == "failed"
    assert guess_of(np.where(np.arange(200) % 3, truth, 0), truth) is None
    assert guess_of(np.zeros(50, int), np.zeros(50, int)) is None
