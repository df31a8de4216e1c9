"""TensorRT-RTX plans, built, served and validated on the GPU that is present."""

import json

import pytest
from proven import assert_proven
from timm_models import export

import tritongen

pytestmark = pytest.mark.infrastructure


# On Hopper, TensorRT-RTX 1.6 itself answers some small FP32 batches of ResNet-50 wrongly; see docs/figures.md.
@pytest.mark.parametrize(("name", "precision"), [("resnet50", "fp16"), ("vit_small_patch16_224", "fp32")])
def test_image_models(name, precision, tmp_path):
    model = export(name, tmp_path / f"{name}.onnx")
    results = tritongen.run(model, tmp_path / "repo", backend="tensorrt_rtx", precision=precision)
    assert_proven(results)
    print(results.validations[0].checks, results.measurements)


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        ("rank1_batch_only", None),
        ("scalar_input", None),
        ("odd_names", None),
        ("unused_input", None),
        ("fp16_io", None),
        ("external_one_file", None),
        ("token_ids_gather", {"input_ids": "1x1:4x16:8x64"}),
        ("uint8_image", {"image": "1x3x3x3:2x32x32x3:4x64x64x3"}),
    ],
)
def test_awkward_models(case, shapes, zoo_model, tmp_path):
    assert_proven(
        tritongen.run(zoo_model(case), tmp_path / "repo", backend="tensorrt_rtx", shapes=shapes, concurrency=1)
    )


@pytest.mark.parametrize(("memory", "graphs"), [("system", False), ("cuda", False), ("cuda", True)])
def test_batches_joined_from_shared_memory_are_right(memory, graphs, zoo_model, tmp_path, own_cache):
    options = {"concurrency": 6, "bench": {"shared_memory": memory, "max_seconds": 1}}
    model = {"source": str(zoo_model("plain_batch")), "cuda_graphs": graphs}
    model["config"] = {"parameters": {"FORCE_CPU_ONLY_INPUT_TENSORS": {"string_value": "no"}}}
    (tmp_path / "spec.yaml").write_text(json.dumps({"models": {"model": model}}))
    results = tritongen.run(tmp_path / "spec.yaml", tmp_path / "repo", backend="tensorrt_rtx", **options)
    assert_proven(results)
    (taken,) = results.measurements
    assert taken.checked > 0 and taken.achieved_batch_size > 1
    assert [path.stat().st_size > 0 for path in (own_cache / "kernels").iterdir()] == [True]
