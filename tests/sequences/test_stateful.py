"""Stateful models, from the spec to a client's streams."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import native
import numpy as np
import onnx
import onnxruntime
import pytest
import stepped_models
import tritonclient.grpc as triton
from support import codes, config_of, dims_of
from zoo import io, model, op

import tritongen
from tritongen.data.dataset import Dataset
from tritongen.data.samples import Samples
from tritongen.data.sequences import marked
from tritongen.records.interface import Tensor
from tritongen.validation.sequences import INTERLEAVED

pytestmark = pytest.mark.xdist_group("stateful")

SPEC = """
backend: onnxruntime
bench: {max_seconds: 0.3, sequence_length: 5}
concurrency: 4
models:
  lstm: {source: lstm.onnx, state: {h0: hn, c0: cn}, shapes: {x: "1x1x4:8x2x4:8x3x4"}}
  mean: {source: running_mean.onnx, state: {mem: mem_next, mem_len: mem_len_next}}
  sum: {source: running_sum.onnx, state: {mem: mem_next}, initial_state: {mem: ten.npy}, max_batch_size: 0}
  marked: {source: controlled.onnx, state: {mem: mem_next}, controls: {first: start, last: end}}
  vad: {source: vad.onnx, state: {state: stateN}, data: voice.npz}
  cell: {source: cell.onnx, state: {mem: mem_next}}
ensembles:
  summed: {steps: [{model: marked}]}
"""

HAND_WRITTEN = """backend: "onnxruntime"
max_batch_size: 2
input { name: "x" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [4] }
instance_group { count: 1 kind: KIND_CPU }
sequence_batching {
  max_sequence_idle_microseconds: 30000000
  state { input_name: "mem" output_name: "mem_next" data_type: TYPE_FP32 dims: [4]
          initial_state { name: "z" data_type: TYPE_FP32 dims: [4] zero_data: true } }
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    for name in ("lstm", "running_mean", "running_sum", "controlled", "cell"):
        onnx.save(getattr(stepped_models, name)(), folder / f"{name}.onnx")
    shutil.copy(stepped_models.silero(), folder / "vad.onnx")
    np.save(folder / "ten.npy", np.full(4, 10))
    audio = np.concatenate([stepped_models.voice(40, seed) for seed in range(2)])
    np.savez(folder / "voice.npz", input=audio, sr=16000, sequence_id=np.repeat([7, 3], 40))
    (folder / "spec.yaml").write_text(SPEC)
    results = tritongen.build(folder / "spec.yaml", folder / "repo")
    assert results.passed and not codes(results, "warning")
    return folder


@pytest.fixture(scope="module", params=["embedded", "native"])
def url(request, built):
    server = "embedded" if request.param == "embedded" else native.tritonserver()
    with tritongen.serve(built / "repo", server=server, http_port=0, grpc_port=0) as endpoint:
        yield endpoint.grpc


def streamed(url, name, feeds, sequence_id):
    answers = []
    with triton.InferenceServerClient(url) as client:
        for index, feed in enumerate(feeds):
            inputs = [
                triton.InferInput(key, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
                for key, array in feed.items()
            ]
            ends = {"sequence_start": index == 0, "sequence_end": index == len(feeds) - 1}
            reply = client.infer(name, inputs, sequence_id=sequence_id, **ends)
            (output,) = reply.get_response().outputs
            answers.append(reply.as_numpy(output.name))
    return np.concatenate(answers)


def stepped(path, feeds, state):
    """`state` is in the order of the model's outputs after the first."""
    session, answers = onnxruntime.InferenceSession(path), []
    for feed in feeds:
        answer, *following = session.run(None, feed | state)
        state = dict(zip(state, following, strict=True))
        answers.append(answer)
    return np.concatenate(answers)


@pytest.mark.infrastructure
def test_clients_see_no_state(built):
    lstm = config_of(built / "repo/lstm")
    assert (lstm.max_batch_size, dims_of(lstm)) == (8, {"x": [-1, 4], "y": [3]})
    assert [(state.input_name, list(state.dims)) for state in lstm.sequence_batching.state] == [
        ("h0", [1, 6]),
        ("c0", [1, 6]),
    ]
    assert dims_of(config_of(built / "repo/vad")) == {"input": [1, -1], "sr": [1], "output": [-1, 1]}


@pytest.mark.infrastructure
def test_silero_streams_with_the_answers_of_a_direct_run(built, url):
    streams = [[{"input": chunk[None]} for chunk in stepped_models.voice(100, seed)] for seed in range(8)]

    def send(number):
        return streamed(url, "vad", [feed | {"sr": np.array([16000])} for feed in streams[number]], number + 1)

    with ThreadPoolExecutor(8) as pool:
        served = np.stack(list(pool.map(send, range(8))))
    start = {"state": np.zeros((2, 1, 128), np.float32)}
    direct = np.stack(
        [stepped(built / "vad.onnx", [feed | {"sr": np.array(16000)} for feed in feeds], start) for feeds in streams]
    )
    assert direct.min() < 0.1 and direct.max() > 0.9
    np.testing.assert_allclose(served, direct, atol=1e-4)


@pytest.mark.infrastructure
def test_batched_states_whose_batch_is_not_their_first_axis(built, url):
    frames = np.random.default_rng(0).normal(size=(8, 20, 1, 1, 4)).astype(np.float32)
    streams = [[{"x": frame} for frame in stream] for stream in frames]
    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(lambda number: streamed(url, "lstm", streams[number], number + 1), range(8)))
    start = dict.fromkeys(("h0", "c0"), np.zeros((1, 1, 6), np.float32))
    np.testing.assert_allclose(served, [stepped(built / "lstm.onnx", feeds, start) for feeds in streams], atol=1e-5)


@pytest.mark.infrastructure
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("mean", [1, 2, 3]),
        ("cell", [1, 4, 9]),
        ("sum", [11, 14, 19]),
        ("marked", [101, 104, 1109]),
        ("summed", [101, 104, 1109]),
    ],
)
def test_known_answers(url, name, right):
    feeds = [{"x": np.full((1, 4), value, np.float32)} for value in (1, 3, 5)]
    assert streamed(url, name, feeds, 1)[:, 0].tolist() == right


@pytest.mark.infrastructure
def test_they_validate(built, url):
    results = tritongen.validate(built / "repo", server=f"grpc://{url}", time_budget=600)
    assert {validation.model: validation.status for validation in results.validations} == dict.fromkeys(
        ("cell", "lstm", "marked", "mean", "sum", "summed", "vad"), "passed"
    )
    for validation in results.validations:
        assert next(check.samples for check in validation.checks if check.name == INTERLEAVED) == 800


@pytest.mark.infrastructure
@pytest.mark.parametrize("load", [{"concurrency": 4}, {"concurrency": (), "bench": {"rates": [100]}}])
def test_bench_sends_whole_sequences_and_ends_them(built, url, load):
    results = tritongen.bench(built / "repo", name="marked", server=f"grpc://{url}", **load)
    (measured,) = results.measurements
    assert (measured.sequence_length, measured.errors, measured.wrong) == (5, 0, None) and measured.checked


@pytest.mark.infrastructure
def test_a_planted_reset_fails_and_is_replayed(built, tmp_path):
    shutil.copytree(built / "repo/vad", tmp_path / "repo/vad")
    served = tmp_path / "repo/vad/1/model.onnx"
    onnx.save(stepped_models.with_reset(onnx.load(served), "state"), served)
    given = {"reference": built / "vad.onnx", "data": built / "voice.npz"}
    with tritongen.serve(tmp_path / "repo", http_port=0, grpc_port=0) as endpoint:
        given["server"] = f"http://{endpoint.http}"
        (validation,) = tritongen.validate(tmp_path / "repo", **given, time_budget=10).validations
        failed = {check.name for check in validation.checks if check.status == "failed"}
        assert failed == {"http", INTERLEAVED}  # Every first step is right.
        (saved,) = (tmp_path / "repo-results/failures").iterdir()
        assert not tritongen.validate(tmp_path / "repo", replay=saved, **given).passed


@pytest.mark.server
def test_hand_written_configs(tmp_path):
    """With the `direct` strategy, and fewer slots than the load has sequences."""
    for name, scale in {"right": 1, "drifting": 1.0001, "forgetful": 0}.items():
        (tmp_path / f"repo/{name}/1").mkdir(parents=True)
        (tmp_path / f"repo/{name}/config.pbtxt").write_text(HAND_WRITTEN)
        onnx.save(stepped_models.running_sum(scale), tmp_path / f"repo/{name}/1/model.onnx")
    onnx.save(stepped_models.running_sum(), tmp_path / "source.onnx")
    with tritongen.serve(tmp_path / "repo", http_port=0, grpc_port=0) as endpoint:
        server = f"grpc://{endpoint.grpc}"
        for name, reference, status in [
            ("right", None, "passed"),
            ("drifting", tmp_path / "source.onnx", "failed"),
            ("forgetful", None, "inconclusive"),
        ]:
            (found,) = tritongen.validate(tmp_path / "repo", name=name, server=server, reference=reference).validations
            assert next(check.status for check in found.checks if check.name == INTERLEAVED) == found.status == status
        for address in (server, f"http://{endpoint.http}"):
            options = {"concurrency": 5, "bench": {"max_seconds": 0.3}}
            (measured,) = tritongen.bench(tmp_path / "repo", name="right", server=address, **options).measurements
            assert (measured.errors, measured.wrong) == (0, None) and measured.checked


@pytest.mark.server
def test_crossed_states_do_not_pass(tmp_path):
    """The reference is stepped with the same pairs, so it agrees with the server."""
    onnx.save(stepped_models.lstm(), tmp_path / "lstm.onnx")
    frames = np.random.default_rng(0).normal(size=(12, 1, 1, 4)).astype(np.float32)
    start = dict.fromkeys(("h0", "c0"), np.zeros((1, 1, 6), np.float32))
    np.savez(tmp_path / "data.npz", x=frames[:, 0])
    np.savez(tmp_path / "right.npz", y=stepped(tmp_path / "lstm.onnx", [{"x": frame} for frame in frames], start))
    model = "{source: lstm.onnx, state: {h0: cn, c0: hn}, data: data.npz, backend: onnxruntime}"
    (tmp_path / "spec.yaml").write_text(f"models: {{m: {model}}}")
    assert codes(tritongen.build(tmp_path / "spec.yaml", tmp_path / "repo"), "warning") == ["state-crossed"]
    with tritongen.serve(tmp_path / "repo", http_port=0, grpc_port=0) as endpoint:
        given = {"server": f"grpc://{endpoint.grpc}", "time_budget": 5}
        doubted = tritongen.validate(tmp_path / "repo", **given)
        assert doubted.validations[0].status == "inconclusive"
        assert "'h0' is fed from 'cn', but its name goes with 'hn'" in doubted.findings[0].message
        held = tritongen.validate(tmp_path / "repo", expected=tmp_path / "right.npz", **given)
        assert held.validations[0].status == "failed"


@pytest.mark.parametrize("form", ["archive", "arrays", "recordings", "perf_analyzer", "generator"])
def test_every_format_divides_its_samples_into_sequences(form, tmp_path):
    steps, ids = np.ones((5, 4), np.float32), np.array(list("aaabb"))
    path = tmp_path / {"archive": "all.npz", "perf_analyzer": "all.json", "generator": "made.py:steps"}.get(form, "")
    if form == "archive":
        np.savez(path, x=steps, sequence_id=ids)
    elif form == "arrays":
        np.save(path / "x.npy", steps)
        np.save(path / "sequence_id.npy", ids)
    elif form == "recordings":
        np.savez(path / "1.npz", x=steps[:3], sequence_id=7)
        np.savez(path / "2.npz", x=steps[3:], sequence_id=[3, 3])
    elif form == "perf_analyzer":
        path.write_text(json.dumps({"data": [[{"x": [1, 1, 1, 1]}] * length for length in (3, 2)]}))
    else:
        code = "def steps():\n    return ({'x': [[1.0] * 4], 'sequence_id': own} for own in 'aaabb')\n"
        (tmp_path / "made.py").write_text(code)
    dataset = Dataset(Samples(path), [Tensor(name="x", datatype="FP32", shape=(-1, 4))])
    marks = [tuple(mark) for _, mark in marked(dataset, dataset)]
    assert marks == [(1, True, False), (1, False, False), (1, False, True), (2, True, False), (2, False, True)]


@pytest.mark.infrastructure
def test_plans_keep_their_state_too(built, tmp_path):
    spec = SPEC.replace("onnxruntime", "tensorrt_rtx\narch: sm86").partition("  sum:")[0]
    (built / "plans.yaml").write_text(spec)
    assert tritongen.build(built / "plans.yaml", tmp_path / "repo").passed
    for name in ("lstm", "mean"):
        plans, on_cpu = (config_of(root / "repo" / name) for root in (tmp_path, built))
        assert (plans.sequence_batching, dims_of(plans)) == (on_cpu.sequence_batching, dims_of(on_cpu))


@pytest.mark.parametrize(
    ("names", "is_suggested"),
    [
        ("state stateN", True),
        ("h0 hn", True),
        ("r1i r1o", True),
        ("in_cache0 out_cache0", True),
        ("cached_key_0 new_cached_key_0", True),
        ("cache_last_time cache_last_time_next", True),
        ("noise denoised", False),
        ("mask logits", False),
    ],
)
def test_pairs_are_suggested_by_name(names, is_suggested, save, tmp_path):
    state, following = names.split()
    nodes = [op("Add", ["x", state], [following]), op("Relu", [following], "y")]
    source = save(model(nodes, *([io(name, ["n", 4]) for name in side] for side in (("x", state), ("y", following)))))
    results = tritongen.init(source, tmp_path / "spec.yaml")
    assert ("state-suggested" in codes(results)) == is_suggested
    text = (tmp_path / "spec.yaml").read_text().replace("# state:", "state:").replace(f'#   "{state}"', f'  "{state}"')
    (tmp_path / "spec.yaml").write_text(text)
    assert tritongen.build(tmp_path / "spec.yaml", tmp_path / "r", backend="onnxruntime").passed
    assert len(config_of(tmp_path / "r/model").sequence_batching.state) == is_suggested


@pytest.mark.server
def test_the_state_of_an_lstm_builds_as_init_suggests_it(save, tmp_path):
    spec = tmp_path / "spec.yaml"
    tritongen.init(save(stepped_models.lstm()), spec)
    assert tritongen.build(spec, tmp_path / "as-it-is", backend="onnxruntime").passed
    spec.write_text(re.sub(r"# state:\n(    #   .*\n)+", lambda lines: lines[0].replace("# ", ""), spec.read_text()))
    assert tritongen.build(spec, tmp_path / "r", backend="onnxruntime").passed
    config = config_of(tmp_path / "r/model")
    assert (len(config.sequence_batching.state), config.max_batch_size) == (2, 8)


@pytest.mark.parametrize(
    ("source", "settings", "said"),
    [
        ("running_sum", "state: {memm: mem_next}", "Did you mean 'mem'"),
        ("running_sum", "state: {mem: mem_next, x: y}", "leaves none for clients"),
        ("running_sum", "state: {mem: mem_next}, controls: {mem: start}", "'mem' twice"),
        ("running_sum", "state: {mem: mem_next}, initial_state: {mem: three.npy}", r"in the shape \[1, 4\]"),
        ("running_sum", "initial_state: {mem: three.npy}", "not an input under `state`"),
        ("running_sum", "controls: {mem: start}", "one value for each row"),
        ("running_sum", "state: {mem: mem_next}, config: {dynamic_batching: {}}", "leave out `dynamic_batching`"),
        ("running_sum", "state: {mem: mem_next}, data: apart.npz", "sequence 1 do not lie together"),
        ("running_sum", "state: {mem: mem_next}, data: short.npz", "3 samples, and 2 values of 'sequence_id'"),
        ("running_mean", "state: {mem_len: mem_next}", "is INT64, but 'mem_next' is FP32"),
        ("decoder", "state: {past_key_values.0.key: present.0.key}", "If it grows: Leave it out of `state`"),
        (
            "decoder",
            "state: {past_key_values.0.key: present.0.key}, shapes: {past_key_values.0.key: 1x1x32x8, input_ids: 1x1}",
            r"goes from \[1, 1, 32, 8\] to",
        ),
    ],
)
def test_refusals(source, settings, said, save, tmp_path):
    save(getattr(stepped_models, source)())
    np.save(tmp_path / "three.npy", np.ones(3))
    np.savez(tmp_path / "apart.npz", x=np.ones((3, 4), np.float32), sequence_id=[1, 2, 1])
    np.savez(tmp_path / "short.npz", x=np.ones((3, 4), np.float32), sequence_id=[1, 2])
    (tmp_path / "spec.yaml").write_text(f"models: {{m: {{source: model.onnx, backend: onnxruntime, {settings}}}}}")
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(tmp_path / "spec.yaml", tmp_path / "r")
