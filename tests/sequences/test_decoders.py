"""Decoders, whose clients send the cache back, and models with ragged inputs."""

import numpy as np
import onnx
import pytest
import stepped_models
from onnx import TensorProto as T
from support import codes
from zoo import ints, io, model, op

import tritongen
from tritongen.records.model import ModelRecord

CACHE = "past_key_values.0.key"
SHAPES = {"input_ids": "1x1:2x1:4x8", CACHE: "1x1x0x8:2x1x8x8:4x1x32x8"}
RAGGED = """backend: "onnxruntime"
max_batch_size: 8
input { name: "v" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_FP32 source_input: "v" }
output { name: "y" data_type: TYPE_FP32 dims: [1] }
dynamic_batching { max_queue_delay_microseconds: 3000 }
"""


def profile_of(folder):
    profile = ModelRecord.load(folder / "tritongen.json").interface.profiles[0]
    return {name: str(sizes) for name, sizes in profile.items()}


@pytest.mark.server
def test_a_plan_takes_an_empty_cache(save, tmp_path):
    results = tritongen.build(
        save(stepped_models.decoder()), tmp_path / "r", backend="tensorrt_rtx", arch="sm86", shapes=SHAPES
    )
    assert results.passed and not codes(results, "warning")
    (built,) = ModelRecord.load(tmp_path / "r/model/tritongen.json").plans[0].profiles
    assert {name: str(sizes) for name, sizes in built.items()} == SHAPES | {"attention_mask": "1x1:2x9:4x40"}


@pytest.mark.parametrize("mask_axis", ["past_sequence_length + 1", "total_sequence_length", None])
def test_the_mask_is_past_plus_new_whatever_its_name(mask_axis, save, tmp_path):
    assert tritongen.build(
        save(stepped_models.decoder(mask_axis)), tmp_path / "r", backend="onnxruntime", shapes=SHAPES
    ).passed
    assert profile_of(tmp_path / "r/model")["attention_mask"] == "1x1:2x9:4x40"


def test_a_batch_inside_the_cache_is_not_sized_as_a_length(save, tmp_path):
    source = save(stepped_models.with_stacked_cache(stepped_models.decoder()))
    assert tritongen.build(source, tmp_path / "r", backend="onnxruntime").passed
    assert profile_of(tmp_path / "r/model")["past_0"] == "1x1x1x0x8:1x1x1x32x8:1x8x1x64x8"


def test_the_suggested_shapes_start_with_an_empty_cache_and_build(save, tmp_path):
    source, options = save(stepped_models.decoder()), {"backend": "tensorrt", "arch": "sm86", "dry_run": True}
    with pytest.raises(tritongen.BadInput, match=f"--shape {CACHE}=1x1x0x8:") as refusal:
        tritongen.build(source, tmp_path / "r", **options)
    offered = [word.rstrip(".").split("=") for word in refusal.value.finding.remedy.split() if "=" in word]
    assert tritongen.build(source, tmp_path / "r", shapes=dict(offered), **options).passed


def test_shapes_without_the_first_step_are_pointed_out(save, tmp_path):
    shapes = SHAPES | {CACHE: "1x1x1x8:2x1x8x8:4x1x32x8"}
    results = tritongen.build(save(stepped_models.decoder()), tmp_path / "r", backend="onnxruntime", shapes=shapes)
    assert codes(results, "warning") == ["first-step-excluded"]


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        (SHAPES | {"attention_mask": "1x1:2x9:4x32"}, "the others make it 1:9:40"),
        ({"attention_mask": "1x1:2x9:4x40"}, "not all that it follows from have sizes"),
        ({"input_ids": "0x1:2x1:4x8"}, "at least one row"),
    ],
)
def test_refusals(shapes, said, save, tmp_path):
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(save(stepped_models.decoder()), tmp_path / "r", backend="onnxruntime", shapes=shapes)


def wrong_when(source, cache_is_empty):
    """Its logits are doubled either at the first step or at all the others."""
    source.graph.node[-1].output[0] = "right"
    source.graph.node.extend(
        [
            op("Size", CACHE, "size"),
            op("Cast", "size", "has_cache", to=T.BOOL),
            op("Add", "right right", "wrong"),
            op("Where", "has_cache right wrong" if cache_is_empty else "has_cache wrong right", "logits"),
        ]
    )
    return source


def ragged_sums(counts_from_the_start):
    """Each request's sum. The wrong one gives the sum of all requests up to it, which is right only for the first."""
    nodes = [
        op("Cast", "ends", "e", to=T.INT64),
        op("CumSum", "v axis", "c"),
        op("Sub", "e one", "last"),
        op("Gather", "c last", "upto"),
        op("Concat", "nothing upto", "shifted", axis=0),
        op("Slice", "shifted zero minus", "before"),
        op("Identity", "upto", "own") if counts_from_the_start else op("Sub", "upto before", "own"),
        op("Unsqueeze", "own one", "y"),
    ]
    weights = {"axis": np.int64(0), "one": ints(1), "zero": ints(0), "minus": ints(-1), "nothing": np.zeros(1, "f")}
    return model(nodes, [io("v", ["total"]), io("ends", ["n"])], [io("y", ["n", 1])], weights)


@pytest.mark.server
def test_each_step_and_each_ragged_item_is_validated(save, tmp_path):
    """The samples are prompts with an empty cache, so only the later steps can show a fault that needs one."""
    source, root = save(stepped_models.decoder()), tmp_path / "r"
    prompts = np.random.default_rng(0).integers(50, size=(12, 6))
    np.savez(
        tmp_path / "prompts.npz",
        input_ids=prompts,
        attention_mask=np.ones_like(prompts),
        **{CACHE: np.zeros((12, 1, 0, 8))},
    )
    for name in ("right", "first", "later"):
        tritongen.build(
            source,
            root,
            name=name,
            backend="onnxruntime",
            data=tmp_path / "prompts.npz",
            shapes={"input_ids": SHAPES["input_ids"]},
        )
        if name != "right":
            onnx.save(wrong_when(stepped_models.decoder(), name == "first"), root / name / "1/model.onnx")
    for name in ("ragged", "mixing"):
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(RAGGED)
        onnx.save(ragged_sums(name == "mixing"), root / name / "1/model.onnx")
    found = {v.model: {c.name: c.status for c in v.checks} for v in tritongen.validate(root).validations}
    steps = {
        name: (found[name]["grpc"], found[name]["first step"], found[name]["later steps"])
        for name in ("right", "first", "later")
    }
    assert steps == {
        "right": ("passed",) * 3,
        "first": ("failed", "failed", "passed"),
        "later": ("passed", "passed", "failed"),
    }
    assert set(found["right"].values()) == set(found["ragged"].values()) == {"passed"}
    assert [name for name, status in found["mixing"].items() if status != "passed"] == ["concurrent"]
