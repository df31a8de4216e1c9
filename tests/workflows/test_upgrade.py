import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import zoo
from support import DIGITS, ROOT, cli_json, codes, rtx_python

import tritongen
from tritongen.comparison.known_changes import known_changes
from tritongen.targets.releases import release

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
