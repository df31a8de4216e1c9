"""Exit code 0 means proven, and one model's trouble does not stop the others."""

import json
from pathlib import Path

import pytest
from records import record, saved
from small_models import linear, samples, weights, written
from support import BRIEFLY, cli, codes
from zoo import io, model, op

import tritongen
from tritongen.comparison.standing import Judged, still_standing
from tritongen.findings import Finding
from tritongen.records.checks import Tolerance
from tritongen.records.interface import Interface
from tritongen.records.results import Check, MetricResult, OutputScore, Results, Validation
from tritongen.verdict.decision import verdict_of


@pytest.fixture
def sources(tmp_path):
    return [linear(tmp_path / f"{name}.onnx", weights(8, 4, seed=seed)) for seed, name in enumerate("abc")]


def statuses(results):
    return {validation.model: validation.status for validation in results.validations}


@pytest.mark.server
def test_what_is_not_proven_exits_with_4_unless_that_is_accepted(save, tmp_path):
    random = model([op("RandomNormalLike", "x", "y")], [io("x", ["N", 4])], [io("y", ["N", 4])])
    tritongen.build(save(random), tmp_path / "r")
    for flags, exit_code in (([], 4), (["--no-strict"], 0)):
        done = cli("validate", tmp_path / "r", *flags)
        assert (done.returncode, done.stdout.partition(".")[0]) == (exit_code, "Inconclusive")
    assert tritongen.publish(tmp_path / "r", tmp_path / "live").exit_code == 1
    allowed = tritongen.publish(tmp_path / "r", tmp_path / "live", allow_inconclusive=True)
    assert (allowed.exit_code, verdict_of(allowed).headline) == (0, "Inconclusive")


@pytest.mark.server
def test_only_what_was_asked_for_counts(sources, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    models = (
        "{a: {source: a.onnx, backend: onnxruntime}, b: {source: b.onnx, backend: tensorrt_rtx, arch: [sm86, sm89]}}"
    )
    spec = written(tmp_path / "s.yaml", f"models: {models}\nstrict: false")
    lenient = tritongen.run(spec, tmp_path / "r", concurrency=1, bench=BRIEFLY)
    assert (lenient.exit_code, verdict_of(lenient).headline) == (0, "Inconclusive")
    assert tritongen.validate(tmp_path / "r", name="a").exit_code == 0
    assert tritongen.validate(tmp_path / "r", only_arch="sm75").exit_code == 0
    narrowed = tritongen.run(spec, tmp_path / "r", only_arch="sm86", strict=True, concurrency=1, bench=BRIEFLY)
    assert (narrowed.exit_code, [v.arch for v in narrowed.validations if v.status == "not run"]) == (4, ["sm86"])
    assert tritongen.validate(tmp_path / "r", name="b", strict=False).exit_code == 3
    with pytest.raises(tritongen.BadInput, match="--only-arch"):
        tritongen.validate(tmp_path / "r", name="b", only_arch="sm75")


@pytest.mark.server
def test_every_models_fault_is_shown_and_the_others_are_validated(sources, tmp_path):
    tritongen.build(sources, tmp_path / "r", backend="onnxruntime", precision="fp16")
    sources[0].unlink()
    written(tmp_path / "r/b/tritongen.json", "{")
    results = tritongen.validate(tmp_path / "r", strict=False)
    assert statuses(Results.load(Path(results.path))) == {"a": "not run", "b": "not run", "c": "passed"}
    assert (results.exit_code, sorted(codes(results, "error"))) == (2, ["record-invalid", "reference-missing"])


@pytest.mark.server
def test_a_model_that_cannot_be_built_does_not_stop_a_run(sources, tmp_path):
    samples(tmp_path / "wide.npz", x=weights(20, 9))
    models = "{a: {source: gone.onnx}, b: {source: b.onnx, data: wide.npz}, c: {source: c.onnx}}"
    spec = written(tmp_path / "s.yaml", f"models: {models}")
    results = tritongen.run(spec, tmp_path / "r", concurrency=1, bench=BRIEFLY)
    assert (results.exit_code, statuses(results), len(codes(results, "error"))) == (2, {"c": "passed"}, 2)
    assert Path(results.path).is_file()


@pytest.mark.server
def test_packages_that_cannot_be_installed_cost_only_their_model(sources, tmp_path):
    written(tmp_path / "p.py", "class TritonPythonModel:\n    def execute(self, requests): ...")
    tensors = ", ".join(f"{role}: {{name: {role}, data_type: TYPE_FP32, dims: [4]}}" for role in ("input", "output"))
    python = f"{{p: {{source: p.py, requirements: ['numpy<0'], config: {{{tensors}}}}}}}"
    spec = written(tmp_path / "s.yaml", f"models: {{a: {{source: a.onnx}}}}\npython_models: {python}")
    tritongen.build(spec, tmp_path / "r")
    results = tritongen.validate(tmp_path / "r")
    assert (results.exit_code, statuses(results)) == (3, {"a": "passed", "p": "not run"})
    assert verdict_of(results).headline == "Failed"


@pytest.mark.server
def test_the_kind_of_samples_is_said_until_it_is_live(sources, tmp_path):
    samples(tmp_path / "d.npz", x=weights(2000, 8))
    spec = written(tmp_path / "s.yaml", "models: {a: {source: a.onnx, data: d.npz}, b: {source: b.onnx}}")
    tritongen.build(spec, tmp_path / "r")
    repository, live = tmp_path / "r", tmp_path / "live"
    for results in (tritongen.validate(repository), tritongen.publish(repository, live), tritongen.status(live)):
        assert verdict_of(results).summary == "The samples were generated for b, and real for the rest."


def test_a_baseline_that_did_not_run_proves_no_change(tmp_path):
    absent = record(triton="24.04", status="not run").updated(measurements=())
    results = tritongen.compare(saved(tmp_path, absent, record()))
    assert (results.exit_code, codes(results, "warning")) == (4, ["cell-missing"])


def test_a_model_that_is_new_or_meant_for_another_gpu_is_not_missing(tmp_path):
    folder = saved(tmp_path, record(triton="24.04"), record(), record("T4", model="new"))
    assert tritongen.compare(folder).exit_code == 0


def validation(status, **fields):
    return Judged(Validation(model="m", backend="onnxruntime", status=status, **fields), None)


@pytest.mark.parametrize(
    ("before", "after", "stands"),
    [
        ({}, {}, False),
        ({"max_error": 0.1}, {}, False),
        ({}, {"min_cosine": 0.5}, False),
        ({}, {"max_error": 0.1}, True),
        ({"max_error": 0.1}, {"max_error": 0.2}, True),
    ],
)
def test_a_stated_error_limit_does_not_answer_a_failure_by_the_default_rule(before, after, stands):
    def checked(status, limits):
        check = Check(name="grpc", status=status, outputs=(OutputScore(output="y", passed=status == "passed"),))
        return validation(status, checks=(check,), tolerance=Tolerance(**limits))

    assert bool(list(still_standing([checked("failed", before), checked("passed", after)]))) == stands


def test_labels_settle_an_inconclusive_estimate():
    figures = {"value": 1, "reference": 1, "drop": 0, "drop_interval": (0, 0), "max_drop": 0.01, "samples": 100}
    estimate = MetricResult(name="estimated top-1", status="inconclusive", is_estimate=True, **figures)
    first = validation("inconclusive", metrics=(estimate,))
    labelled = validation("passed", metrics=(MetricResult(name="top-1", status="passed", **figures),))
    assert [len(list(still_standing(entries))) for entries in ([first], [first, labelled])] == [1, 0]


def as_older(results, *findings):
    stored = json.loads(results.updated(findings=findings).to_json())
    del stored["caveats"], stored["gates"]
    return Results.model_validate(stored)


def test_older_results_mean_what_their_findings_said():
    other_release = as_older(record(), Finding("release-not-run", "warning", "Triton", "It did not run."))
    assert verdict_of(other_release).headline == "Inconclusive"
    (gate,) = as_older(record(), Finding("throughput-gate", "error", "m_int8", "Too slow.")).gates
    assert (gate.name, gate.status, gate.device) == ("speed", "failed", "L4")


def test_an_older_interface_means_what_its_findings_said():
    found = ("state-crossed", "batching-mixes-rows", "squeeze-without-axes")
    stored = {"inputs": [], "outputs": [], "max_batch_size": 0, "batching": "", "profiles": [], "ir_version": 8}
    findings = [{"code": code, "severity": "warning", "subject": "m", "message": ""} for code in found]
    interface = Interface.model_validate(stored | {"opset": 17, "findings": findings})
    assert (interface.crossed_state, interface.batching_fault, interface.squeeze) == interface.findings
    assert (interface.batches_wrongly, interface.squeeze_harm) == (True, "sizes")
