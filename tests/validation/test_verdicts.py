"""Wrong deployments do not pass, and right ones do, on the embedded Triton."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from small_models import linear, samples, weights, written
from support import DIGITS, TRITONGEN, cli, cli_json, codes, heeding_ctrl_c, wait_for
from timed_model import write_timed
from zoo import io, model, op

import tritongen
from tritongen import pbtxt
from tritongen.verdict.decision import verdict_of

pytestmark = pytest.mark.server
ONNX = {"backend": "onnxruntime", "name": "m"}


def failed_checks(validation):
    return {check.name: check.detail for check in validation.checks if check.status == "failed"}


def test_right_regressions_raise_no_alarm(tmp_path):
    data = samples(tmp_path / "d.npz", x=weights(2000, 256, seed=1))
    scalar = linear(tmp_path / "scalar.onnx", weights(256, 1))
    options = {"precision": "fp32,fp16,int8", "data": data, "calibration": data}
    assert tritongen.build(scalar, tmp_path / "r", **options).passed
    # An array named y that is not a class must not be taken for a one-hot label.
    pairs = samples(tmp_path / "pairs.npz", x=weights(200, 256, seed=1), y=weights(200, 2, seed=2))
    tritongen.build(linear(tmp_path / "pair.onnx", weights(256, 2)), tmp_path / "r", data=pairs)
    results = tritongen.validate(tmp_path / "r", strict=True, keep_samples=tmp_path / "kept")
    assert (results.exit_code, len(results.validations)) == (0, 4), results.findings
    assert [metric.name for metric in results.validations[0].metrics if not metric.is_estimate] == ["R²"]
    assert len(list((tmp_path / "kept/reference").glob("*/*"))) == 2


def head(scale, *more):
    nodes = [op("MatMul", "x w", "t"), op("Sigmoid", "t", "u"), op("Reshape", "u shape", "v")]
    nodes += [op("Mul", "v k", "boxes" if more else "y"), *more]
    constants = {"w": 0.3 * weights(16, 300), "shape": np.int64([-1, 50, 6]), "k": np.float32([640] * 4 + [scale] * 2)}
    constants |= {"same": np.eye(6, dtype=np.float32)} if more else {}
    return model(nodes, [io("x", ["N", 16])], [io("y", ["N", 50, 6])], constants)


def test_erased_scores_beside_boxes_fail_and_one_command_replays_it(save, tmp_path):
    data, repository = samples(tmp_path / "d.npz", x=weights(100, 16, seed=1)), tmp_path / "r"
    tritongen.build(save(head(1)), repository, precision="fp16", data=data, **ONNX)
    onnx.save(head(0), repository / "m/1/model.onnx")
    check = tritongen.validate(repository, keep_samples=tmp_path / "kept").validations[0].checks[0]
    assert (check.status, check.outputs[0].kind, check.outputs[0].channel[0]) == ("failed", "scores", 2)
    assert (
        "times the error that FP16 should have" in check.detail and f"sample {check.outputs[0].sample}" in check.detail
    )
    command = shlex.split(check.replay)[1:]
    request = np.load(next((tmp_path / "kept/failures").iterdir()))["x"]
    assert np.load(data)["x"][check.outputs[0].sample].tolist() in request.tolist()
    assert cli(*command).returncode == 1
    tritongen.build(save(head(1)), repository, precision="fp16", data=data, **ONNX)
    assert cli(*command).returncode == 0
    assert codes(tritongen.publish(repository, tmp_path / "live"), "error") == ["not-validated"]
    with pytest.raises(tritongen.BadInput, match="not a request that a failed check saved"):
        tritongen.validate(repository, replay=data)


def test_int8_that_erases_scores_is_refused_and_repaired(save, tmp_path):
    data = samples(tmp_path / "d.npz", x=weights(100, 16, seed=1))
    source, options = save(head(1, op("MatMul", "boxes same", "y"))), {"precision": "int8", "calibration": data, **ONNX}
    assert codes(tritongen.build(source, tmp_path / "r", **options), "error") == ["accuracy-budget-missed"]
    repaired = tritongen.build(source, tmp_path / "r", quantization={"repair": True}, **options)
    assert (repaired.exit_code, repaired.conversions[0].kept) == (0, ("MatMul_y",))


def test_int8_that_changes_the_top_class_under_an_offset_is_refused(tmp_path):
    matrix = weights(32, 10)
    source = linear(tmp_path / "m.onnx", matrix - matrix.mean(0) + 1)
    data = samples(tmp_path / "d.npz", x=weights(500, 32, seed=1) + 60)
    results = tritongen.build(source, tmp_path / "r", precision="int8", calibration=data, data=data, **ONNX)
    assert (results.exit_code, (tmp_path / "r").exists()) == (1, False)
    assert "the estimated top-1 of 'y' falls" in results.findings[-1].message


def test_an_output_dropped_from_the_config_fails(save, tmp_path):
    outputs = [io("a", ["N", 4]), io("b", ["N", 4])]
    graph = model([op("MatMul", "x w", "a"), op("Relu", "a", "b")], [io("x", ["N", 8])], outputs, {"w": weights(8, 4)})
    tritongen.build(save(graph), tmp_path / "r", **ONNX)
    config = pbtxt.parse((tmp_path / "r/m/config.pbtxt").read_text())
    del config.output[1]
    (tmp_path / "r/m/config.pbtxt").write_text(pbtxt.to_text(config))
    assert "'b': missing" in failed_checks(tritongen.validate(tmp_path / "r").validations[0])["grpc"]


def mask(threshold):
    nodes = [op("MatMul", "x w", "a"), op("Greater", "a t", "b"), op("Cast", "b", "y", to=T.INT32)]
    constants = {"w": weights(8, 1024), "t": np.float32(threshold)}
    return model(nodes, [io("x", ["N", 8])], [io("y", ["N", 1024], T.INT32)], constants)


def test_a_mask_of_rare_positives(save, tmp_path):
    data = samples(tmp_path / "d.npz", x=0.8 * weights(64, 8, seed=1))
    options = {"data": data, "calibration": data, "backend": "onnxruntime"}
    tritongen.build(save(mask(7), "m"), tmp_path / "r", precision="fp16,int8", **options)
    tritongen.build(save(mask(1e4), "silent"), tmp_path / "r", **options)
    onnx.save(mask(1e4), tmp_path / "r/m_fp16/1/model.onnx")
    results = tritongen.validate(tmp_path / "r")
    statuses = {validation.model: validation.status for validation in results.validations}
    assert statuses == {"m_fp16": "failed", "m_int8": "passed", "silent": "inconclusive"}
    assert "the same answer to every sample" in results.findings[-1].message


def test_shifted_labels_fail(tmp_path):
    names, data = (DIGITS / "labels.txt").read_text().split(), DIGITS / "samples.npz"
    shifted = written(tmp_path / "shifted.txt", "\n".join([*names[1:], names[0]]))
    targets = written(tmp_path / "targets.txt", "\n".join(names[label] for label in np.load(data)["labels"]))
    for name in ("edited", "right", "unnamed"):
        tritongen.build(DIGITS / "model.onnx", tmp_path / "r", name=name, labels=DIGITS / "labels.txt")
    tritongen.build(DIGITS / "model.onnx", tmp_path / "r", name="built", labels=shifted, data=data, targets=targets)
    shutil.copy(shifted, tmp_path / "r/edited/labels.txt")
    config = tmp_path / "r/unnamed/config.pbtxt"
    config.write_text(config.read_text().replace('label_filename: "labels.txt"', ""))
    results = tritongen.validate(tmp_path / "r")
    built, edited, right, unnamed = results.validations
    assert (built.status, built.metrics[0].label_shift, right.status) == ("failed", 1, "passed")
    assert [list(failed_checks(validation)) for validation in (edited, unnamed)] == [["labels"]] * 2
    assert any("look shifted" in finding.remedy for finding in results.findings)
    assert codes(tritongen.publish(tmp_path / "r", tmp_path / "live", name="built"), "error") == ["validation-failed"]


def wrong_between(axis, low, high):
    nodes = [op("Shape", "x", "s"), op("Gather", "s axis", "d"), op("GreaterOrEqual", "d low", "a")]
    nodes += [op("LessOrEqual", "d high", "b"), op("And", "a b", "c"), op("Where", "c minus one", "k")]
    constants = {"axis": np.int64(axis), "low": np.int64(low), "high": np.int64(high)}
    constants |= {"minus": np.float32(-1), "one": np.float32(1)}
    return model([*nodes, op("Mul", "x k", "y")], [io("x", ["N", "S", 4])], [io("y", ["N", "S", 4])], constants)


def test_sizes_inside_the_profile_are_covered(save, tmp_path):
    faults = {"batch": (0, 18, 21), "length": (1, 200, 231), "right": (0, 9999, 9999)}
    for name, fault in faults.items():
        source, shapes = save(wrong_between(*faults["right"])), {"x": "1x1x4:8x64x4:32x256x4"}
        tritongen.build(source, tmp_path / "r", name=name, shapes=shapes)
        onnx.save(wrong_between(*fault), tmp_path / f"r/{name}/1/model.onnx")
    batch, length, right = tritongen.validate(tmp_path / "r").validations
    assert [list(failed_checks(validation)) for validation in (batch, length, right)] == [["sizes in between"]] * 2 + [
        []
    ]
    assert [(axis.name, axis.min, axis.max) for axis in right.coverage] == [("batch", 1, 32), ("x[1]", 1, 256)]
    assert all(max(np.diff(axis.tried)) == axis.widest_gap <= (axis.max - axis.min) / 8 for axis in right.coverage)


def build_version(tmp_path, source, version, more=""):
    spec = f"models: {{m: {{source: {source}, version: {version}, config: {{version_policy: {{all: {{}}}}}}}}}}\n{more}"
    assert tritongen.build(written(tmp_path / "s.yaml", spec), tmp_path / "r", backend="onnxruntime").passed


def statuses_by_version(tmp_path):
    return {(v.model, v.version): v.status for v in tritongen.validate(tmp_path / "r").validations}


def test_a_newer_version_left_by_a_rollback_fails(tmp_path):
    build_version(tmp_path, linear(tmp_path / "bad.onnx", -weights(8, 4)), 2)
    build_version(tmp_path, linear(tmp_path / "good.onnx", weights(8, 4)), 1)
    assert statuses_by_version(tmp_path) == {("m", 1): "passed", ("m", 2): "failed"}


def test_each_older_version_is_held_to_its_own_source_also_where_an_ensemble_pins_it(tmp_path):
    build_version(tmp_path, linear(tmp_path / "old.onnx", weights(8, 4)), 1)
    pinned = "ensembles: {e: {steps: [{model: m, version: 1}]}}"
    build_version(tmp_path, linear(tmp_path / "new.onnx", weights(8, 4, seed=1)), 2, pinned)
    assert statuses_by_version(tmp_path) == dict.fromkeys([("e", 1), ("m", 2), ("m", 1)], "passed")
    shutil.copy(tmp_path / "new.onnx", tmp_path / "r/m/1/model.onnx")
    assert statuses_by_version(tmp_path) == {("e", 1): "failed", ("m", 2): "passed", ("m", 1): "failed"}
    (tmp_path / "r/m/1/tritongen.json").unlink()
    shutil.copy(tmp_path / "old.onnx", tmp_path / "r/m/1/model.onnx")
    assert statuses_by_version(tmp_path) == {("e", 1): "passed", ("m", 2): "passed", ("m", 1): "inconclusive"}


def test_a_release_that_did_not_run_is_not_passed(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "r")
    results = tritongen.validate(tmp_path / "r", triton="24.04", server="embedded")
    assert (verdict_of(results).headline, codes(results, "warning")) == ("Inconclusive", ["release-not-run"])


def test_a_closed_stdout_leaves_the_verdict(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "r")
    reader, writer = os.pipe()
    os.close(reader)
    for arguments, status in [(["lint", "r"], 0), (["lint", "r", "--format", "json"], 0), (["lint", "absent"], 2)]:
        assert subprocess.run([*TRITONGEN, *arguments], cwd=tmp_path, stdout=writer, stderr=writer).returncode == status
    os.close(writer)
    assert subprocess.run(f"{shlex.join(TRITONGEN)} lint r >&-", shell=True, cwd=tmp_path).returncode == 0


def test_a_time_budget_thins_the_checks_and_says_so(tmp_path):
    repository = write_timed(tmp_path / "r/m", 0.1)
    status, results = cli_json("validate", repository, "--time-budget", "1")
    (validation,) = results["validations"]
    assert (status, validation["status"], validation["is_partial"]) == (4, "inconclusive", True)
    assert {"56 of 64 generated samples", "10 of 16 single requests"} <= set(validation["left_out"])
    assert "checks-thinned" in [finding["code"] for finding in results["findings"]]


def test_what_has_finished_is_saved_on_ctrl_c(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "r", name="a")
    write_timed(tmp_path / "r/slow", 1)
    command = [*TRITONGEN, "validate", tmp_path / "r"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=heeding_ctrl_c) as process:
        (path,) = wait_for(lambda: list(tmp_path.glob("r-results/*.json")))
        process.send_signal(signal.SIGINT)
    saved = json.loads(path.read_text())
    assert (process.returncode, saved["exit_code"]) == (130, 130)
    assert {v["model"]: v["status"] for v in saved["validations"]} == {"a": "passed", "slow": "not run"}
    assert tritongen.publish(tmp_path / "r", tmp_path / "live", name="a").passed


NOW_AND_THEN = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    singles = 0
    def execute(self, requests):
        rows = [request.inputs()[0].as_numpy() for request in requests]
        self.singles += len(rows) == len(rows[0]) == 1
        factor = np.float32(1.1 if self.singles == 20 else 1)
        return [pb.InferenceResponse([pb.Tensor("y", factor * x)]) for x in rows]
"""


def test_a_single_row_that_is_wrong_only_now_and_then(tmp_path):
    repository = write_timed(tmp_path / "r/m")
    written(repository / "m/1/model.py", NOW_AND_THEN)
    results = tritongen.validate(repository, reference=linear(tmp_path / "same.onnx", np.eye(4, dtype=np.float32)))
    assert list(failed_checks(results.validations[0])) == ["one at a time"]
