"""The capacity of models whose timing is planted by sleeping. `benchmarks/bench_capacity.py` has the computing ones."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from planted_limits import large_requests, slow_client, write_slow_step
from support import cli, codes
from timed_model import write_timed

import tritongen
from tritongen import pbtxt
from tritongen.benchmarking import search as search_module
from tritongen.benchmarking.bench import generating
from tritongen.benchmarking.bottlenecks import BottleneckSearch, main_bottleneck
from tritongen.benchmarking.probes import Reading, next_concurrency, ranked
from tritongen.benchmarking.remedies import with_remedies
from tritongen.benchmarking.search import LoadSearch
from tritongen.comparison.standing import judged_in, still_standing
from tritongen.errors import BadInput
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.records.capacity import Bottleneck, Probe
from tritongen.records.results import ServerTime
from tritongen.reports.page import as_html
from tritongen.repository.listing import list_models
from tritongen.spec.schema import Settings

pytestmark = pytest.mark.xdist_group("capacity")
BATCHED = "dynamic_batching {}"
WAITING = "dynamic_batching { max_queue_delay_microseconds: 5000 }"
SHEDDING = "dynamic_batching { max_queue_delay_microseconds: 50000 default_queue_policy { max_queue_size: 1 } }"
"""The delay keeps a request in the queue. Without it, a refusal depends on a race with Triton's batcher."""
STEADY = {"max_seconds": 8, "margin": 0.05}
"""For the tests that name a limit: in a shorter measurement, one stall of the machine looks like a limit of its own."""
BREAKS_ON_FULL_REQUESTS = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        self.count = getattr(self, "count", 0) + (len(x) == 8)
        return [{}]
"""


@pytest.fixture(autouse=True)
def _time_enough(monkeypatch):
    """So that a busy machine does not cut a search short."""
    monkeypatch.setattr(LoadSearch, "is_affordable", lambda *_: True)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = write_slow_step(tmp_path_factory.mktemp("capacity") / "repo")
    write_timed(root / "unbatched", 0.02)
    write_timed(root / "batched", 0.02, BATCHED)
    write_timed(root / "quick", 0, BATCHED)
    write_timed(root / "sheds", 0.02, SHEDDING)
    with tritongen.serve(root) as endpoint:

        def run(name, concurrency=None, **settings):
            options = {"server": f"grpc://{endpoint.grpc}", "bench": {"max_seconds": 1.5, "margin": 0.3} | settings}
            return tritongen.bench(root, name=name, concurrency=concurrency, **options)

        run.arguments = [root, "--server", f"grpc://{endpoint.grpc}"]
        yield run


@pytest.mark.server
def test_a_model_without_a_batcher_is_limited_by_that_for_single_rows_and_by_its_engine_for_batches(bench):
    results = bench("unbatched", 1, capacity=True, **STEADY)
    (capacity,) = results.capacity
    assert [measured.concurrency for measured in results.measurements] == [1]
    assert (capacity.batch_size, capacity.single_row.batch_size) == (8, 1)
    assert capacity.throughput > 4 * capacity.single_row.throughput and capacity.checked
    assert (capacity.limited_by, capacity.single_row.limited_by) == ("engine", "queue")
    first, *_, top = capacity.single_row.ladder
    assert (first.remedies[0].spec, top.limit) == ("config: {dynamic_batching: {}}", "engine")
    assert first.remedies[0].gain == pytest.approx(first.throughput / capacity.single_row.throughput)
    assert tritongen.Results.load(Path(results.path)).capacity == results.capacity
    page = as_html(results)
    assert page.count('<figure class="stages">') == 2 and "without batches that do not fill" in page


@pytest.mark.server
def test_a_slow_spell_of_the_machine_is_not_taken_for_a_limit(bench, monkeypatch):
    """It falls on the measurements that are reported, and not on the short tries that the stages come from."""
    measure = search_module.measure

    def slowed(*arguments, **options):
        measured = measure(*arguments, **options)
        return measured.updated(throughput=0.7 * measured.throughput)

    monkeypatch.setattr(search_module, "measure", slowed)
    (capacity,) = bench("batched", 1, capacity=True, max_seconds=STEADY["max_seconds"]).capacity
    assert (capacity.limited_by, capacity.single_row.limited_by) == ("engine", "engine")


@pytest.mark.parametrize(("sizes", "following"), [((5, 8), 64), ((8, 8), None)])
def test_one_step_that_gains_nothing_ends_the_search_only_once_batches_are_full(sizes, following):
    config = pbtxt.parse("max_batch_size: 8 instance_group { count: 2 kind: KIND_CPU }")
    loaded = SimpleNamespace(subject=SimpleNamespace(settings=Settings()), wire=WireFormat(config), open_sequences=0)
    search = LoadSearch(loaded, [], None)
    search.workload = lambda _: SimpleNamespace(requests=[b"x"])
    for concurrency, rate, size in [(8, 600, 3), (16, 715, sizes[0]), (32, 680, sizes[1])]:
        probe = Probe(concurrency=concurrency, batch_size=1, throughput=rate, p99_ms=9)
        search.readings.append(Reading(probe, 6, None, size, client_busy=0.2, processes=1))
    assert search._next(1) == following


@pytest.mark.server
def test_a_python_step_is_named(bench):
    (capacity,) = bench("whole", 2, capacity=True, **STEADY).capacity
    assert (capacity.limited_by, capacity.step) == ("step", "prepare")
    (remedy,) = next(stage for stage in capacity.ladder if stage.step == "prepare").remedies
    assert "count: 2" in remedy.spec


@pytest.mark.server
def test_a_slow_client_is_named(bench):
    with slow_client(0.02):
        (capacity,) = bench("quick", 4, capacity=True).capacity
    assert capacity.single_row.limited_by == "client"


@pytest.mark.server
def test_replicas_are_counted_with_headroom_and_confirmed_in_an_open_loop(bench):
    results = bench("batched", 8, target_rate=10_000, max_p99_ms=2000)
    (capacity,) = results.capacity
    replicas = capacity.replicas
    assert replicas.is_confirmed and replicas.count >= 10_000 / (0.8 * capacity.single_row.throughput)
    assert replicas.open_loop.rate == pytest.approx(10_000 / replicas.count)
    assert results.passed


@pytest.mark.server
def test_a_search_that_runs_out_of_time_gives_only_bounds(bench, monkeypatch):
    monkeypatch.undo()
    results = bench("batched", 1, target_rate=10_000, max_seconds=0.1)
    assert results.capacity[0].is_lower_bound and results.capacity[0].replicas.is_upper_bound
    assert "at least" in as_html(results) and "at most" in as_html(results)
    with pytest.raises(BadInput, match="--no-capacity"):
        bench("batched", target_rate=1, capacity=False)


@pytest.mark.server
def test_a_budget_that_no_load_meets_gives_no_capacity(bench):
    results = bench("batched", 1, target_rate=100, max_p99_ms=5, max_seconds=0.3)
    assert results.capacity == () and {"latency-gate", "capacity-unknown"} <= set(codes(results))


@pytest.mark.server
def test_a_queue_that_is_meant_to_refuse_requests_bounds_the_capacity_and_fails_nothing(bench):
    results = bench("sheds", 1, capacity=True)
    assert results.passed and "load-refused" in codes(results, "warning")
    assert results.capacity[0].errors == 0 and any(probe.errors for probe in results.capacity[0].tried)


@pytest.mark.server
def test_named_loads_are_measured_alone_and_the_default_is_one_line(bench):
    assert bench("batched", 1, max_seconds=0.1).capacity == ()
    assert bench("batched", capacity=False, max_seconds=0.1).capacity == ()
    arguments = [*bench.arguments, "--name", "unbatched", "--seconds", STEADY["max_seconds"]]
    done = cli("bench", *arguments, env=os.environ | {"COLUMNS": "250"})
    assert "with 8 samples per request, limited by the engine" in done.stdout and "Bottlenecks of" not in done.stdout


@pytest.mark.server
@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("pb.InferenceResponse([pb.Tensor('y', x + (self.count > 16) * (len(x) == 8))])", "wrong-under-load"),
        ("pb.InferenceResponse(error=pb.TritonError('x')) if self.count > 16 and len(x) == 8 and self.count % 2 "
         "else pb.InferenceResponse([pb.Tensor('y', x)])", "requests-failed"),
    ],
)  # fmt: skip
def test_a_fault_that_only_the_search_reaches_fails_the_command_and_stands(answer, code, tmp_path):
    root = write_timed(tmp_path / "repo/m")
    (root / "m/1/model.py").write_text(BREAKS_ON_FULL_REQUESTS.format(answer))
    results = tritongen.bench(root, concurrency=1, bench={"max_seconds": 1.5, "margin": 0.9, "capacity": True})
    assert results.measurements[0].status != "failed"
    assert (results.exit_code, codes(results, "error"), results.capacity[0].status) == (1, [code], "failed")
    lighter = results.updated(capacity=())
    assert {standing.status for standing in still_standing(list(judged_in([results, lighter])))} == {"failed"}


@pytest.mark.server
def test_large_requests_are_tried_through_shared_memory_and_get_the_lines_that_shrink_them(tmp_path):
    tritongen.build(large_requests(tmp_path / "m.onnx", 64), tmp_path / "repo", backend="onnxruntime")
    subject = ModelUnderTest(list_models(tmp_path / "repo")[0], Settings(bench={"max_seconds": 0.9}))
    with tritongen.serve(tmp_path / "repo") as endpoint, bring_up(endpoint, subject) as loaded, ExitStack() as stack:
        search = LoadSearch(loaded, [], stack)
        search.explore()
        assert BottleneckSearch(search)._through_shared_memory(1).probe.throughput > 0
        stages = [Bottleneck(limit=limit, throughput=400, is_measured=True) for limit in ("bytes", "engine")]
        remedies = with_remedies(search.workload(1), 100, stages)[0].remedies
        copies = [Bottleneck(limit=limit, throughput=400, is_measured=False) for limit in ("copies", "engine")]
        both = [Bottleneck(limit="bytes", throughput=200, is_measured=True), *copies]
        for other in (copies, both):
            stages = with_remedies(search.workload(1), 100, other)
            shrinking = [
                remedy for stage in stages for remedy in stage.remedies if "tensor_types" in (remedy.spec or "")
            ]
            assert shrinking == list(stages[0].remedies[:2]) == list(remedies[:2])
        for concurrency, connections in ((1, 1), (3, 3), (9, 4)):
            with generating(search.workload(1), concurrency) as generator:
                window, links = generator.advance(0.2), generator._driver._calls.connections
                assert (len(links), window.errors + generator.advance(None).errors) == (connections, 0)
                assert window.replies and search.workload(1).check(window.replies)[1] is None
    # Three quarters of the time go to bytes. UINT8 saves three quarters of those, and FP16 half.
    assert [(remedy.spec, pytest.approx(remedy.gain, rel=0.01)) for remedy in remedies] == [
        ('tensor_types: {"image": "uint8"}', 16 / 7),
        ('tensor_types: {"image": "fp16", "y": "fp16"}', 1.6),
        ("bench: {shared_memory: system}", 4),
    ]


@pytest.mark.parametrize(
    ("batcher", "concurrency", "cause"),
    [("", 64, "queue"), (BATCHED, 2, "queue"), (BATCHED, 64, "overhead"), (WAITING, 64, "queue")],
)
def test_small_batches_are_blamed_only_where_they_are_the_cause(batcher, concurrency, cause):
    loaded = SimpleNamespace(wire=WireFormat(pbtxt.parse(f"max_batch_size: 32 {batcher}")))
    bottlenecks = BottleneckSearch(
        SimpleNamespace(loaded=loaded, workload=lambda _: SimpleNamespace(region=None, is_large=False))
    )
    probe = Probe(concurrency=concurrency, batch_size=1, throughput=1000, p99_ms=9)
    times = ServerTime(queue=3, copy_in=0, compute=2, copy_out=0)
    assert bottlenecks._cause(Reading(probe, 6, times, 2, client_busy=0.2, processes=1)) == cause


def climbed(rate, max_p99_ms=None, first=1, full=16, most=1024):
    """Latency follows from the rate by Little's law."""
    tried, concurrency = [], first
    while concurrency:
        latency = 1000 * concurrency / rate(concurrency)
        tried.append(Probe(concurrency=concurrency, batch_size=1, throughput=rate(concurrency), p99_ms=latency))
        concurrency = next_concurrency(tried, max_p99_ms, full, most)
    return [probe.concurrency for probe in tried], [probe.concurrency for probe in ranked(tried, max_p99_ms)][:1]


def test_the_search_takes_few_steps_and_stops_where_it_should():
    assert climbed(lambda c: 100 * min(c, 16)) == ([1, 2, 4, 8, 16, 32], [16])
    assert climbed(lambda c: 100 * min(max(c // 2, 1), 8)) == ([1, 2, 4, 8, 16, 32], [16])  # 2 is no better than 1.
    assert climbed(lambda c: 100) == ([1, 2, 4], [1])
    assert climbed(lambda c: 100 * c, most=6) == ([1, 2, 4, 6], [6])
    assert climbed(lambda c: 100 * c**0.5, max_p99_ms=50) == ([1, 2, 4, 8, 16, 32, 24, 28, 26], [24])
    assert climbed(lambda c: 100 * c**0.5, max_p99_ms=15, first=16) == ([16, 8, 4, 2, 3], [2])
    assert climbed(lambda c: 100, max_p99_ms=1) == ([1], [])


@pytest.mark.parametrize(
    ("rates", "limit"),
    [((110, 120, 130), "engine"), ((130, 180, 185), "queue"), ((200, 900, 950), "bytes"), ((105, 110, 400), "copies")],
)
def test_the_limit_is_the_first_stage_that_plainly_gains(rates, limit):
    names = ("bytes", "queue", "copies", "engine")
    stages = [
        Bottleneck(limit=n, throughput=r, is_measured=True) for n, r in zip(names, (*rates, rates[-1]), strict=True)
    ]
    assert main_bottleneck(100, stages).limit == limit
