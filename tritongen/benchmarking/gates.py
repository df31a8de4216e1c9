"""Speed gates. One fails only when the evidence says so, and passes only then too."""

from collections.abc import Sequence

from tritongen.records.checks import Bench
from tritongen.records.results import Measurement
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import at_least

_PATIENCE = 10


def seconds_to_decide(settings: Bench, stated_times: float = 1) -> float:
    """Return how long a measurement may go on while its gate is undecided, as it is for longer on a busy machine.

    A `max_seconds` that the user stated is kept to, and taken `stated_times` times.
    """
    return settings.max_seconds * (stated_times if "max_seconds" in settings.model_fields_set else _PATIENCE)


def speed_gate(name: str, measurements: Sequence[Measurement], gates: Bench) -> Outcome | None:
    """One load must meet both gates at once, so throughput counts only at loads within the latency limit."""
    least, longest = gates.min_throughput, gates.max_p99_ms
    if least is None and longest is None:
        return None
    quick = [measured for measured in measurements if longest is None or measured.latency_ms.p99 <= longest]
    remedy = "`tritongen tune` searches for a config that does better."
    if not quick:
        lowest = min(measured.latency_ms.p99 for measured in measurements)
        message = f"The lowest p99 is {lowest:.4g} ms, over the {longest:g} ms allowed."
        return Outcome("failed", name, message, "latency-gate", remedy)
    if least is None or any(at_least(measured.throughput_interval, least) == "passed" for measured in quick):
        return Outcome("passed", name)
    best = max(quick, key=lambda measured: measured.throughput_interval[1])
    low, high = best.throughput_interval
    within = f" within a p99 of {longest:g} ms" if longest else ""
    message = (
        f"The best throughput{within} is {best.throughput:.5g} samples/s (95%: {low:.5g} to {high:.5g}); "
        f"{least:g} is required."
    )
    if at_least((low, high), least) == "failed":
        return Outcome("failed", name, message, "throughput-gate", remedy)
    return Outcome("inconclusive", name, message, "speed-inconclusive", "Raise --seconds, or use a quieter machine.")
