"""Validation passes what is right and fails what is wrong, on the embedded Triton."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import zoo
from damage import corrupt
from judged import judge_replies
from support import ROOT, cli, cli_json, codes

import tritongen
from tritongen.validation.comparing import Comparer


def checks_of(results):
    return {check.name: check.status for check in results.validations[0].checks}


def test_a_check_that_sends_nothing_does_not_pass():
    assert Comparer(None, SimpleNamespace(gap=None)).in_turn("nothing", []).status == "not run"


@pytest.mark.infrastructure
def test_minilm_passes_with_no_spec_and_fails_once_corrupted(minilm, tmp_path):
    status, results = cli_json("run", minilm, "-o", tmp_path / "repo", "--seconds", "1", "--no-capacity")
    (validation,) = results["validations"]
    assert (status, validation["status"], validation["device"], validation["server"]["kind"]) == (
        0,
        "passed",
        "cpu",
        "embedded",
    )
    assert "batches" in validation["checks"][-1]["detail"]
    assert [(m["model"], m["concurrency"], m["batch_size"]) for m in results["measurements"]] == [
        ("minilm", 1, 1),
        ("minilm", 8, 1),
    ]
    assert all(
        m["throughput"] > 0 and m["latency_ms"]["p99"] >= m["latency_ms"]["p50"] > 0 for m in results["measurements"]
    )
    assert tritongen.Results.load(next((tmp_path / "repo-results").glob("run-*.json"))).passed

    corrupt(tmp_path / "repo/minilm/1/model.onnx")
    status, results = cli_json("validate", tmp_path / "repo")
    assert (status, results["validations"][0]["status"]) == (1, "failed")


@pytest.mark.server
def test_the_demo(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    done = cli(
        "run",
        ROOT / "examples/digits/tritongen.yaml",
        "-o",
        tmp_path / "repo",
        "--concurrency",
        "2",
        "--seconds=1",
        "--no-strict",
    )
    assert done.returncode == 0, done.stdout
    assert "not run" in done.stdout
    assert len(list((tmp_path / "repo/digits_rtx/1").glob("*.plan"))) == 4


@pytest.mark.server
def test_batching_turned_on_by_hand_for_a_model_that_mixes_rows(zoo_model, tmp_path):
    (tmp_path / "repo/m/1").mkdir(parents=True)
    shutil.copy(zoo_model("rows_mixed"), tmp_path / "repo/m/1/model.onnx")  # No config: autocomplete batches it.
    results = tritongen.validate(tmp_path / "repo")
    assert results.exit_code == 1
    assert {name for name, status in checks_of(results).items() if status != "passed"} == {"concurrent"}


STALE_ROWS = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    rows = 0
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            y = x @ np.load(__file__.replace("model.py", "w.npy"))
            if self.rows == 1:
                y[1:] = 0
            self.rows = len(x)
            responses.append(pb.InferenceResponse([pb.Tensor("y", y)]))
        return responses
"""


@pytest.mark.server
def test_state_left_by_a_small_batch_is_caught(zoo_model, tmp_path):
    source, folder = zoo_model("plain_batch"), tmp_path / "repo/m"
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text(STALE_ROWS)
    np.save(folder / "1/w.npy", onnx.numpy_helper.to_array(onnx.load(source).graph.initializer[0]))
    tensors = 'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 3 }'
    (folder / "config.pbtxt").write_text(f'backend: "python" max_batch_size: 8 {tensors}')
    checks = checks_of(tritongen.validate(tmp_path / "repo", reference=source))
    assert (checks["smallest shape"], checks["large, small, large"]) == ("passed", "failed")


@pytest.mark.server
def test_a_model_that_does_not_load_shows_tritons_reason_and_spares_the_others(zoo_model, tmp_path):
    tritongen.build([zoo_model("plain_batch"), zoo_model("fp16_io")], tmp_path / "repo")
    config = tmp_path / "repo/fp16_io/config.pbtxt"
    config.write_text(config.read_text().replace("TYPE_FP16", "TYPE_FP32"))
    results = tritongen.validate(tmp_path / "repo")
    assert [validation.status for validation in results.validations] == ["failed", "passed"]
    assert "model provides TYPE_FP16" in results.validations[0].detail
    assert codes(results) == ["files-altered", "load-failed"]


@pytest.mark.server
def test_a_moved_repository_still_finds_its_reference_and_a_changed_one_is_refused(zoo_model, tmp_path, own_cache):
    source = zoo_model("plain_batch")
    tritongen.build(source, tmp_path / "a/b/repo")
    (tmp_path / "a/b/repo").rename(tmp_path / "moved")
    corrupt(tmp_path / "moved/model/1/model.onnx")
    assert tritongen.validate(tmp_path / "moved").exit_code == 1
    corrupt(source, 2)
    with pytest.raises(tritongen.BadInput, match="--reference"):
        tritongen.validate(tmp_path / "moved")


@pytest.mark.parametrize(
    ("found", "passed"),
    [
        ([[1000.0, 2000.0], [1.0, 2.0], [1.0, 2.0]], True),
        ([[1000.0, 2000.0], [1.0, 2.0], [1.0, 2.1]], False),
        ([[1000.0, 2000.0], [1.0, 2.0], [0.0, 0.0]], False),
        ([[1000.0, 2000.0], [1.0, 2.0], [1.0, np.nan]], False),
        ([[1000.0, 2000.0], [1.0, 2.0]], False),
    ],
)
def test_a_small_wrong_row_cannot_hide_behind_a_large_right_one(found, passed):
    expected = np.array([[1000.0, 2000.0], [1.0, 2.0], [1.0, 2.0]])
    assert judge_replies([({"y": np.array(found)}, {"y": expected})], "fp32").passed is passed


@pytest.mark.server
def test_a_model_whose_answers_have_random_lengths_is_inconclusive(save, tmp_path):
    nodes = [zoo.op("RandomUniformLike", "x", "r"), zoo.op("Add", "r r", "twice")]
    nodes += [zoo.op("Less", "twice speed", "kept"), zoo.op("Compress", "x kept", "y", axis=0)]
    source = save(zoo.model(nodes, [zoo.io("x", [500]), zoo.io("speed", [1])], [zoo.io("y", ["L"])]))
    results = tritongen.run(source, tmp_path / "repo", concurrency=1, bench={"max_seconds": 0.2})
    assert (results.exit_code, set(checks_of(results).values())) == (4, {"inconclusive"}), results.findings
    assert 0.5 < np.fromfile(tmp_path / "repo/model/warmup/input_1", np.float32)[0] < 2
