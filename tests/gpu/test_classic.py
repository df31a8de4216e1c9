"""Classic TensorRT, through a real trtexec or its Python API, on Triton's native backend. See helpers/native.py."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import native
import numpy as np
import onnx
import plan_cases
import pytest
import zoo
from proven import assert_proven, shown
from standins.wrong_plans import negate
from support import DIGITS, ROOT, codes, config_of, rtx_python
from timm_models import export

import tritongen
from tritongen.diagnosis import faults as plan_faults
from tritongen.runners.local import LocalRunner

pytestmark = pytest.mark.infrastructure
SHAPES = {
    "token_ids_gather": {"input_ids": "1x1:4x16:8x64"},
    "uint8_image": {"image": "1x3x3x3:2x32x32x3:4x64x64x3"},
}
NO_PLANS = {"string_io", "sequence_output", "dim_zero"}
LABELLED = {"data": DIGITS / "samples.npz", "calibration": DIGITS / "calibration.npz"}
IMPLICIT = {"precision": "int8", "quantization": {"mode": "implicit"}}
PRECISIONS = {"fp32": {}, "fp16": {"precision": "fp16"}, "qdq": {"precision": "int8"}, "implicit": IMPLICIT}


def spec_of(tmp_path, **content):
    (tmp_path / "spec.yaml").write_text(json.dumps(content, default=str))
    return tmp_path / "spec.yaml"


def run(source, tmp_path, kind="trtexec", **options):
    results = shown(tritongen.run(source, tmp_path / "repo", **native.options(kind) | options))
    assert_proven(results)
    assert "profile-failed" not in codes(results) and results.explanations[0].ms > 0
    return results


def test_resnet50(tmp_path):
    results = run(export("resnet50", tmp_path / "resnet50.onnx"), tmp_path, precision="fp16", max_batch_size=32)
    assert results.explanations[0].precisions[0].name == "fp16"


@pytest.mark.parametrize("variant", ["implicit", "qdq"])
def test_sparsity_example(variant, tmp_path):
    folder = shutil.copytree(ROOT / "examples/sparsity", tmp_path / "example")
    subprocess.run([sys.executable, folder / "make_model.py"], check=True)
    lines = (folder / "tritongen.yaml").read_text().splitlines(keepends=True)
    other = {"implicit": "qdq", "qdq": "implicit"}[variant]
    (folder / "one.yaml").write_text("".join(line for line in lines if not line.strip().startswith(f"{other}:")))
    results = shown(tritongen.run(folder / "one.yaml", tmp_path / "repo", **native.options(needs_no_timing=False)))
    (engine,) = results.explanations
    assert [validation.status for validation in results.validations] == ["passed"]
    assert [(row.pruned, row.eligible) for row in engine.sparsity] == [(True, True)] * 6
    assert engine.summary.sparse_kernels == sum(row.chosen for row in engine.sparsity)
    # In implicit INT8, TensorRT 8.5 finds its dense kernels faster on Hopper, so only Q/DQ must get a sparse one.
    assert variant == "implicit" or engine.summary.sparse_kernels > 0
    assert all(row.chosen or row.reasons for row in engine.sparsity), engine.sparsity
    assert (results.expectations[0].status == "passed") == (engine.summary.sparse_kernels == 6)
    assert min(engine.ms, engine.dense_ms) > 0


def test_an_upgrade_from_implicit_int8_to_tensorrt_rtx(tmp_path):
    """The calibration cache is refused there. With Q/DQ in its place, the two are compared on their labels."""
    options = LABELLED | {"concurrency": 2, "bench": {"max_seconds": 0.5}, "name": "digits"}
    old, new = native.builder_python(), native.rtx_python() or rtx_python("1.6.1.120")
    builder = {key: value for key, value in native.builder("api").items() if key != "python"}
    arguments = {"from_": old, "to": new, "backend": "tensorrt", "builder": builder, **IMPLICIT, **options}
    results = shown(tritongen.upgrade(DIGITS / "model.onnx", tmp_path / "repo", **arguments))
    before, after = results.parts
    assert [(validation.status, validation.server.kind) for validation in before.validations] == [
        ("passed", "embedded")
    ]
    assert "is not safe" in results.comparison.verdict and "Q/DQ" in after.builds[0].detail
    rtx = {"backend": "tensorrt_rtx", "precision": "int8", "builder": {"python": new}}
    explicit = shown(tritongen.run(DIGITS / "model.onnx", tmp_path / "rtx", **rtx, **options))
    (tmp_path / "before.json").write_text(before.to_json())
    compared = shown(tritongen.compare([tmp_path / "before.json", explicit.path], baseline=before.label))
    assert len(compared.comparison.cells) == 2
    assert not any("accuracy" in cell.flags for cell in compared.comparison.cells)


@pytest.mark.parametrize(
    ("kind", "precision"), [*(("trtexec", name) for name in PRECISIONS), ("api", "qdq"), ("api", "implicit")]
)
def test_digits(kind, precision, tmp_path):
    results = run(DIGITS / "model.onnx", tmp_path, kind, **LABELLED, **PRECISIONS[precision])
    assert results.validations[0].metrics[0].drop <= 0.005


@pytest.mark.parametrize("kind", ["trtexec", "api"])
def test_a_fault_planted_in_a_plan_is_located(kind, save, tmp_path, monkeypatch, own_cache):
    """The builder gets every graph with one node negated. No cure is tried, so it takes five builds in three rounds."""
    run_job = LocalRunner.run

    def run_altered(runner, job):
        if job.request["action"] == "build":
            negate(graph := onnx.load(job.model / "model.onnx"), "Tanh_b")
            (job.folder / "altered").mkdir()
            onnx.save(graph, job.folder / "altered/model.onnx")
            job = dataclasses.replace(job, model=job.folder / "altered")
        return run_job(runner, job)

    monkeypatch.setattr(LocalRunner, "run", run_altered)
    monkeypatch.setattr(plan_faults, "changes_for", lambda *_: {})
    nodes = [zoo.op("Add", "x w", "a"), zoo.op("Tanh", "a", "b"), zoo.op("Mul", "b w", "y")]
    weights = {"w": zoo.rand(np.random.default_rng(0), 32)}
    source = save(zoo.model(nodes, [zoo.io("x", ["n", 32])], [zoo.io("y", ["n", 32])], weights))
    results = shown(tritongen.run(source, tmp_path / "repo", **native.options(kind)))
    (fault,) = results.faults
    assert (results.exit_code, fault.node, fault.graph_nodes, fault.stopped) == (1, "Tanh_b", ("Tanh_b",), None), fault
    assert fault.is_repeatable and fault.input_origin == "generated"


def test_auto_chooses_among_real_plans(save, tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "x.npz", x=rng.standard_normal((64, 32), np.float32))
    inputs, outputs = [zoo.io("x", ["n", 32])], [zoo.io("y", ["n", 32])]
    layer = zoo.model([zoo.op("MatMul", "x w", "y")], inputs, outputs, {"w": zoo.rand(rng, 32, 32)})
    results = run(save(layer), tmp_path, precision="auto", calibration=tmp_path / "x.npz")
    (choice,) = results.choices
    assert choice.throughput > 0 and {choice.precision, *(loss.precision for loss in choice.lost)} >= {"fp16", "int8"}


@pytest.mark.parametrize("case", ["integers_from_large_values", "halved", "suppression"])
def test_a_node_that_stays_in_fp32_need_not_give_floats(case, save, tmp_path):
    assert run(save(getattr(plan_cases, case)()), tmp_path, precision="fp16").conversions[0].fp32


@pytest.mark.parametrize("case", ["upper_triangle", "mean_at_opset_18"])
def test_what_the_parser_would_misread(case, save, tmp_path):
    run(save(plan_cases.MISREAD[case]()), tmp_path)


def test_a_smoothed_matrix_of_rows(save, tmp_path):
    """Without a third axis, TensorRT 8 fails on the Mul before the second layer's quantization."""
    source, samples = plan_cases.uneven_channels(tmp_path / "x.npz")
    assert run(save(source), tmp_path, precision="int8", calibration=samples, max_drop=0.5).conversions[0].smoothed


def test_tune(zoo_model, tmp_path):
    options = native.options()
    assert tritongen.build(
        zoo_model("plain_batch"), tmp_path / "repo", backend="tensorrt", builder=options["builder"]
    ).passed
    results = shown(
        tritongen.tune(tmp_path / "repo", server=options["server"], concurrency=8, bench={"max_seconds": 0.3})
    )
    assert results.passed and not any("crash" in code or "died" in code for code in codes(results))
    assert len({trial.setting.instances for trial in results.tunings[0].trials if trial.throughput}) > 1


@pytest.mark.parametrize("memory", ["system", "cuda"])
def test_shared_memory(memory, zoo_model, tmp_path):
    bench = {"shared_memory": memory, "max_seconds": 0.5}
    assert run(zoo_model("plain_batch"), tmp_path, concurrency=6, bench=bench).measurements[0].checked > 0


def test_an_ensemble(zoo_model, tmp_path):
    models = {"first": {"source": zoo_model("external_one_file")}, "second": {"source": tmp_path / "second.onnx"}}
    weights = {"w": zoo.rand(np.random.default_rng(0), 8, 3)}
    second = zoo.model([zoo.op("MatMul", "y w", "z")], [zoo.io("y", ["n", 8])], [zoo.io("z", ["n", 3])], weights)
    onnx.save(second, tmp_path / "second.onnx")
    spec = spec_of(tmp_path, models=models, ensembles={"both": {"steps": [{"model": name} for name in models]}})
    results = shown(tritongen.run(spec, tmp_path / "repo", **native.options()))
    assert results.passed
    statuses = {validation.model: validation.status for validation in results.validations}
    assert statuses == dict.fromkeys([*models, "both"], "passed")


@pytest.mark.parametrize("kind", ["trtexec", "api"])
def test_a_plugin(kind, save, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    library, source = tmp_path / "quick_gelu.so", Path(__file__).with_name("quick_gelu.cu")
    flags = ["-w", "-shared", "-Xcompiler=-fPIC", "-arch=native", f"-I{native.headers()}"]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    graph = zoo.model(
        [zoo.op("QuickGelu", "x", "y", domain="com.microsoft")], [zoo.io("x", ["n", 8])], [zoo.io("y", ["n", 8])]
    )
    graph.opset_import.add(domain="com.microsoft", version=1)
    without = tritongen.build(save(graph), tmp_path / "without", backend="tensorrt", builder=native.builder(kind))
    assert without.builds[0].status == "failed"
    run(save(graph), tmp_path, kind, builder=native.builder(kind, plugins=[library]))


@pytest.mark.parametrize("kind", ["trtexec", "api"])
@pytest.mark.parametrize("case", ["pinned_axes", "baked_batch", "shape_tensor", "resized"])
def test_profiles(case, kind, save, tmp_path):
    values = {"shape_values": {"size": "2x3:8x8:20x24"}} if case in ("shape_tensor", "resized") else {}
    run(save(getattr(plan_cases, case)()), tmp_path, kind, **values)


def test_uneven_profiles(save, tmp_path):
    model = {"source": save(plan_cases.convolution()), "profiles": plan_cases.UNEVEN_PROFILES}
    run(spec_of(tmp_path, models={"m": model}), tmp_path, "api", concurrency=8)
    assert config_of(tmp_path / "repo/m").max_batch_size == 32


def test_implicit_int8_with_a_static_input(save, tmp_path):
    samples = plan_cases.static_beside_dynamic_samples(tmp_path / "samples.npz")
    run(save(plan_cases.static_beside_dynamic()), tmp_path, calibration=samples, **IMPLICIT)


@pytest.mark.parametrize("case", [case for case in zoo.CASES if case not in NO_PLANS])
def test_zoo(case, zoo_model, tmp_path):
    run(zoo_model(case), tmp_path, shapes=SHAPES.get(case))
