"""Real TensorRT-RTX plans, which need no GPU to build."""

import json

import pytest
from support import cli_json, codes, config_of, dims_of

import tritongen
from tritongen.targets.gpus import local_gpus

pytestmark = pytest.mark.server
pytest.importorskip("tensorrt_rtx")
without_gpu = pytest.mark.skipif(bool(local_gpus()), reason="describes a machine with no GPU")


@pytest.fixture
def build(zoo_model, tmp_path):
    def go(case, arch, repository="repo", **options):
        return tritongen.build(
            zoo_model(case), tmp_path / repository, name="m", backend="tensorrt_rtx", arch=arch, **options
        )

    return go


def statuses(results):
    return {build.arch: build.status for build in results.builds}


def test_one_plan_and_one_record_for_each_architecture(build, tmp_path):
    assert build("token_ids_gather", "L4,8.6,sm120", shapes={"input_ids": "4x1:8x64:32x256"}).passed
    config = config_of(tmp_path / "repo/m")
    assert (config.backend, config.platform, config.max_batch_size) == ("tensorrt_rtx", "", 32)
    assert dict(config.cc_model_filenames) == {
        key: f"model.sm{key.replace('.', '')}.plan" for key in ["8.6", "8.9", "12.0"]
    }
    version = tmp_path / "repo/m/1"
    assert not (version / "model.plan").exists()
    plans = {(version / name).read_bytes() for name in config.cc_model_filenames.values()}
    assert len(plans) == 3
    assert all(plan.startswith(b"vtrt") for plan in plans)
    record = json.loads((version / "model.sm89.json").read_text())
    assert (record["schema"], record["arch"]) == (1, "sm89")
    assert record["profiles"] == [{"input_ids": {"min": [1, 1], "opt": [8, 64], "max": [32, 256]}}]


@pytest.mark.parametrize("case", ["scalar_input", "odd_names", "external_one_file", "rank1_batch_only"])
def test_plans_have_the_interface_of_the_onnx_backend(case, build, zoo_model, tmp_path):
    assert build(case, "sm86").passed
    tritongen.build(zoo_model(case), tmp_path / "onnx", name="m", backend="onnxruntime")
    assert dims_of(config_of(tmp_path / "repo/m")) == dims_of(config_of(tmp_path / "onnx/m"))


def test_a_failed_architecture_does_not_stop_the_others(build, tmp_path):
    pytest.importorskip("tensorrt_rtx", minversion="1.7", reason="from 1.7, Turing has no FP32 matrix product")
    results = build("sparse_matmul", "sm75,sm86")
    assert (results.exit_code, codes(results, "error")) == (1, ["build-failed"])
    assert statuses(results)["sm75"] == "failed"
    assert list(config_of(tmp_path / "repo/m").cc_model_filenames) == ["8.6"]


@without_gpu
def test_what_cannot_run_here_is_said_and_never_passes(build, zoo_model, tmp_path):
    results = build("plain_batch", "sm86,H100")
    assert (results.exit_code, statuses(results)["sm90"]) == (4, "not run")
    assert build("plain_batch", "sm86,H100", strict=False).exit_code == 0
    assert build("plain_batch", "H100", "other").exit_code == 3
    assert not (tmp_path / "other").exists()
    status, validated = cli_json("validate", tmp_path / "repo")
    assert (status, [validation["status"] for validation in validated["validations"]]) == (3, ["not run"])


def test_earlier_plans_stay_only_while_they_match(build, tmp_path):
    build("plain_batch", "sm86")
    build("plain_batch", "sm89")
    assert set(config_of(tmp_path / "repo/m").cc_model_filenames) == {"8.6", "8.9"}
    assert "plans-dropped" in codes(build("plain_batch", "sm89", max_batch_size=4))
    assert [path.name for path in (tmp_path / "repo/m/1").glob("*.plan")] == ["model.sm89.plan"]
