"""`publish` copies only what the records prove, as it is now."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import linear, samples, weights, written
from support import DIGITS, codes, config_of
from zoo import io, model, op

import tritongen
from tritongen.records.results import Check, Gate, Results, Validation
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import list_models

pytestmark = pytest.mark.server
QUICK = {"concurrency": 1, "bench": {"max_seconds": 0.3}}


def refusals(tmp_path, **options):
    results = tritongen.publish(tmp_path / "r", tmp_path / "live", **options)
    assert results.passed == (not codes(results, "error"))
    return codes(results, "error")


def build(tmp_path, settings="", more=""):
    spec = written(tmp_path / "s.yaml", f"models: {{m: {{source: m.onnx, {settings}}}}}\n{more}")
    return tritongen.build(spec, tmp_path / "r")


def test_any_change_to_what_triton_loads_needs_new_evidence(tmp_path):
    def retrain(seed):
        (tmp_path / "w.data").unlink(missing_ok=True)
        linear(tmp_path / "m.onnx", weights(64, 16, seed=seed), save_as_external_data=True, location="w.data")

    retrain(0)
    written(tmp_path / "names.txt", "\n".join("abcdefghijklmnop"))
    build(tmp_path)
    assert tritongen.validate(tmp_path / "r").passed
    queue = "config: {dynamic_batching: {max_queue_delay_microseconds: 100000}}"
    for change in ("max_batch_size: 512", queue, "labels: names.txt", "warmup: false"):
        build(tmp_path, change)
        assert refusals(tmp_path) == ["not-validated"], change
    retrain(1)
    build(tmp_path)
    assert refusals(tmp_path) == ["not-validated"]
    assert not (tmp_path / "live").exists()
    retrain(0)
    build(tmp_path)
    assert refusals(tmp_path) == []


SCALE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        pixels = [request.inputs()[0].as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("scaled", (array / {}).astype("float32"))]) for array in pixels]
"""
READER = """
models: {{digits: {{source: {digits}/model.onnx, labels: {digits}/labels.txt}}}}
python_models:
  scale:
    source: scale.py
    config:
      max_batch_size: 8
      input: {{name: pixels, data_type: TYPE_UINT8, dims: [1, 8, 8]}}
      output: {{name: scaled, data_type: TYPE_FP32, dims: [1, 8, 8]}}
    {step}
ensembles:
  reader:
    steps: [{{model: scale}}, {{model: digits, inputs: {{image: scaled}}}}]
    {whole}
"""


@pytest.fixture
def reader(tmp_path):
    import onnxruntime

    images, labels = (array[:200] for array in np.load(DIGITS / "samples.npz").values())
    pixels = (images * 16).astype(np.uint8)
    samples(tmp_path / "labelled.npz", pixels=pixels, labels=labels)
    samples(tmp_path / "step.npz", pixels=pixels, scaled=images)
    np.save(
        tmp_path / "logits.npy", onnxruntime.InferenceSession(DIGITS / "model.onnx").run(None, {"image": images})[0]
    )

    def build_reader(divisor, step="", whole=""):
        written(tmp_path / "scale.py", SCALE.format(divisor))
        spec = written(tmp_path / "s.yaml", READER.format(digits=DIGITS, step=step, whole=whole))
        assert tritongen.build(spec, tmp_path / "r", backend="onnxruntime").passed

    return build_reader


def reader_status(tmp_path):
    return tritongen.validate(tmp_path / "r", name="reader").validations[0].status


@pytest.mark.parametrize(
    "anchor",
    [
        {"step": "data: step.npz"},
        {"whole": "data: labelled.npz\n    expected: logits.npy"},
        {"whole": "data: labelled.npz\n    metrics: [{kind: top_k, min: 0.97}]"},
    ],
)
def test_a_python_step_is_held_to_expected_outputs_or_labels(anchor, reader, tmp_path):
    reader(16, **anchor)
    assert reader_status(tmp_path) == "passed"
    reader(255, **anchor)
    assert reader_status(tmp_path) == "failed"


def test_a_python_step_compared_with_itself_is_inconclusive_and_changed_code_is_unproven(reader, tmp_path):
    reader(16)
    assert tritongen.validate(tmp_path / "r").exit_code == 4
    assert refusals(tmp_path) == ["validation-inconclusive"]
    assert refusals(tmp_path, allow_inconclusive=True) == []
    reader("undefined_name")
    assert refusals(tmp_path, allow_inconclusive=True) == ["not-validated"]
    assert "undefined_name" not in (tmp_path / "live/scale/1/model.py").read_text()


def test_a_failed_load_is_never_published(reader, tmp_path):
    reader("(")
    assert codes(tritongen.validate(tmp_path / "r", name="scale"), "error") == ["load-failed"]
    assert refusals(tmp_path, unvalidated=True) == ["validation-failed"]


def test_a_weaker_run_does_not_erase_a_failure(tmp_path):
    matrix, rows = weights(32, 10), weights(500, 32, seed=1)
    calibration = samples(tmp_path / "calibration.npz", x=rows)
    # Much larger than any that calibration saw, so INT8 clips them.
    large = samples(tmp_path / "large.npz", x=9 * rows, labels=(rows @ matrix).argmax(1))
    options = {"precision": "int8", "calibration": calibration, "backend": "onnxruntime"}
    tritongen.build(linear(tmp_path / "m.onnx", matrix), tmp_path / "r", **options)
    assert not tritongen.validate(tmp_path / "r", data=large).passed
    assert tritongen.validate(tmp_path / "r", results=tmp_path / "elsewhere").passed
    assert tritongen.validate(tmp_path / "r", data=large, max_drop=1, tolerance={"max_error": 9}).passed
    assert refusals(tmp_path, results=tmp_path / "elsewhere", unvalidated=True) == ["validation-failed"]
    assert not tritongen.compare(tmp_path / "r-results").passed

    tritongen.build(tmp_path / "m.onnx", tmp_path / "r", max_batch_size=16, **options)
    assert tritongen.validate(tmp_path / "r").passed
    assert refusals(tmp_path) == ["validation-failed"], "another config does not mend the same weights"


def test_corrected_labels_pass_the_same_check(tmp_path):
    matrix, rows = weights(8, 4), weights(100, 8, seed=1)
    tritongen.build(linear(tmp_path / "m.onnx", matrix), tmp_path / "r")
    for shift, expected in [(1, ["validation-failed"]), (0, [])]:
        data = samples(tmp_path / "d.npz", x=rows, labels=((rows @ matrix).argmax(1) + shift) % 4)
        tritongen.validate(tmp_path / "r", data=data)
        assert refusals(tmp_path) == expected


def test_a_failed_speed_gate_stands(tmp_path):
    source = linear(tmp_path / "m.onnx", weights(8, 4))
    assert not tritongen.run(
        source, tmp_path / "r", concurrency=1, bench={"max_seconds": 0.3, "min_throughput": 1e9}
    ).passed
    assert tritongen.bench(tmp_path / "r", bench={"max_seconds": 0.3, "min_throughput": 1e-3}).passed
    assert refusals(tmp_path) == ["validation-failed"]


def test_a_random_model_needs_the_explicit_option(save, tmp_path):
    graph = model([op("RandomNormalLike", "x", "y")], [io("x", ["N", 4])], [io("y", ["N", 4])])
    tritongen.build(save(graph), tmp_path / "r")
    tritongen.validate(tmp_path / "r")
    assert (refusals(tmp_path), refusals(tmp_path, allow_inconclusive=True)) == (["validation-inconclusive"], [])


def test_a_narrower_shape_proves_only_a_part(zoo_model, tmp_path):
    tritongen.build(zoo_model("token_ids_gather"), tmp_path / "r", shapes={"input_ids": "1x1:4x16:8x64"})
    assert tritongen.validate(tmp_path / "r", shapes={"input_ids": "1x16"}).passed
    assert refusals(tmp_path) == ["validation-inconclusive"]


def test_what_would_not_load_once_published_is_refused(tmp_path):
    linear(tmp_path / "m.onnx", weights(8, 2))
    written(tmp_path / "names.txt", "no\nyes\n")
    build(tmp_path, "labels: names.txt, config: {output: {name: y, label_filename: labels.txt}}")
    assert refusals(tmp_path, unvalidated=True) == []
    assert tritongen.lint(tmp_path / "live").passed
    written(tmp_path / "r/m/mine.txt", "no\nyes\n")
    assert build(tmp_path, "config: {output: {name: y, label_filename: mine.txt}}").passed
    assert refusals(tmp_path, unvalidated=True) == ["labels"]


def test_a_pinned_step_follows_its_version_to_the_destination(tmp_path):
    for seed in (0, 1):
        linear(tmp_path / "m.onnx", weights(8, 2, seed=seed))
        build(tmp_path, more="ensembles: {e: {steps: [{model: m, version: 1}]}}")
        assert refusals(tmp_path, unvalidated=True) == []
    assert config_of(tmp_path / "live/e").ensemble_scheduling.step[0].model_version == 2
    assert tritongen.lint(tmp_path / "live").passed


def as_validated_on_a_gpu(repository, arch, results, *gates):
    """The record that a host with that GPU would have written."""
    (stored,) = list_models(repository)
    known = {"model": stored.name, "backend": stored.backend, "arch": arch, "model_digest": model_digest(stored, arch)}
    validation = Validation(**known, device=arch, status="passed", checks=(Check(name="grpc", status="passed"),))
    judged = tuple(Gate(**known, name="expect: sparse_kernels", status=status, least=least) for status, least in gates)
    results.mkdir(exist_ok=True)
    path = results / f"{len(list(results.iterdir()))}.json"
    path.write_text(Results(command="run", validations=(validation,), gates=judged, path=str(path)).to_json())


def test_evidence_of_merged_hosts_counts_for_their_plans_and_so_do_expectations(zoo_model, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source, records = zoo_model("plain_batch"), tmp_path / "r-results"
    for arch in ("sm86", "sm89"):
        tritongen.build(source, tmp_path / arch, backend="tensorrt_rtx", arch=arch)
    tritongen.merge([tmp_path / "sm86", tmp_path / "sm89"], tmp_path / "r")
    as_validated_on_a_gpu(tmp_path / "sm86", "sm86", records)
    assert refusals(tmp_path) == ["not-validated"]
    for gate, expected in [
        (("failed", 2), ["validation-failed"]),
        (("passed", 1), ["validation-failed"]),
        (("passed", 2), []),
    ]:
        as_validated_on_a_gpu(tmp_path / "sm89", "sm89", records, gate)
        assert refusals(tmp_path) == expected


def test_a_version_1_record_publishes_only_what_its_digest_covered(tmp_path):
    golden = shutil.copytree(Path(__file__).parents[1] / "golden/v1", tmp_path / "golden")
    options = {"results": golden / "results", "name": "net_onnx"}
    results = tritongen.publish(golden / "repository", tmp_path / "old", **options)
    assert (results.exit_code, codes(results)) == (0, ["evidence-partial", "published"])

    linear(tmp_path / "m.onnx", weights(64, 16), save_as_external_data=True, location="w.data")
    build(tmp_path)
    path = Path(tritongen.validate(tmp_path / "r").path)
    record = json.loads(path.read_text())
    del record["validations"][0]["model_digest"]
    path.write_text(json.dumps(record))
    assert "external weights" in tritongen.publish(tmp_path / "r", tmp_path / "live").findings[0].message


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def zero_weights(path):
    graph = onnx.load(path)
    for tensor in (tensor for tensor in graph.graph.initializer if len(tensor.dims) == 2):
        tensor.raw_data = bytes(len(tensor.raw_data))
    onnx.save(graph, path)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*/model.onnx", truncate), ("*/model.onnx", zero_weights), ("*/*.json", truncate), ("*/model.onnx", Path.unlink)],
)
def test_a_damaged_conversion_is_made_again(pattern, damage, own_cache, tmp_path):
    source = linear(tmp_path / "m.onnx", weights(16, 16))
    options = {
        "precision": "int8",
        "calibration": samples(tmp_path / "d.npz", x=weights(64, 16)),
        "backend": "onnxruntime",
    }
    tritongen.build(source, tmp_path / "first", **options)
    assert [damage(path) for path in list((own_cache / "conversions").glob(pattern))]
    assert tritongen.build(source, tmp_path / "second", **options).passed
    first, second = ((tmp_path / name / "m/1/model.onnx").read_bytes() for name in ("first", "second"))
    assert first == second


def test_a_step_is_not_replaced_under_a_live_ensemble(tmp_path):
    ensemble = "ensembles: {e: {steps: [{model: m}]}}"
    linear(tmp_path / "m.onnx", weights(8, 2))
    build(tmp_path, more=ensemble)
    assert tritongen.validate(tmp_path / "r").passed
    assert refusals(tmp_path) == refusals(tmp_path, name="m") == []
    linear(tmp_path / "m.onnx", 2 * weights(8, 2))
    build(tmp_path, more=ensemble)
    assert tritongen.validate(tmp_path / "r").passed
    assert refusals(tmp_path, name="m") == ["not-validated"]
    assert not (tmp_path / "live/m/2").exists()
    assert refusals(tmp_path, settle=0) == []


VARIABLE_WIDTH = """
models: {{m: {{source: m.onnx}}}}
python_models:
  scale:
    source: scale.py
    data: step.npz
    shapes: {{pixels: "{}"}}
    config:
      max_batch_size: 8
      input: {{name: pixels, data_type: TYPE_FP32, dims: [-1]}}
      output: {{name: scaled, data_type: TYPE_FP32, dims: [-1]}}
"""


@pytest.mark.parametrize(("shapes", "status"), [("1x8:4x8:8x8", "passed"), ("1x1:4x8:8x64", "inconclusive")])
def test_expected_outputs_prove_only_the_sizes_that_they_have(shapes, status, tmp_path):
    linear(tmp_path / "m.onnx", weights(8, 2))
    samples(tmp_path / "step.npz", pixels=weights(40, 8), scaled=weights(40, 8) / 16)
    written(tmp_path / "scale.py", SCALE.format(16))
    tritongen.build(written(tmp_path / "s.yaml", VARIABLE_WIDTH.format(shapes)), tmp_path / "r")
    assert tritongen.validate(tmp_path / "r", name="scale").validations[0].status == status
