"""Probes, which are short measurements of a load, and the choice of the next load to probe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritongen.benchmarking.bench import generating, more_processes
from tritongen.benchmarking.load.driver import Window
from tritongen.benchmarking.load.generator import Generator
from tritongen.benchmarking.telemetry import Telemetry
from tritongen.benchmarking.workload import Workload
from tritongen.records.capacity import Probe
from tritongen.records.results import Measurement, ServerTime

GAIN = 1.05
"""A load is better than another only if it serves this many times as much."""
ROUNDS = 4
"""How often a probe waits for all its requests: one round to warm up, two to measure, and one to end."""
_FINEST_STEP = 1.15


@dataclass(frozen=True)
class Reading:
    """A probe, with what the client and the server reported during it."""

    probe: Probe
    mean_ms: float
    server_ms: ServerTime | None
    achieved_batch_size: float | None
    client_busy: float
    processes: int

    @classmethod
    def of(cls, measured: Measurement) -> "Reading":
        probe = Probe(
            concurrency=measured.concurrency,
            batch_size=measured.batch_size,
            throughput=measured.throughput,
            p99_ms=measured.latency_ms.p99,
            errors=measured.errors,
        )
        server_figures = (measured.server_ms, measured.achieved_batch_size)
        return cls(probe, measured.latency_ms.mean, *server_figures, measured.client_busy, measured.client_processes)


def take_reading(workload: Workload, concurrency: int, seconds: float, processes: int = 1) -> Reading:
    """Probe one load for about `seconds`, with more client processes if the client is the bottleneck."""
    while True:
        telemetry = Telemetry(workload.loaded)
        with generating(workload, concurrency, 0, processes) as generator:
            warm_up = _run(generator, concurrency, seconds / 3)
            window = _run(generator, 2 * concurrency, seconds)
            errors = warm_up.errors + window.errors + generator.advance(None).errors
        if not (more := more_processes(workload.settings, processes, concurrency, window.busy)):
            break
        processes = more
    latencies = 1000 * np.array(window.latencies or [np.inf])
    batch_size = workload.settings.batch_size
    # Replies come in batches, so their count in a short window is coarse. Little's law has no such steps.
    throughput = 1000 * concurrency * batch_size / float(latencies.mean())
    p99 = float(np.percentile(latencies, 99, method="higher"))
    probe = Probe(concurrency=concurrency, batch_size=batch_size, throughput=throughput, p99_ms=p99, errors=errors)
    return Reading(probe, float(latencies.mean()), *telemetry.server(), window.busy, processes)


def _run(generator: Generator, replies: int, seconds: float) -> Window:
    """Run the load for at least `seconds`, and until `replies` requests are answered."""
    window = generator.advance(seconds)
    while len(window.latencies) + window.errors < replies:
        more = generator.advance(seconds / 4)
        window.latencies += more.latencies
        window.errors += more.errors
    return window


def is_within(probe: Probe, max_p99_ms: float | None) -> bool:
    return not probe.errors and (max_p99_ms is None or probe.p99_ms <= max_p99_ms)


def next_concurrency(tried: Sequence[Probe], max_p99_ms: float | None, full: int, most: int) -> int | None:
    """Return the next concurrency for one batch size. None once throughput levels off or the p99 limit is reached.

    `full` is the concurrency that gives every instance a full batch, and another one waiting.
    """
    within = sorted((probe for probe in tried if is_within(probe, max_p99_ms)), key=lambda probe: probe.concurrency)
    if not within:
        return min(probe.concurrency for probe in tried) // 2 or None
    highest = within[-1].concurrency
    # A batcher can gain nothing from one doubling and much from the next, so below `full` two steps must be flat.
    flat_steps = 0
    for index in reversed(range(1, len(within))):
        if within[index].throughput >= GAIN * _best_throughput(within[:index]):
            break
        flat_steps += 1
    if flat_steps >= (1 if highest >= full else 2):
        return None
    if too_high := min((probe.concurrency for probe in tried if probe.concurrency > highest), default=0):
        return (highest + too_high) // 2 if too_high > max(highest + 1, _FINEST_STEP * highest) else None
    return min(2 * highest, most) if highest < most else None


def ranked(probes: Sequence[Probe], max_p99_ms: float | None) -> list[Probe]:
    """Sort the probes within the p99 limit, the best first. Among about equal throughputs, the lightest load wins."""
    within = [probe for probe in probes if is_within(probe, max_p99_ms)]
    level = _best_throughput(within) / GAIN**0.5
    return sorted(within, key=lambda probe: (-min(probe.throughput, level), probe.concurrency * probe.batch_size))


def _best_throughput(probes: Sequence[Probe]) -> float:
    return max((probe.throughput for probe in probes), default=0)
