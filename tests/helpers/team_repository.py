"""A repository as teams have them, with no spec, its traces, and changes to plant in it.

pipe = scale -> scorer        front calls router, which calls a ranker whose name it builds        words, tally
"""

import shutil
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import onnx
import tritonclient.grpc as triton
from control_plane import free_ports
from own_server import write_server
from small_models import linear, weights
from support import wait_for

from tritongen.processes import spawn

CODE = """import numpy as np
import triton_python_backend_utils as pb

def call(name, x):
    reply = pb.InferenceRequest(model_name=name, inputs=[pb.Tensor("x", x)], requested_output_names=["y"]).exec()
    if reply.has_error():
        raise pb.TritonModelException(reply.error().message())
    return pb.get_output_tensor_by_name(reply, "y").as_numpy()

def reply(y):
    return pb.InferenceResponse([pb.Tensor("y", np.asarray(y, np.float32))])

class TritonPythonModel:
    states = {{}}

    def execute(self, requests):
        answers = [self.one(request, pb.get_input_tensor_by_name(request, "x").as_numpy()) for request in requests]
        return None if answers[0] is None else answers

    def one(self, request, x):
        {}
"""
WORDS = """sender = request.get_response_sender()
        for index in range(1 + int(abs(x[0, 0]) * 2) % 3):
            sender.send(reply(x[:, :3] + index))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)"""
TALLY = """key = request.correlation_id()
        before = 0 if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.states.get(key, 0)
        self.states[key] = 0.9 * before + x[:, :3]
        return reply(self.states[key])"""
PIPE = """ensemble_scheduling {
  step { model_name: "scale" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "t" } }
  step { model_name: "scorer" model_version: -1 input_map { key: "x" value: "t" } output_map { key: "y" value: "y" } }
}
"""


def config(kind, more="", width=3):
    tensors = (
        f'input {{ name: "x" data_type: TYPE_FP32 dims: 4 }}\noutput {{ name: "y" data_type: TYPE_FP32 dims: {width} }}'
    )
    return f"{kind}\nmax_batch_size: 8\n{tensors}\n{more}\n"


def python_model(folder, body, more="", width=3):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(
        config('backend: "python"', f"instance_group {{ kind: KIND_CPU }}\n{more}", width)
    )
    (folder / "1/model.py").write_text(CODE.format(body))
    return folder.parent


def onnx_model(folder, seeds, more=""):
    for version, seed in enumerate(seeds, 1):
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        linear(folder / f"{version}/model.onnx", weights(4, 3, seed=seed))
    (folder / "config.pbtxt").write_text(
        config('backend: "onnxruntime"', f"instance_group {{ kind: KIND_CPU }}\n{more}")
    )


def team_repository(root):
    onnx_model(root / "scorer", [1, 2], "version_policy { all {} }\ndynamic_batching {}")
    onnx_model(root / "ranker_b", [3])
    python_model(root / "scale", "return reply(x * 2 + 1)", width=4)
    (root / "pipe/1").mkdir(parents=True)
    (root / "pipe/config.pbtxt").write_text(config('platform: "ensemble"', PIPE))
    python_model(root / "router", 'return reply(call("_".join(["ranker", chr(98)]), x) * 3)')
    python_model(root / "front", 'return reply(call("router", x) - 1)')
    python_model(root / "words", WORDS, "model_transaction_policy { decoupled: true }")
    python_model(root / "tally", TALLY, "sequence_batching { max_sequence_idle_microseconds: 60000000 }")
    return root


def edit(file, old, new, root):
    text = (root / file).read_text()
    assert old in text
    (root / file).write_text(text.replace(old, new, 1))


def reweigh(file, change, root):
    model = onnx.load(root / file)
    (matrix,) = model.graph.initializer
    matrix.CopyFrom(onnx.numpy_helper.from_array(np.float32(change(onnx.numpy_helper.to_array(matrix))), matrix.name))
    onnx.save(model, root / file)


def _in_code(model, old, new):
    return model, partial(edit, f"{model}/1/model.py", old, new)


def _in_weights(model, version, change):
    return model, partial(reweigh, f"{model}/{version}/model.onnx", change)


CHANGES = {
    "a gain of 1% in the served version": _in_weights("scorer", 2, lambda matrix: matrix * 1.01),
    "a gain of 1% in the older version": _in_weights("scorer", 1, lambda matrix: matrix * 1.01),
    "two classes swapped": _in_weights("scorer", 2, lambda matrix: matrix[:, [1, 0, 2]]),
    "weights rounded to two digits": _in_weights("ranker_b", 1, lambda matrix: matrix.round(2)),
    "one weight lost": _in_weights("ranker_b", 1, lambda matrix: matrix * (np.arange(12) != 5).reshape(4, 3)),
    "a step negated and 16 times smaller": _in_code("scale", "x * 2 + 1", "-(x * 2 + 1) / 16"),
    "a step without its offset": _in_code("scale", "x * 2 + 1", "x * 2"),
    "a step that clips large values": _in_code("scale", "x * 2 + 1", "np.clip(x, -2, 2) * 2 + 1"),
    "a step that mixes its rows": _in_code("scale", "x * 2 + 1", "x[::-1] * 2 + 1"),
    "the ensemble pinned to the older version": (
        "pipe",
        partial(edit, "pipe/config.pbtxt", '"scorer" model_version: -1', '"scorer" model_version: 1'),
    ),
    "the inner caller's gain": _in_code("router", "x) * 3", "x) * 3.03"),
    "the inner caller calls another model": _in_code("router", '"_".join(["ranker", chr(98)])', '"scorer"'),
    "the inner caller raises": _in_code("router", "return reply(call(", "return 1 / 0 and reply(call("),
    "the outer caller's offset": _in_code("front", "x) - 1", "x) - 1.01"),
    "the outer caller answers NaN now and then": _in_code(
        "front", "x) - 1)", "x) - np.where(x[:, :1] > 1, np.nan, 1))"
    ),
    "a stream without its last response": _in_code("words", "range(1 + int", "range(int"),
    "a stream in another order": _in_code("words", "x[:, :3] + index", "x[:, :3] - index"),
    "a stream with the wrong values": _in_code("words", "x[:, :3] + index", "x[:, 1:] + index"),
    "a state that is forgotten": _in_code("tally", "0.9 * before", "0 * before"),
    "a state that fades faster": _in_code("tally", "0.9 * before", "0.89 * before"),
}
"""Each is the model to blame, and a function that changes a repository."""


def changed_copy(root, target, *names):
    shutil.copytree(root, target)
    for name in names:
        CHANGES[name][1](target)
    return target


@contextmanager
def running(root, home, *flags):
    """Yields the URL of a Triton that is not tritongen's own, with every model loaded."""
    (port,) = free_ports(1)
    home.mkdir(parents=True, exist_ok=True)
    fixed = [f"--model-repository={root}", "--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    command = [write_server(home / "server"), *fixed, "--allow-http=false", "--allow-metrics=false", *flags]
    with spawn(command, home / "log") as server:

        def is_ready():
            assert server.poll() is None, (home / "log").read_text()
            with suppress(triton.InferenceServerException), triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
                return client.is_server_ready()

        wait_for(is_ready, 180)
        yield f"grpc://127.0.0.1:{port}"


def traces_of(root, home, rounds=24):
    """Triton's own traces of requests to the models that clients use."""
    flags = ["rate=1", "level=TENSORS", "level=TIMESTAMPS", f"triton,file={home}/traces/trace.json"]
    (home / "traces").mkdir(parents=True)
    with (
        running(root, home, *(f"--trace-config={flag}" for flag in [*flags, "triton,log-frequency=1"])) as url,
        triton.InferenceServerClient(url.removeprefix("grpc://")) as client,
    ):

        def inputs(rows, seed):
            return [triton.InferInput("x", [rows, 4], "FP32").set_data_from_numpy(weights(rows, 4, seed=seed))]

        client.start_stream(lambda result, error: None)
        for seed in range(rounds):
            client.infer("pipe", inputs(1 + seed % 8, seed))
            client.infer("front", inputs(1 + seed % 4, 100 + seed))
            client.async_stream_infer("words", inputs(1, 200 + seed))
        client.stop_stream()
        closed = lambda: sum(path.read_bytes().count(b'"model_name"') for path in (home / "traces").iterdir())  # noqa: E731
        wait_for(lambda: closed() >= 5 * rounds)
    return home / "traces"
