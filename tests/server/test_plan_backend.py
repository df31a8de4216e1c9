"""The embedded TensorRT backend's own decisions, on a stand-in GPU. `tests/gpu` runs the same cases on a real one."""

from functools import partial
from types import SimpleNamespace as Names

import numpy as np
import pytest
from conformance import assert_stepped, tensor
from fake_gpu import Backend
from plan_conformance import CASES, FILLED, GRAPHS, MARK, ONE, SIX_ROWS, SIZE, WHOLE, X, Y, answer, config, rows, size

from tritongen.benchmarking.telemetry import Telemetry
from tritongen.server.embedded import engine_ns


@pytest.fixture(params=[8, 10])
def backend(request, tmp_path, monkeypatch):
    return Backend(tmp_path, monkeypatch, request.param)


def assert_answered(plan, execute, *requests):
    pairs = [request if isinstance(request, tuple) else (request, answer(plan, request)) for request in requests]
    for (_, right), answered in zip(pairs, execute(*(feed for feed, _ in pairs)), strict=True):
        assert isinstance(answered, dict), answered
        for name, array in right.items():
            np.testing.assert_array_equal(answered[name], array, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_conformance_cases(name, backend):
    case = CASES[name]
    if case.refusal:
        with pytest.raises(RuntimeError, match=case.refusal):
            backend.load(case.model, case.config)
        return
    execute = backend.load(case.model, case.config)
    for feed in case.failing:
        assert "no optimization profile admits" in execute(feed)[0]
    assert_stepped(case, [answered for turn in case.turns for answered in execute(*turn)])
    for batch in [case.requests] if case.joins else zip(case.requests):
        assert_answered(case.model, execute, *batch)


def test_the_values_of_a_shape_tensor_choose_the_profile(backend):
    execute = backend.load("expanded", config(0, ONE, SIZE, FILLED, profiles=[0, 1]))
    for feed in (size(2, 3), size(2, 9), size(2, 3), size(2, 8), size(2, 9)):
        assert_answered("expanded", execute, feed)
    assert "no optimization profile admits" in execute(size(2, 7))[0]
    assert_answered("expanded", execute, size(2, 3))


SPEC = 'optimization { cuda { graphs: true graph_spec { batch_size: 2 input { key: "x" value { dim: [5] } } } } }'


@pytest.mark.parametrize(
    ("text", "replayed"),
    [
        (config(8, X, Y, GRAPHS, "dynamic_batching {}"), [(1, 4), (8, 4)]),
        (config(8, X, Y, GRAPHS, SIX_ROWS), [(1, 4), (6, 4), (8, 4)]),
        (config(8, X, Y, SPEC), [(2, 5)]),
        (config(8, X, Y), []),
        (config(0, WHOLE, GRAPHS), []),
    ],
    ids=["batcher", "preferred size", "graph spec", "not asked for", "no batching"],
)
def test_graphs_are_replayed_only_where_the_native_backend_would(text, replayed, backend):
    execute, seen = backend.load("doubled", text), []
    for shape in [(1, 4), (2, 4), (2, 5), (4, 4), (6, 4), (8, 4), (8, 8)]:
        before = backend.driver.replays
        for turn in range(2):
            assert_answered("doubled", execute, {"x": rows(*shape)["x"] + turn})
        seen += [shape] * (backend.driver.replays - before)
    assert seen == replayed


@pytest.mark.parametrize(
    ("plan", "text", "named"),
    [
        ("doubled", config(8, Y), "implement completing the configuration's inputs"),
        ("doubled", config(8, tensor("input", "x", [-1], more="optional: true"), Y), "'optional'"),
        ("doubled", config(8, X, Y, SPEC.replace("batch_size: 2", "batch_size: 9")), "graph spec"),
        ("doubled", config(8, X, Y, SPEC.replace("input", "graph_lower_bound {} input")), "graph_lower_bound"),
        ("expanded", config(0, ONE, FILLED), "expected configuration for input 'size'"),
        ("expanded", config(0, ONE, tensor("input", "size", [-1], "INT32", MARK), FILLED), "must be fixed"),
        ("expanded", config(1, tensor("input", "x", [1]), SIZE, Y), "implement the shape tensor 'size'"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_refusals_name_their_cause(plan, text, named, backend):
    with pytest.raises(RuntimeError, match=named):
        backend.load(plan, text)


def test_the_compute_time_is_the_engines_own_and_the_rest_counts_as_copies(backend, tmp_path, monkeypatch):
    """The stand-in's events are 1 ms apart, and Triton has counted 3 ms for each request."""
    monkeypatch.setenv("TRITONGEN_ENGINE_TIMES", str(tmp_path / "times"))
    execute, phases = backend.load("doubled", config(8, X, Y)), {}
    live = Names(
        subject=Names(name="m", version="1"),
        evidence=Names(device="cpu"),
        endpoint=Names(engine_ns=partial(engine_ns, tmp_path / "times")),
        client=Names(statistics=lambda *_: {"inference_stats": phases}),
    )
    telemetry, feed = Telemetry(live), {"x": np.ones((1, 4), np.float32)}
    assert_answered("doubled", execute, feed, feed)
    phases |= {"success": {"count": 2}, "compute_infer": {"ns": 6_000_000}}
    times, _ = telemetry.server()
    assert (times.compute, times.copy_in) == (1, 2)
