"""The trtexec builder, against a stand-in for each version, and real logs."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import plan_cases
import pytest
import standins
from support import cli_json, codes, config_of

import tritongen
from tritongen import containers, pbtxt
from tritongen.precision.calibration_cache import read_cache
from tritongen.proving import inspecting
from tritongen.runners import jobs
from tritongen.runners.docker import DockerRunner
from tritongen.runners.worker.builder_trtexec import read_bindings, read_log

pytestmark = pytest.mark.server
VERSIONS = ["8.6.1.6", "10.0.1.6", "10.11.0.33", "10.16.1.11", "11.0.0.114", "11.1.0.106"]
IDS = {"input_ids": "1x1:4x8:8x16"}


def plan_of(tmp_path, arch="sm89"):
    return json.loads((tmp_path / f"repo/m/1/model.{arch}.plan").read_bytes()[28:])


@pytest.mark.parametrize("version", VERSIONS)
def test_every_option_is_valid_and_the_config_follows_the_plan(version, build, tmp_path):
    (tmp_path / "my.so").write_bytes(b"plugin")
    builder = {
        "workspace_mb": 1024,
        "optimization_level": 0,
        "tf32": False,
        "sparsity": True,
        "version_compatible": True,
    }
    builder |= {"plugins": [tmp_path / "my.so"], "timing_cache": tmp_path / "timings", "flags": ["--avgTiming=2"]}
    results = build("token_ids_gather", version, builder, shapes=IDS)
    assert results.passed, results.findings
    config = config_of(tmp_path / "repo/m")
    assert (config.platform, set(config.cc_model_filenames)) == ("tensorrt_plan", {"7.5", "8.9"})
    assert pbtxt.type_name(config.input[0]) == ("TYPE_INT32" if version.startswith("8") else "TYPE_INT64")
    assert ("type-narrowed" in codes(results)) == version.startswith("8")
    assert (tmp_path / "repo/m/warmup/input_0").stat().st_size == 8 * (4 if version.startswith("8") else 8)
    assert {"--memPoolSize=workspace:1024", "--noTF32", "--builderOptimizationLevel=0"} < set(
        plan_of(tmp_path)["arguments"]
    )
    assert {path.suffix for path in (tmp_path / "repo/m/1").glob("model.sm89.*")} == {".plan", ".json", ".log"}
    assert (tmp_path / "repo/m/1/model.sm89.layers.json").exists()
    assert len(list((tmp_path / "timings").iterdir())) == 2
    flags = next(finding.message for finding in results.findings if finding.code == "server-flags")
    assert "version-compatible=true" in flags
    assert f"plugins={tmp_path}/repo/m/1/plugin.0.my.so" in flags


@pytest.mark.parametrize(("version", "second"), [("8.6.1.6", "left image_ raw"), ("10.0.1.6", "left image, raw")])
def test_names_that_the_shape_syntax_cannot_express(version, second, build, tmp_path):
    assert build("odd_names", version, arch="L4").passed
    assert [tensor.name for tensor in config_of(tmp_path / "repo/m").input][:2] == ["serving/input:0", second]


def test_an_unused_input_that_vanishes_leaves_the_config(build, tmp_path):
    assert "input-dropped" in codes(build("unused_input", arch="L4"))
    config = config_of(tmp_path / "repo/m")
    assert [tensor.name for tensor in config.input] == list(config.model_warmup[0].inputs) == ["x"]


def test_several_profiles_and_cuda_graphs(build, zoo_model, tmp_path):
    spec = tmp_path / "s.yaml"
    spec.write_text(f"""
models:
  m:
    source: {zoo_model("token_ids_gather")}
    cuda_graphs: true
    config: {{instance_group: [{{count: 2}}]}}
    profiles:
      - input_ids: 1x1:16x16:32x32
      - input_ids: 1x33:2x128:4x512
""")
    assert build(spec, arch="L4").passed
    config = config_of(tmp_path / "repo/m")
    (group,) = config.instance_group
    assert (list(group.profile), group.count, config.max_batch_size, config.optimization.cuda.graphs) == (
        ["0", "1"],
        2,
        32,
        True,
    )
    assert {"--profile=1", "--maxShapes=input_ids:32x512"} < set(plan_of(tmp_path)["arguments"])
    with pytest.raises(tritongen.BadInput, match="several profiles"):
        build(spec, "8.6.1.6")


def test_one_gpu_builds_a_hardware_compatible_plan_for_all(build, tmp_path):
    results = build(builder={"hardware_compatibility": "ampere_plus"}, arch="A100,L4,H100")
    assert (results.exit_code, {build.gpu for build in results.builds}) == (0, {"L4"})
    assert set(config_of(tmp_path / "repo/m").cc_model_filenames) == {"8.0", "8.9", "9.0"}


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"triton": "24.05"}, tritongen.Unavailable, "TensorRT 10.11.0.33, but Triton 24.05 has TensorRT 10.0.1.6"),
        ({"triton": "31.01"}, tritongen.Unavailable, "is not known"),
        ({"arch": "V100"}, tritongen.BadInput, "does not support sm70"),
        ({"builder": {"flags": ["--fp16"]}}, tritongen.BadInput, "record untrue"),
        ({"builder": {"hardware_compatibility": "ampere_plus"}}, tritongen.BadInput, "does not run on sm75"),
        ({"builder": {"dla_core": 0}}, tritongen.BadInput, "DLA in fp32"),
    ],
)
def test_refusals(options, error, said, build, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(error, match=said):
        build(**options)
    assert not (tmp_path / "repo").exists()


def test_a_plan_built_on_another_gpu_is_never_labelled_as_asked(build, monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_GPU", "75")
    results = build()
    assert [build.status for build in results.builds] == ["built", "failed"]
    assert list(config_of(tmp_path / "repo/m").cc_model_filenames) == ["7.5"]


def test_gpus_build_in_parallel(build, monkeypatch):
    for capability in ("75", "89"):
        monkeypatch.setenv(f"STANDIN_FAULT_{capability}", "meet")
    assert build(builder={"timeout": 60}).passed


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("parse", "MatMul node with output 'y': No importer registered for op"),
        ("driver", "Cuda failure: CUDA driver version is insufficient"),
        ("default", "needed a range for 'x'"),
        ("static", "the shape [1, 4] for 'x', but it is to be served as [8, 4]"),
        ("crash", "status -6"),
        ("hang", "time-out"),
    ],
)
def test_a_fault_costs_its_cell_alone_and_the_next_run_resumes(fault, said, build, monkeypatch):
    build(arch="L4")
    monkeypatch.setenv("STANDIN_FAULT_75", fault)
    results = build(builder={"timeout": 2 if fault == "hang" else 60})
    assert [build.status for build in results.builds] == ["failed", "cached"]
    assert said in results.builds[0].detail
    monkeypatch.delenv("STANDIN_FAULT_75")
    assert b"PASSED" in subprocess.run(results.builds[0].command, shell=True, capture_output=True).stdout
    assert [built.status for built in build().builds] == ["built", "cached"]


def test_gpus_are_found_through_the_driver_and_choose_the_backend(trtexec, zoo_model, tmp_path):
    environment = os.environ | {"LD_LIBRARY_PATH": str(standins.driver(tmp_path / "lib"))}
    arguments = ["build", zoo_model("plain_batch"), "-o", tmp_path / "repo", "--trtexec", trtexec("10.11.0.33")]
    status, results = cli_json(*arguments, "--triton", "25.06", env=environment)
    assert status == 0
    assert [(build["name"], build["gpu"]) for build in results["builds"]] == [
        ("model-fp32-25.06-sm75", "Tesla T4"),
        ("model-fp32-25.06-sm89", "NVIDIA L4"),
    ]


def test_dry_run_needs_neither_gpu_nor_docker(zoo_model, tmp_path):
    environment = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    options = [
        "--backend",
        "tensorrt",
        "--triton",
        "24.04",
        "--arch",
        "T4,orin",
        "--shape",
        "input_ids=1x8",
        "--dry-run",
    ]
    status, results = cli_json(
        "build", zoo_model("token_ids_gather"), "-o", tmp_path / "repo", *options, env=environment
    )
    assert (status, results["models"][0]["inputs"][0]["datatype"]) == (0, "INT32")
    for cell, gpu, tag in zip(results["builds"], ["--gpus", "--runtime nvidia"], ["py3", "py3-igpu"], strict=True):
        assert cell["status"] == "not run" and gpu in cell["command"]
        assert f"tritonserver:24.04-{tag} /usr/src/tensorrt/bin/trtexec" in cell["command"]


@pytest.mark.infrastructure
@pytest.mark.xdist_group("docker")
def test_built_inside_the_image_whose_probe_overrides_the_table(
    two_gpus, docker_client, triton_image, zoo_model, tmp_path, monkeypatch
):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(standins.HERE, "standins")
        (tmp_path / "script").write_text(standins.trtexec_script("11.1.0.106", "python3", "/standins"))
        (tmp_path / "script").chmod(0o755)
        tar.add(tmp_path / "script", "usr/src/tensorrt/bin/trtexec")
    base = docker_client.containers.create(triton_image, "sh")
    base.put_archive("/", archive.getvalue())
    for tag in ("25.06-py3", "31.01-py3"):
        base.commit("nvcr.io/nvidia/tritonserver", tag, changes="ENV STANDIN_GPU=89")
    base.remove()
    requested = []
    # This daemon has no GPU to give.
    monkeypatch.setattr(containers, "with_gpus", lambda settings, ids, is_jetson: requested.append(ids) or settings)
    for release in ("25.06", "31.01"):
        results = tritongen.build(
            zoo_model("plain_batch"), tmp_path / "repo", name="m", backend="tensorrt", triton=release, arch="L4"
        )
        assert (results.exit_code, results.builds[0].tensorrt) == (0, "11.1.0.106"), results.findings
    assert requested == [["GPU-89"]] * 2
    assert (plan_of(tmp_path)["uid"], "eth0" in plan_of(tmp_path)["network"]) == (os.getuid(), False)


@pytest.mark.parametrize(
    ("log", "version", "gpu"),
    [
        ("trtexec8.6_build_fp16_verbose.log", "8.6.0", {"name": "NVIDIA GeForce RTX 3090", "arch": "sm86"}),
        ("trtexec10.16_build_fp16_verbose.log", "10.16.1.11", {"name": "NVIDIA H100 PCIe", "arch": "sm90"}),
    ],
)
def test_real_logs(log, version, gpu, corpus):
    assert read_log((corpus / "logs" / log).read_text().splitlines()) == {
        "version": version,
        "gpu": gpu,
        "passed": True,
    }


@pytest.mark.parametrize("version", ["8.5.3.1", "8.6.1.6", "10.11.0.33", "11.1.0.106"])
def test_precision_reaches_each_version_in_its_own_way(version, build, tmp_path):
    assert build("fp16_overflow_layernorm", version, precision="fp16", arch="L4").passed
    flags = " ".join(plan_of(tmp_path)["arguments"])
    assert ("--fp16" in flags, "Pow_squares:fp32" in flags, "--stronglyTyped" in flags) == (
        version[0] == "8",
        version[0] == "8",
        version[:2] == "10",
    )


@pytest.mark.parametrize(
    ("case", "free", "constrained"),
    [
        ("integers_from_large_values", {"Shape_size"}, ["Mul_large", "ArgMax_best", "Greater_above"]),
        (
            "halved",
            {"Shape_size", "Cast_floats", "Mul_scaled", "Cast_wanted", "Size_count"},
            ["Cast_number", "Sqrt_root"],
        ),
        ("suppression", {"NonMaxSuppression_kept"}, []),
    ],
)
def test_a_layer_of_integers_or_sizes_is_given_no_precision(case, free, constrained, build, save, tmp_path):
    """TensorRT would refuse it: "cannot use precision Float for layer that computes indices"."""
    results = build(save(getattr(plan_cases, case)()), "8.5.3.1", precision="fp16", arch="L4")
    assert results.passed and set(results.conversions[0].fp32) == free | set(constrained)
    assert re.findall(r"(\w+):fp32", " ".join(plan_of(tmp_path)["arguments"])) == constrained
    reading = {name for name in free if not name.startswith(("Shape", "Size"))}
    assert {name for name, reason in results.conversions[0].fp32.items() if "chooses one itself" in reason} == reading
    warnings = {finding.code: finding.message for finding in results.findings}
    assert "ArgMax_best" not in warnings.get("precision-unconstrained", "")


def test_implicit_int8_uses_one_cache_on_every_architecture(build, tmp_path, own_cache):
    np.savez(tmp_path / "d.npz", x=np.float32([[0.5, -2, 1, 0], [1, 1, 0, 1]]))
    assert build(precision="int8", calibration=tmp_path / "d.npz", quantization={"mode": "implicit"}).passed
    assert all(
        {"--int8", "--calib=calibration.cache"} < set(plan_of(tmp_path, arch)["arguments"]) for arch in ("sm75", "sm89")
    )
    cache = tmp_path / "repo/m/1/calibration.cache"
    assert cache.read_text().startswith("TRT-101100-EntropyCalibration2\n")
    assert read_cache(cache)[1]["x"] == pytest.approx(2 / 127)
    own = tmp_path / "own.cache"
    own.write_bytes(cache.read_bytes().replace(b"\n", b"\r\n"))
    assert build(version="8.6.1.6", precision="int8", calibration=own).passed
    assert cache.read_text().startswith("TRT-8601-")
    with pytest.raises(tritongen.BadInput, match=r"TensorRT 11.*need Q/DQ"):
        build(version="11.1.0.106", precision="int8", calibration=own)
    own.write_text("TRT-8601-EntropyCalibration2\nimages: 3c010a14\n")
    with pytest.raises(tritongen.BadInput, match="another model"):
        build(precision="int8", calibration=own)


@pytest.mark.parametrize(
    ("file", "shapes"),
    [
        ("trt8_resnet_fp16_a100", {"input.1": [32, 3, 224, 224], "191": [32, 1000]}),
        ("trt10.16_mnist_fp32_h100", {"x": [1, 1, 28, 28], "y": [1, 10], "z": [1]}),
        ("rtx1.6_resnet50_fp16_h200", {"x": [-1, 3, 224, 224], "y": [-1, 1000]}),
        ("trt8.6_mnist_names_only", {}),
    ],
)
def test_shapes_are_read_from_real_layer_info(file, shapes, corpus):
    assert read_bindings(json.loads((corpus / f"layer_info/{file}.layers.json").read_text()))["shapes"] == shapes


def test_tensorrt_8_5(build, tmp_path):
    (tmp_path / "my.so").write_bytes(b"plugin")
    builder = {"plugins": [tmp_path / "my.so"], "disabled_tactic_sources": ["cuDNN", "cublas_lt"], "sparsity": True}
    assert build(version="8.5.3.1", builder=builder, triton="23.02").passed
    flags = {"--buildOnly", "--plugins=./plugin.0.my.so", "--tacticSources=-CUDNN,-CUBLAS_LT"}
    assert flags < set(plan_of(tmp_path)["arguments"])
    for key, value in {
        "optimization_level": 0,
        "version_compatible": True,
        "hardware_compatibility": "ampere_plus",
    }.items():
        with pytest.raises(tritongen.BadInput, match=f"8.5.3 cannot build with {key}"):
            build(version="8.5.3.1", builder={key: value})
    with pytest.raises(tritongen.BadInput, match=r"Use TensorRT 8\.5 or later"):
        build(version="8.4.3.1")


def test_layers_are_timed_by_the_trtexec_that_was_named(build, trtexec, tmp_path, monkeypatch):
    monkeypatch.setattr(inspecting, "local_gpus", jobs.local_gpus)
    assert build(arch="L4").passed
    named = tritongen.explain(tmp_path / "repo", builder={"trtexec": trtexec("10.11.0.33")})
    assert (named.explanations[0].ms, codes(named, "warning")) == (0.2, [])
    assert "builder-missing" in codes(tritongen.explain(tmp_path / "repo"))


def test_a_plan_with_a_shape_tensor_is_timed_in_two_runs(build, trtexec, save, tmp_path, monkeypatch):
    monkeypatch.setattr(inspecting, "local_gpus", jobs.local_gpus)
    assert build(save(plan_cases.resized()), arch="L4", shape_values={"size": "2x3:8x8:20x24"}).passed
    results = tritongen.explain(tmp_path / "repo", builder={"trtexec": trtexec("10.11.0.33")})
    (engine,) = results.explanations
    assert (engine.ms, engine.layers[0].ms, codes(results, "warning")) == (0.2, 0.25, [])


def test_timings_that_cannot_be_read_are_a_warning(build, trtexec, tmp_path, monkeypatch):
    monkeypatch.setattr(inspecting, "local_gpus", jobs.local_gpus)
    monkeypatch.setattr(inspecting.Inspection, "_profile", lambda *_, **__: ({"shapes": {}}, ['{"Layers": [{']))
    assert build(arch="L4").passed
    assert codes(tritongen.explain(tmp_path / "repo"), "warning") == ["explain-unreadable"]


@pytest.mark.parametrize("case", ["sparse_conv", "sparse_conv_qdq"])
def test_a_quantized_convolution_states_its_kernel_shape(case, build, tmp_path, own_cache):
    """Whether tritongen or the exporter quantized it. TensorRT's parser refuses it otherwise."""
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).standard_normal((16, 32, 8, 8), np.float32))
    options = {"precision": "int8", "calibration": tmp_path / "x.npz"} if case == "sparse_conv" else {}
    assert build(case, "8.5.3.1", arch="L4", **options).passed
    (path,) = own_cache.glob("models/*/model.onnx")
    (convolution,) = [node for node in onnx.load(path).graph.node if node.op_type == "Conv"]
    assert {attribute.name: attribute.ints for attribute in convolution.attribute}["kernel_shape"] == [3, 3]


def test_trtexec_builds_while_a_python_is_named_for_the_embedded_server(build):
    assert build(builder={"python": sys.executable}, arch="L4").passed


@pytest.mark.parametrize("has_api", [False, True])
def test_a_remedy_leads_to_the_api_of_an_image_only_if_that_has_it(has_api, zoo_model, tmp_path, monkeypatch, two_gpus):
    answer = {"version": "8.6.1.6", "archs": [], "file": "trtexec", "has_api": has_api}
    monkeypatch.setattr(DockerRunner, "probe", lambda *arguments, **options: answer)
    options = {"backend": "tensorrt", "runner": "docker", "triton": "23.10", "arch": "L4", "dry_run": True}
    results = tritongen.build(zoo_model("odd_names"), tmp_path / "repo", **options)
    remedy = next(finding.remedy for finding in results.findings if finding.code == "input-renamed")
    assert ("--builder api" in remedy, "--builder-python" in remedy) == (has_api, not has_api)
