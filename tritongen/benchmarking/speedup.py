"""One model's speed against another's, in turns, so that whatever else the machine does hits both alike."""

import math
import time

from tritongen import progress
from tritongen.benchmarking.bench import DEFAULT_CONCURRENCY, generating, warm_up
from tritongen.benchmarking.gates import seconds_to_decide
from tritongen.benchmarking.intervals import interval
from tritongen.benchmarking.load.generator import Generator
from tritongen.benchmarking.workload import prepare
from tritongen.inference.loaded import LoadedModel
from tritongen.records.base import Status
from tritongen.records.results import Speedup
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import at_least

NO_REGRESSION = 0.95
_LEAST_PAIRS = 8
_SHORTEST_TURN_S, _ROUNDS_IN_A_TURN = 0.02, 3
"""Turns are short, so that a burst of other work on the machine slows both turns of a pair."""
_CONFIDENCE = 0.99
"""Higher than usual, because the interval is looked at after every pair."""


def compare_speed(loaded: LoadedModel, baseline: LoadedModel, least: float | None) -> Speedup:
    settings, required = loaded.subject.settings, least or NO_REGRESSION
    concurrency, bench = max(settings.concurrency or DEFAULT_CONCURRENCY), settings.bench
    with (
        progress.step(f"Comparing the speed of {loaded.subject.name} and its baseline, in turns"),
        prepare(loaded, bench) as ours,
        prepare(baseline, bench) as theirs,
        generating(ours, concurrency) as first,
        generating(theirs, concurrency) as second,
    ):
        seconds = _SHORTEST_TURN_S
        for side in (first, second):
            window = warm_up(side, bench.max_seconds / 6, concurrency)[0]
            side.advance(None)
            seconds = max(seconds, _ROUNDS_IN_A_TURN * concurrency / _rate(side, window / 2))
        least_pairs = max(_LEAST_PAIRS, min(1, bench.max_seconds) / 2 / seconds)
        deadline, ratios = time.monotonic() + seconds_to_decide(bench, 3), list[float]()
        status: Status = "inconclusive"
        while status == "inconclusive" and (len(ratios) < least_pairs or time.monotonic() < deadline):
            order = (first, second) if len(ratios) % 2 else (second, first)  # ABBA cancels a steady drift too.
            rates = {side: _rate(side, seconds) for side in order}
            ratios.append(math.log(rates[first] / rates[second]))
            low, high = (math.exp(min(end, 50)) for end in interval(ratios, _CONFIDENCE))
            if len(ratios) >= least_pairs and len(ratios) % 2 == 0:
                status = at_least((low, high), required)
    return Speedup(
        model=loaded.subject.name,
        baseline=baseline.subject.name,
        status=status,
        ratio=math.exp(sum(ratios) / len(ratios)),
        interval=(low, high),
        min_speedup=required,
        concurrency=concurrency,
        pairs=len(ratios),
    )


def speedup_gate(found: Speedup) -> Outcome:
    low, high = found.interval
    message = (
        f"It has {found.ratio:.3f} times the throughput of {found.baseline} (99%: {low:.3f} to {high:.3f}); "
        f"{found.min_speedup:g} is required."
    )
    if found.status == "failed":
        return Outcome("failed", found.model, message, "speedup-gate", "`tritongen explain` shows where the time goes.")
    return Outcome(found.status, found.model, message, "speed-inconclusive", "Raise --seconds.")


def _rate(side: Generator, seconds: float) -> float:
    """Measures from an idle server to the last reply, so that every request counts whole."""
    windows = side.advance(seconds), side.advance(None)
    return max(sum(len(window.latencies) for window in windows), 0.5) / sum(window.seconds for window in windows)
