"""What limits a model: the rates from the one that it serves up to that of its engine alone.

Each rung takes one limit away, by a measurement where one can be made.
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

_WORTH_NAMING = 1.25
"""If no rung gains this much, the limit is the engine, or the slowest step of an ensemble."""
_PLAINLY_A_LIMIT = 1.5
"""Of the rungs that gain this much, the lowest is the limit, since the others matter only once it is gone."""
_WORTH_A_RUNG = 1.1
_UNFILLED = 0.75
_BEYOND_DRIFT, _TURNS = 2, 3
"""A smaller gain may only show that the machine was busier at one time, so it is measured again in turns."""


class BottleneckSearch:
    def __init__(self, search: LoadSearch, readings: Sequence[Reading] = ()) -> None:
        """With `readings`, the rungs follow from those instead of the search's own."""
        self._search, self._loaded, self._given = search, search.loaded, readings
        self._shared: dict[int, Reading | None] = {}

    def of(self, measured: Measurement) -> list[Bottleneck]:
        """Empty if the server keeps no statistics."""
        search, served = self._search, Reading.of(measured)
        ladder = self._ladder(served)
        has_time = search.is_affordable(measured.batch_size, measured.concurrency, search.settings.max_seconds / 4)
        if not (ladder and has_time and _is_narrow(measured.throughput, ladder)):
            return ladder
        turns = sorted(filter(None, (self._turn(served) for _ in range(_TURNS))), key=lambda turn: turn[-1].throughput)
        return turns[len(turns) // 2] if turns else ladder

    @property
    def _readings(self) -> Sequence[Reading]:
        return self._given or self._search.readings

    def _ladder(self, served: Reading) -> list[Bottleneck]:
        rungs = list(self._transport(served))
        top = self._steps(served) if self._loaded.wire.config.HasField("ensemble_scheduling") else self._engine(served)
        return _rising(served.probe.throughput, [*rungs, *top]) if top else []

    def _turn(self, served: Reading) -> list[Bottleneck]:
        """From readings taken one right after another. Their gains are applied to the rate that was served."""
        now, full = self._again(served), self._loaded.request_inputs.usual_rows
        batched = self._fastest_plain(full) if served.probe.batch_size < full else None
        turn = BottleneckSearch(self._search, [now, self._again(batched)] if batched else [now])
        turn._shared = {rows: shared and self._again(shared, "system") for rows, shared in self._shared.items()}
        if any(reading and reading.probe.errors for reading in [*turn._readings, *turn._shared.values()]):
            return []
        scale = served.probe.throughput / now.probe.throughput
        return [rung.updated(throughput=scale * rung.throughput) for rung in turn._ladder(now)]

    def _again(self, reading: Reading, shared_memory: SharedMemory | None = None) -> Reading:
        workload = self._search.workload(reading.probe.batch_size, shared_memory)
        return take_reading(workload, reading.probe.concurrency, self._search.probe_seconds, reading.processes)

    def _transport(self, served: Reading) -> Iterator[Bottleneck]:
        """The same requests through shared memory, and then full batches."""
        rows, full = served.probe.batch_size, self._loaded.request_inputs.usual_rows
        if shared := self._through_shared_memory(rows):
            yield Bottleneck(limit="bytes", throughput=shared.probe.throughput, is_measured=True)
        if rows < full and (batched := self._fastest(full)):
            yield Bottleneck(limit=self._cause(shared or served), throughput=batched.probe.throughput, is_measured=True)

    def _engine(self, served: Reading) -> list[Bottleneck]:
        """From the batches that Triton computed fastest: with its copies, and without."""
        readings = [served, *self._readings, *filter(None, self._shared.values())]
        timed = [(r.achieved_batch_size, r.server_ms) for r in readings if r.achieved_batch_size and r.server_ms]
        if not (timed := [(rows, ms) for rows, ms in timed if ms.compute]):
            return []
        with_copies = max(1000 * rows / (ms.copy_in + ms.compute + ms.copy_out) for rows, ms in timed)
        alone = max(1000 * rows / ms.compute for rows, ms in timed)
        return [
            Bottleneck(limit=self._last_cause(served), throughput=with_copies, is_measured=False),
            Bottleneck(limit="copies", throughput=alone, is_measured=False),
            Bottleneck(limit="engine", throughput=alone, is_measured=False),
        ]

    def _steps(self, served: Reading) -> list[Bottleneck]:
        """Each step that is out of the way leads to the rate of the next slowest."""
        if not (rates := self._step_rates):
            return []
        following = [*(rate for rate, _ in rates[1:]), rates[-1][0]]
        rungs = [Bottleneck(limit=self._last_cause(served), throughput=rates[0][0], is_measured=False)]
        for (_, step), rate in zip(rates, following, strict=True):
            rungs.append(Bottleneck(limit="step", step=step.name, throughput=rate, is_measured=False))
            if not step.is_code:  # The models after it are faster than an engine, so they limit nothing.
                return [*rungs[:-1], rungs[-1].updated(throughput=rungs[-2].throughput)]
        return rungs

    @cached_property
    def _step_rates(self) -> list[tuple[float, Step]]:
        """The samples a second that each step could take alone, the slowest first."""
        search, best = self._search, self._search.best()
        assert best
        workload = search.workload(best.batch_size)
        whole, *steps = steps_of(self._loaded)
        before = [step.totals() for step in (whole, *steps)]
        take_reading(workload, best.concurrency, search.probe_seconds)
        samples = whole.totals().rows - before[0].rows
        busy = [step.totals().busy_seconds - old.busy_seconds for step, old in zip(steps, before[1:], strict=True)]
        rates = [(step.instances * samples / time, step) for step, time in zip(steps, busy, strict=True) if time > 0]
        return sorted(rates, key=lambda pair: pair[0]) if samples else []

    def _last_cause(self, served: Reading) -> Limit:
        """Of the gap that remains after shared memory and full batches."""
        rows = served.probe.batch_size
        return self._cause(self._fastest(self._loaded.request_inputs.usual_rows) or self._shared.get(rows) or served)

    def _cause(self, reading: Reading) -> Limit:
        """Why this load is served more slowly than the model computes."""
        rows, ms, config = reading.probe.batch_size, reading.server_ms, self._loaded.wire.config
        is_unfilled = (reading.achieved_batch_size or 0) < _UNFILLED * config.max_batch_size
        # A batcher that never waits, under a load that could fill it, is only as slow as the requests reach it.
        never_waits = config.HasField("dynamic_batching") and not config.dynamic_batching.max_queue_delay_microseconds
        is_starved = never_waits and rows * reading.probe.concurrency >= 2 * config.max_batch_size
        if (
            ms
            and is_unfilled
            and not is_starved
            and ms.queue + ms.copy_in + ms.compute + ms.copy_out >= reading.mean_ms / 2
        ):
            return "queue"
        if self._is_large(rows) and not self._shared.get(rows):
            return "bytes"
        return "client" if reading.client_busy > CLIENT_BOUND else "overhead"

    def _fastest(self, rows: int) -> Reading | None:
        """Whatever its latency, since a rung shows what the model could do."""
        plain = self._fastest_plain(rows)
        shared = self._through_shared_memory(rows) if plain else None
        return max(filter(None, [plain, shared]), key=lambda reading: reading.probe.throughput, default=None)

    def _fastest_plain(self, rows: int) -> Reading | None:
        """Of the loads with the transport that was asked for."""
        own = [r for r in self._readings if r.probe.batch_size == rows and not r.probe.errors]
        return max(own, key=lambda reading: reading.probe.throughput, default=None)

    def _is_large(self, rows: int) -> bool:
        workload = self._search.workload(rows)
        return workload.region is None and workload.is_large

    def _through_shared_memory(self, rows: int) -> Reading | None:
        """Only on a server that tritongen started on this host, and only if the host has the room."""
        search, best = self._search, self._search.best(rows)
        if rows in self._shared or not best or not self._is_large(rows):
            return self._shared.get(rows)
        self._shared[rows], plain = None, search.workload(rows)
        concurrency = best.concurrency if search.settings.max_p99_ms else search.full_concurrency(rows)
        is_near = self._loaded.endpoint.info.kind in ("embedded", "binary")
        has_room = is_near and shutil.disk_usage("/dev/shm").free > 4 * plain.bytes_each * len(plain.feeds)
        if has_room and search.is_affordable(rows, concurrency, search.settings.max_seconds / 3):
            with suppress(BadInput, Unavailable):  # String outputs, or a server that takes no shared memory.
                reading = take_reading(search.workload(rows, "system"), concurrency, search.probe_seconds)
                self._shared[rows] = None if reading.probe.errors else reading
        return self._shared[rows]


def _rising(served: float, rungs: Sequence[Bottleneck]) -> list[Bottleneck]:
    """Leaves out the rungs that gain nothing, and joins neighbours that take the same limit away."""
    kept: list[Bottleneck] = []
    for rung in rungs[:-1]:
        if rung.throughput >= _WORTH_A_RUNG * (kept[-1].throughput if kept else served):
            if kept and (kept[-1].limit, kept[-1].step) == (rung.limit, rung.step):
                kept.pop()
            kept.append(rung)
    # Instances that do not share a device can together serve more than one of them computes.
    top = max(served, *(rung.throughput for rung in rungs))
    return [*kept, rungs[-1].updated(throughput=top)]


def gains(served: float, ladder: Sequence[Bottleneck]) -> list[float]:
    below = [served, *(rung.throughput for rung in ladder)]
    return [rung.throughput / max(rate, 1e-9) for rung, rate in zip(ladder, below, strict=False)]


def _is_narrow(served: float, ladder: Sequence[Bottleneck]) -> bool:
    """Does it name a limit other than the computing, by a gain that drift could explain?"""
    limit = limiting(served, ladder)
    return limit.limit not in ("step", "engine") and gains(served, ladder)[ladder.index(limit)] < _BEYOND_DRIFT


def limiting(served: float, ladder: Sequence[Bottleneck]) -> Bottleneck:
    steps = list(zip(gains(served, ladder), ladder, strict=True))
    gain, rung = max(steps, key=lambda step: min(step[0], _PLAINLY_A_LIMIT))
    return rung if gain >= _WORTH_NAMING else next(rung for rung in ladder if rung.limit in ("step", "engine"))
