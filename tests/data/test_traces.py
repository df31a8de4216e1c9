"""The trace files here are those of a real Triton."""

import gzip
import json
import logging
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.http as triton
from bundled import hand_written, python_model, tensors
from control_plane import free_ports
from own_server import write_server
from small_models import linear, weights
from support import wait_for
from tritonclient.utils import np_to_triton_dtype

import tritongen
from tritongen.data import trace_format
from tritongen.data.arrays import join
from tritongen.data.dataset import Dataset
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.processes import spawn
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor

pytestmark = pytest.mark.xdist_group("traces")

X = weights(12, 4)
KINDS = {
    "UINT8": np.arange(256, dtype=np.uint8).reshape(2, 128),
    "INT8": np.arange(-128, 128, dtype=np.int8).reshape(2, 128),
    "BOOL": np.array([[True, False]]),
    "INT64": np.array([[2**63 - 1, -(2**63)]]),
    "UINT64": np.array([[2**64 - 1, 0]], np.uint64),
    "FP64": np.array([[np.inf, -np.inf, np.nan, 1e-300]]),
    "BYTES": np.array([['a "b", \\ c\n', "", "é]}", b"\xff\xd8\x00"]], object),
    "FP16": np.ones((1, 2), np.float16),
}
SINK = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([]) for _ in requests]
"""
STEPS = """
ensemble_scheduling {
  step { model_name: "twice" model_version: -1 input_map { key: "x" value: "raw" } output_map { key: "z" value: "t" } }
  step { model_name: "net" model_version: -1 input_map { key: "x" value: "t" } output_map { key: "y" value: "y" } }
}
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """`named/` is rotated and names its models. `bare/` is traced at the level TENSORS alone."""
    home = tmp_path_factory.mktemp("traces")
    repo, batching = home / "repo", "max_batch_size: 8\n"
    linear(home / "net.onnx", weights(4, 3))
    # One instance finishes each request's trace before it takes the next, so `bare/` is in the order of sending.
    (home / "spec.yaml").write_text("models: {net: {source: net.onnx, instances: 1}}")
    tritongen.build(home / "spec.yaml", repo, backend="onnxruntime")
    python_model(repo / "twice", "xz", batching, "a * 2")
    config = f'platform: "ensemble"\n{batching}{tensors(["raw"], [])}{tensors([], "y", dims="[3]")}{STEPS}'
    (hand_written(repo / "whole", config, {}) / "1").mkdir()
    config = "".join(tensors([name], [], name.replace("BYTES", "STRING"), "[-1]") for name in KINDS)
    config += 'input { name: "flat" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }'
    config = config.replace("input {", "input { optional: true")
    hand_written(repo / "sink", f'backend: "python"\n{batching}{config}', {"1/model.py": SINK})
    (port,) = free_ports(1)
    flags = [f"--model-repository={repo}", "--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
    flags += ["--allow-metrics=false", "--trace-config=rate=1", "--trace-config=level=TENSORS"]
    flags += [f"--trace-config=triton,file={home}/trace.json", "--trace-config=triton,log-frequency=3"]
    with (
        spawn([write_server(home / "server"), *flags], home / "log") as server,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):

        def send(model, **arrays):
            inputs = [triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
            client.infer(model, list(map(triton.InferInput.set_data_from_numpy, inputs, arrays.values())))

        def is_ready():
            assert server.poll() is None, (home / "log").read_text()
            with suppress(OSError):
                return client.is_server_ready()

        def gather(name, count):
            wait_for(lambda: sum(p.read_bytes().endswith(b"]") for p in home.glob("trace.json.*")) == count)
            (home / name).mkdir()
            for path in home.glob("trace.json.*"):
                path.rename(home / name / path.name)

        wait_for(is_ready)
        send("net", x=X[:8]), send("net", x=X[8:9]), send("net", x=X[9:])
        gather("bare", 1)
        for name, array in {**KINDS, "flat": X[:2]}.items():
            send("sink", **{name: array})
        gather("kinds", 3)
        send("whole", raw=X[:2])
        send("sink", BOOL=KINDS["BOOL"])
        send("sink", BYTES=np.array([['a\\",\\"b', "c"]], object))
        gather("bare-pipeline", 1)
        client.update_trace_settings(settings={"trace_level": ["TIMESTAMPS", "TENSORS"]})
        for row in X:
            send("whole", raw=row[None])
        gather("named", 4)
    return home


def read(path, name="x", datatype="FP32", shape=(-1, 4)):
    return join(list(Dataset(Samples(path), [Tensor(name=name, datatype=datatype, shape=shape)])))[name]


def assert_same(found, sent):
    """Triton prints six digits."""
    np.testing.assert_allclose(found, sent, rtol=5.1e-6)


def assert_same_rows(found, sent):
    """Triton writes a trace after it has answered, so an ensemble's request can overtake the one before it."""
    assert_same(*(rows[rows[:, 0].argsort()] for rows in (found, sent)))


@pytest.mark.server
def test_batched_requests_become_rows(traces, caplog):
    assert_same(read(traces / "bare/trace.json.0"), X)
    assert "names no models" in caplog.text


def test_one_models_requests_are_taken_from_rotated_files_of_many(traces, caplog):
    with caplog.at_level(logging.INFO):
        assert_same_rows(read(traces / "named", "raw"), X)
    assert "using 12 requests to 'whole', and not 12 to" in caplog.text
    assert_same_rows(read(traces / "named:twice"), X)
    assert_same_rows(read(traces / "named:net"), 2 * X)


@pytest.mark.parametrize("datatype", [name for name in KINDS if name != "FP16"])
def test_each_type_comes_back_as_it_was_sent(traces, datatype, monkeypatch):
    monkeypatch.setattr(trace_format, "_BLOCK_BYTES", 70)
    found = read(traces / "kinds", datatype, datatype, (-1, -1))
    np.testing.assert_array_equal(found, KINDS[datatype], strict=True)


def test_traced_pixels_are_scaled_for_a_model_that_takes_floats(traces, tmp_path):
    text = b"".join(path.read_bytes() for path in (traces / "kinds").iterdir() if b'"UINT8"' in path.read_bytes())
    (tmp_path / "trace.json").write_bytes(text.replace(b'"2,128"', b'"2,1,8,16"'))
    samples = Samples(tmp_path / "trace.json", Preprocess(color="gray", mean=[0.5]))
    found = join(list(Dataset(samples, [Tensor(name="UINT8", datatype="FP32", shape=(-1, 1, 8, 16))])))["UINT8"]
    np.testing.assert_allclose(found.reshape(2, 128), KINDS["UINT8"] / 255 - 0.5, atol=1e-6)


def test_a_reshaped_input_comes_as_the_model_sees_it(traces):
    assert_same(read(traces / "kinds", "flat", shape=(-1, 2, 2)), X[:2].reshape(2, 2, 2))


@pytest.mark.parametrize(
    ("place", "tensor", "reason"),
    [
        ("kinds", ("FP16", "FP16", (-1, 2)), "Triton wrote no values for this FP16 tensor"),
        ("bare-pipeline", ("BYTES", "BYTES", (-1, 2)), "a string holds what separates them"),
        ("bare-pipeline", (), "several models .* level=TIMESTAMPS"),
        ("named", (), "several models fit these inputs: net, twice. Name one, as in .*named:net"),
        ("named:nett", (), "Did you mean 'net'"),
        ("named:net", ("y", "FP32", (-1, 3)), "No request has the inputs y"),
        ("bare", ("x", "FP32", (-1, 5)), r"got x FP32 \[8, 4\]"),
        ("net.onnx:net", (), "this is neither"),
    ],
)
def test_what_cannot_be_read_or_told_apart_is_refused(traces, place, tensor, reason):
    with pytest.raises(BadInput, match=reason):
        read(traces / place, *tensor)


@pytest.mark.server
def test_a_file_that_is_cut_anywhere_gives_whole_requests_and_a_warning(traces, tmp_path, caplog):
    whole, counts = (traces / "bare/trace.json.0").read_bytes(), set()
    for size in range(whole.index(b"TENSOR_BACKEND_OUTPUT"), len(whole)):
        (tmp_path / f"cut{size}").write_bytes(whole[:size])
        caplog.clear()
        found = read(tmp_path / f"cut{size}")
        assert_same(found, X[: len(found)])
        assert "still open or was cut short" in caplog.text
        counts.add(len(found))
    assert counts == {8, 9, 12}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(), "reformatted"),
        (lambda text: text + text, "joined"),
        (lambda text: text[:200] + text[text.index(b',{"id"', 200) :], "damaged"),
        (lambda text: text.replace(b'"data":"', b'"data":"1,', 1), "needs 32 values, and it has 33"),
        (lambda text: text.replace(b"TENSOR_QUEUE_INPUT", b"TENSOR_BACKEND_OUTPUT"), "level=TENSORS"),
    ],
)
def test_a_changed_file_is_refused(traces, tmp_path, change, reason):
    (tmp_path / "trace.json").write_bytes(change((traces / "bare/trace.json.0").read_bytes()))
    with pytest.raises(BadInput, match=reason):
        read(tmp_path / "trace.json")


def test_unnamed_requests_of_another_shape_are_left_out_with_a_warning(traces, tmp_path, caplog):
    (tmp_path / "trace.json").write_bytes((traces / "bare/trace.json.0").read_bytes().replace(b'"8,4"', b'"4,8"'))
    assert_same(read(tmp_path / "trace.json"), X[8:])
    assert "Left out: 1, of which request 1 has x FP32 [4, 8]" in caplog.text


def test_no_file_of_a_folder_goes_unread(traces, tmp_path):
    whole = (traces / "bare/trace.json.0").read_bytes()
    (tmp_path / "trace.json").touch()
    (tmp_path / "trace.json.0").write_bytes(whole)
    (tmp_path / "trace.json.1.gz").write_bytes(gzip.compress(whole))
    assert len(read(tmp_path)) == 2 * len(X)
    (tmp_path / "trace.json.2").write_bytes(whole[50:])
    with pytest.raises(BadInput, match=r"trace\.json\.2: It lies among"):
        read(tmp_path)


def test_a_large_file_is_never_in_memory(traces, tmp_path):
    own = (traces / "bare/trace.json.0").read_bytes()
    other = (
        b'{"id":%d,"activity":"TENSOR_QUEUE_INPUT","tensor":{"name":"o","data":"%s1","shape":"50001","dtype":"FP32"}}'
    )
    with (tmp_path / "trace.json").open("wb") as file:
        file.writelines([b"[", *(other % (100 + n, b"1," * 50000) + b"," for n in range(300)), own[1:]])
    tracemalloc.start()
    try:
        assert_same(read(tmp_path / "trace.json"), X)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "trace.json").stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.server
def test_a_model_is_calibrated_and_judged_on_traced_requests(traces, tmp_path):
    options = {"backend": "onnxruntime", "precision": "int8", "calibration": traces / "bare"}
    # The requests to `net` are twice as large as those that it is calibrated with, so INT8 clips them.
    clipped = tritongen.build(traces / "net.onnx", tmp_path / "repo", data=f"{traces}/named:net", **options)
    assert not clipped.passed and any("misses its accuracy budget" in one.message for one in clipped.findings)
    assert tritongen.build(traces / "net.onnx", tmp_path / "repo", data=f"{traces}/named:twice", **options).passed
    (validation,) = tritongen.validate(tmp_path / "repo").validations
    assert validation.inputs_digest and len(X) in {check.samples for check in validation.checks}
