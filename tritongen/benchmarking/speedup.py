"""Compares a model's speed with its baseline's in turns, so that other work on the machine slows both alike."""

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


def compare_speed(loaded: LoadedModel, baseline: LoadedModel, min_speedup: float | None) -> Speedup:
    settings = loaded.subject.settings
    required = min_speedup or NO_REGRESSION
    concurrency = max(settings.concurrency or DEFAULT_CONCURRENCY)
    bench = settings.bench
    with (
        progress.step(f"Comparing the speed of {loaded.subject.name} and its baseline, in turns"),
        prepare(loaded, bench) as workload,
        prepare(baseline, bench) as baseline_workload,
        generating(workload, concurrency) as model_side,
        generating(baseline_workload, concurrency) as baseline_side,
    ):
        seconds = _SHORTEST_TURN_S
        for side in (model_side, baseline_side):
            window = warm_up(side, bench.max_seconds / 6, concurrency)[0]
            side.advance(None)
            seconds = max(seconds, _ROUNDS_IN_A_TURN * concurrency / _rate(side, window / 2))
        least_pairs = max(_LEAST_PAIRS, min(1, bench.max_seconds) / 2 / seconds)
        deadline = time.monotonic() + seconds_to_decide(bench, 3)
        log_ratios: list[float] = []
        status: Status = "inconclusive"
        while status == "inconclusive" and (len(log_ratios) < least_pairs or time.monotonic() < deadline):
            # Swapping the order in every other pair cancels a steady drift too.
            order = (model_side, baseline_side) if len(log_ratios) % 2 else (baseline_side, model_side)
            rates = {side: _rate(side, seconds) for side in order}
            log_ratios.append(math.log(rates[model_side] / rates[baseline_side]))
            low, high = (math.exp(min(end, 50)) for end in interval(log_ratios, _CONFIDENCE))
            if len(log_ratios) >= least_pairs and len(log_ratios) % 2 == 0:
                status = at_least((low, high), required)
    return Speedup(
        model=loaded.subject.name,
        baseline=baseline.subject.name,
        status=status,
        ratio=math.exp(sum(log_ratios) / len(log_ratios)),
        interval=(low, high),
        min_speedup=required,
        concurrency=concurrency,
        pairs=len(log_ratios),
    )


def speedup_gate(speedup: Speedup) -> Outcome:
    low, high = speedup.interval
    message = (
        f"It has {speedup.ratio:.3f} times the throughput of {speedup.baseline} (99%: {low:.3f} to {high:.3f}); "
        f"{speedup.min_speedup:g} is required."
    )
    if speedup.status == "failed":
        remedy = "`tritongen explain` shows where the time goes."
        return Outcome("failed", speedup.model, message, "speedup-gate", remedy)
    return Outcome(speedup.status, speedup.model, message, "speed-inconclusive", "Raise --seconds.")


def _rate(side: Generator, seconds: float) -> float:
    """Return the requests a second from an idle server to the last reply, so that every request counts in full."""
    windows = side.advance(seconds), side.advance(None)
    return max(sum(len(window.latencies) for window in windows), 0.5) / sum(window.seconds for window in windows)
