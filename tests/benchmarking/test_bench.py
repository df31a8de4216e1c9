"""Speed figures, against a model whose timing is planted. Bounds are loose: they test meaning, not speed."""

from types import SimpleNamespace

import pytest
from support import cli_json, codes, wait_for
from timed_model import write_timed

import tritongen
from tritongen.benchmarking.bench import _is_enough, host_copy_warnings, measure
from tritongen.benchmarking.gates import speed_gate
from tritongen.benchmarking.intervals import interval
from tritongen.benchmarking.workload import prepare
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.checks import Bench
from tritongen.records.results import Latency, Measurement
from tritongen.repository.listing import list_models
from tritongen.server import client
from tritongen.spec.schema import Settings

QUICK = {"max_seconds": 0.6}
BATCHED = "dynamic_batching { max_queue_delay_microseconds: 2000 }"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("timed") / "repo"
    write_timed(root / "steady", 0.01)
    write_timed(root / "slow", 0.03)
    write_timed(root / "batched", 0.01, BATCHED)
    write_timed(root / "stalls", 0.002, stall=0.3, stall_every=60)
    write_timed(root / "fails", 0.002, fail_every=5)
    write_timed(root / "mixes", 0.002, BATCHED, mixes=True)
    with tritongen.serve(root) as endpoint:

        def bench(name, concurrency=None, **settings):
            server = f"http://{endpoint.http}" if settings.get("protocol") == "http" else f"grpc://{endpoint.grpc}"
            return tritongen.bench(root, name=name, server=server, concurrency=concurrency, bench=QUICK | settings)

        bench.root, bench.url = root, f"grpc://{endpoint.grpc}"
        yield bench


pytestmark = [pytest.mark.server, pytest.mark.xdist_group("timed")]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("shared_memory", ["none", "system"])
def test_figures_agree_with_the_service_time_and_each_other(served, protocol, shared_memory):
    (taken,) = served("steady", 2, protocol=protocol, shared_memory=shared_memory, batch_size=3).measurements
    assert (taken.protocol, taken.errors, taken.wrong) == (protocol, 0, None)
    assert taken.checked > 0
    assert taken.throughput <= 3 * 104  # One instance, 10 ms a request.
    assert taken.latency_ms.p50 >= 10 and taken.server_ms.compute >= 10
    assert taken.throughput / 3 * taken.latency_ms.mean / 1000 == pytest.approx(2, rel=0.25)  # Little's law.
    assert taken.achieved_batch_size == 3


def test_formed_batches_are_reported(served):
    assert served("batched", 8).measurements[0].achieved_batch_size > 2


def test_an_open_loop_counts_the_wait_that_a_closed_loop_hides(served):
    closed, opened = served("stalls", 1, rates=[100], arrival="constant", max_seconds=2, margin=1e-6).measurements
    assert closed.latency_ms.p90 < 100 <= opened.latency_ms.p90
    assert min(closed.latency_ms.max, opened.latency_ms.max) >= 300
    assert (closed.rate, opened.rate) == (None, 100)


def test_a_rate_beyond_the_server_is_said_to_be(served):
    assert "server-overloaded" in codes(served("steady", rates=[250]))


def test_errors_are_counted_and_not_timed(served):
    results = served("fails", 1)
    (taken,) = results.measurements
    assert (results.exit_code, taken.status, codes(results, "error")) == (1, "failed", ["requests-failed"])
    assert taken.errors == pytest.approx(taken.requests / 4, rel=0.2)


def test_replies_that_go_wrong_only_under_load_fail(served):
    assert codes(served("mixes", 1), "error") == []
    assert codes(served("mixes", 8), "error") == ["wrong-under-load"]


def test_an_unsettled_figure_is_inconclusive(served):
    results = served("steady", 1, margin=1e-9)
    assert (results.measurements[0].status, results.exit_code) == ("inconclusive", 0)


def test_gates_on_the_command_line(served):
    common = ["bench", served.root, "--name", "steady", "--server", served.url, "--concurrency", 1, "--seconds", 0.6]
    status, results = cli_json(*common, "--max-p99", 5)
    assert (status, results["findings"][-1]["code"]) == (1, "latency-gate")
    assert {"model", "concurrency", "batch_size", "throughput", "latency_ms"} <= set(results["measurements"][0])
    assert cli_json(*common, "--min-throughput", 1, "--max-p99", 10_000)[0] == 0


def test_a_slower_model_is_a_regression_and_a_faster_one_is_not(served):
    slower, faster = served("slow", 1, baseline="steady"), served("steady", 1, baseline="slow", min_speedup=1.2)
    assert (slower.speedups[0].status, codes(slower, "error")) == ("failed", ["speedup-gate"])
    assert (faster.speedups[0].status, faster.exit_code) == ("passed", 0)


def test_a_server_that_hangs_under_load_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "REQUEST_TIMEOUT_S", 2)
    results = tritongen.bench(write_timed(tmp_path / "repo/m", 0.001, hang_at=60), concurrency=1)
    assert (results.exit_code, codes(results, "error"), results.measurements) == (1, ["server-hung"], ())


def measured(throughput, p99):
    latency = Latency(mean=1, p50=1, p90=1, p95=1, p99=p99, max=p99)
    figures = {"throughput": throughput, "throughput_interval": (0.9 * throughput, 1.1 * throughput)}
    counts = {"concurrency": 1, "batch_size": 1, "requests": 1, "errors": 0, "seconds": 1}
    return Measurement(model="m", backend="", status="passed", protocol="grpc", latency_ms=latency, **figures | counts)


@pytest.mark.parametrize(
    ("least", "longest", "expected"),
    [(800, None, []), (800, 10, ["throughput-gate"]), (950, None, ["speed-inconclusive"]), (1, 1, ["latency-gate"])],
)
def test_one_load_must_meet_both_gates(least, longest, expected):
    gate = speed_gate("m", [measured(100, 5), measured(1000, 50)], Bench(min_throughput=least, max_p99_ms=longest))
    assert [finding.code for finding in gate.findings()] == expected


def test_intervals_follow_students_t():
    assert interval([1, 2, 3, 4, 5]) == pytest.approx((3 - 1.963, 3 + 1.963), abs=0.02)


def test_an_rtx_plan_meets_each_batch_size_of_a_load_once_before_it_is_timed(tmp_path):
    root = write_timed(tmp_path / "repo/m", config="dynamic_batching {} instance_group { count: 2 }")
    with (
        tritongen.serve(root) as endpoint,
        bring_up(endpoint, ModelUnderTest(list_models(root)[0], Settings())) as loaded,
        prepare(loaded, Bench(batch_size=2, max_seconds=0.1)) as workload,
    ):

        def larger_batches():
            batches = loaded.client.statistics("m")["batch_stats"]
            sizes = {int(batch["batch_size"]): int(batch["compute_infer"]["count"]) for batch in batches}
            return {size: count for size, count in sizes.items() if size > 2}

        workload.meet_batch_sizes(3)
        assert larger_batches() == {}
        loaded.wire.config.backend = "tensorrt_rtx"
        workload.meet_batch_sizes(3)
        wait_for(lambda: larger_batches() == {4: 2, 6: 2})  # Triton counts a batch after it has answered.
        workload.meet_batch_sizes(100)
        wait_for(lambda: larger_batches() == {4: 2, 6: 2, 8: 2})
        workload.loaded.met_shapes.clear()
        measure(workload, 2)
        assert [shape[0] for shape in workload.loaded.met_shapes] == [4]


def test_cuda_inputs_that_would_go_through_the_host_get_the_line_that_stops_it(zoo_model, tmp_path):
    def found(line):
        (tmp_path / "s.yaml").write_text(f"models:\n  m:\n    source: {zoo_model('plain_batch')}\n    {line}\n")
        tritongen.build(tmp_path / "s.yaml", tmp_path / "repo", backend="onnxruntime")
        subject = ModelUnderTest(list_models(tmp_path / "repo")[0], Settings())
        with tritongen.serve(tmp_path / "repo") as endpoint, bring_up(endpoint, subject) as loaded:
            assert list(host_copy_warnings(loaded, Bench(shared_memory="cuda"))) == []
            loaded.wire.config.backend = "tensorrt_rtx"
            assert list(host_copy_warnings(loaded, Bench(shared_memory="system"))) == []
            return list(host_copy_warnings(loaded, Bench(shared_memory="cuda")))

    (finding,) = found("")
    assert finding.code == "inputs-via-host"
    assert found(finding.remedy.partition("spec: ")[2]) == []


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 6),
        ({"min_throughput": 1}, 6),
        ({"min_throughput": 100}, 60),
        ({"min_throughput": 100, "max_seconds": 9}, 9),
    ],
)
def test_a_noisy_measurement_goes_on_only_while_a_gate_is_undecided(settings, seconds):
    windows = []
    while not _is_enough(windows, Bench(**settings), 1):
        count = (20, 180)[len(windows) % 2]
        windows.append(SimpleNamespace(seconds=1, errors=0, latencies=[1 / count] * count))
    assert len(windows) == seconds
