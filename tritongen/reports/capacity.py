"""A model's capacity, the ladder from it up to the engine's rate, and the replicas that a rate needs."""

from collections.abc import Iterator

from tritongen.records.capacity import Bottleneck, Limit, Remedy
from tritongen.records.results import Capacity, Results, Saturation
from tritongen.reports.blocks import Bars, Block, ReportTable, StatusText

_LIMITS: dict[Limit, str] = {
    "engine": "the engine",
    "copies": "copies in the backend",
    "bytes": "request bytes",
    "queue": "batches that do not fill",
    "step": "the step",
    "overhead": "the handling of requests",
    "client": "the client",
}


def capacity_summary(capacity: Capacity) -> str:
    text = f"{'at least ' * capacity.is_lower_bound}{capacity.throughput:,.0f} samples/s"
    text += f" at p99 {capacity.latency_ms.p99:.2f} ms"
    if capacity.batch_size > 1:
        text += f" in requests of {capacity.batch_size}"
    if capacity.limited_by:
        text += f", limited by {_limit(capacity.limited_by, capacity.step)}"
    if capacity.batch_size > 1 and capacity.single_row:
        text += f"; {capacity.single_row.throughput:,.0f} in single rows"
    return text


def capacity_blocks(results: Results) -> Iterator[Block]:
    loads = [
        (capacity, load)
        for capacity in results.capacity
        for load in filter(None, [capacity, capacity.single_row if capacity.batch_size > 1 else None])
    ]
    rows = [
        (
            load.model,
            load.device or "",
            load.batch_size,
            load.concurrency,
            StatusText("failed") if load.status == "failed" else "",
            "at least " * capacity.is_lower_bound + f"{load.throughput:,.1f} ±{load.margin:.0%}",
            f"{load.latency_ms.p99:.2f}",
            _limit(load.limited_by, load.step) if load.limited_by else "",
        )
        for capacity, load in loads
    ]
    yield ReportTable("", ["Model", "On", "Rows", "In flight", "Status", "Samples/s", "p99 ms", "Limited by"], rows)
    for _, load in loads:
        yield from _ladder(load)


def replica_blocks(results: Results) -> Iterator[Block]:
    rows = [
        (
            capacity.model,
            capacity.device or "",
            f"{replicas.target_rate:,.10g}",
            "at most " * replicas.is_upper_bound + f"{replicas.count:,}",
            StatusText("passed" if replicas.is_confirmed else "inconclusive"),
            f"{replicas.open_loop.rate:,.1f} requests/s at p99 {replicas.open_loop.latency_ms.p99:.2f} ms",
        )
        for capacity in results.capacity
        if (replicas := capacity.replicas)
    ]
    yield ReportTable("", ["Model", "On", "Requests/s", "Replicas", "Open loop", "One replica was sent"], rows)


def _ladder(load: Saturation) -> Iterator[Block]:
    if not load.ladder:
        return
    requests = "single rows" if load.batch_size == 1 else f"requests of {load.batch_size} rows"
    title = f"{load.model} on {load.device}, in {requests}"
    names = [_rung_name(rung, is_top=rung is load.ladder[-1]) for rung in load.ladder]
    rungs = list(zip(names, load.ladder, strict=True))
    bars = [(name, "measured" if rung.is_measured else "estimated", rung.throughput) for name, rung in rungs]
    yield Bars(f"{title}: samples a second", [("served", "served", load.throughput), *bars])
    rows = [("served", f"{load.throughput:,.0f}", "", "", "")]
    for name, rung in rungs:
        remedies = [(r.action, _gain(r), r.spec or "") for r in rung.remedies]
        first, *others = remedies or [("", "", "")]
        rows += [(name, f"{rung.throughput:,.0f}", *first), *(("", "", *other) for other in others)]
    yield ReportTable(f"The ladder of {title}", ["Bottleneck", "Samples/s", "Remedy", "Expected", "In the spec"], rows)


def _gain(remedy: Remedy) -> str:
    return f"{'up to ' * remedy.is_ceiling}{remedy.gain:.2f}x" if remedy.gain else ""


def _rung_name(rung: Bottleneck, *, is_top: bool) -> str:
    limit = _limit(rung.limit, rung.step)
    return (f"{limit} alone" if is_top else f"without {limit}") + ("" if rung.is_measured else " (estimated)")


def _limit(limit: Limit, step: str | None) -> str:
    return " ".join(filter(None, [_LIMITS[limit], step]))
