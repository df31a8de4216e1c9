"""The verdicts on a candidate against the live model."""

from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
from releases import CLASSES, from_spec, linear
from support import codes

import tritongen
from tritongen.comparison.changes import Thresholds
from tritongen.publishing.live_verdicts import paired_accuracy, recorded_accuracy
from tritongen.records.checks import Metric
from tritongen.records.releases import Proof
from tritongen.records.results import MetricResult


@pytest.mark.parametrize(
    ("drop", "interval", "status"),
    [
        (0.3, (0.25, 0.35), "failed"),
        (0.02, (-0.01, 0.05), "inconclusive"),
        (0.005, (0.001, 0.02), "inconclusive"),
        (0.005, (0.001, 0.01), "passed"),
        (-0.1, (-0.2, 0), "passed"),
    ],
)
def test_a_loss_is_judged_by_its_whole_interval(drop, interval, status):
    result = MetricResult(
        name="top-1", status="passed", value=0.9 - drop, reference=0.9, drop=drop, drop_interval=interval, samples=99
    )
    assert paired_accuracy(Metric(kind="top_k"), result, Thresholds()).status == status


@pytest.mark.parametrize(
    ("samples", "scores", "status"),
    [
        ("a", {"top-1": 0.69}, "failed"),
        ("a", {"top-1": 0.985}, "passed"),
        ("b", {"top-1": 0.99}, "inconclusive"),
        ("a", {}, "inconclusive"),
    ],
)
def test_records_stand_in_where_the_models_cannot_run(samples, scores, status):
    def side(digest, values):
        proof = Proof(
            status="passed", device="L4", time=datetime.now(UTC), host="h", samples_digest=digest, scores=values
        )
        return SimpleNamespace(evidence=[proof], is_scored=bool(values))

    assert (
        recorded_accuracy(side("a", {"top-1": 0.99}), side(samples, scores), Thresholds(), "No GPU.").status == status
    )


def classifier(tmp_path, name, weights, classes=CLASSES, **settings):
    (tmp_path / f"{name}.txt").write_text("\n".join(classes))
    model = {"source": linear(tmp_path / f"{name}.onnx", weights), "labels": f"{name}.txt", "instances": 1}
    return from_spec(tmp_path, name, models={"m": model | settings})


def test_far_fewer_samples_than_the_live_model_had_prove_nothing():
    result = MetricResult(name="top-1", status="passed", value=1, reference=1, drop=0, drop_interval=(0, 0), samples=3)
    assert [paired_accuracy(Metric(kind="top_k"), result, Thresholds(), live).status for live in (3, 200)] == [
        "passed",
        "inconclusive",
    ]


@pytest.mark.server
def test_a_class_that_moves_breaks_clients(tmp_path):
    assert tritongen.publish(classifier(tmp_path, "old", np.eye(4)), tmp_path / "live", unvalidated=True).passed
    results = tritongen.publish(
        classifier(tmp_path, "new", np.eye(4), CLASSES[::-1]), tmp_path / "live", unvalidated=True
    )
    assert codes(results, "error") == ["incompatible-with-live"]
    assert "the class ant was 0 and is 3" in results.against_live[0].differences[0].detail


@pytest.mark.parametrize(("renamed", "errors"), [(2, []), (3, ["incompatible-with-live"])])
def test_renamed_classes_are_shown_and_another_models_labels_are_refused(renamed, errors, tmp_path):
    assert tritongen.publish(classifier(tmp_path, "old", np.eye(4)), tmp_path / "live", unvalidated=True).passed
    names = [*["red", "green", "blue"][:renamed], *CLASSES[renamed:]]
    results = tritongen.publish(classifier(tmp_path, "new", np.eye(4), names), tmp_path / "live", unvalidated=True)
    assert codes(results, "error") == errors
    assert f"'y' loses {renamed} of its 4 class names" in results.against_live[0].differences[0].detail


@pytest.mark.server
def test_without_labels_it_shows_how_many_decisions_change(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.float32(3 * np.eye(4)[np.arange(40) % 4] + np.linspace(0, 1, 40)[:, None]))
    old, new = classifier(tmp_path, "old", np.eye(4)), classifier(tmp_path, "new", np.eye(4)[[0, 1, 3, 2]])
    assert tritongen.publish(old, tmp_path / "live", unvalidated=True).passed
    results = tritongen.publish(new, tmp_path / "live", unvalidated=True, data=tmp_path / "x.npz")
    assert results.passed and results.against_live[0].differences[1].status == "inconclusive"
    assert "On 40 samples, 'y' changes 50.0% of its decisions" in results.against_live[0].differences[1].detail


@pytest.mark.server
def test_a_slower_model_is_measured_in_turns_and_refused(tmp_path):
    code = """
import time, triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        time.sleep({})
        return [pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())]) for request in requests]
"""
    tensors = {
        role: {"name": name, "data_type": "TYPE_FP32", "dims": [4]} for role, name in (("input", "x"), ("output", "y"))
    }
    for name, seconds in (("quick", 0.002), ("slow", 0.02)):
        (tmp_path / f"{name}.py").write_text(code.format(seconds))
        spec = {
            "models": {"other": {"source": linear(tmp_path / "o.onnx", np.eye(4))}},
            "python_models": {"m": {"source": f"{name}.py", "config": tensors}},
        }
        repository = from_spec(tmp_path, name, **spec)
        assert tritongen.validate(repository, name="m", strict=False).passed
        results = tritongen.publish(repository, tmp_path / "live", name="m", allow_inconclusive=True)
    assert codes(results, "error") == ["worse-than-live"]
    assert "Measured in turns" in results.against_live[0].differences[-1].detail
