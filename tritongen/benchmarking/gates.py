"""The speed gates. A gate passes or fails only on clear evidence, and is otherwise inconclusive."""

from collections.abc import Sequence

from tritongen.records.checks import Bench
from tritongen.records.results import Measurement
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import at_least

_PATIENCE = 10


def seconds_to_decide(settings: Bench, stated_times: float = 1) -> float:
    """Return how long a measurement may go on while its gate is undecided, which takes longer on a busy machine.

    If the user set `max_seconds`, the result is `stated_times` times that.
    """
    return settings.max_seconds * (stated_times if "max_seconds" in settings.model_fields_set else _PATIENCE)


def speed_gate(name: str, measurements: Sequence[Measurement], gates: Bench) -> Outcome | None:
    """Judge the throughput and latency gates. One load must meet both, so only loads within the p99 limit count."""
    min_throughput, max_p99_ms = gates.min_throughput, gates.max_p99_ms
    if min_throughput is None and max_p99_ms is None:
        return None
    within_p99 = [measured for measured in measurements if max_p99_ms is None or measured.latency_ms.p99 <= max_p99_ms]
    remedy = "`tritongen tune` searches for a config that does better."
    if not within_p99:
        lowest_p99 = min(measured.latency_ms.p99 for measured in measurements)
        message = f"The lowest p99 is {lowest_p99:.4g} ms, over the {max_p99_ms:g} ms allowed."
        return Outcome("failed", name, message, "latency-gate", remedy)
    intervals = [measured.throughput_interval for measured in within_p99]
    if min_throughput is None or any(at_least(interval, min_throughput) == "passed" for interval in intervals):
        return Outcome("passed", name)
    best = max(within_p99, key=lambda measured: measured.throughput_interval[1])
    low, high = best.throughput_interval
    within = f" within a p99 of {max_p99_ms:g} ms" if max_p99_ms else ""
    message = (
        f"The best throughput{within} is {best.throughput:.5g} samples/s (95%: {low:.5g} to {high:.5g}); "
        f"{min_throughput:g} is required."
    )
    if at_least((low, high), min_throughput) == "failed":
        return Outcome("failed", name, message, "throughput-gate", remedy)
    return Outcome("inconclusive", name, message, "speed-inconclusive", "Raise --seconds, or use a quieter machine.")
