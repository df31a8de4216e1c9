"""Speed gates. One fails only when the evidence says so, and passes only then too."""

from collections.abc import Sequence

from tritongen.findings import Finding
from tritongen.records.base import Status
from tritongen.records.checks import Bench
from tritongen.records.results import SPEED, Gate, Measurement


def speed_gate(measurements: Sequence[Measurement], gates: Bench) -> Gate | None:
    """The record of what `check_gates` found, if there was anything to check."""
    if gates.min_throughput is None and gates.max_p99_ms is None:
        return None
    findings = check_gates("", measurements, gates)
    status: Status = "passed" if not findings else "failed" if findings[0].severity == "error" else "inconclusive"
    detail = "".join(finding.message for finding in findings)
    return Gate.of(measurements[0], SPEED, status, detail, least=gates.min_throughput, most=gates.max_p99_ms)


def check_gates(name: str, measurements: Sequence[Measurement], gates: Bench) -> list[Finding]:
    """One load must meet both gates at once, so throughput counts only at loads within the latency limit."""
    least, longest = gates.min_throughput, gates.max_p99_ms
    quick = [measured for measured in measurements if longest is None or measured.latency_ms.p99 <= longest]
    remedy = "`tritongen tune` searches for a config that does better."
    if not quick:
        lowest = min(measured.latency_ms.p99 for measured in measurements)
        message = f"The lowest p99 is {lowest:.4g} ms, over the {longest:g} ms allowed."
        return [Finding("latency-gate", "error", name, message, remedy)]
    best = max(quick, key=lambda measured: measured.throughput)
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
