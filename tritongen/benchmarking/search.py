"""Raises the concurrency and the batch size of the requests until a model serves no more."""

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
    """The search for the best load. Its times are shares of `max_seconds`, so one setting trades speed for accuracy."""

    def __init__(self, loaded: LoadedModel, known: Sequence[Measurement], stack: ExitStack) -> None:
        """Start from the `known` measurements. `stack` keeps the workloads open."""
        self.loaded, self.settings, self._stack = loaded, loaded.subject.settings.bench, stack
        self._measured = {(load.batch_size, load.concurrency): load for load in known if not load.rate}
        self.readings = [Reading.of(load) for load in self._measured.values()]
        # Without a latency budget, a probe only ranks the loads by their mean. A p99 takes more requests.
        self.probe_seconds = min(self.settings.max_seconds / (30 if self.settings.max_p99_ms else 60), 1)
        self.cut_short: set[int] = set()
        """The batch sizes for which the search ran out of time."""
        self._workloads: dict[tuple[int, str], Workload] = {}
        self._deadline = 0.0

    def explore(self) -> None:
        """Probe batch size 1, that of `--batch-size`, a full batch, and then smaller batches while those are better."""
        full_batch = self.loaded.request_inputs.usual_rows
        for batch_size in sorted({1, self.settings.batch_size}):
            self._deadline = time.monotonic() + self.settings.max_seconds
            self._climb(batch_size, 1)
        self._deadline = time.monotonic() + self.settings.max_seconds
        self._climb(full_batch, 1)
        batch_size = full_batch
        while (smaller := batch_size // (4 if self.best(batch_size) else 2)) > 1 and batch_size not in self.cut_short:
            previous = self.best(batch_size)
            batch_size = smaller
            concurrency = math.ceil(previous.concurrency * previous.batch_size / batch_size) if previous else 1
            self._climb(batch_size, concurrency, to_beat=previous)
            if previous and self.best() not in self.probes(batch_size):
                break

    def probes(self, batch_size: int | None = None) -> list[Probe]:
        return [reading.probe for reading in self.readings if batch_size in (None, reading.probe.batch_size)]

    def best(self, batch_size: int | None = None) -> Probe | None:
        return next(iter(ranked(self.probes(batch_size), self.settings.max_p99_ms)), None)

    def confirmed(self, batch_size: int | None = None) -> Measurement | None:
        """Measure the best load in full, since the best of many short probes is too high. Wrong replies end this."""
        max_p99_ms = self.settings.max_p99_ms
        for probe in ranked(self.probes(batch_size), max_p99_ms)[:_MOST_CONFIRMATIONS]:
            if (measured := self.measurement(probe)).wrong:
                return measured
            if is_within(Reading.of(measured).probe, max_p99_ms):
                break
        correct = [load for load in self._measured.values() if batch_size in (None, load.batch_size) and not load.wrong]
        within = [load for load in correct if is_within(Reading.of(load).probe, max_p99_ms)]
        return max(within, key=lambda load: load.throughput, default=None)

    def measurement(self, probe: Probe) -> Measurement:
        load = (probe.batch_size, probe.concurrency)
        if load not in self._measured:
            processes = next(reading.processes for reading in self.readings if reading.probe == probe)
            self._measured[load] = measure(self.workload(probe.batch_size), probe.concurrency, processes=processes)
        return self._measured[load]

    def workload(self, batch_size: int, shared_memory: SharedMemory | None = None) -> Workload:
        key = (batch_size, shared_memory or self.settings.shared_memory)
        if key not in self._workloads:
            seconds = self.settings.max_seconds / 3
            settings = self.settings.updated(batch_size=batch_size, shared_memory=key[1], max_seconds=seconds)
            self._workloads[key] = self._stack.enter_context(prepare(self.loaded, settings, seconds / 4))
        return self._workloads[key]

    def full_concurrency(self, batch_size: int) -> int:
        """Return the concurrency that gives every instance a full batch, and another one waiting."""
        config = self.loaded.wire.config
        return math.ceil(2 * instance_count(config) * max(config.max_batch_size, 1) / batch_size)

    def is_affordable(self, batch_size: int, concurrency: int, seconds: float) -> bool:
        """Tell whether a probe of this load would end within `seconds`, at the best throughput so far."""
        rate = max((probe.throughput for probe in self.probes()), default=math.inf)
        return ROUNDS * batch_size * concurrency < seconds * rate

    def _climb(self, batch_size: int, first_concurrency: int, to_beat: Probe | None = None) -> None:
        """Probe rising concurrencies. Stop early at a load within the p99 limit that is no faster than `to_beat`."""
        concurrency = self._next(batch_size) if self.probes(batch_size) else first_concurrency
        while concurrency:
            if self.readings and not self.is_affordable(batch_size, concurrency, self._deadline - time.monotonic()):
                self.cut_short.add(batch_size)
                return
            processes = max((r.processes for r in self.readings if r.probe.batch_size == batch_size), default=1)
            processes = self.settings.processes or processes
            self.readings.append(take_reading(self.workload(batch_size), concurrency, self.probe_seconds, processes))
            last = self.readings[-1].probe
            is_no_better = to_beat and last.throughput < GAIN * to_beat.throughput
            concurrency = None if is_no_better and is_within(last, self.settings.max_p99_ms) else self._next(batch_size)

    def _next(self, batch_size: int) -> int | None:
        fitting = _MOST_BYTES_IN_FLIGHT // max(map(len, self.workload(batch_size).requests))
        most = min(self.loaded.open_sequences or _MOST_IN_FLIGHT, _MOST_IN_FLIGHT, fitting)
        full = self.full_concurrency(batch_size)
        readings = [reading for reading in self.readings if reading.probe.batch_size == batch_size]
        readings.sort(key=lambda reading: reading.probe.concurrency)
        achieved_sizes = [reading.achieved_batch_size or 0 for reading in readings[-2:]]
        # While the batches still fill, a step that gained nothing is more likely a slow moment.
        if achieved_sizes[-1] > _STILL_FILLING * achieved_sizes[0]:
            full = max(full, 2 * readings[-1].probe.concurrency)
        return next_concurrency(self.probes(batch_size), self.settings.max_p99_ms, full, most)
