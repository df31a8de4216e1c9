"""Counts the replicas that a request rate needs, and confirms the count by sending one replica its share."""

import math

from tritongen import progress
from tritongen.benchmarking.bench import is_overloaded, measure
from tritongen.benchmarking.workload import Workload
from tritongen.records.results import Measurement, Replicas

HEADROOM = 0.8
"""Requests arrive at random, so at its full capacity a replica's queue would grow without end."""
_MOST_TRIES, _BACK_OFF = 4, 1.4
_LEAST_RATE = 20
"""A lower rate gives too few requests to judge, so this one is tried in its place, if the replica can take it."""
_USUAL_BACKLOG = 16


def count_replicas(workload: Workload, target_rate: float, capacity: Measurement) -> Replicas:
    """Return the replicas for `target_rate`. `capacity` must be measured at the workload's batch size."""
    usable_rate = HEADROOM * capacity.throughput / capacity.batch_size
    count = math.ceil(target_rate / usable_rate)
    for attempt in range(_MOST_TRIES):
        rate = max(target_rate / count, min(_LEAST_RATE, usable_rate / 2) / _BACK_OFF**attempt)
        with progress.step(f"Sending {capacity.model} {rate:.4g} requests/s, as one of {count:,} replicas"):
            measured = measure(workload, 0, rate, processes=capacity.client_processes)
        is_confirmed = _keeps_up(measured, capacity, workload.settings.max_p99_ms)
        if is_confirmed or measured.wrong or attempt + 1 == _MOST_TRIES:
            break
        if rate <= target_rate / count:
            count = math.ceil(count * _BACK_OFF)
    return Replicas(target_rate=target_rate, count=count, is_confirmed=is_confirmed, open_loop=measured)


def _keeps_up(measured: Measurement, capacity: Measurement, max_p99_ms: float | None) -> bool:
    has_backlog = measured.concurrency > max(2 * capacity.concurrency, _USUAL_BACKLOG)
    is_late = max_p99_ms is not None and measured.latency_ms.p99 > max_p99_ms
    return not (measured.status == "failed" or is_overloaded(measured) or has_backlog or is_late)
