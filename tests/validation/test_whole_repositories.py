"""Models that call others, decoupled models, repository agents, and what a config promises."""

import hashlib
import shutil

import pytest
from small_models import linear, weights, written
from support import codes
from team_repository import CODE, WORDS, config, edit, onnx_model, python_model
from zoo import io, model, op

import tritongen
from tritongen.server.client import Client

pytestmark = pytest.mark.server
IO = """{max_batch_size: 8, input: {name: x, data_type: TYPE_FP32, dims: [4]},
      output: {name: y, data_type: TYPE_FP32, dims: [3]}}"""


def failed_checks(results):
    checks = (check for validation in results.validations for check in validation.checks)
    return {check.name: check.detail for check in checks if check.status == "failed"}


def calling_spec(folder, calls="[scorer]"):
    written(folder / "front.py", CODE.format('return reply(call("scor" + "er", x))'))
    spec = "backend: onnxruntime\nmodels: {scorer: {source: scorer.onnx}, other: {source: other.onnx}}\n"
    linear(folder / "other.onnx", weights(4, 3))
    return written(
        folder / "s.yaml", f"{spec}python_models:\n  front: {{source: front.py, calls: {calls}, config: {IO}}}"
    )


def test_a_declared_callee_is_part_of_the_proof_and_travels_with_its_caller(tmp_path):
    repository, recording = tmp_path / "r", tmp_path / "recording"
    linear(tmp_path / "scorer.onnx", weights(4, 3))
    tritongen.build(calling_spec(tmp_path), repository)
    tritongen.validate(repository, record=recording)
    assert tritongen.validate(repository, against=recording).passed
    assert tritongen.publish(repository, tmp_path / "live", name="front").passed
    assert {path.name for path in (tmp_path / "live").iterdir() if path.is_dir()} == {"front", "scorer"}
    assert tritongen.bundle(repository, tmp_path / "bundle", name=["front"]).bundle.models == ("front", "scorer")

    linear(tmp_path / "scorer.onnx", weights(4, 3, seed=1))
    tritongen.build(tmp_path / "s.yaml", repository)
    assert tritongen.validate(repository, name="scorer").passed
    refused = tritongen.publish(repository, tmp_path / "live", name="front")
    assert [(one.code, one.subject) for one in refused.findings if one.severity == "error"] == [
        ("not-validated", "front")
    ]


def test_a_call_that_is_not_declared_is_pointed_out_and_a_wrong_one_refused(tmp_path):
    linear(tmp_path / "scorer.onnx", weights(4, 3))
    tritongen.build(calling_spec(tmp_path, "[]"), tmp_path / "r")
    results = tritongen.validate(tmp_path / "r", name="front")
    assert "Add `calls: [scorer]`" in next(one.remedy for one in results.findings if one.code == "call-undeclared")
    with tritongen.serve(tmp_path / "r", name="front") as endpoint, Client(endpoint) as client:
        assert client.infer("front", "", {"x": weights(2, 4)})["y"] == pytest.approx(weights(2, 4) @ weights(4, 3))
    with pytest.raises(tritongen.BadInput, match="Did you mean 'scorer'"):
        tritongen.build(calling_spec(tmp_path, "[scorr]"), tmp_path / "r")


def test_init_declares_the_callees_that_the_code_names(tmp_path):
    onnx_model(tmp_path / "repo/scorer", [1])
    onnx_model(tmp_path / "repo/x", [1])
    python_model(tmp_path / "repo/front", 'return reply(call("scorer", x))')
    tritongen.init(tmp_path / "repo", tmp_path / "s.yaml")
    assert 'calls: ["scorer"]' in (tmp_path / "s.yaml").read_text()
    tritongen.build(tmp_path / "s.yaml", tmp_path / "built")
    assert '"scorer"' in (tmp_path / "built/front/tritongen.json").read_text()


def test_a_decoupled_model_is_measured_over_streams_and_its_errors_count(tmp_path):
    decoupled = "model_transaction_policy { decoupled: true }"
    repository = python_model(tmp_path / "r/words", WORDS, decoupled)
    (measured,) = tritongen.bench(repository, concurrency=4, bench={"max_seconds": 0.3}).measurements
    assert (measured.errors, measured.wrong, measured.checked > 0, measured.throughput > 0) == (0, None, True, True)
    failing = "self.states[0] = self.states.get(0, 0) + 1\n        assert self.states[0] < 40\n        " + WORDS
    python_model(tmp_path / "r/words", failing, decoupled)
    assert tritongen.bench(repository, concurrency=4, bench={"max_seconds": 0.3}).exit_code == 1


def with_agent(folder, name, digest=None):
    onnx_model(folder, [1])
    digest = digest or hashlib.md5((folder / "1/model.onnx").read_bytes()).hexdigest()
    agent = f'agents {{ name: "{name}" parameters {{ key: "MD5:1/model.onnx" value: "{digest}" }} }}'
    edit("config.pbtxt", "instance_group", f"model_repository_agents {{ {agent} }}\ninstance_group", folder)


def test_checksums_are_verified_and_what_the_server_lacks_is_named(tmp_path):
    with_agent(tmp_path / "r/right", "checksum")
    with_agent(tmp_path / "r/wrong", "checksum", "0" * 32)
    with_agent(tmp_path / "r/sealed", "decrypt")
    shutil.copytree(tmp_path / "r/right", tmp_path / "r/torch")
    written(tmp_path / "r/torch/config.pbtxt", config('backend: "pytorch"'))
    found = {one.model: (one.status, one.detail) for one in tritongen.validate(tmp_path / "r").validations}
    assert found["right"] == ("passed", "")
    assert found["wrong"][0] == "failed" and "expects the MD5 digest" in found["wrong"][1]
    assert found["sealed"] == ("not run", "the embedded server has no repository agent 'decrypt'")
    assert found["torch"] == ("not run", "the embedded server has no pytorch backend")


def test_replies_are_held_to_the_types_and_shapes_of_the_config(tmp_path):
    python_model(tmp_path / "r/wide", 'return pb.InferenceResponse([pb.Tensor("y", x[:, :3].astype(np.float64))])')
    python_model(tmp_path / "r/long", "return reply(x)")
    results = tritongen.validate(tmp_path / "r")
    long, wide = (finding.message for finding in results.findings if finding.severity == "error")
    assert "'y' came back as FP64, but the config promises FP32" in wide
    assert "'y' came back as [1, 4], but the config promises [-1, 3]" in long


def test_an_ensemble_that_hangs_on_fewer_outputs_fails(save, tmp_path):
    outputs = [io("e", ["N", 4]), io("gate", ["N", 4])]
    save(model([op("Relu", "x", "e"), op("Tanh", "x", "gate")], [io("x", ["N", 4])], outputs), "encoder")
    linear(tmp_path / "head.onnx", weights(4, 3))
    spec = "backend: onnxruntime\nmodels: {encoder: {source: encoder.onnx}, head: {source: head.onnx}}\n"
    spec += "ensembles: {pipe: {steps: [{model: encoder}, {model: head, inputs: {x: e}}], outputs: [y, e, gate]}}"
    tritongen.build(written(tmp_path / "s.yaml", spec), tmp_path / "r")
    results = tritongen.validate(tmp_path / "r")
    assert list(failed_checks(results)) == ["each output alone"]
    assert (codes(results, "error"), results.findings[0].subject) == (["validation-failed"], "pipe")
    assert "Pass such a tensor through one more step" in results.findings[0].remedy
