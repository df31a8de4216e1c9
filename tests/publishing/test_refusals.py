"""What `publish` and `bundle` refuse by default, and the option that overrides each refusal."""

import logging

import numpy as np
import pytest
from releases import from_spec, linear, scaling, served
from support import codes

import tritongen
from tritongen.proving.tester import ModelTester
from tritongen.records.results import SPEED, Check, Gate, Replay, Results, Validation
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import list_models
from tritongen.repository.results_folder import results_folder, save
from tritongen.spec.options import ParsedOptions

SWAPPED = np.eye(4)[[0, 1, 3, 2]]


def recorded(repository, status="passed", gate=None, **fields):
    """Save the record that a validation of each version would have left, without starting a server."""
    (model,) = list_models(repository)
    for version in model.built_versions:
        known = {"model": "m", "backend": model.backend, "device": "cpu", "model_digest": model_digest(version, None)}
        details = {"status": status, "checks": (Check(name="grpc", status=status),), **fields}
        gates = (Gate(**known, name=SPEED, status="passed", **gate),) if gate else ()
        record = Results(command="run", validations=(Validation(**known, **details),), gates=gates)
        save(record, results_folder(repository, None))
    return repository


def built(folder, name, weights, **settings):
    model = {"source": linear(folder / f"{name}.onnx", weights), "instances": 1, **settings}
    return from_spec(folder, name, models={"m": model})


def errors(results):
    return codes(results, "error")


def overrides(live):
    return " ".join(tritongen.status(live).live[0].history[0].overrides)


@pytest.mark.server
def test_a_retrain_without_labels_is_not_proven_and_another_precision_is(tmp_path):
    live = tmp_path / "live"
    assert tritongen.publish(recorded(built(tmp_path, "old", np.eye(4))), live).passed
    retrain = recorded(built(tmp_path, "new", SWAPPED))
    refused = tritongen.publish(retrain, live)
    assert errors(refused) == ["live-inconclusive"] and "--targets" in refused.findings[0].remedy
    half = tritongen.publish(recorded(built(tmp_path, "half", np.eye(4), precision="fp16")), live, dry_run=True)
    assert [(one.aspect, one.status) for one in half.against_live[0].differences[:2]] == [
        ("interface", "passed"),
        ("decisions", "passed"),
    ]
    assert tritongen.publish(retrain, live, unvalidated=True).passed
    assert "not compared" in overrides(live)


@pytest.mark.server
def test_a_version_below_the_highest_is_compared_too(tmp_path):
    right, wrong = linear(tmp_path / "right.onnx", np.eye(4)), linear(tmp_path / "wrong.onnx", SWAPPED)
    one = from_spec(tmp_path, "one", models={"m": {"source": right, "version": 2, "instances": 1}})
    two = from_spec(tmp_path, "two", models={"m": {"versions": {"1": wrong, "2": right}, "instances": 1}})
    assert tritongen.publish(recorded(one), tmp_path / "live").passed
    refused = tritongen.publish(recorded(two), tmp_path / "live")
    assert [(one.code, one.subject) for one in refused.findings] == [("live-inconclusive", "m version 1")]


def test_a_version_that_the_config_names_may_not_go(tmp_path):
    live, policy = tmp_path / "live", {"version_policy": {"specific": {"versions": [1]}}}
    assert tritongen.publish(built(tmp_path, "old", np.eye(4), config=policy), live, unvalidated=True).passed
    refused = tritongen.publish(built(tmp_path, "new", SWAPPED, config=policy), live, unvalidated=True)
    assert errors(refused) == ["incompatible-with-live"]
    assert "version 1 is no longer served" in refused.against_live[0].differences[0].detail
    assert "Speed was not compared" in refused.against_live[0].differences[-1].detail


def test_a_gate_of_the_spec_must_have_been_checked_with_its_limits(tmp_path):
    repository, live = built(tmp_path, "r", np.eye(4), bench={"min_throughput": 100}), tmp_path / "live"
    for gate, expected in [(None, ["gate-unchecked"]), ({"least": 1}, ["gate-unchecked"]), ({"least": 100}, [])]:
        assert errors(tritongen.publish(recorded(repository, gate=gate), live, dry_run=True)) == expected
        assert tritongen.publish(repository, live, dry_run=True, allow_inconclusive=True).passed


def test_a_regression_that_compare_found_stands_against_those_files(tmp_path):
    good = recorded(scaling(tmp_path, 2), scores={"top-1": 0.9})
    bad, live = recorded(scaling(tmp_path, 3), scores={"top-1": 0.4}), tmp_path / "live"
    folders = [results_folder(repository, None) for repository in (good, bad)]
    assert [errors(tritongen.compare(folders)) for _ in range(2)] == [["accuracy-regressed"]] * 2
    assert tritongen.publish(good, live, dry_run=True).passed
    assert errors(tritongen.publish(bad, live, unvalidated=True)) == ["regression-recorded"]
    assert errors(tritongen.bundle(bad, tmp_path / "bundle")) == ["regression-recorded"]
    assert tritongen.publish(bad, live, allow_worse=True).passed
    assert "0.9000 to 0.4000" in overrides(live)


def test_changed_answers_in_a_replay_outlast_a_later_validation(tmp_path):
    replay = Replay(status="failed", answers="changed", detail="'y' differs")
    repository = recorded(scaling(tmp_path, 2), "failed", replay=replay, samples_digest="recording")
    assert errors(tritongen.publish(recorded(repository), tmp_path / "live")) == ["validation-failed"]


def test_what_was_rolled_back_stays_out_until_it_is_asked_for(tmp_path):
    live, first, second = tmp_path / "live", scaling(tmp_path, 2), scaling(tmp_path, 3)
    for repository in (first, second):
        assert tritongen.publish(repository, live, unvalidated=True).passed
    assert tritongen.rollback(live).passed
    for repository in (second, built(tmp_path, "reconfigured", 3 * np.eye(4), version=7)):
        assert errors(tritongen.publish(repository, live, unvalidated=True)) == ["was-rolled-back"]
    assert served(live) == {"m": [1]} and tritongen.publish(first, live, unvalidated=True).passed
    assert tritongen.publish(second, live, unvalidated=True, allow_rolled_back=True).passed
    assert "rolled back" in overrides(live)
    assert tritongen.publish(tmp_path / "reconfigured", live, unvalidated=True).passed


def test_bundle_needs_the_same_proof(tmp_path):
    repository, out = scaling(tmp_path, 2), tmp_path / "bundle"
    assert errors(tritongen.bundle(repository, out)) == ["not-validated"] and not out.exists()
    assert tritongen.bundle(recorded(repository), out).passed
    refused = tritongen.bundle(recorded(repository, "failed"), out, force=True, unvalidated=True)
    assert errors(refused) == ["validation-failed"]


CODE = """
import numpy as np
open({marker!r}, "w").close()

def rows():
    for label in range(8):
        yield np.eye(4, dtype="f4")[[label % 4]], label % 4

def score(outputs, labels):
    return outputs["y"].argmax(1) == labels
"""


@pytest.mark.server
@pytest.mark.parametrize("names", ["samples", "metric"])
def test_code_that_only_the_destination_names_is_not_run(names, tmp_path, caplog):
    marker, live = tmp_path / "ran", tmp_path / "live"
    (tmp_path / "theirs.py").write_text(CODE.format(marker=str(marker)))
    np.savez(tmp_path / "s.npz", x=np.eye(4, dtype="f4"), labels=np.arange(4))
    metric = {"kind": "custom", "function": f"{tmp_path / 'theirs.py'}:score"}
    settings = {"data": "theirs.py:rows"} if names == "samples" else {"data": "s.npz", "metrics": [metric]}
    theirs = built(tmp_path, "theirs", np.eye(4), **settings)
    with caplog.at_level(logging.WARNING, "tritongen"):
        ModelTester.of_repository("validate", theirs, ParsedOptions.of({}))
    assert "theirs.py:" in caplog.text
    top = {"name": "top-1", "status": "passed", "value": 1, "reference": 1, "drop": 0, "drop_interval": (0, 0)}
    assert tritongen.publish(recorded(theirs, metrics=[top | {"samples": 4}]), live).passed
    marker.unlink(missing_ok=True)
    results = tritongen.publish(built(tmp_path, "mine", 2 * np.eye(4)), live, dry_run=True, unvalidated=True)
    assert not marker.exists()
    assert any("Left out" in one.message and "theirs.py:" in one.message for one in results.findings)
    assert "recorded-code-not-run" in codes(tritongen.validate(live)) and not marker.exists()
