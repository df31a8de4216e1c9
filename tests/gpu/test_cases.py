"""The FP8 example, and an upgrade of TensorRT-RTX, on the GPU that is present."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zoo
from proven import shown
from support import ROOT, codes, rtx_python

import tritongen

pytestmark = pytest.mark.infrastructure


def example(name, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    subprocess.run([sys.executable, folder / "make_model.py"], check=True)
    return shown(tritongen.run(folder / "tritongen.yaml", tmp_path / "repo"))


def test_fp8(tmp_path):
    results = example("fp8", tmp_path)
    assert [validation.status for validation in results.validations] == ["passed"] * 2
    half, low = results.explanations
    assert (half.attention.blocks, half.attention.fused) == (12, {"fp16": 12})
    assert next(share for share in low.precisions if share.name == "fp8").time_share > 0
    (found,) = results.differences
    assert 0.3 < found.affected_share < 1 < found.ceiling < 2
    assert found.speedup == pytest.approx(half.ms / low.ms)
    assert ("no-gain" in codes(results)) == (found.speedup < 1.05)
    shown(tritongen.explain(tmp_path / "repo", name="vit_fp8"))


def test_upgrade(tmp_path, save):
    """TRITONGEN_TEST_RTX may name the two Pythons, where they cannot be installed."""
    old, new = os.environ.get("TRITONGEN_TEST_RTX", "").split() or map(rtx_python, ["1.4.0.76", "1.5.0.114"])
    rng = np.random.default_rng(0)
    x, y = ([zoo.io(name, ["N", 2048])] for name in "xy")
    weights = {"w": rng.standard_normal((2048, 2048), np.float32) / 45}
    model = save(zoo.model([zoo.op("MatMul", ["x", "w"], ["y"])], x, y, weights), "matmul")
    np.savez(tmp_path / "x.npz", x=rng.standard_normal((256, 2048), np.float32))
    options = {"backend": "tensorrt_rtx", "precision": "fp16,int8", "calibration": tmp_path / "x.npz", "concurrency": 2}
    options |= {"shapes": {"x": "1x2048:4096x2048:4096x2048"}, "bench": {"max_seconds": 2}}
    results = shown(tritongen.upgrade(model, tmp_path / "repo", from_=old, to=new, **options))
    before, after = ({e.precision: e for e in part.explanations} for part in results.parts)
    print({kind: (before[kind].ms, after[kind].ms) for kind in before})
    assert before["int8"].tensorrt != after["int8"].tensorrt
    assert [validation.status for part in results.parts for validation in part.validations] == ["passed"] * 4
    assert "sides-identical" not in codes(results)
    for cell in (cell for cell in results.comparison.cells if cell.release != results.comparison.baseline):
        assert "speed" in cell.flags or after[cell.precision].ms < 1.2 * before[cell.precision].ms
