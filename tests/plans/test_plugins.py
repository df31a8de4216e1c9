"""Graphs that ONNX Runtime cannot run: what is built from them, and what their answers are held to.

No plan can run here, so plans are validated at the URL of a server that has an ONNX model under each plan's name.
"""

import json
import shutil

import numpy as np
import onnx
import pytest
import zoo
from nms_models import OUTPUTS, detector, with_domain
from onnx import TensorProto as T
from support import cli_json, codes, config_of, dims_of

import tritongen
from tritongen.errors import BadInput
from tritongen.graph.plugins import replace_plugins
from tritongen.repository.store import read_record

pytestmark = pytest.mark.server
DRY = {"backend": "tensorrt", "arch": "sm86", "dry_run": True}


def activation(kind="Swish_TRT", shape=("n", 4), output="y", element=T.FLOAT):
    domain = "" if onnx.defs.has(kind) else "custom"
    node = zoo.op(kind, "x", output, domain=domain)
    return with_domain(zoo.model([node], [zoo.io("x", shape, element)], [zoo.io(output, shape, element)]), domain)


def finding(results, code):
    return next(found for found in results.findings if found.code == code)


def refusal(call, *arguments, **options):
    with pytest.raises(BadInput) as raised:
        call(*arguments, **options)
    return raised.value.finding


def test_a_dry_run_plans_the_plugin_and_names_its_reference(save, tmp_path):
    flags = ["--backend", "tensorrt", "--arch", "sm86", "--dry-run"]
    status, results = cli_json("build", save(detector()), "-o", tmp_path / "out", *flags)
    assert status == 0 and "--maxShapes=x:8x20x8" in results["builds"][0]["command"]
    assert "standard operators" in next(f["message"] for f in results["findings"] if f["code"] == "plugin-replaced")


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt_rtx"])
def test_other_backends_say_that_the_node_is_a_plugin(backend, save, tmp_path):
    found = refusal(tritongen.build, save(detector()), tmp_path / "out", backend=backend)
    assert found.code == "plugin-unsupported" and "'EfficientNMS_TRT_count' is a TensorRT plugin" in found.message
    assert "--backend tensorrt," in found.remedy and "--fix-graph" in found.remedy
    found = refusal(tritongen.build, save(detector(clip=1)), tmp_path / "out", backend=backend, fix_graph=True)
    assert "does not implement the attribute `clip`" in found.remedy and "--fix-graph" not in found.remedy


def test_a_plugin_that_the_releases_tensorrt_dropped_is_refused(save, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    source = save(activation("LReLU_TRT"))
    assert tritongen.build(source, tmp_path / "out", triton="26.05", **DRY).builds
    found = refusal(tritongen.build, source, tmp_path / "out", triton="26.06", **DRY)
    assert found.code == "plugin-unsupported" and "LReLU_TRT, which TensorRT dropped in 11.0" in found.message


def test_the_plan_is_built_from_the_graph_with_the_plugin(build, save, tmp_path, own_cache):
    source = save(detector())
    assert build(source, arch="sm89").passed
    assert [path.read_bytes() for path in own_cache.glob("models/*/model.onnx")] == [source.read_bytes()]
    config = config_of(tmp_path / "repo/m")
    assert config.max_batch_size == 8 and "kept its own answer" in read_record(tmp_path / "repo/m").interface.batching
    assert dims_of(config) == {"x": [20, 8], "count": [1], "kept": [5, 4], "conf": [5], "cls": [5]}


@pytest.mark.parametrize(("precision", "domain"), [("fp16", "TRT"), ("int8", "")])
def test_a_conversion_is_simulated_and_keeps_the_plugin(precision, domain, save, tmp_path, own_cache):
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(32, 20, 8)).astype(np.float32))
    options = {"precision": precision, "calibration": tmp_path / "x.npz", "max_drop": 0.05}
    results = tritongen.build(save(detector(domain=domain)), tmp_path / "out", **DRY, **options)
    (conversion,) = results.conversions
    assert conversion.nodes and conversion.simulated.status == "passed"
    assert {score.kind for score in conversion.simulated.outputs} == {"detections"}
    operators = [node.op_type for node in onnx.load(next(own_cache.glob("conversions/*/model.onnx"))).graph.node]
    assert "EfficientNMS_TRT" in operators and "Loop" not in operators


@pytest.mark.parametrize(("triton", "is_weakly_typed"), [("23.02", True), ("24.04", True), ("25.06", False)])
def test_a_weakly_typed_build_holds_the_plugin_in_fp32_by_its_outputs(triton, is_weakly_typed, save, tmp_path):
    """TensorRT 8.5 finds no format for an NMS plugin that is given a precision."""
    (built,) = tritongen.build(save(detector()), tmp_path / "out", precision="fp16", triton=triton, **DRY).builds
    by_outputs = ["--precisionConstraints=obey", "--layerOutputTypes=EfficientNMS_TRT_count:int32+fp32+fp32+int32"]
    constraints = [flag for flag in built.command.split() if flag.startswith(("--precision", "--layer"))]
    assert constraints == (by_outputs if is_weakly_typed else [])


def test_an_attribute_that_is_not_implemented_leaves_no_reference(save, tmp_path):
    found = finding(tritongen.build(save(detector(clip=1)), tmp_path / "out", **DRY), "reference-none")
    assert "does not implement the attribute `clip`" in found.message and "There is no reference" in found.message
    assert found.severity == "warning" and "--reference" in found.remedy and "--expected" in found.remedy


def test_a_library_of_plugins_is_built_as_declared(build, save, tmp_path):
    (tmp_path / "mine.so").write_bytes(b"library")
    source, options = save(activation("Mine", ("n", "t"))), {"builder": {"plugins": [tmp_path / "mine.so"]}}
    assert refusal(build, source, **options).code == "shape-needed"
    results = build(source, arch="sm89", shapes={"x": "1x2:2x8:4x16"}, **options)
    assert results.passed and {"reference-none", "batching-unproven"} <= set(codes(results, "warning"))
    record = read_record(tmp_path / "repo/m")
    assert (record.interface.max_batch_size, str(record.plans[0].profiles[0]["x"])) == (0, "1x2:2x8:4x16")


def test_only_a_builder_flag_lowers_the_precision_of_what_cannot_run(build, save):
    source = save(activation())
    results = build(source, arch="sm89", precision="fp16", dry_run=True)
    assert "--fp16" in results.builds[0].command and "--stronglyTyped" not in results.builds[0].command
    assert "precision-by-flag" in codes(results, "warning")
    for options in ({"precision": "int8"}, {"precision": "fp16", "version": "11.0.0.114"}):
        assert refusal(build, source, arch="sm89", **options).code == "precision-unsupported"


def test_rtx_builds_what_onnx_runtime_has_no_kernel_for(save, tmp_path):
    source = save(activation("Erf", element=T.BFLOAT16))
    results = tritongen.build(source, tmp_path / "out", backend="tensorrt_rtx", arch="sm89")
    assert results.builds[0].status == "built" and "reference-none" in codes(results)


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        (activation("Relu", ("n", 5)), "It takes 'x' FP32 [-1, 5]"),
        (activation("Relu", output="z"), "no output 'y'"),
        (activation(), "A reference must run in ONNX Runtime"),
    ],
)
def test_a_reference_must_fit(reference, said, save, tmp_path):
    options = DRY | {"reference": save(reference, "reference")}
    found = refusal(tritongen.build, save(activation()), tmp_path / "out", **options)
    assert said in found.message + found.remedy


def test_a_reference_that_mixes_rows_turns_batching_off(save, tmp_path):
    reference = activation("Softmax")
    reference.graph.node[0].attribute.append(onnx.helper.make_attribute("axis", 0))
    results = tritongen.build(save(activation()), tmp_path / "out", reference=save(reference, "reference"), **DRY)
    assert "batching-mixes-rows" in codes(results)


def test_init_chooses_tensorrt(save, tmp_path):
    tritongen.init([save(detector()), save(activation(), "other")], tmp_path / "spec.yaml")
    results = tritongen.build(tmp_path / "spec.yaml", tmp_path / "out", arch="sm86", dry_run=True)
    assert [build.backend for build in results.builds] == ["tensorrt"] * 2


def standard(**changes):
    model = detector(**changes)
    replace_plugins(model)
    return model


def test_verdicts(trtexec, save, tmp_path):
    x = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    np.savez(tmp_path / "y.npz", y=np.tanh(x))
    nms, unknown = {"source": save(detector(), "nms")}, {"source": save(activation(), "unknown")}
    reference = activation("Tanh")
    reference.doc_string = "A file is found again by its digest, so this one must differ from those that are served."
    with_reference = unknown | {"reference": save(reference, "reference")}
    with_outputs = unknown | {"data": "x.npz", "expected": "y.npz", "max_batch_size": 8}
    cases = {
        "nms": (nms, standard(), "passed"),
        "nms_overlap": (nms, standard(iou_threshold=0.7), "failed"),
        "alone": (unknown | {"max_batch_size": 8}, activation("Tanh"), "inconclusive"),
        "reference": (with_reference, activation("Tanh"), "passed"),
        "reference_wrong": (with_reference, activation("Softsign"), "failed"),
        "expected": (with_outputs, activation("Tanh"), "passed"),
        "expected_wrong": (with_outputs, activation("Softsign"), "failed"),
    }
    plans = {name: model for name, (model, _, _) in cases.items()}
    (tmp_path / "plans.yaml").write_text(json.dumps({"models": plans}, default=str))
    options = {"backend": "tensorrt", "arch": "sm89", "builder": {"trtexec": trtexec("10.11.0.33")}}
    assert tritongen.build(tmp_path / "plans.yaml", tmp_path / "plans", **options).passed
    served = {name: {"source": save(model, f"served_{name}")} for name, (_, model, _) in cases.items()}
    config = {"dynamic_batching": {"max_queue_delay_microseconds": 2000}, "instance_group": [{"count": 1}]}
    (tmp_path / "onnx.yaml").write_text(json.dumps({"models": served, "config": config}, default=str))
    tritongen.build(tmp_path / "onnx.yaml", tmp_path / "onnx", backend="onnxruntime")

    with tritongen.serve(tmp_path / "onnx") as endpoint:
        url = f"grpc://{endpoint.grpc}"
        results = tritongen.validate(tmp_path / "plans", server=url)
        later = tritongen.validate(tmp_path / "plans", server=url, name="alone", reference=tmp_path / "reference.onnx")
        (tmp_path / "reference.onnx").unlink()
        assert refusal(tritongen.validate, tmp_path / "plans", server=url, name="reference").code == "reference-missing"
    assert {v.model: v.status for v in results.validations} == {name: case[2] for name, case in cases.items()}
    assert "--reference" in finding(results, "validation-inconclusive").remedy
    assert later.validations[0].status == "passed"


def test_fix_graph_serves_standard_operators_and_run_uses_a_reference(save, tmp_path):
    models = {"right": {}, "wrong": {"reference": save(detector(background_class=0), "reference")}}
    spec = {"models": {name: {"source": save(detector(domain=""))} | own for name, own in models.items()}}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec, default=str))
    options = {
        "backend": "onnxruntime",
        "fix_graph": True,
        "triton": "24.04",
        "concurrency": 1,
        "bench": {"max_seconds": 0.1},
    }
    results = tritongen.run(tmp_path / "spec.yaml", tmp_path / "repo", **options)
    assert {v.model: v.status for v in results.validations} == {"right": "passed", "wrong": "failed"}
    assert [score.output for score in results.validations[0].checks[0].outputs] == OUTPUTS
    assert "graph-fixed" in codes(results)


@pytest.mark.parametrize("model", [detector(), activation()], ids=["replaced", "declared"])
def test_plans_are_taken_over_and_rebuilt(model, build, trtexec, save, tmp_path):
    source = save(model)
    build(source, arch="sm89", max_batch_size=4)
    shutil.copytree(tmp_path / "repo", tmp_path / "by_hand", ignore=shutil.ignore_patterns("*.json"))
    for version in ({"reference": source}, {"source": source}):
        entry = {"folder": "by_hand/m", "versions": {1: version}, "builder": {"trtexec": trtexec("10.11.0.33")}}
        (tmp_path / "spec.yaml").write_text(json.dumps({"existing_models": {"m": entry}}, default=str))
        assert tritongen.build(tmp_path / "spec.yaml", tmp_path / "new").passed
        interface = read_record(tmp_path / "new/m").interface
        assert interface.max_batch_size == 4 and bool(interface.plugins) != bool(interface.obstacle)
