"""The probe and `lint` against real old versions of ONNX Runtime, and what they say when one cannot be had."""

import socket
import subprocess

import numpy as np
import onnx
import pytest
from support import codes, config_of, dims_of, processes_with
from zoo import T, ints, io, model, op, rand

import tritongen
from tritongen.runtimes.installer import InstallFailed
from tritongen.runtimes.pythons import require_python
from tritongen.runtimes.release_runtime import onnxruntime_of, reusing_runtimes
from tritongen.targets.releases import release

pytestmark = pytest.mark.infrastructure
WORKER = "runtimes/worker.py"


def with_positions(width=5):
    """ONNX Runtime 1.16 reports its output as [-1, -1, width], and 1.17 as [-1, 12, width]."""
    rng = np.random.default_rng(0)
    nodes = [
        op("Shape", "x", "shape"),
        op("Gather", "shape one", "length"),
        op("Unsqueeze", "length first", "end"),
        op("Slice", "positions first end second", "used"),
        op("Add", "x used", "sum"),
        op("MatMul", "sum w", "y"),
    ]
    weights = {"one": np.int64(1), "first": ints(0), "second": ints(1)}
    weights |= {"positions": rand(rng, 1, 32, 8), "w": rand(rng, 8, width)}
    return model(nodes, [io("x", ["n", 12, 8])], [io("y", ["n", "seq", width])], weights, ir=8, opset=13)


def written(root, proto, dims="-1, 5", name="m"):
    (root / name / "1").mkdir(parents=True)
    onnx.save(proto, root / name / "1/model.onnx")
    (root / name / "config.pbtxt").write_text(
        'backend: "onnxruntime"\nmax_batch_size: 8\ninput { name: "x" data_type: TYPE_FP32 dims: [12, 8] }\n'
        f'output {{ name: "y" data_type: TYPE_FP32 dims: [{dims}] }}\n'
    )
    return root


def found(root, **options):
    return [(finding.severity, finding.code) for finding in tritongen.lint(root, **options).findings]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """It lacks even the environments that other tests share."""
    monkeypatch.setenv("TRITONGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dead_host():
    """The URL of a port that is ours, and that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def started(monkeypatch):
    """The command line of each process that is started."""
    commands, popen = [], subprocess.Popen

    def recording(command, *arguments, **options):
        commands.append(" ".join(map(str, command)))
        return popen(command, *arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", recording)
    return commands


@pytest.mark.parametrize(
    ("triton", "precision", "dims"),
    [("24.01", "fp32", [-1, 5]), ("24.01", "fp16", [-1, 5]), ("24.04", "fp32", [12, 5])],
)
def test_a_build_has_the_dims_that_load_on_its_release(triton, precision, dims, save, tmp_path):
    options = {"name": "m", "backend": "onnxruntime", "triton": triton, "precision": precision}
    built = tritongen.build(save(with_positions()), tmp_path / "r", **options)
    assert (built.passed, dims_of(config_of(tmp_path / "r/m"))["y"]) == (True, dims)
    (validation,) = tritongen.validate(tmp_path / "r").validations
    assert (validation.status, validation.server.detail) == ("passed", f"onnxruntime {release(triton).onnxruntime}")


@pytest.mark.parametrize(("dims", "loads", "fails"), [("-1, 5", "24.01", "24.04"), ("12, 5", "24.04", "24.01")])
def test_lint_holds_a_config_to_the_shapes_of_the_release(dims, loads, fails, tmp_path):
    written(tmp_path, with_positions(), dims)
    assert found(tmp_path, triton=loads) == []
    assert found(tmp_path, triton=fails) == [("error", "dims-mismatch")]
    tritongen.lint(tmp_path, triton=fails, fix=True)
    assert found(tmp_path, triton=fails) == []


def test_a_record_does_not_answer_for_another_release(save, tmp_path):
    tritongen.build(save(with_positions()), tmp_path / "r", backend="onnxruntime")
    assert found(tmp_path / "r") == []
    assert found(tmp_path / "r", triton="24.01") == [("error", "dims-mismatch")]


def test_what_only_a_later_onnx_runtime_loads_is_refused(save, tmp_path):
    """No table of tritongen's lists this operator."""
    node = op("QuickGelu", "x", "h", domain="com.microsoft")
    proto = model([node, op("Relu", "h", "y")], [io("x", ["n", 12, 8])], [io("y", ["n", 12, 8])], ir=8)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    with pytest.raises(tritongen.BadInput, match=r"ONNX Runtime 1\.13\.1 of Triton 23\.02 cannot load it.*QuickGelu"):
        tritongen.build(save(proto), tmp_path / "built", backend="onnxruntime", triton="23.02")
    written(tmp_path / "r", proto, "12, 8")
    assert found(tmp_path / "r") == []
    assert found(tmp_path / "r", triton="23.02") == [("error", "onnx-invalid")]


def test_a_kernel_that_only_the_old_cpu_lacks_is_a_warning(save, tmp_path):
    proto = model([op("Clip", "x", "y")], [io("x", ["n", 4], T.INT32)], [io("y", ["n", 4], T.INT32)], ir=8)
    built = tritongen.build(save(proto), tmp_path / "r", backend="onnxruntime", triton="23.02")
    (warning,) = [finding for finding in built.findings if finding.severity == "warning"]
    assert "1.13.1 of Triton 23.02 cannot load it on this machine's CPU" in warning.message


def test_weights_in_another_file_do_not_hide_the_shapes(tmp_path):
    written(tmp_path / "r", with_positions())
    source = tmp_path / "r/m/1/model.onnx"
    onnx.save(with_positions(), source, save_as_external_data=True, size_threshold=100, location="weights")
    assert found(tmp_path / "r", triton="24.01") == []
    tritongen.build(source, tmp_path / "built", name="m", backend="onnxruntime", triton="24.01")
    assert dims_of(config_of(tmp_path / "built/m"))["y"] == [-1, 5]


def test_one_worker_serves_all_models_and_its_answers_are_kept(tmp_path, own_cache, started):
    for width in range(2, 8):
        written(tmp_path / "r", with_positions(width), f"-1, {width}", f"m{width}")
    for _ in range(2):
        assert found(tmp_path / "r", triton="24.01") == []
    assert sum(WORKER in command for command in started) == 1
    assert processes_with(own_cache) == []


def test_a_worker_that_dies_costs_one_answer(own_cache):
    content = with_positions().SerializeToString()
    with reusing_runtimes() as pool:
        runtime = onnxruntime_of(release("24.01"))
        assert runtime.load(content, "ORT_DISABLE_ALL").error is None
        pool.workers[runtime.python].kill()
        assert runtime.load(content, "ORT_ENABLE_BASIC").error == "its process was killed by SIGKILL"
        assert runtime.load(content, "ORT_ENABLE_BASIC").outputs == {"y": (-1, -1, 5)}


def test_without_a_release_nothing_is_installed(tmp_path, empty_cache, started):
    assert found(written(tmp_path / "r", with_positions(), "12, 5")) == []
    assert (started, list(empty_cache.glob("environments/*"))) == ([], [])


@pytest.mark.parametrize(("triton", "reason"), [("24.03", "no version of onnxruntime==1.17.2"), ("31.01", "not known")])
def test_a_version_that_cannot_be_had_is_named(triton, reason, save, tmp_path):
    built = tritongen.build(save(with_positions()), tmp_path / "r", backend="onnxruntime", triton=triton)
    (message,) = [finding.message for finding in built.findings if finding.code == "runtime-substituted"]
    assert f"in place of Triton {triton}'s" in message
    assert reason in message


def test_offline_lint_says_so_once_and_does_not_guess(tmp_path, empty_cache, dead_host, monkeypatch, started):
    monkeypatch.setenv("UV_DEFAULT_INDEX", dead_host)
    for name in "ab":
        written(tmp_path / "r", with_positions(), name=name)
    for _ in range(2):
        assert found(tmp_path / "r", triton="24.01", fix=True) == [
            ("warning", "runtime-substituted"),
            ("warning", "dims-mismatch"),
            ("warning", "dims-mismatch"),
        ]
    assert sum("pip install" in command for command in started) == 1


def test_an_offline_probe_is_not_kept_once_the_version_can_be_had(save, tmp_path, empty_cache, monkeypatch):
    source, options = save(with_positions()), {"name": "m", "backend": "onnxruntime", "triton": "24.01"}
    with monkeypatch.context() as offline:
        offline.setenv("TRITONGEN_WHEELS", str(tmp_path))
        assert codes(tritongen.build(source, tmp_path / "r", **options), "warning") == ["runtime-substituted"]
    assert codes(tritongen.build(source, tmp_path / "r", **options), "warning") == []
    assert dims_of(config_of(tmp_path / "r/m"))["y"] == [-1, 5]


def test_a_python_that_cannot_be_fetched_is_named(tmp_path, empty_cache, dead_host, monkeypatch):
    for name, value in {"UV_PYTHON_INSTALL_MIRROR": dead_host, "PATH": tmp_path, "PYENV_ROOT": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InstallFailed, match=r"no Python 3\.9 with a shared library is installed"):
        require_python(["3.9"], needs_library=True)
