"""`precision: auto`. Plans are real; where a GPU would serve them, a stand-in gives records with planted speeds."""

import numpy as np
import pytest
from planted_gpus import WrongIn, plant
from small_models import samples, written
from support import cli_json, codes, config_of, snapshot
from zoo import io, model, op

import tritongen
from tritongen.auto_precision import search as choosing
from tritongen.building.build import build_order, build_repository
from tritongen.diagnosis import repair as plan_repair
from tritongen.errors import BadInput
from tritongen.repository.store import read_record
from tritongen.server.kinds import ServerOptions
from tritongen.spec.options import ParsedOptions

pytestmark = pytest.mark.server


def normal(path, width, seed=0):
    return samples(path, x=np.random.default_rng(seed).standard_normal((128, width), np.float32))


def lost(choice):
    return {loss.precision: loss.reason for loss in choice.lost}


def plans_of(folder):
    return {plan.arch: plan.precision for plan in read_record(folder).plans}


@pytest.fixture
def options(tmp_path):
    return {
        "precision": "auto",
        "calibration": normal(tmp_path / "c.npz", 64),
        "data": normal(tmp_path / "d.npz", 64, 1),
    }


@pytest.fixture
def gpus(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    return plant(monkeypatch)


def test_each_architecture_gets_the_fastest_that_is_right_and_hosts_that_chose_differently_merge(
    gpus, zoo_model, options, tmp_path
):
    gpus["sm86"] = {"int8": "failed", "fp16": 2, "fp32": 4}
    gpus["sm89"] = {"int8": 1, "fp8": 3, "fp16": 2, "fp32": 4}
    options |= {"backend": "tensorrt_rtx", "arch": "sm86,sm89"}
    parts = [tritongen.build(zoo_model("sparse_matmul"), tmp_path / arch, only_arch=arch, **options) for arch in gpus]
    (older,), (newer,) = (part.choices for part in parts)
    assert (older.arch, older.precision, older.throughput, older.sparsity) == ("sm86", "fp16", 4000, True)
    assert lost(older) == {"int8": "inaccurate", "fp8": "unavailable", "bf16": "not tried", "fp32": "slower"}
    assert (newer.precision, lost(newer)["fp8"], lost(newer)["fp16"]) == ("int8", "slower", "slower")
    assert "precision-unmeasured" not in codes(parts[0])
    assert tritongen.merge([tmp_path / arch for arch in gpus], tmp_path / "all").passed
    assert plans_of(tmp_path / "all/model") == {"sm86": "fp16", "sm89": "int8"}
    assert set(config_of(tmp_path / "all/model").cc_model_filenames) == {"8.6", "8.9"}


@pytest.mark.parametrize(
    ("planted", "best", "reasons"),
    [
        ({"int8": 1.95, "fp16": 2, "fp32": 4}, "fp16", {"int8": "slower"}),
        ({"int8": "inconclusive", "fp16": 3.9, "fp32": 4}, "fp32", {"int8": "unproven", "fp16": "slower"}),
        ({"int8": "failed", "fp16": "failed", "bf16": 3, "fp32": 4}, "bf16", {"fp16": "inaccurate"}),
        (dict.fromkeys(["int8", "fp16", "bf16", "fp32"], "failed"), "fp32", {"bf16": "inaccurate"}),
    ],
)
def test_a_lower_precision_must_be_proven_and_clearly_faster(
    planted, best, reasons, gpus, zoo_model, options, tmp_path
):
    gpus["sm86"] = planted
    results = tritongen.build(
        zoo_model("sparse_matmul"), tmp_path / "r", backend="tensorrt_rtx", arch="sm86", **options
    )
    assert plans_of(tmp_path / "r/model") == {"sm86": best} and reasons.items() <= lost(results.choices[0]).items()


def two_layers(seed=0):
    rng = np.random.default_rng(seed)
    weights = {name: np.linalg.qr(rng.standard_normal((64, 64)))[0].astype(np.float32) for name in ("v", "w")}
    nodes = [op("MatMul", "x v", "h"), op("Relu", "h", "r"), op("MatMul", "r w", "y")]
    return model(nodes, [io("x", ["N", 64])], [io("y", ["N", 64])], weights)


def pinned_spec(results, path, source):
    note = next(finding for finding in results.findings if finding.code == "precision-chosen")
    pin = "\n    ".join(note.message.split("`")[3::2])
    return written(path, f"models:\n  model:\n    source: {source}\n    {pin}\n")


def test_a_fault_on_one_gpu_is_repaired_in_its_plan_alone(gpus, save, options, tmp_path):
    gpus["sm86"] = {"int8": WrongIn("MatMul_y", then=1.5), "fp16": 2, "fp32": 4}
    gpus["sm80"] = {"int8": 1, "fp16": 2, "fp32": 4}
    source, options = save(two_layers()), options | {"backend": "tensorrt_rtx", "arch": "sm80,sm86"}
    results = tritongen.build(source, tmp_path / "auto", **options)
    sound, faulty = results.choices
    assert (sound.precision, sound.kept, sound.is_repaired) == ("int8", (), False)
    assert (faulty.precision, faulty.kept[0].nodes, round(faulty.throughput)) == ("int8", ("MatMul_y",), 5333)
    assert {part.archs: part.kept for part in results.conversions} == {("sm80",): (), ("sm86",): ("MatMul_y",)}
    # The pin gives the same plans, also when each is built by itself.
    spec, options = pinned_spec(results, tmp_path / "spec.yaml", source), options | {"precision": None}
    assert all(tritongen.build(spec, tmp_path / arch, only_arch=arch, **options).passed for arch in gpus)
    assert tritongen.merge([tmp_path / arch for arch in gpus], tmp_path / "all").passed
    assert snapshot(tmp_path / "all/model/1") == snapshot(tmp_path / "auto/model/1")


@pytest.mark.parametrize(("then", "reason"), [(2.5, "slower"), ("failed", "inaccurate")])
def test_a_repaired_plan_must_still_win(then, reason, gpus, save, options, tmp_path):
    gpus["sm86"] = {"int8": WrongIn("MatMul_y", then), "fp16": 2, "fp32": 4}
    results = tritongen.build(save(two_layers()), tmp_path / "r", backend="tensorrt_rtx", arch="sm86", **options)
    (choice,), (conversion,) = results.choices, results.conversions
    assert (choice.precision, choice.kept, conversion.kept) == ("fp16", (), ())
    assert choice.lost[0].reason == reason and "with MatMul_y in higher precision" in choice.lost[0].detail


def test_each_version_is_repaired_with_its_own_nodes(gpus, save, options, tmp_path):
    gpus["sm86"] = {"int8": WrongIn("MatMul_y", then=1), "fp16": 2, "fp32": 4}
    first = f"{{source: {save(two_layers(), 'a')}, arch_keep: {{A10: [MatMul_y]}}}}"
    spec = written(tmp_path / "s.yaml", f"models: {{m: {{versions: {{1: {first}, 2: {save(two_layers(1), 'b')}}}}}}}")
    results = tritongen.build(spec, tmp_path / "r", backend="tensorrt_rtx", arch="sm86", **options)
    assert [(kept.version, kept.nodes) for kept in results.choices[0].kept] == [(2, ("MatMul_y",))]
    assert [conversion.kept for conversion in results.conversions] == [("MatMul_y",)] * 2
    note = next(finding for finding in results.findings if finding.code == "precision-chosen")
    assert note.message.endswith('`arch_keep: {sm86: ["MatMul_y"]}` on version 2.')


def test_a_precision_that_no_repair_saves_says_so(gpus, save, options, tmp_path, monkeypatch):
    gpus["sm86"] = {"int8": "failed", "fp16": 2, "fp32": 4}
    source, options = save(two_layers()), options | {"backend": "tensorrt_rtx", "arch": "sm86"}
    assert "No set of up to 12 nodes" in tritongen.build(source, tmp_path / "r", **options).choices[0].lost[0].detail
    monkeypatch.setattr(plan_repair, "runs_on_nodes", lambda _: True)
    (choice,) = tritongen.build(source, tmp_path / "r", **options).choices
    assert choice.precision == "fp16" and "not implemented for Kubernetes" in choice.lost[0].detail


def test_no_repair_is_searched_for_a_plan_in_fp32_beside_a_converted_one(gpus, save, options, tmp_path):
    options |= {"precision": "int8", "arch_precision": {"sm80": "fp32"}, "quantization": {"repair": True}}
    given = ParsedOptions.of(options | {"backend": "tensorrt_rtx", "arch": "sm80,sm86"}, tmp_path / "r")
    built = build_repository(build_order(save(two_layers()), given))
    gpus |= {"sm80": {"fp32": "failed"}, "sm86": {"int8": WrongIn("MatMul_h", then=1)}}
    (repair,) = plan_repair.repair_failed_plans(built, choosing.try_out(built).validations, ServerOptions())
    assert repair.finding.remedy == 'Add `arch_keep: {sm86: ["MatMul_h"]}` to the model in the spec.'


def test_without_a_gpu_accuracy_alone_chooses_and_the_pin_gives_the_same_plans(zoo_model, options, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = zoo_model("sparse_matmul")
    options |= {"backend": "tensorrt_rtx", "arch": "sm86,sm89", "arch_precision": {"sm86": "fp16"}}
    results = tritongen.build(source, tmp_path / "auto", **options)
    assert [(choice.arch, choice.precision, choice.device) for choice in results.choices] == [("sm89", "int8", None)]
    assert "precision-unmeasured" in codes(results, "warning")
    spec = pinned_spec(results, tmp_path / "spec.yaml", source)
    pinned = tritongen.build(spec, tmp_path / "pinned", **options | {"precision": None})
    assert pinned.choices == () and plans_of(tmp_path / "pinned/model") == {"sm86": "fp16", "sm89": "int8"}
    assert snapshot(tmp_path / "pinned/model/1") == snapshot(tmp_path / "auto/model/1")
    # A rebuild for another release must not fall back to the FP32 that the plans are exceptions to.
    entry = f"{{folder: {tmp_path}/auto/model, source: {source}, calibration: {options['calibration']}}}"
    assert tritongen.build(written(spec, f"existing_models: {{model: {entry}}}"), tmp_path / "again").passed
    assert plans_of(tmp_path / "again/model") == plans_of(tmp_path / "auto/model")


def test_run_never_chooses_a_precision_with_a_planted_fault(save, options, tmp_path):
    """One huge channel takes all of INT8's range, and the answer depends on the others."""
    matrix = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32) * (np.arange(64) > 0)[:, None]
    offset = np.float32(2000) * (np.arange(64) == 0).astype(np.float32)
    nodes = [op("Add", "x offset", "h"), op("MatMul", "h w", "y")]
    source = save(model(nodes, [io("x", ["N", 64])], [io("y", ["N", 8])], {"w": matrix, "offset": offset}))
    spec = written(tmp_path / "s.yaml", f"models: {{m: {{source: {source}, quantization: {{smooth: false}}}}}}")
    flags = [f"--{key}={value}" for key, value in options.items()]
    status, found = cli_json("run", spec, "-o", tmp_path / "r", *flags, "--seconds=0.1", "--backend=onnxruntime")
    (choice,) = found["choices"]
    assert (status, choice["model"], choice["arch"], choice["precision"]) == (0, "m", None, "fp16")
    assert (choice["lost"][0]["precision"], choice["lost"][0]["reason"]) == ("int8", "inaccurate")
    assert [(part["precision"], part["status"]) for part in found["validations"]] == [("fp16", "passed")]
    assert found["capacity"][0]["throughput"] > 0
    assert len(list((tmp_path / "r-results").glob("*.json"))) == 1  # The trials leave no record.


def test_a_dry_run_writes_nothing_and_says_what_int8_lacks(zoo_model, tmp_path):
    results = tritongen.run(
        zoo_model("plain_batch"), tmp_path / "r", precision="auto", dry_run=True, backend="onnxruntime"
    )
    assert results.choices[0].precision == "fp16" and "--calibration" in results.choices[0].lost[0].detail
    assert [path.name for path in tmp_path.iterdir()] == ["zoo"]


def test_refusals(zoo_model, tmp_path):
    source, options = zoo_model("plain_batch"), {"precision": "auto", "backend": "onnxruntime"}
    with pytest.raises(BadInput, match="stands alone"):
        tritongen.build(source, tmp_path / "r", precision="auto,fp16")
    with pytest.raises(BadInput, match="scratch repository"):
        tritongen.run(source, tmp_path / "r", server="grpc://127.0.0.1:1", **options)
    with pytest.raises(BadInput, match="two sides"):
        tritongen.upgrade(source, tmp_path / "r", from_="24.04", to="25.06", **options)
    tritongen.build(source, tmp_path / "r", backend="onnxruntime")
    spec = written(tmp_path / "s.yaml", f"existing_models: {{model: {{folder: r/model, source: {source}}}}}")
    with pytest.raises(BadInput, match="taken over"):
        tritongen.build(spec, tmp_path / "other", **options)
