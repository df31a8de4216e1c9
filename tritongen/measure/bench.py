"""Throughput and latency, with a fixed number of requests in flight."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tritongen import progress
from tritongen.data.arrays import shapes_of
from tritongen.errors import Failed
from tritongen.findings import Finding
from tritongen.measure.live import Live
from tritongen.records.results import Latency, Measurement
from tritongen.server.client import Client, RequestFailed

DEFAULT_CONCURRENCY = (1, 8)
_WARM_UP_S, _MEASURE_S = 0.3, 1.5


def bench_model(live: Live) -> tuple[list[Measurement], list[Finding]]:
    measurements, findings = [], []
    for concurrency in live.subject.settings.concurrency or DEFAULT_CONCURRENCY:
        with progress.step(f"Measuring {live.subject.name} at concurrency {concurrency}"):
            measurements.append(_measure(live, concurrency))
        if errors := measurements[-1].errors:
            message = f"{errors} requests failed at concurrency {concurrency}."
            findings.append(Finding("requests-failed", "error", live.subject.name, message, "Validate it."))
    return measurements, findings


def _measure(live: Live, concurrency: int) -> Measurement:
    feeds = [live.wire.request(live.traffic.make(1, seed)) for seed in range(8)]
    start = time.monotonic() + _WARM_UP_S

    def loop(offset: int) -> list[float | None]:
        times: list[float | None] = []
        with Client(live.endpoint) as client:
            while (sent := time.monotonic()) < start + _MEASURE_S or not times:
                try:
                    client.infer(live.subject.name, live.subject.version, feeds[(offset + len(times)) % 8])
                    times += [time.monotonic() - sent] * (time.monotonic() >= start)
                except RequestFailed:
                    times.append(None)
        return times

    with ThreadPoolExecutor(concurrency) as pool:
        outcomes = [each for times in pool.map(loop, range(concurrency)) for each in times]
    seconds, good = time.monotonic() - start, 1000 * np.array([each for each in outcomes if each is not None])
    if not len(good):
        raise Failed("requests-failed", live.subject.name, "Every request failed.", "Validate it.")
    percentiles = {f"p{rank}": float(np.percentile(good, rank)) for rank in (50, 90, 95, 99)}
    return Measurement(
        **dict(live.evidence),
        protocol=live.client.protocol,
        concurrency=concurrency,
        batch_size=1,
        shapes=shapes_of(feeds[0]),
        throughput=len(good) / seconds,
        latency_ms=Latency(mean=good.mean(), max=good.max(), **percentiles),
        requests=len(good),
        errors=len(outcomes) - len(good),
        seconds=seconds,
    )
