"""Every name that the API builder uses exists in NVIDIA's real bindings for 8.6, 10.11 and 11."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import standins
from nms_models import detector
from standins import BINDINGS
from support import ROOT

import tritongen

pytestmark = pytest.mark.server


def calls_of(results, tmp_path):
    assert results.passed, results.findings
    return json.loads((tmp_path / "repo/model/1/model.sm89.plan").read_bytes()[28:])


@pytest.mark.parametrize("tensorrt", BINDINGS, indirect=True)
def test_all_options(tensorrt, zoo_model, tmp_path):
    builder = {"workspace_mb": 64, "optimization_level": 5, "tf32": False, "sparsity": True, "version_compatible": True}
    builder |= {"hardware_compatibility": "ampere_plus", "timing_cache": tmp_path / "timings", "flags": ["REFIT"]}
    builder["plugins"] = [standins.compile_library(tmp_path / "plugin.so", "int x;")]
    builder["disabled_tactic_sources"] = ["cudnn"]
    shapes = {"input_ids": "1x1:2x8:4x16"}
    results = tritongen.build(
        zoo_model("token_ids_gather"), tmp_path / "repo", backend="tensorrt", builder=builder, shapes=shapes
    )
    calls = calls_of(results, tmp_path)
    for call in [
        ["set_memory_pool_limit", "WORKSPACE", str(64 << 20)],
        ["clear_flag", "TF32"],
        ["set_flag", "SPARSE_WEIGHTS"],
        ["hardware_compatibility_level", "AMPERE_PLUS"],
        ["set_shape", "input_ids", "[1, 1]", "[2, 8]", "[4, 16]"],
    ]:
        assert call in calls
    assert (["set_tactic_sources", str(0b11011)] in calls) == (tensorrt != "11")
    assert results.models[0].inputs[0].datatype == ("INT32" if tensorrt == "8" else "INT64")
    assert [path.read_bytes() for path in (tmp_path / "timings").iterdir()] == [b"timings"]


@pytest.mark.parametrize("tensorrt", BINDINGS, indirect=True)
def test_a_half_precision_graph_is_built_in_half_precision(tensorrt, zoo_model, tmp_path):
    calls = calls_of(tritongen.build(zoo_model("fp16_io"), tmp_path / "repo", backend="tensorrt"), tmp_path)
    assert (["set_flag", "FP16"] in calls) == (tensorrt == "8")
    assert calls[0][0] == "create_network" and calls[0][1] != "0"


@pytest.mark.parametrize("tensorrt", BINDINGS, indirect=True)
def test_names_that_the_embedded_backend_uses(tensorrt):
    source = (ROOT / "tritongen/server/backends/tensorrt_model.py").read_text()
    owners = {"engine": "ICudaEngine.", "context": "IExecutionContext.", "runtime": "Runtime.", "trt": ""}
    names = {
        owners[owner] + name for owner, name in re.findall(r"\b(engine|context|runtime|trt)\.([a-zA-Z]\w+)", source)
    }
    names.discard("ICudaEngine.create_runtime_config")  # Used with RTX alone.
    assert len(names) > 15
    check = "import tensorrt_bindings as real; " + "; ".join(f"real.{name}" for name in names)
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("tensorrt", ["8"], indirect=True)
def test_another_version_than_the_releases_is_refused(tensorrt, zoo_model, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(tritongen.Unavailable, match=r"TensorRT 8\.6\.1, but Triton 25\.06 has TensorRT 10\.11\.0\.33"):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", backend="tensorrt", triton="25.06")
    assert tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", backend="tensorrt", triton="23.10").passed


@pytest.mark.parametrize("tensorrt", ["8", "10"], indirect=True)
def test_implicit_int8_with_layers_pinned_to_fp32(tensorrt, zoo_model, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).standard_normal((8, 16), np.float32))
    options = {"precision": "int8", "calibration": tmp_path / "d.npz", "quantization": {"mode": "implicit"}}
    calls = calls_of(
        tritongen.build(zoo_model("fp16_overflow_layernorm"), tmp_path / "repo", backend="tensorrt", **options),
        tmp_path,
    )
    assert all(
        call in calls
        for call in (["set_flag", "INT8"], ["set_flag", "OBEY_PRECISION_CONSTRAINTS"], ["precision", "FLOAT"])
    )
    assert "int8_calibrator" in [call[0] for call in calls]


@pytest.mark.parametrize("tensorrt", ["8"], indirect=True)
def test_an_nms_plugin_is_given_output_types_and_no_precision(tensorrt, save, tmp_path):
    built = tritongen.build(save(detector()), tmp_path / "repo", backend="tensorrt", precision="fp16")
    constraints = [call for call in calls_of(built, tmp_path) if call[0] in ("precision", "set_output_type")]
    assert [call[-1] for call in constraints] == ["INT32", "FLOAT", "FLOAT", "INT32"]
