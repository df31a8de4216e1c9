"""Each precision on the GPU that is present, and accuracy repair on real plans."""

import numpy as np
import pytest
from outliers import outlier_model
from proven import assert_proven
from support import ROOT, codes

import tritongen
from tritongen.preparing.judged_converter import JudgedConverter

pytestmark = pytest.mark.infrastructure
DIGITS = ROOT / "examples/digits"
OPTIONS = {
    "backend": "tensorrt_rtx",
    "calibration": DIGITS / "calibration.npz",
    "data": DIGITS / "samples.npz",
    "concurrency": 1,
}


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "fp8"])
def test_digits(precision, tmp_path):
    results = tritongen.run(DIGITS / "model.onnx", tmp_path / "repo", precision=precision, **OPTIONS)
    assert_proven(results)
    assert results.validations[0].metrics[0].drop <= 0.005


def test_repair_searches_on_plans_when_only_the_gpu_misses(tmp_path, save, monkeypatch):
    # The simulation is made blind to the outlier, as it is to a fault in one GPU's kernels.
    simulate = JudgedConverter.simulate
    monkeypatch.setattr(JudgedConverter, "simulate", lambda self, keep, cases: simulate(self, ["MatMul_h3"], cases))
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).standard_normal((64, 32), np.float32))
    options = {
        "precision": "int8",
        "calibration": tmp_path / "d.npz",
        "quantization": {"smooth": False, "repair": True},
    }
    results = tritongen.run(save(outlier_model()), tmp_path / "repo", backend="tensorrt_rtx", **options)
    assert (results.exit_code, codes(results)[-1]) == (1, "accuracy-repair")
    assert "Keeping MatMul_h3 in" in results.findings[-1].message
