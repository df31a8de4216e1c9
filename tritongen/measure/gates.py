"""Speed gates. One fails only when the evidence says so, and passes only then too."""

from collections.abc import Sequence

from tritongen.findings import Finding
from tritongen.records.checks import Bench
from tritongen.records.results import Measurement


def check_gates(name: str, measurements: Sequence[Measurement], gates: Bench) -> list[Finding]:
    """One load must meet both gates at once: throughput bought with too much latency does not count."""
    least, longest = gates.min_throughput, gates.max_p99_ms
    quick = [each for each in measurements if longest is None or each.latency_ms.p99 <= longest]
    remedy = "`tritongen tune` searches for a config that does better."
    if not quick:
        message = (
            f"The lowest p99 is {min(each.latency_ms.p99 for each in measurements):.4g} ms, over the {longest:g} "
            "ms allowed."
        )
        return [Finding("latency-gate", "error", name, message, remedy)]
    best = max(quick, key=lambda each: each.throughput)
    low, high = best.throughput_interval
    if least is None or low >= least:
        return []
    within = f" within a p99 of {longest:g} ms" if longest else ""
    message = (
        f"The best throughput{within} is {best.throughput:.5g} samples/s (95%: {low:.5g} to {high:.5g}); "
        f"{least:g} is required."
    )
    if high < least:
        return [Finding("throughput-gate", "error", name, message, remedy)]
    return [Finding("speed-inconclusive", "warning", name, message, "Measure for longer, with a smaller `margin`.")]
