"""The sections on a model's capacity, its bottlenecks, and the replicas that a rate needs."""

from collections.abc import Iterator

from tritongen.records.capacity import Bottleneck, Limit, Remedy
from tritongen.records.results import Capacity, Results, Saturation
from tritongen.reports.blocks import Bars, Block, ReportTable, StatusText

_BOTTLENECK_NAMES: dict[Limit, str] = {
    "engine": "the engine",
    "copies": "copies in the backend",
    "bytes": "request bytes",
    "queue": "batches that do not fill",
    "step": "the step",
    "overhead": "the handling of requests",
    "client": "the client",
}


def capacity_summary(capacity: Capacity) -> str:
    text = f"{capacity.throughput:,.0f} samples/s at p99 {capacity.latency_ms.p99:.2f} ms"
    if capacity.is_lower_bound:
        text = f"at least {text}"
    if capacity.batch_size > 1:
        text += f" with {capacity.batch_size} samples per request"
    if capacity.limited_by:
        text += f", limited by {_bottleneck_name(capacity.limited_by, capacity.step)}"
    if capacity.batch_size > 1 and capacity.single_row:
        text += f"; {capacity.single_row.throughput:,.0f} samples/s with 1 per request"
    return text


def capacity_blocks(results: Results) -> Iterator[Block]:
    loads: list[tuple[Capacity, Saturation]] = []
    for capacity in results.capacity:
        loads.append((capacity, capacity))
        if capacity.batch_size > 1 and capacity.single_row:
            loads.append((capacity, capacity.single_row))
    rows = [
        (
            load.model,
            load.device or "",
            load.batch_size,
            load.concurrency,
            StatusText("failed") if load.status == "failed" else "",
            ("at least " if capacity.is_lower_bound else "") + f"{load.throughput:,.1f} ±{load.margin:.0%}",
            f"{load.latency_ms.p99:.2f}",
            _bottleneck_name(load.limited_by, load.step) if load.limited_by else "",
        )
        for capacity, load in loads
    ]
    headers = ["Model", "On", "Batch size", "Concurrency", "Status", "Samples/s", "p99 ms", "Limited by"]
    yield ReportTable("", headers, rows)
    for _, load in loads:
        yield from _bottleneck_blocks(load)


def replica_blocks(results: Results) -> Iterator[Block]:
    rows = [
        (
            capacity.model,
            capacity.device or "",
            f"{replicas.target_rate:,.10g}",
            f"at most {replicas.count:,}" if replicas.is_upper_bound else f"{replicas.count:,}",
            StatusText("passed" if replicas.is_confirmed else "inconclusive"),
            f"{replicas.open_loop.rate:,.1f} requests/s at p99 {replicas.open_loop.latency_ms.p99:.2f} ms",
        )
        for capacity in results.capacity
        if (replicas := capacity.replicas)
    ]
    yield ReportTable("", ["Model", "On", "Requests/s", "Replicas", "Open loop", "One replica was sent"], rows)


def _bottleneck_blocks(load: Saturation) -> Iterator[Block]:
    if not load.ladder:
        return
    requests = "single rows" if load.batch_size == 1 else f"requests of {load.batch_size} rows"
    title = f"{load.model} on {load.device}, in {requests}"
    names = [_stage_name(stage, is_last=stage is load.ladder[-1]) for stage in load.ladder]
    stages = list(zip(names, load.ladder, strict=True))
    bars = [(name, "measured" if stage.is_measured else "estimated", stage.throughput) for name, stage in stages]
    yield Bars(f"{title}: samples a second", [("served", "served", load.throughput), *bars])
    rows = [("served", f"{load.throughput:,.0f}", "", "", "")]
    for name, stage in stages:
        remedies = [(remedy.action, _gain(remedy), remedy.spec or "") for remedy in stage.remedies]
        first, *others = remedies or [("", "", "")]
        rows += [(name, f"{stage.throughput:,.0f}", *first), *(("", "", *other) for other in others)]
    headers = ["Stage", "Samples/s", "Remedy", "Expected gain", "In the spec"]
    yield ReportTable(f"Bottlenecks of {title}", headers, rows)


def _gain(remedy: Remedy) -> str:
    if not remedy.gain:
        return ""
    return f"up to {remedy.gain:.2f}x" if remedy.is_ceiling else f"{remedy.gain:.2f}x"


def _stage_name(stage: Bottleneck, *, is_last: bool) -> str:
    limit = _bottleneck_name(stage.limit, stage.step)
    return (f"{limit} alone" if is_last else f"without {limit}") + ("" if stage.is_measured else " (estimated)")


def _bottleneck_name(limit: Limit, step: str | None) -> str:
    return " ".join(filter(None, [_BOTTLENECK_NAMES[limit], step]))
