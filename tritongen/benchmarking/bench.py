"""Throughput and latency at one load: warm up until steady, then measure until the interval is tight."""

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
from tritongen.records.checks import Bench
from tritongen.records.results import Latency, Measurement
from tritongen.server import client
from tritongen.targets.backends import backend
from tritongen.verdict.rule import Interval, at_least

DEFAULT_CONCURRENCY = (1, 8)
WINDOW_S = 0.1
_LEAST_WINDOWS, _ROUNDS_IN_A_WINDOW = 8, 3
_LEAST_SECONDS, _LEAST_SECONDS_FOR_A_GATE = 1, 2
_STEADY = 0.1
_CONNECTIONS_FOR_LARGE_TENSORS = 4
CLIENT_BOUND = 0.9
_ON_HOST = "FORCE_CPU_ONLY_INPUT_TENSORS"


def bench_model(loaded: LoadedModel) -> tuple[list[Measurement], list[Finding]]:
    settings, name = loaded.subject.settings, loaded.subject.name
    concurrencies = settings.concurrency or (() if settings.bench.rates else DEFAULT_CONCURRENCY)
    points = [(count, 0.0) for count in concurrencies] + [(0, rate) for rate in settings.bench.rates]
    measurements = []
    with prepare(loaded, settings.bench) as workload:
        for concurrency, rate in points:
            with progress.step(
                f"Measuring {name} at {f'{rate:g} requests/s' if rate else f'concurrency {concurrency}'}"
            ):
                measurements.append(measure(workload, concurrency, rate))
    findings = [finding for measurement in measurements for finding in _findings(measurement)]
    return measurements, [*findings, *detours(loaded, settings.bench)]


def detours(loaded: LoadedModel, settings: Bench) -> Iterator[Finding]:
    """Warns if inputs in CUDA shared memory pass through the host, as they do by default in Python-based backends."""
    config = loaded.wire.config
    traits = backend(config.backend)
    is_python_based = not traits.is_in_stock_images or loaded.endpoint.info.kind == "embedded"
    has_python_plan_backend = traits.serves == "plans" and is_python_based
    stated = config.parameters.get(_ON_HOST)
    stays_on_gpu = stated and stated.string_value == "no"
    if settings.shared_memory == "cuda" and has_python_plan_backend and not stays_on_gpu:
        message = "Its inputs go from CUDA shared memory to the host and back."
        remedy = f'Put this in its spec: config: {{parameters: {{{_ON_HOST}: {{string_value: "no"}}}}}}'
        yield Finding("inputs-via-host", "warning", loaded.subject.name, message, remedy)


@contextmanager
def generating(workload: Workload, concurrency: int, rate: float = 0, processes: int = 1) -> Iterator[Generator]:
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
    """Runs until two windows agree. Returns a window length with enough requests, and how busy the client was."""
    seconds, spent, previous = min(WINDOW_S, most_seconds / 2), 0.0, 0.0
    while True:
        window = generator.advance(seconds)
        spent, rate = spent + window.seconds, _rate(window, concurrency) + window.errors / window.seconds
        # Replies come in batches, so a window needs several rounds of them for its count to mean anything.
        needed = _ROUNDS_IN_A_WINDOW * max(concurrency, 1) / rate if rate else 2 * seconds
        # A slow model gets only one round. Its interval is then wide, but the measurement ends in time.
        if rate and needed > 3 * most_seconds:
            needed = max(3 * most_seconds / 2, needed / _ROUNDS_IN_A_WINDOW)
        if rate and (spent >= most_seconds or (abs(rate - previous) <= _STEADY * rate and needed <= 1.5 * seconds)):
            return max(seconds, needed), window.busy
        seconds, previous = max(seconds, min(needed, 4 * seconds)), rate


def more_processes(settings: Bench, processes: int, concurrency: int, busy: float) -> int | None:
    """Twice as many, if the client is the limit and may have them."""
    most = min(len(os.sched_getaffinity(0)) // 2, concurrency or 64)
    return 2 * processes if busy > CLIENT_BOUND and not settings.processes and 2 * processes <= most else None


def measure(workload: Workload, concurrency: int, rate: float = 0, *, processes: int = 1) -> Measurement:
    """`processes` is the number of client processes to start with."""
    settings, processes = workload.settings, workload.settings.processes or processes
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
                del windows[-1].replies[max(1, 256 >> len(windows) // 2) if len(windows) > 4 else 32 :]
            last = generator.advance(None)
        return _summary(workload, windows, last, telemetry, concurrency, rate, generator.processes)


def _rate(window: Window, concurrency: int) -> float:
    """Requests a second. Replies come in batches, so their count is coarse; in a closed loop, Little's law is not."""
    if concurrency and not window.errors and len(window.latencies) >= concurrency:
        return concurrency * len(window.latencies) / sum(window.latencies)
    return len(window.latencies) / window.seconds


def _is_tight(windows: Sequence[Window], margin: float, concurrency: int) -> bool:
    """In an open loop the rate is given, so it is the latency that has to settle."""
    if concurrency:
        values = [_rate(window, concurrency) for window in windows]
    else:
        values = [float(np.median(window.latencies)) for window in windows if window.latencies]
    low, high = interval(values)
    return len(values) > 2 and high - low <= margin * (high + low)


def _is_enough(windows: Sequence[Window], settings: Bench, concurrency: int) -> bool:
    seconds = sum(window.seconds for window in windows)
    if len(windows) >= 3 and concurrency and settings.min_throughput and seconds < seconds_to_decide(settings):
        ends = _throughput(windows, settings, concurrency)[1]
        if at_least(ends, settings.min_throughput) == "inconclusive":
            return False
    if len(windows) >= 3 and seconds >= settings.max_seconds:
        return True
    least = _LEAST_SECONDS_FOR_A_GATE if settings.min_throughput or settings.max_p99_ms else _LEAST_SECONDS
    return len(windows) >= _LEAST_WINDOWS and seconds >= least and _is_tight(windows, settings.margin, concurrency)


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
    loaded, settings, every = workload.loaded, workload.settings, [*windows, last]
    # In a closed loop, the last requests ran on a server whose load was already falling.
    latencies = 1000 * np.concatenate([window.latencies for window in (every if rate else windows)])
    errors, seconds = sum(window.errors for window in every), sum(window.seconds for window in windows)
    if not len(latencies):
        loaded.send([workload.feeds[0]])  # Raises Triton's error.
        raise Failed(
            "requests-failed", loaded.subject.name, "Under load, every request failed.", "Check the server's log."
        )
    checked, wrong = workload.check([reply for window in every for reply in window.replies])
    count = sum(len(window.latencies) for window in windows)
    throughput, ends = _throughput(windows, settings, concurrency)
    (server_ms, achieved), gpu = telemetry.server(), telemetry.gpu()
    is_tight = _is_tight(windows, settings.margin, concurrency)
    return Measurement(
        **dict(loaded.evidence),
        status="failed" if errors or wrong else "passed" if is_tight else "inconclusive",
        protocol=workload.address.protocol,
        shared_memory=settings.shared_memory,
        concurrency=concurrency or max(1, round(count / seconds * float(latencies.mean()) / 1000)),
        rate=rate or None,
        arrival=settings.arrival if rate else None,
        batch_size=settings.batch_size,
        sequence_length=workload.sequences.length if workload.sequences else None,
        shapes=shapes_of(workload.feeds[0]),
        throughput=throughput,
        throughput_interval=ends,
        latency_ms=Latency(
            mean=latencies.mean(),
            max=latencies.max(),
            **{f"p{rank}": np.percentile(latencies, rank) for rank in (50, 90, 95, 99)},
        ),
        server_ms=server_ms,
        achieved_batch_size=achieved,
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


def _at(measured: Measurement) -> str:
    at = f"At {measured.rate:g} requests/s" if measured.rate else f"At concurrency {measured.concurrency}"
    return at + f" with {measured.batch_size} rows in each request" * (measured.batch_size > 1)


def failures(measured: Measurement) -> Iterator[Finding]:
    name, at = measured.model, _at(measured)
    if measured.errors:
        message = f"{at}, {measured.errors} requests failed; they are not in the timings."
        yield Finding("requests-failed", "error", name, message, "Check the server's log and its queue limits.")
    if measured.wrong:
        message = f"{at}, replies differ from those to the same requests without load: {measured.wrong}."
        yield Finding("wrong-under-load", "error", name, message, "Set max_batch_size to 0, or correct the model.")


def _findings(measured: Measurement) -> Iterator[Finding]:
    name, at, (low, high) = measured.model, _at(measured), measured.throughput_interval
    yield from failures(measured)
    if is_overloaded(measured):
        served = measured.throughput / measured.batch_size
        message = f"{at}, the server keeps up with only {served:.0f}, so latency grows without end."
        yield Finding("server-overloaded", "warning", name, message, "Lower the rate.")
    elif measured.status == "inconclusive":
        message = f"{at}, the figures did not settle: {low:.4g} to {high:.4g} samples/s."
        yield Finding("speed-inconclusive", "warning", name, message, "Raise --seconds, or use a quieter machine.")
    if measured.client_busy > CLIENT_BOUND:
        message = f"{at}, the client is the bottleneck, so the server can do more than was measured."
        remedy = "Use --shared-memory system, or a client with more cores."
        yield Finding("client-bound", "warning", name, message, remedy)
