import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import zoo
from small_models import weights
from support import DIGITS, ROOT, cli_json, codes, rtx_python
from team_repository import changed_copy, edit, python_model, running, team_repository

import tritongen
from tritongen.targets.releases import release
from tritongen.upgrading.known_changes import known_changes

pytestmark = pytest.mark.server
QUICK = {"concurrency": 2, "bench": {"max_seconds": 0.6}, "min_speedup": 0.2}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("24.04", "25.06", "versions python driver gpus-dropped int64 onnx-limits backend-missing"),
        ("25.06", "26.06", "versions driver plugins-dropped calibration-removed onnx-limits"),
        ("25.06", "25.07", "versions"),
        ("25.06", "30.01", "release-unknown"),
    ],
)
def test_known_changes(old, new, expected):
    assert [
        finding.code.removeprefix("known-") for finding in known_changes(release(old), release(new), [])
    ] == expected.split()


def test_each_side_runs_its_own_onnxruntime(tmp_path):
    results = tritongen.upgrade(
        DIGITS / "model.onnx", tmp_path / "r", from_="24.04", to="25.06", data=DIGITS / "samples.npz", **QUICK
    )
    assert results.passed, results.findings
    assert [part.validations[0].server.detail for part in results.parts] == ["onnxruntime 1.17.3", "onnxruntime 1.22.0"]
    assert results.comparison.verdict.startswith("24.04 to 25.06 passed every check")
    assert results.parts[1].speedups[0].baseline_release == "24.04"
    assert "upgrade-coverage" in codes(results)
    assert (tmp_path / "r-24.04/model/config.pbtxt").exists()
    assert "25.06 passed" in Path(results.reports[0]).read_text(encoding="utf-8")
    assert tritongen.compare(tmp_path / "r-results", min_speedup=0.2).comparison.cells == results.comparison.cells


def test_a_model_that_one_side_cannot_load_is_a_failed_cell(tmp_path, save):
    model = zoo.model([zoo.op("Relu", ["x"], ["y"])], [zoo.io("x", ["N", 4])], [zoo.io("y", ["N", 4])])
    model.ir_version, model.opset_import[0].version = 10, 21
    results = tritongen.upgrade(save(model), tmp_path / "r", from_="25.06", to="24.04", **QUICK)
    assert (results.exit_code, codes(results, "error")) == (1, ["build-regressed"])
    assert results.comparison.verdict.startswith("25.06 to 24.04 is not safe")


def test_a_dropped_gpu_costs_only_its_own_cell(tmp_path):
    options = ["--backend", "tensorrt", "--arch", "V100,L4", "--dry-run", "-o", tmp_path / "r"]
    _, found = cli_json("upgrade", DIGITS / "model.onnx", "--from", "24.04", "--to", "25.06", *options)
    assert [(b["triton"], b["arch"]) for b in found["builds"] if b["status"] == "failed"] == [("25.06", "sm70")]
    assert len(found["builds"]) == 4
    assert [finding["remedy"] for finding in found["findings"] if finding["severity"] == "warning"] == [
        "Keep sm70 on 24.04."
    ]
    assert not list(tmp_path.iterdir())


def test_a_fault_planted_on_one_running_server_is_caught(tmp_path):
    options = {"precision": "fp16,int8", "calibration": DIGITS / "calibration.npz", "data": DIGITS / "samples.npz"}
    tritongen.build(DIGITS / "model.onnx", tmp_path / "old", **options)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    subprocess.run(
        [sys.executable, ROOT / "examples/turing/plant_fault.py", tmp_path / "new/model_int8/1/model.onnx"], check=True
    )
    with tritongen.serve(tmp_path / "old") as old, tritongen.serve(tmp_path / "new") as new:
        sides = {"from_": f"grpc://user:secret@{old.grpc}", "to": f"grpc://{new.grpc}"}
        results = tritongen.upgrade(DIGITS / "model.onnx", tmp_path / "r", **sides, **options, **QUICK)
    (cell,) = [cell for cell in results.comparison.cells if cell.status != "passed"]
    assert (results.exit_code, cell.precision, cell.release, cell.fallback) == (1, "int8", new.grpc, "precision: fp16")
    assert not [
        path
        for path in tmp_path.rglob("*")
        if "secret" in path.name or (path.is_file() and b"secret" in path.read_bytes())
    ]


@pytest.mark.infrastructure
def test_two_environments_build_and_prove_nothing_without_a_gpu(tmp_path):
    sides = {"from_": rtx_python("1.4.0.76"), "to": str(Path(rtx_python("1.6.1.120")).parent.parent)}
    results = tritongen.upgrade(DIGITS / "model.onnx", tmp_path / "r", **sides, backend="tensorrt_rtx", arch="sm86")
    assert [part.builds[0].tensorrt[:3] for part in results.parts] == ["1.4", "1.6"]
    assert (results.exit_code, "not proven" in results.comparison.verdict) == (3, True)
    with pytest.raises(tritongen.BadInput, match="--backend tensorrt_rtx"):
        tritongen.upgrade(DIGITS / "model.onnx", tmp_path / "r", **sides)


@pytest.mark.parametrize("to", ["24.04", "25.6", "latest", "./no/python"])
def test_bad_sides(to, tmp_path):
    with pytest.raises(tritongen.BadInput, match="--to"):
        tritongen.upgrade(DIGITS / "model.onnx", tmp_path / "r", from_="24.04", to=to)


def test_a_whole_repository_gets_a_row_for_each_model_and_each_error_once(tmp_path):
    old = team_repository(tmp_path / "old")
    edit("tally/1/model.py", "self.states.get(key, 0)", "self.states[key]", old)  # It fails on a batch's padding.
    (python_model(old / "forest", "pass") / "forest/config.pbtxt").write_text('backend: "fil"')
    new = changed_copy(old, tmp_path / "new", "a step negated and 16 times smaller", "one weight lost")
    served = [f"--load-model={folder.name}" for folder in old.iterdir() if folder.name != "forest"]
    flags = ["--model-control-mode=explicit", *served]
    with running(old, tmp_path / "a", *flags) as before, running(new, tmp_path / "b", *flags) as after:
        options = QUICK | {"bench": {"max_seconds": 0.1}, "min_speedup": 0.01, "record": tmp_path / "kept"}
        results = tritongen.upgrade(old, tmp_path / "r", from_=before, to=after, **options)
    rows = {row.model: row for row in results.comparison.models}
    assert {name: row.verdict for name, row in rows.items()} == {
        "ranker_b": "Not safe: its answers change.",
        "scale": "Not safe: its answers change.",
        "front": "Not safe: it follows from ranker_b.",
        "router": "Not safe: it follows from ranker_b.",
        "pipe": "Not safe: it follows from scale.",
        "forest": "Not proven: it fails on the old side too.",
        "tally": "Not proven: it fails on the old side too.",
        "scorer": "Safe.",
        "words": "Safe.",
    }
    assert codes(results, "error") == ["answers-changed"] * 2
    assert (rows["ranker_b"].nearer, rows["scale"].nearer, rows["words"].answers) == ("old", None, "identical")
    assert rows["words"].speed_interval[0] <= rows["words"].speed <= rows["words"].speed_interval[1]
    page = Path(results.reports[0]).read_text(encoding="utf-8")
    assert "Samples/s" not in page and page.partition("<details")[0].count("Its answers have changed") == 2
    assert (tmp_path / "kept/recording.json").is_file()


def test_changed_answers_fail_also_where_the_new_ones_are_right(tmp_path, save):
    """ONNX Runtime 1.21 corrected this pooling."""
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
    nodes = [zoo.op("Conv", "x w", "f"), zoo.op("AveragePool", "f", "y", **window)]
    tensors = [zoo.io("x", ["N", 3, 8, 8])], [zoo.io("y", ["N", 4, 5, 5])]
    source = save(zoo.model(nodes, *tensors, {"w": weights(4, 3, 1, 1)}, opset=19))
    results = tritongen.upgrade(source, tmp_path / "r", from_="24.10", to="25.06", **QUICK)
    (row,) = results.comparison.models
    assert (results.exit_code, row.validation, row.nearer) == (1, ("failed", "passed"), "new")
    (error,) = [finding for finding in results.findings if finding.severity == "error"]
    assert error.message.endswith("The new answers are nearer to the source model.")
    refused = tritongen.publish(tmp_path / "r-25.06", tmp_path / "live", unvalidated=True)
    assert [finding.code for finding in refused.findings if finding.severity == "error"] == ["regression-recorded"]


def test_what_the_new_release_would_refuse_is_not_safe_although_it_cannot_be_served_here(tmp_path):
    root = python_model(tmp_path / "repo/ranker", "pass")
    edit("ranker/config.pbtxt", 'backend: "python"', 'platform: "tensorflow_savedmodel"', root)
    (root / "ranker/1/model.savedmodel").mkdir()
    (root / "ranker/1/model.savedmodel/saved_model.pb").write_text("placeholder")
    results = tritongen.upgrade(root, tmp_path / "r", from_="24.10", to="25.06")
    (error,) = [finding for finding in results.findings if finding.severity == "error"]
    assert (results.exit_code, "tensorflow" in error.message.lower()) == (1, True)
