"""What lint holds a model to in each release: backends, parameters, agents, plugins and Python."""

import hashlib
import io as streams
import tarfile

import pytest
from nms_models import with_domain
from zoo import io, model, op

import tritongen
from tritongen.verdict.decision import verdict_of

pytestmark = pytest.mark.server
RELU = model([op("Relu", "x", "y")], [io("x", ["N", 4])], [io("y", ["N", 4])]).SerializeToString()
TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }\n'
ONNX, PYTHON = 'backend: "onnxruntime" max_batch_size: 8\n' + TENSORS, 'backend: "python"\n' + TENSORS
ON_CPU = "instance_group { kind: KIND_CPU }\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def write(tmp_path):
    def go(config, files):
        folder = tmp_path / "repo/m"
        (folder / "1").mkdir(parents=True, exist_ok=True)
        (folder / "config.pbtxt").write_text(config)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder.parent

    return go


def assert_says(repository, triton, expected):
    """`expected` is a severity, a code and a phrase, or empty for no finding."""
    # Some releases' ONNX Runtime, such as 1.17.2, has no wheel.
    findings = [one for one in tritongen.lint(repository, triton=triton).findings if one.code != "runtime-substituted"]
    if not expected:
        assert findings == []
        return
    severity, code, phrase = expected.split(" ", 2)
    assert [(finding.severity, finding.code) for finding in findings] == [(severity, code)]
    assert phrase in f"{findings[0].message} {findings[0].remedy}"


def accelerator(name, device="gpu", **parameters):
    listed = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in parameters.items())
    entry = f'{device}_execution_accelerator {{ name: "{name}" {listed} }}'
    return f"optimization {{ execution_accelerators {{ {entry} }} }}\n"


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


@pytest.mark.parametrize(
    ("block", "triton", "expected"),
    [
        (accelerator("tensorrt", precision_mode="FP16", max_workspace_size_bytes=1 << 30), "24.01", ""),
        (
            accelerator("tensorrt", trt_timing_cache_enable="true"),
            "24.03",
            "error parameter-invalid came with Triton 24.04",
        ),
        (accelerator("tensorrt", trt_timing_cache_enable="true"), "24.04", ""),
        (accelerator("tensorrt", trt_fp16_enable="true"), None, "error parameter-invalid precision_mode to FP16"),
        (accelerator("tensorrt", trt_engine_cache="1"), None, "error parameter-invalid 'trt_engine_cache_path'"),
        (accelerator("tensorrt", trt_of_the_future="1"), "26.08", "warning parameter-invalid no parameter"),
        (accelerator("tensorrt", precision_mode="fp16"), None, "error parameter-invalid FP32, FP16"),
        (accelerator("tensorrt", precision_mode="BF16"), "26.01", "error parameter-invalid from 26.02 on"),
        (accelerator("tensorrt", precision_mode="BF16"), "26.02", ""),
        (accelerator("tensorrt", trt_engine_cache_enable="ON"), "24.01", ""),
        (accelerator("tensorrt", trt_engine_cache_enable="ON"), None, ""),
        (accelerator("tensorrt", trt_engine_cache_enable="ON"), "24.03", "error parameter-invalid 'ON'"),
        (accelerator("tensorrt", max_workspace_size_bytes="4GB"), "25.06", "error parameter-invalid no unit"),
        (accelerator("TensorRT", anything="1"), None, "error accelerator-unknown 'tensorrt'?"),
        (accelerator("TensorRT") + ON_CPU, None, ""),
        (accelerator("tensorrt", "cpu"), None, "error accelerator-unknown Move it to `gpu_execution_accelerator`"),
        (accelerator("openvino", "cpu"), "25.06", ""),
        (accelerator("openvino", "cpu", threads=2), "25.06", "warning parameter-ignored no effect"),
        (accelerator("cuda", use_tf32=0), "24.05", "error accelerator-unknown came with Triton 24.06"),
        (accelerator("cuda", use_tf32=0), "24.06", ""),
        (accelerator("cuda", use_tf32="no"), "24.06", "error parameter-invalid 'no'"),
        (accelerator("cuda", gpu_mem_limit=1024), "25.06", "warning parameter-ignored model's own `parameters`"),
        (parameter("cudnn_conv_algo_search", "HEURISTIC"), None, "error parameter-invalid 0, 1 or 2"),
        (parameter("cudnn_conv_algo_search", "HEURISTIC") + ON_CPU, None, ""),
        (parameter("arena_extend_strategy", 2), "24.06", "error parameter-invalid 0 or 1"),
        (parameter("execution_mode", 10), None, "error parameter-invalid sequential"),
        (parameter("my_own", "anything"), "25.06", ""),
        ('model_repository_agents { agents { name: "decrypt" } }', "25.06", "warning agent-not-in-release 'decrypt'"),
    ],
)
def test_onnx_configs(block, triton, expected, write):
    assert_says(write(ONNX + block, {"1/model.onnx": RELU}), triton, expected)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"1/model.onnx": RELU}, ""),
        ({"1/model.onnx": RELU + b"\x32\x01x"}, "error checksum Restore the file"),
        ({"1/model.onnx": POINTER}, "error git-lfs-pointer git lfs pull"),
        ({}, "error model-file-missing 1/model.onnx"),
    ],
)
def test_the_checksum_agent(files, expected, write):
    entry = f'parameters {{ key: "MD5:1/model.onnx" value: "{hashlib.md5(RELU).hexdigest()}" }}'
    config = ONNX + f'model_repository_agents {{ agents {{ name: "checksum" {entry} }} }}'
    assert_says(write(config, files), "25.06", expected)


SAVED_MODEL = {"1/model.savedmodel/saved_model.pb": b"x"}
TENSORFLOW, FIL = 'platform: "tensorflow_savedmodel"\n', 'backend: "fil"\n'


@pytest.mark.parametrize(
    ("config", "files", "triton", "expected"),
    [
        (TENSORFLOW, SAVED_MODEL, "25.02", ""),
        (TENSORFLOW, SAVED_MODEL, "25.03", "error backend-not-in-release stay on 25.02"),
        (TENSORFLOW, SAVED_MODEL, "26.12", "error backend-not-in-release stay on 25.02"),
        (TENSORFLOW, SAVED_MODEL | {"libtriton_tensorflow.so": b"x"}, "25.03", ""),
        (TENSORFLOW, {}, "25.02", "error model-file-missing 1/model.savedmodel"),
        (
            TENSORFLOW,
            {"1/model.savedmodel/inner/saved_model.pb": b"x"},
            None,
            "error model-file-missing saved_model.pb",
        ),
        (FIL, {"1/xgboost.model": b"x"}, "25.06", ""),
        (FIL + parameter("model_type", "xgboost_json"), {}, None, "error model-file-missing 1/xgboost.json"),
        (FIL + parameter("model_type", "sklearn"), {}, None, "error parameter-invalid treelite_checkpoint"),
        (FIL + 'default_model_filename: "a.bst"', {"1/a.bst": POINTER}, None, "error git-lfs-pointer git lfs pull"),
        ('backend: "vllm"', {}, "29.01", ""),
    ],
)
def test_other_backends(config, files, triton, expected, write):
    assert_says(write(config, files), triton, expected)


@pytest.mark.parametrize(
    ("plugin", "parameters", "triton", "expected"),
    [
        ("BatchedNMS_TRT", {}, "26.05", ""),
        ("BatchedNMS_TRT", {}, "26.06", "error plugin-missing dropped the plugin BatchedNMS_TRT in 11.0"),
        ("BatchedNMS_TRT", {"trt_extra_plugin_lib_paths": "/opt/nms.so"}, "26.06", ""),
        ("Mine_TRT", {}, "25.06", "warning plugin-missing not known to have"),
    ],
)
def test_plugins_of_the_accelerator(plugin, parameters, triton, expected, write):
    graph = model([op(plugin, "x", "y", domain="trt.plugins")], [io("x", ["N", 4])], [io("y", ["N", 4])])
    files = {"1/model.onnx": with_domain(graph, "trt.plugins").SerializeToString()}
    assert_says(write(ONNX + accelerator("tensorrt", **parameters), files), triton, expected)


def environment(python="3.10", numpy="1.26.4", prefix=""):
    names = [f"lib/python{python}/os.py", f"lib/python{python}/site-packages/numpy-{numpy}.dist-info/RECORD"]
    return [prefix + name for name in [*names, "lib/python3.1/os.py", "bin/activate"]]


def packed(names, mode="w:gz"):
    stream = streams.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return {"env": stream.getvalue()}


ENV, UNPACKED = "$$TRITON_MODEL_DIRECTORY/env", dict.fromkeys(environment(prefix="env/"), b"")


@pytest.mark.parametrize(
    ("location", "files", "triton", "expected"),
    [
        (ENV, packed(environment()), "24.10", ""),
        (ENV, packed(environment(prefix="./"), "w"), "24.10", ""),
        (ENV, packed(environment()), None, ""),
        (ENV, packed(environment()), "24.11", "error python-environment is for Python 3.10, but"),
        (ENV, packed(environment()) | {"triton_python_backend_stub": b"x"}, "24.11", ""),
        (ENV, packed(environment(numpy="2.1.0")), "24.10", "error python-environment numpy<2"),
        (ENV, packed(environment("3.12", "2.1.0")), "24.11", ""),
        (ENV, packed([*environment("3.12"), "../x"]), "26.05", ""),
        (ENV, packed([*environment("3.12"), "../x"]), "26.06", "error python-environment '../x'"),
        (ENV, packed(environment(prefix="outer/")), None, "error python-environment no bin/activate"),
        (ENV, packed(environment(), "w:xz"), None, "error python-environment not a whole"),
        (ENV, {"env": packed(environment())["env"][:100]}, None, "error python-environment not a whole"),
        (ENV, {"env": POINTER}, None, "error git-lfs-pointer the environment"),
        (ENV, {}, None, "error python-environment env is missing"),
        (ENV, UNPACKED, "23.07", ""),
        (ENV, UNPACKED, "23.06", "error python-environment only from 23.07"),
        (ENV, UNPACKED, "25.06", "error python-environment is for Python 3.10, but"),
        (ENV[1:], packed(environment()), None, "error python-environment two $"),
        ("env", packed(environment()), None, "warning python-environment working directory"),
        ("/opt/env.tar.gz", {}, "25.06", "info python-environment-unchecked outside the repository"),
        ("$$TRITON_MODEL_DIRECTORY/../shared", {"../shared": packed(environment())["env"]}, "24.10", ""),
        ("$$TRITON_MODEL_DIRECTORY/../shared", {}, None, "warning python-environment ../shared is missing"),
        ("", {}, "25.06", ""),
    ],
)
def test_python_environments(location, files, triton, expected, write):
    config = PYTHON + parameter("EXECUTION_ENV_PATH", location)
    assert_says(write(config, {"1/model.py": b""} | files), triton, expected)


@pytest.mark.parametrize(
    ("block", "files", "triton", "expected"),
    [
        ("", {"1/model.py": b"import imp"}, "24.10", ""),
        ("", {"1/model.py": b"import imp"}, "24.11", "error python-module-dropped dropped in 3.12"),
        ("", {"1/model.py": b"try:\n  import imp\nexcept ImportError:\n  pass"}, "24.11", ""),
        ("", {"1/model.py": b"from parser import Parser", "1/parser.py": b""}, "24.11", ""),
        (parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no"), {"1/model.py": b""}, None, ""),
        (
            parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "false"),
            {"1/model.py": b""},
            None,
            "error parameter-invalid yes, no",
        ),
    ],
)
def test_python_models(block, files, triton, expected, write):
    assert_says(write(PYTHON + block, files), triton, expected)


def test_a_check_that_needs_an_unknown_value_is_not_run(write):
    repository = write(ONNX, {"1/model.onnx": RELU})
    assert_says(repository, "26.08", "")
    assert_says(repository, "26.09", "warning release-unknown Which ONNX Runtime Triton 26.09 has is unknown")
    lenient, strict = (tritongen.lint(repository, triton="26.09", strict=strict) for strict in (False, True))
    assert (lenient.exit_code, strict.exit_code, verdict_of(lenient).headline) == (0, 4, "Inconclusive")
    assert [caveat.status for caveat in strict.caveats] == ["not run"]


def test_an_unknown_value_that_no_check_needs_is_not_mentioned(write):
    assert_says(write(PYTHON, {"1/model.py": b""}), "26.09", "")


def test_a_build_for_a_release_with_an_unknown_runtime_is_not_proven(write, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    source = write(ONNX, {"1/model.onnx": RELU}) / "m/1/model.onnx"
    options = {"name": "m", "backend": "onnxruntime", "triton": "26.09"}
    assert tritongen.build(source, tmp_path / "out", **options).exit_code == 4
    assert tritongen.build(source, tmp_path / "out", strict=False, **options).exit_code == 0


def test_an_upgrade_warns_of_a_dropped_backend_that_is_in_use(write, tmp_path):
    repository = write(TENSORFLOW + TENSORS, SAVED_MODEL)
    results = tritongen.upgrade(repository, tmp_path / "out", from_="24.10", to="25.06", dry_run=True)
    said = {finding.code: finding for finding in results.findings}
    assert said["known-backend-missing"].severity == "warning"
    assert "Python 3.12; it was 3.10" in said["known-python"].message
