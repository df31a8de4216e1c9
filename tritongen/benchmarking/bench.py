"""Measures throughput and latency at one load: warms up until steady, then runs until the interval is narrow."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tritongen import progress
from tritongen.benchmarking.gates import seconds_to_decide
from tritongen.benchmarking.intervals import interval
from tritongen.benchmarking.load.driver import Load, Window
from tritongen.benchmarking.load.generator import Generator
from tritongen.benchmarking.telemetry import Telemetry
from tritongen.benchmarking.workload import Workload, prepare
from tritongen.data.arrays import shapes_of
from tritongen.errors import Failed, ServerDown
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.records.base import Status
from tritongen.records.checks import Bench
from tritongen.records.results import Latency, Measurement
from tritongen.server import client
from tritongen.targets.backends import backend
from tritongen.verdict.rule import Interval, at_least

DEFAULT_CONCURRENCY = (1, 8)
WINDOW_S = 0.1
_LEAST_WINDOWS, _ROUNDS_IN_A_WINDOW = 8, 3
_LEAST_SECONDS, _LEAST_SECONDS_FOR_A_GATE = 1, 2
_STEADY_RATE_CHANGE = 0.1
_CONNECTIONS_FOR_LARGE_TENSORS = 4
CLIENT_BOUND = 0.9
_INPUTS_ON_HOST = "FORCE_CPU_ONLY_INPUT_TENSORS"


def bench_model(loaded: LoadedModel) -> tuple[list[Measurement], list[Finding]]:
    settings, name = loaded.subject.settings, loaded.subject.name
    concurrencies = settings.concurrency or (() if settings.bench.rates else DEFAULT_CONCURRENCY)
    loads = [(count, 0.0) for count in concurrencies] + [(0, rate) for rate in settings.bench.rates]
    measurements = []
    with prepare(loaded, settings.bench) as workload:
        for concurrency, rate in loads:
            load = f"{rate:g} requests/s" if rate else f"concurrency {concurrency}"
            with progress.step(f"Measuring {name} at {load}"):
                measurements.append(measure(workload, concurrency, rate))
    findings = [finding for measurement in measurements for finding in _findings(measurement)]
    return measurements, [*findings, *host_copy_warnings(loaded, settings.bench)]


def host_copy_warnings(loaded: LoadedModel, settings: Bench) -> Iterator[Finding]:
    """Warn if inputs in CUDA shared memory pass through the host, as they do by default in Python-based backends."""
    config = loaded.wire.config
    traits = backend(config.backend)
    is_python_based = not traits.is_in_stock_images or loaded.endpoint.info.kind == "embedded"
    has_python_plan_backend = traits.serves == "plans" and is_python_based
    parameter = config.parameters.get(_INPUTS_ON_HOST)
    stays_on_gpu = parameter and parameter.string_value == "no"
    if settings.shared_memory == "cuda" and has_python_plan_backend and not stays_on_gpu:
        message = "Its inputs go from CUDA shared memory to the host and back."
        remedy = f'Put this in its spec: config: {{parameters: {{{_INPUTS_ON_HOST}: {{string_value: "no"}}}}}}'
        yield Finding("inputs-via-host", "warning", loaded.subject.name, message, remedy)


@contextmanager
def generating(workload: Workload, concurrency: int, rate: float = 0, processes: int = 1) -> Iterator[Generator]:
    """Yield a load generator for the workload, and turn its connection errors into errors that name the cause."""
    poisson, name = workload.settings.arrival == "poisson", workload.loaded.subject.name
    load = Load(workload.address, workload.requests, concurrency, rate, poisson)
    load = replace(load, patience=client.REQUEST_TIMEOUT_S, sequences=workload.sequences)
    if workload.is_large and workload.region is None:
        load = replace(load, grpc_connections=_CONNECTIONS_FOR_LARGE_TENSORS)
    workload.meet_batch_sizes(concurrency)
    try:
        with Generator(load, processes) as generator:
            yield generator
    except TimeoutError as error:
        raise ServerDown("server-hung", name, f"Under load, Triton gave {error}.", "Check its log.") from error
    except OSError as error:
        time.sleep(0.5)  # The connection breaks a moment before the process can be seen to have ended.
        if ending := workload.loaded.endpoint.ending():
            raise ServerDown("server-died", name, f"Under load, Triton {ending}", "Check its memory.") from error
        raise Failed(
            "requests-failed", name, f"Under load, the connection broke: {error}.", "Check the server."
        ) from error


def warm_up(generator: Generator, most_seconds: float, concurrency: int) -> tuple[float, float]:
    """Run until two windows agree. Return a window length with enough requests, and how busy the client was."""
    seconds = min(WINDOW_S, most_seconds / 2)
    spent = previous = 0.0
    while True:
        window = generator.advance(seconds)
        spent += window.seconds
        rate = _rate(window, concurrency) + window.errors / window.seconds
        # Replies come in batches, so a window needs several rounds of them for its count to mean anything.
        needed = _ROUNDS_IN_A_WINDOW * max(concurrency, 1) / rate if rate else 2 * seconds
        # A slow model gets only one round. Its interval is then wide, but the measurement ends in time.
        if rate and needed > 3 * most_seconds:
            needed = max(3 * most_seconds / 2, needed / _ROUNDS_IN_A_WINDOW)
        is_steady = abs(rate - previous) <= _STEADY_RATE_CHANGE * rate and needed <= 1.5 * seconds
        if rate and (spent >= most_seconds or is_steady):
            return max(seconds, needed), window.busy
        seconds = max(seconds, min(needed, 4 * seconds))
        previous = rate


def more_processes(settings: Bench, processes: int, concurrency: int, busy: float) -> int | None:
    """Return twice the number of client processes if the client is the bottleneck and may have more, or else None."""
    most = min(len(os.sched_getaffinity(0)) // 2, concurrency or 64)
    return 2 * processes if busy > CLIENT_BOUND and not settings.processes and 2 * processes <= most else None


def measure(workload: Workload, concurrency: int, rate: float = 0, *, processes: int = 1) -> Measurement:
    """Measure one load: a concurrency, or an open-loop rate. The client starts with `processes` processes."""
    settings = workload.settings
    processes = settings.processes or processes
    while True:
        telemetry = Telemetry(workload.loaded)
        with generating(workload, concurrency, rate, processes) as generator:
            seconds, busy = warm_up(generator, settings.max_seconds / 3, concurrency)
            if more := more_processes(settings, processes, concurrency, busy):
                generator.advance(None)
                processes = more
                continue
            windows: list[Window] = []
            while not _is_enough(windows, settings, concurrency):
                windows.append(generator.advance(seconds))
                telemetry.sample()
                # Later windows keep fewer replies to check, so a long measurement does not fill the memory.
                kept_replies = max(1, 256 >> len(windows) // 2) if len(windows) > 4 else 32
                del windows[-1].replies[kept_replies:]
            last = generator.advance(None)
        return _summary(workload, windows, last, telemetry, concurrency, rate, generator.processes)


def _rate(window: Window, concurrency: int) -> float:
    """Return the requests a second. A closed loop uses Little's law, since replies in batches give a coarse count."""
    if concurrency and not window.errors and len(window.latencies) >= concurrency:
        return concurrency * len(window.latencies) / sum(window.latencies)
    return len(window.latencies) / window.seconds


def _is_interval_narrow(windows: Sequence[Window], margin: float, concurrency: int) -> bool:
    """Tell whether the throughput has settled. In an open loop the rate is fixed, so the latency has to settle."""
    if concurrency:
        values = [_rate(window, concurrency) for window in windows]
    else:
        values = [float(np.median(window.latencies)) for window in windows if window.latencies]
    low, high = interval(values)
    return len(values) > 2 and high - low <= margin * (high + low)


def _is_enough(windows: Sequence[Window], settings: Bench, concurrency: int) -> bool:
    """Tell whether the measurement can end. It goes on for longer while its throughput gate is undecided."""
    seconds = sum(window.seconds for window in windows)
    if len(windows) >= 3 and concurrency and settings.min_throughput and seconds < seconds_to_decide(settings):
        throughput_interval = _throughput(windows, settings, concurrency)[1]
        if at_least(throughput_interval, settings.min_throughput) == "inconclusive":
            return False
    if len(windows) >= 3 and seconds >= settings.max_seconds:
        return True
    least_seconds = _LEAST_SECONDS_FOR_A_GATE if settings.min_throughput or settings.max_p99_ms else _LEAST_SECONDS
    return (
        len(windows) >= _LEAST_WINDOWS
        and seconds >= least_seconds
        and _is_interval_narrow(windows, settings.margin, concurrency)
    )


def _throughput(windows: Sequence[Window], settings: Bench, concurrency: int) -> tuple[float, Interval]:
    """Return the samples a second, and their 95% interval."""
    rate = sum(len(window.latencies) for window in windows) / sum(window.seconds for window in windows)
    low, high = interval([_rate(window, concurrency) for window in windows])
    throughput, spread = settings.batch_size * rate, settings.batch_size * (high - low) / 2
    return throughput, (max(throughput - spread, 0), throughput + spread)


def _summary(
    workload: Workload,
    windows: Sequence[Window],
    last: Window,
    telemetry: Telemetry,
    concurrency: int,
    rate: float,
    processes: int,
) -> Measurement:
    loaded, settings = workload.loaded, workload.settings
    all_windows = [*windows, last]
    # In a closed loop, the last requests ran on a server whose load was already falling.
    latencies = 1000 * np.concatenate([window.latencies for window in (all_windows if rate else windows)])
    errors = sum(window.errors for window in all_windows)
    seconds = sum(window.seconds for window in windows)
    if not len(latencies):
        loaded.send([workload.feeds[0]])  # Raises Triton's error.
        raise Failed(
            "requests-failed", loaded.subject.name, "Under load, every request failed.", "Check the server's log."
        )
    checked, wrong = workload.check([reply for window in all_windows for reply in window.replies])
    count = sum(len(window.latencies) for window in windows)
    throughput, throughput_interval = _throughput(windows, settings, concurrency)
    server_ms, achieved_batch_size = telemetry.server()
    gpu = telemetry.gpu()
    status: Status = "passed" if _is_interval_narrow(windows, settings.margin, concurrency) else "inconclusive"
    return Measurement(
        **dict(loaded.evidence),
        status="failed" if errors or wrong else status,
        protocol=workload.address.protocol,
        shared_memory=settings.shared_memory,
        concurrency=concurrency or max(1, round(count / seconds * float(latencies.mean()) / 1000)),
        rate=rate or None,
        arrival=settings.arrival if rate else None,
        batch_size=settings.batch_size,
        sequence_length=workload.sequences.length if workload.sequences else None,
        shapes=shapes_of(workload.feeds[0]),
        throughput=throughput,
        throughput_interval=throughput_interval,
        latency_ms=Latency(
            mean=latencies.mean(),
            max=latencies.max(),
            **{f"p{rank}": np.percentile(latencies, rank) for rank in (50, 90, 95, 99)},
        ),
        server_ms=server_ms,
        achieved_batch_size=achieved_batch_size,
        gpu=gpu,
        memory_mb=gpu.memory_mb if gpu else loaded.endpoint.memory_mb(),
        requests=len(latencies),
        errors=errors,
        checked=checked,
        wrong=wrong,
        seconds=seconds,
        client_processes=processes,
        client_busy=float(np.mean([window.busy for window in windows])),
    )


def is_overloaded(measured: Measurement) -> bool:
    return bool(measured.rate and measured.throughput_interval[1] < 0.95 * measured.rate * measured.batch_size)


def _describe_load(measured: Measurement) -> str:
    at_load = f"At {measured.rate:g} requests/s" if measured.rate else f"At concurrency {measured.concurrency}"
    return f"{at_load} with {measured.batch_size} rows in each request" if measured.batch_size > 1 else at_load


def failures(measured: Measurement) -> Iterator[Finding]:
    name, at_load = measured.model, _describe_load(measured)
    if measured.errors:
        message = f"{at_load}, {measured.errors} requests failed; they are not in the timings."
        yield Finding("requests-failed", "error", name, message, "Check the server's log and its queue limits.")
    if measured.wrong:
        message = f"{at_load}, replies differ from those to the same requests without load: {measured.wrong}."
        yield Finding("wrong-under-load", "error", name, message, "Set max_batch_size to 0, or correct the model.")


def _findings(measured: Measurement) -> Iterator[Finding]:
    name, at_load = measured.model, _describe_load(measured)
    low, high = measured.throughput_interval
    yield from failures(measured)
    if is_overloaded(measured):
        served = measured.throughput / measured.batch_size
        message = f"{at_load}, the server keeps up with only {served:.0f}, so latency grows without end."
        yield Finding("server-overloaded", "warning", name, message, "Lower the rate.")
    elif measured.status == "inconclusive":
        message = f"{at_load}, the figures did not settle: {low:.4g} to {high:.4g} samples/s."
        yield Finding("speed-inconclusive", "warning", name, message, "Raise --seconds, or use a quieter machine.")
    if measured.client_busy > CLIENT_BOUND:
        message = f"{at_load}, the client is the bottleneck, so the server can do more than was measured."
        remedy = "Use --shared-memory system, or a client with more cores."
        yield Finding("client-bound", "warning", name, message, remedy)
