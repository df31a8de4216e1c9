"""How often a sample goes through the model on the CPU, the use of several cores, and progress that never stalls."""

import threading
import time
from collections import Counter
from types import SimpleNamespace as Names

import numpy as np
import pytest
from small_models import samples
from zoo import io, model, op

import tritongen
from tritongen import parallel, progress
from tritongen.building.build import build_order, build_repository
from tritongen.graph.session import Session
from tritongen.precision import probes
from tritongen.preparing import plans
from tritongen.spec.options import ParsedOptions

SAMPLES = 640


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)
    monkeypatch.setattr(probes, "usable_cores", lambda: 4)
    monkeypatch.setattr(parallel, "_free_bytes", lambda: 1 << 50)


@pytest.fixture
def passes(monkeypatch, four_cores):
    """By the first value of a sample, how often ONNX Runtime has had it."""
    counts, run, lock = Counter(), Session.run, threading.Lock()

    def counted(session, feed):
        with lock:
            counts.update(feed["x"][:, 0].tolist())
        return run(session, feed)

    monkeypatch.setattr(Session, "run", counted)
    return counts


@pytest.fixture
def layer(save, tmp_path):
    """The model, its samples, and the first value of the last sample."""
    rng = np.random.default_rng()  # No cache has these samples.
    weights, x = {"w": rng.standard_normal((64, 64), np.float32)}, rng.standard_normal((SAMPLES, 64), np.float32)
    source = save(model([op("MatMul", "x w", "y")], [io("x", ["N", 64])], [io("y", ["N", 64])], weights))
    return source, samples(tmp_path / "d.npz", x=x), float(x[-1, 0])


@pytest.mark.server
@pytest.mark.parametrize(("local", "simulated", "count"), [("sm86", 64, 1), ("sm89", SAMPLES, 3)])
def test_a_plan_that_is_about_to_be_judged_is_simulated_on_the_first_samples(
    local, simulated, count, layer, passes, monkeypatch, tmp_path
):
    pytest.importorskip("tensorrt_rtx")
    source, data, last = layer
    monkeypatch.setattr(plans, "local_gpus", lambda: [Names(arch=local)])
    options = {"backend": "tensorrt_rtx", "arch": "sm86", "precision": "fp16", "data": data, "max_batch_size": 32}
    built = build_repository(build_order(source, ParsedOptions.of(options, tmp_path / "r")).before_validation())
    assert (built.results.conversions[0].simulated.samples, passes[last]) == (simulated, count)


@pytest.mark.server
def test_precisions_share_their_ranges_and_the_source_models_answers(layer, passes, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source, data, last = layer
    tritongen.build(source, tmp_path / "r", backend="tensorrt_rtx", arch="sm86", precision="fp16,bf16", data=data)
    assert passes[last] == 4  # Once for the ranges, once as the reference, and once in each simulation.


@pytest.mark.server
def test_validation_finds_the_answers_that_were_computed_ahead(layer, passes, tmp_path, caplog):
    source, data, last = layer
    tritongen.build(source, tmp_path / "r", backend="onnxruntime", data=data)
    with caplog.at_level("INFO", "tritongen"):
        assert tritongen.validate(tmp_path / "r").passed
    assert passes[last] == 1 and any(line.startswith("Running the source model") for line in caplog.messages)


def test_work_runs_at_once_and_keeps_its_order_and_its_errors(four_cores):
    together = threading.Barrier(4, timeout=60)

    def work(number):
        if 1 <= number < 9:
            together.wait()
        return 1 / (10 - number)

    results = parallel.in_order(work, range(20))
    assert [next(results) for _ in range(10)] == [1 / (10 - number) for number in range(10)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_containers_limits_bound_the_threads(tmp_path, monkeypatch):
    for name, text in {"cpu.max": "50000 100000", "memory.max": "5000", "memory.stat": "anon 4000\nfile 900"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(parallel, "_CGROUP", tmp_path)
    assert parallel.usable_cores() == 1
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)
    assert set(parallel.in_order(lambda _: threading.get_ident(), range(9))) == {threading.get_ident()}


def test_a_silent_step_and_the_time_between_steps_get_lines(caplog, monkeypatch):
    def wait_for(start):
        deadline = time.monotonic() + 60
        while not any(line.startswith(start) for line in caplog.messages):
            assert time.monotonic() < deadline, caplog.messages
            time.sleep(0.01)

    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.02)
    with caplog.at_level("INFO", "tritongen"), progress.never_silent():
        wait_for("Working: ")
        with progress.step("Building m"), progress.step("Validating m", "samples") as update:
            wait_for("Validating m: ")
            update(1, 100_000)
            wait_for("Validating m: 1 of 100,000 samples, about ")
    assert progress.state(100, 700, "samples", 20) == "100 of 700 samples, about 2 min left"
