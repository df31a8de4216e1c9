"""Raises the concurrency and the rows in a request until a model serves no more."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack

from tritongen.benchmarking.bench import measure
from tritongen.benchmarking.probes import GAIN, ROUNDS, Reading, is_within, next_concurrency, ranked, take_reading
from tritongen.benchmarking.workload import Workload, prepare
from tritongen.inference.loaded import LoadedModel
from tritongen.records.capacity import Probe
from tritongen.records.checks import SharedMemory
from tritongen.records.results import Measurement
from tritongen.repository.sequence_batching import instance_count

_MOST_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT = 1024, 512 << 20
_MOST_CONFIRMATIONS = 3
_STILL_FILLING = 1.2
"""Triton's batches count as still filling if the last step made them this many times as large."""


class LoadSearch:
    """All its times are shares of `max_seconds`, so that one setting makes it quicker or more exact."""

    def __init__(self, loaded: LoadedModel, known: Sequence[Measurement], stack: ExitStack) -> None:
        """`known` are the measurements that were taken already. `stack` keeps the workloads open."""
        self.loaded, self.settings, self._stack = loaded, loaded.subject.settings.bench, stack
        self._measured = {(taken.batch_size, taken.concurrency): taken for taken in known if not taken.rate}
        self.readings = [Reading.of(taken) for taken in self._measured.values()]
        # Without a latency budget, a try only ranks the loads by their mean. A p99 takes more requests.
        self.probe_seconds = min(self.settings.max_seconds / (30 if self.settings.max_p99_ms else 60), 1)
        self.cut_short: set[int] = set()
        """The rows in a request for which the search ran out of time."""
        self._workloads: dict[tuple[int, str], Workload] = {}
        self._deadline = 0.0

    def explore(self) -> None:
        """Single rows, the rows of `--batch-size`, a full batch, and then smaller batches while those are better."""
        full = self.loaded.request_inputs.usual_rows
        for rows in sorted({1, self.settings.batch_size}):
            self._deadline = time.monotonic() + self.settings.max_seconds
            self._climb(rows, 1)
        self._deadline = time.monotonic() + self.settings.max_seconds
        self._climb(full, 1)
        rows = full
        while (smaller := rows // (4 if self.best(rows) else 2)) > 1 and rows not in self.cut_short:
            before, rows = self.best(rows), smaller
            first = math.ceil(before.concurrency * before.batch_size / rows) if before else 1
            self._climb(rows, first, to_beat=before)
            if before and self.best() not in self.probes(rows):
                break

    def probes(self, rows: int | None = None) -> list[Probe]:
        return [reading.probe for reading in self.readings if rows in (None, reading.probe.batch_size)]

    def best(self, rows: int | None = None) -> Probe | None:
        return next(iter(ranked(self.probes(rows), self.settings.max_p99_ms)), None)

    def confirmed(self, rows: int | None = None) -> Measurement | None:
        """The best load is measured anew, since the best of many short probes is too high. Wrong replies end it."""
        budget = self.settings.max_p99_ms
        for probe in ranked(self.probes(rows), budget)[:_MOST_CONFIRMATIONS]:
            if (measured := self.measurement(probe)).wrong:
                return measured
            if is_within(Reading.of(measured).probe, budget):
                break
        own = [taken for taken in self._measured.values() if rows in (None, taken.batch_size) and not taken.wrong]
        within = [taken for taken in own if is_within(Reading.of(taken).probe, budget)]
        return max(within, key=lambda taken: taken.throughput, default=None)

    def measurement(self, probe: Probe) -> Measurement:
        load = (probe.batch_size, probe.concurrency)
        if load not in self._measured:
            processes = next(reading.processes for reading in self.readings if reading.probe == probe)
            self._measured[load] = measure(self.workload(probe.batch_size), probe.concurrency, processes=processes)
        return self._measured[load]

    def workload(self, rows: int, shared_memory: SharedMemory | None = None) -> Workload:
        key = (rows, shared_memory or self.settings.shared_memory)
        if key not in self._workloads:
            seconds = self.settings.max_seconds / 3
            settings = self.settings.updated(batch_size=rows, shared_memory=key[1], max_seconds=seconds)
            self._workloads[key] = self._stack.enter_context(prepare(self.loaded, settings, seconds / 4))
        return self._workloads[key]

    def full_concurrency(self, rows: int) -> int:
        config = self.loaded.wire.config
        return math.ceil(2 * instance_count(config) * max(config.max_batch_size, 1) / rows)

    def is_affordable(self, rows: int, concurrency: int, seconds: float) -> bool:
        rate = max((probe.throughput for probe in self.probes()), default=math.inf)
        return ROUNDS * rows * concurrency < seconds * rate

    def _climb(self, rows: int, first: int, to_beat: Probe | None = None) -> None:
        """With `to_beat`, it ends at a load within the budget that serves no more than that one."""
        concurrency = self._next(rows) if self.probes(rows) else first
        while concurrency:
            if self.readings and not self.is_affordable(rows, concurrency, self._deadline - time.monotonic()):
                self.cut_short.add(rows)
                return
            processes = max((r.processes for r in self.readings if r.probe.batch_size == rows), default=1)
            processes = self.settings.processes or processes
            self.readings.append(take_reading(self.workload(rows), concurrency, self.probe_seconds, processes))
            last = self.readings[-1].probe
            is_no_better = to_beat and last.throughput < GAIN * to_beat.throughput
            concurrency = None if is_no_better and is_within(last, self.settings.max_p99_ms) else self._next(rows)

    def _next(self, rows: int) -> int | None:
        fitting = _MOST_BYTES_IN_FLIGHT // max(map(len, self.workload(rows).requests))
        most = min(self.loaded.open_sequences or _MOST_IN_FLIGHT, _MOST_IN_FLIGHT, fitting)
        full = self.full_concurrency(rows)
        own = sorted((r for r in self.readings if r.probe.batch_size == rows), key=lambda r: r.probe.concurrency)
        sizes = [reading.achieved_batch_size or 0 for reading in own[-2:]]
        if sizes[-1] > _STILL_FILLING * sizes[0]:  # Then a step that gained nothing is more likely a slow moment.
            full = max(full, 2 * own[-1].probe.concurrency)
        return next_concurrency(self.probes(rows), self.settings.max_p99_ms, full, most)
