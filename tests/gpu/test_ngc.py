"""Classic TensorRT in NGC's images, on the native backends. Needs Docker with a GPU, and pulls about 40 GB."""

import os

import pytest
from proven import assert_proven
from support import ROOT

import tritongen

RELEASES = os.environ.get("TRITONGEN_TEST_NGC", "").split()
pytestmark = [
    pytest.mark.infrastructure,
    pytest.mark.skipif(not RELEASES, reason="needs NGC's images; run `make test-ngc`"),
    pytest.mark.parametrize("release", RELEASES or ["none"]),
]


@pytest.mark.parametrize("case", ["rank1_batch_only", "scalar_input", "odd_names", "unused_input", "token_ids_gather"])
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_awkward_models(release, backend, case, zoo_model, tmp_path):
    shapes = {"input_ids": "1x1:4x16:8x64"} if case == "token_ids_gather" else None
    results = tritongen.run(
        zoo_model(case), tmp_path / "repo", backend=backend, triton=release, shapes=shapes, strict=True
    )
    assert results.passed, results.findings
    assert results.validations[0].server.kind == "docker"


def test_the_digits_model(release, tmp_path):
    digits = ROOT / "examples/digits"
    assert_proven(
        tritongen.run(
            digits / "model.onnx", tmp_path / "repo", backend="tensorrt", triton=release, data=digits / "samples.npz"
        )
    )
