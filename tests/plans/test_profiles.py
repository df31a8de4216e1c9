"""A plan gets the ranges that TensorRT needs for the file, and a config that Triton can keep inside them."""

import json

import numpy as np
import plan_cases
import pytest
import zoo
from support import cli_json, codes, config_of, dims_of

import tritongen
from tritongen import pbtxt
from tritongen.preparing import models

pytestmark = pytest.mark.server
WIDE = {"x": "1x3x8x8:16x3x16x16:32x3x64x64"}
IMPLICIT = {"precision": "int8", "quantization": {"mode": "implicit"}}


def flags_of(tmp_path):
    return json.loads((tmp_path / "repo/m/1/model.sm89.plan").read_bytes()[28:])["arguments"]


def spec_with(tmp_path, source, **settings):
    (tmp_path / "s.yaml").write_text(json.dumps({"models": {"m": {"source": str(source), **settings}}}))
    return tmp_path / "s.yaml"


@pytest.mark.parametrize(("case", "shape"), [("pinned_axes", "1x3x32x32"), ("baked_batch", "1x3x4")])
def test_an_axis_that_only_the_config_fixes_gets_a_profile(case, shape, build, save, tmp_path):
    source = save(getattr(plan_cases, case)())
    assert build(source, arch="L4").passed
    assert {f"--{end}Shapes=x:{shape}" for end in ("min", "opt", "max")} < set(flags_of(tmp_path))
    assert dims_of(config_of(tmp_path / "repo/m"))["x"] == list(map(int, shape.split("x")))
    assert tritongen.build(source, tmp_path / "rtx", backend="tensorrt_rtx", arch="sm86").passed


def test_a_static_model_gets_no_profile(build, tmp_path):
    assert build("static_batch_1", arch="L4").passed
    assert not any("Shapes" in flag for flag in flags_of(tmp_path))


@pytest.mark.parametrize("version", ["8.5.3.1", "10.11.0.33"])
def test_implicit_int8_names_static_inputs_too(version, build, save, tmp_path):
    samples = plan_cases.static_beside_dynamic_samples(tmp_path / "d.npz")
    assert build(save(plan_cases.static_beside_dynamic()), version, arch="L4", calibration=samples, **IMPLICIT).passed
    assert "--minShapes=x:1x3x8x8,s:1" in flags_of(tmp_path)


@pytest.mark.parametrize(
    ("profiles", "settings", "largest"),
    [
        (plan_cases.UNEVEN_PROFILES, {}, ["32x3x64x64", "32x3x16x16"]),
        (plan_cases.UNEVEN_PROFILES, {"max_batch_size": 2}, ["2x3x64x64", "2x3x16x16"]),
        ([{"x": "1x3x16x16:1x3x16x16:2x3x16x16"}, WIDE], {}, ["2x3x16x16", "32x3x64x64"]),
        ([{"x": "1x3x16x16:1x3x16x16:2x3x65x16"}, WIDE], {}, ["32x3x65x16", "32x3x64x64"]),
    ],
)
def test_every_batch_that_triton_can_form_fits_a_profile(profiles, settings, largest, build, save, tmp_path):
    results = build(spec_with(tmp_path, save(plan_cases.convolution()), profiles=profiles, **settings), arch="L4")
    assert [flag.partition(":")[2] for flag in flags_of(tmp_path) if flag.startswith("--maxShapes")] == largest
    assert ("profiles-uneven" in codes(results, "warning")) == largest[0].startswith("32x")
    assert config_of(tmp_path / "repo/m").max_batch_size == settings.get("max_batch_size", 32)


def test_lint_warns_of_a_plan_that_was_built_with_uneven_profiles(build, save, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "with_full_batches", lambda name, interface: interface)
    assert build(
        spec_with(tmp_path, save(plan_cases.convolution()), profiles=plan_cases.UNEVEN_PROFILES), arch="L4"
    ).passed
    assert codes(tritongen.lint(tmp_path / "repo"), "warning") == ["plan-profile"]


@pytest.mark.parametrize("case", [plan_cases.shape_tensor, plan_cases.resized, plan_cases.zoomed])
def test_a_shape_tensor_gets_the_range_of_its_values(case, build, save, tmp_path):
    with pytest.raises(tritongen.BadInput, match="--shape-values size=1x1:8x8:64x64"):
        build(save(case()), arch="L4")
    assert build(save(case()), arch="L4", shape_values={"size": "2x3:4x4:9x7"}).passed
    assert {"--minShapes=size:2x3", "--maxShapes=size:9x7"} < set(flags_of(tmp_path))
    assert [tensor.is_shape_tensor for tensor in config_of(tmp_path / "repo/m").input] == [False, True]
    height, width = np.fromfile(tmp_path / "repo/m/warmup/input_1", np.int64)
    assert 2 <= height <= 9 and 3 <= width <= 7


@pytest.mark.parametrize(
    ("version", "triton", "kind"), [("10.0.1.6", "24.05", np.int32), ("10.11.0.33", "25.06", np.int64)]
)
def test_a_shape_tensor_has_the_type_that_its_triton_takes(version, triton, kind, build, save, tmp_path):
    results = build(save(plan_cases.resized()), version, arch="L4", shape_values={"size": "2x3:4x4:9x7"})
    assert results.passed and ("type-narrowed" in codes(results)) == (kind is np.int32)
    assert pbtxt.type_name(config_of(tmp_path / "repo/m").input[1]) == f"TYPE_{kind.__name__.upper()}"
    height, width = np.fromfile(tmp_path / "repo/m/warmup/input_1", kind)
    assert 2 <= height <= 9 and 3 <= width <= 7
    assert not codes(tritongen.lint(tmp_path / "repo", triton=triton), "error")
    assert ("type-unsupported" in codes(tritongen.lint(tmp_path / "repo", triton="24.06"))) == (kind is np.int64)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shape_values": {"size": "4"}}, "holds 2 values"),
        ({"shape_values": {"x": "4x4"}}, "not an input whose values are sizes"),
        ({"shape_values": {"size": "4x4"}, "backend": "tensorrt_rtx", "arch": "sm86"}, "--backend tensorrt"),
    ],
)
def test_shape_values_that_cannot_work_are_refused(options, said, save, tmp_path):
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(save(plan_cases.shape_tensor()), tmp_path / "repo", **options)


def test_shape_tensors_are_validated_at_both_ends_of_their_range(save, tmp_path):
    options = ["--backend", "onnxruntime", "--shape-values", "size=2x3:4x4:40x50", "--seconds", "0.2"]
    status, results = cli_json("run", save(plan_cases.resized()), "-o", tmp_path / "repo", *options)
    assert (status, results["validations"][0]["status"]) == (0, "passed"), results["findings"]
    details = {check["name"]: check["detail"] for check in results["validations"][0]["checks"]}
    assert "size is 2x3" in details["smallest shape"] and "size is 40x50" in details["largest shape"]


@pytest.mark.parametrize(("version", "bound"), [("8.6.1.6", "FP32"), ("10.0.1.6", "FP32"), ("10.11.0.33", "INT8")])
def test_an_old_trtexec_binds_int8_inputs_as_fp32(version, bound, build, save, tmp_path):
    results = build(save(plan_cases.cast_from(zoo.T.INT8)), version, arch="L4")
    assert pbtxt.type_name(config_of(tmp_path / "repo/m").input[0]) == f"TYPE_{bound}"
    assert ("type-narrowed" in codes(results)) == (bound == "FP32")


def test_bf16_tensors_need_24_06(build, save):
    source = save(plan_cases.cast_from(zoo.T.BFLOAT16))
    with pytest.raises(tritongen.BadInput, match=r"24\.06"):
        build(source, "10.0.1.6", arch="L4")
    assert build(source, "10.11.0.33", arch="L4").passed
