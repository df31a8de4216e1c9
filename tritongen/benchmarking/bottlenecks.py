"""Finds what limits a model's throughput.

The result is a list of stages, from the served throughput up to that of the engine alone. Each stage removes one more
bottleneck. Its throughput is measured where that is possible, and otherwise estimated from Triton's statistics.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from tritongen.benchmarking.bench import CLIENT_BOUND
from tritongen.benchmarking.probes import Reading, take_reading
from tritongen.benchmarking.search import LoadSearch
from tritongen.benchmarking.telemetry import Step, steps_of
from tritongen.errors import BadInput, Unavailable
from tritongen.records.capacity import Bottleneck, Limit
from tritongen.records.checks import SharedMemory
from tritongen.records.results import Measurement

_LEAST_GAIN_TO_NAME = 1.25
"""If no stage gains this much, the bottleneck is the engine, or the slowest step of an ensemble."""
_CLEAR_GAIN = 1.5
"""The bottleneck is the first stage that gains this much, since the later ones matter only once it is gone."""
_LEAST_GAIN_TO_LIST = 1.1
_FULL_BATCH_SHARE = 0.75
_TURNS = 3
_BEYOND_DRIFT = 2
"""A smaller gain may only show that the machine was busier at one time, so it is measured again in turns."""


class BottleneckSearch:
    def __init__(self, search: LoadSearch, readings: Sequence[Reading] = ()) -> None:
        """The stages are computed from `readings`, or without those, from the readings of the search."""
        self._search, self._loaded = search, search.loaded
        self._turn_readings = readings
        self._shm_readings: dict[int, Reading | None] = {}
        """The reading through shared memory for each batch size that was tried."""

    def of(self, measured: Measurement) -> list[Bottleneck]:
        """Return the stages above a measured load. There are none if the server keeps no statistics."""
        search, served = self._search, Reading.of(measured)
        stages = self._stages(served)
        has_time = search.is_affordable(measured.batch_size, measured.concurrency, search.settings.max_seconds / 4)
        if not (stages and has_time and _may_be_drift(measured.throughput, stages)):
            return stages
        turns = [turn for _ in range(_TURNS) if (turn := self._stages_in_one_turn(served))]
        turns.sort(key=lambda turn: turn[-1].throughput)
        return turns[len(turns) // 2] if turns else stages

    @property
    def _readings(self) -> Sequence[Reading]:
        return self._turn_readings or self._search.readings

    def _stages(self, served: Reading) -> list[Bottleneck]:
        transport = list(self._transport_stages(served))
        is_ensemble = self._loaded.wire.config.HasField("ensemble_scheduling")
        compute = self._ensemble_stages(served) if is_ensemble else self._engine_stages(served)
        return _without_flat_stages(served.probe.throughput, [*transport, *compute]) if compute else []

    def _stages_in_one_turn(self, served: Reading) -> list[Bottleneck]:
        """Take the readings again, one right after another, and apply their gains to the served throughput."""
        now = self._measure_again(served)
        full_batch = self._loaded.request_inputs.usual_rows
        batched = self._fastest_as_configured(full_batch) if served.probe.batch_size < full_batch else None
        turn = BottleneckSearch(self._search, [now, self._measure_again(batched)] if batched else [now])
        turn._shm_readings = {
            rows: shared and self._measure_again(shared, "system") for rows, shared in self._shm_readings.items()
        }
        if any(reading and reading.probe.errors for reading in [*turn._readings, *turn._shm_readings.values()]):
            return []
        scale = served.probe.throughput / now.probe.throughput
        return [stage.updated(throughput=scale * stage.throughput) for stage in turn._stages(now)]

    def _measure_again(self, reading: Reading, shared_memory: SharedMemory | None = None) -> Reading:
        workload = self._search.workload(reading.probe.batch_size, shared_memory)
        return take_reading(workload, reading.probe.concurrency, self._search.probe_seconds, reading.processes)

    def _transport_stages(self, served: Reading) -> Iterator[Bottleneck]:
        """Yield the throughput of the same requests through shared memory, and then that of full batches."""
        rows, full_batch = served.probe.batch_size, self._loaded.request_inputs.usual_rows
        if shared := self._through_shared_memory(rows):
            yield Bottleneck(limit="bytes", throughput=shared.probe.throughput, is_measured=True)
        if rows < full_batch and (batched := self._fastest(full_batch)):
            yield Bottleneck(limit=self._cause(shared or served), throughput=batched.probe.throughput, is_measured=True)

    def _engine_stages(self, served: Reading) -> list[Bottleneck]:
        """Estimate the engine's throughput with and without the backend's copies, from its fastest batches."""
        readings = [served, *self._readings, *filter(None, self._shm_readings.values())]
        timed = [
            (reading.achieved_batch_size, reading.server_ms)
            for reading in readings
            if reading.achieved_batch_size and reading.server_ms and reading.server_ms.compute
        ]
        if not timed:
            return []
        with_copies = max(1000 * rows / (ms.copy_in + ms.compute + ms.copy_out) for rows, ms in timed)
        alone = max(1000 * rows / ms.compute for rows, ms in timed)
        return [
            Bottleneck(limit=self._last_cause(served), throughput=with_copies, is_measured=False),
            Bottleneck(limit="copies", throughput=alone, is_measured=False),
            Bottleneck(limit="engine", throughput=alone, is_measured=False),
        ]

    def _ensemble_stages(self, served: Reading) -> list[Bottleneck]:
        """Return a stage for each slow step. Removing a step raises the throughput to that of the next slowest."""
        if not (rates := self._step_rates):
            return []
        next_rates = [*(rate for rate, _ in rates[1:]), rates[-1][0]]
        stages = [Bottleneck(limit=self._last_cause(served), throughput=rates[0][0], is_measured=False)]
        for (_, step), rate in zip(rates, next_rates, strict=True):
            stages.append(Bottleneck(limit="step", step=step.name, throughput=rate, is_measured=False))
            if not step.is_code:  # The models after it are faster than an engine, so they limit nothing.
                return [*stages[:-1], stages[-1].updated(throughput=stages[-2].throughput)]
        return stages

    @cached_property
    def _step_rates(self) -> list[tuple[float, Step]]:
        """Return the samples a second that each step could take alone, the slowest first."""
        search, best = self._search, self._search.best()
        assert best
        workload = search.workload(best.batch_size)
        ensemble, *steps = steps_of(self._loaded)
        before = [step.totals() for step in (ensemble, *steps)]
        take_reading(workload, best.concurrency, search.probe_seconds)
        samples = ensemble.totals().rows - before[0].rows
        busy = [step.totals().busy_seconds - old.busy_seconds for step, old in zip(steps, before[1:], strict=True)]
        rates = [
            (step.instances * samples / seconds, step) for step, seconds in zip(steps, busy, strict=True) if seconds > 0
        ]
        return sorted(rates, key=lambda pair: pair[0]) if samples else []

    def _last_cause(self, served: Reading) -> Limit:
        """Name the bottleneck that remains with shared memory and full batches."""
        batched = self._fastest(self._loaded.request_inputs.usual_rows)
        return self._cause(batched or self._shm_readings.get(served.probe.batch_size) or served)

    def _cause(self, reading: Reading) -> Limit:
        """Name the reason why a load is served more slowly than the model computes."""
        rows, ms = reading.probe.batch_size, reading.server_ms
        config = self._loaded.wire.config
        is_unfilled = (reading.achieved_batch_size or 0) < _FULL_BATCH_SHARE * config.max_batch_size
        # A batcher that never waits, under a load that could fill it, is only as slow as the requests reach it.
        never_waits = config.HasField("dynamic_batching") and not config.dynamic_batching.max_queue_delay_microseconds
        is_starved = never_waits and rows * reading.probe.concurrency >= 2 * config.max_batch_size
        is_mostly_in_server = ms and ms.queue + ms.copy_in + ms.compute + ms.copy_out >= reading.mean_ms / 2
        if is_mostly_in_server and is_unfilled and not is_starved:
            return "queue"
        if self._is_large(rows) and not self._shm_readings.get(rows):
            return "bytes"
        return "client" if reading.client_busy > CLIENT_BOUND else "overhead"

    def _fastest(self, rows: int) -> Reading | None:
        """Return the fastest reading over any transport. Latency is ignored: a stage shows what the model could do."""
        plain = self._fastest_as_configured(rows)
        shared = self._through_shared_memory(rows) if plain else None
        return max(filter(None, [plain, shared]), key=lambda reading: reading.probe.throughput, default=None)

    def _fastest_as_configured(self, rows: int) -> Reading | None:
        """Return the fastest reading over the transport that the user asked for."""
        readings = [r for r in self._readings if r.probe.batch_size == rows and not r.probe.errors]
        return max(readings, key=lambda reading: reading.probe.throughput, default=None)

    def _is_large(self, rows: int) -> bool:
        workload = self._search.workload(rows)
        return workload.region is None and workload.is_large

    def _through_shared_memory(self, rows: int) -> Reading | None:
        """Measure through shared memory, if tritongen started the server on this host and the host has the room."""
        search, best = self._search, self._search.best(rows)
        if rows in self._shm_readings or not best or not self._is_large(rows):
            return self._shm_readings.get(rows)
        workload = search.workload(rows)
        self._shm_readings[rows] = None
        concurrency = best.concurrency if search.settings.max_p99_ms else search.full_concurrency(rows)
        is_on_this_host = self._loaded.endpoint.info.kind in ("embedded", "binary")
        needed_bytes = 4 * workload.bytes_per_request * len(workload.feeds)
        has_room = is_on_this_host and shutil.disk_usage("/dev/shm").free > needed_bytes
        if has_room and search.is_affordable(rows, concurrency, search.settings.max_seconds / 3):
            with suppress(BadInput, Unavailable):  # String outputs, or a server that takes no shared memory.
                reading = take_reading(search.workload(rows, "system"), concurrency, search.probe_seconds)
                self._shm_readings[rows] = None if reading.probe.errors else reading
        return self._shm_readings[rows]


def _without_flat_stages(served: float, stages: Sequence[Bottleneck]) -> list[Bottleneck]:
    """Leave out the stages that gain nothing, and join neighbours that remove the same bottleneck."""
    kept: list[Bottleneck] = []
    for stage in stages[:-1]:
        if stage.throughput >= _LEAST_GAIN_TO_LIST * (kept[-1].throughput if kept else served):
            if kept and (kept[-1].limit, kept[-1].step) == (stage.limit, stage.step):
                kept.pop()
            kept.append(stage)
    # Instances that do not share a device can together serve more than one of them computes.
    highest = max(served, *(stage.throughput for stage in stages))
    return [*kept, stages[-1].updated(throughput=highest)]


def gains(served: float, stages: Sequence[Bottleneck]) -> list[float]:
    """Return each stage's throughput as a multiple of the one before it."""
    previous = [served, *(stage.throughput for stage in stages)]
    return [stage.throughput / max(rate, 1e-9) for stage, rate in zip(stages, previous, strict=False)]


def _may_be_drift(served: float, stages: Sequence[Bottleneck]) -> bool:
    """Tell whether the bottleneck is outside the model, with a gain so small that a busy machine could explain it."""
    bottleneck = main_bottleneck(served, stages)
    gain = gains(served, stages)[stages.index(bottleneck)]
    return bottleneck.limit not in ("step", "engine") and gain < _BEYOND_DRIFT


def main_bottleneck(served: float, stages: Sequence[Bottleneck]) -> Bottleneck:
    """Return the first stage with a clear gain, or else the one that gains most. If none gains much, the model's."""
    gain, bottleneck = max(zip(gains(served, stages), stages, strict=True), key=lambda pair: min(pair[0], _CLEAR_GAIN))
    if gain >= _LEAST_GAIN_TO_NAME:
        return bottleneck
    return next(stage for stage in stages if stage.limit in ("step", "engine"))
