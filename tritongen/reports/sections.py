"""The sections of the terminal summary, the HTML page and the Markdown summary.

To add one, write a function that yields blocks from a record, and give it a place in `SECTIONS`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tritongen.findings import Severity
from tritongen.records.results import Conversion, Evidence, Measurement, MetricResult, Results
from tritongen.reports import tables
from tritongen.reports.blocks import (
    Block,
    Curves,
    FindingList,
    HeatMap,
    Paragraph,
    Points,
    ReportTable,
    ShareBar,
    StatusText,
)
from tritongen.reports.bundle import bundle_blocks
from tritongen.reports.cache import cache_blocks
from tritongen.reports.capacity import capacity_blocks, replica_blocks
from tritongen.reports.choices import choice_blocks
from tritongen.reports.overview import first_sentence, model_rows
from tritongen.reports.releases import against_live, live_models
from tritongen.reports.upgrade import upgrade_blocks

_MOST_CLASSES = 5


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Callable[[Results], Iterable[Block]]
    """Tables without rows are left out, and so is a section without blocks."""
    is_essential: bool = False
    """A brief report shows all of it. Of any other section, it shows the rows whose status needs attention."""
    is_per_record: bool = True
    """In a comparison, `blocks` is called for each record that was compared, and not for the comparison itself."""
    in_upgrade: Literal["shown", "folded", "left out"] = "folded"
    """How an upgrade's report has it. That report is for whoever signs off, and omits speeds from different times."""


def _compared(results: Results) -> Sequence[Results]:
    return results.parts if results.comparison and results.parts else (results,)


def _origin_notes(results: Results) -> Iterator[Block]:
    yield from map(Paragraph, dict.fromkeys(record.note for record in (results, *_compared(results)) if record.note))


def _findings(severity: Severity, results: Results) -> Iterator[Block]:
    if findings := [finding for finding in results.findings if finding.severity == severity]:
        yield FindingList(findings)


def _capabilities(results: Results) -> Iterator[Block]:
    rows = [(c.name, StatusText("yes" if c.available else "no"), c.detail) for c in results.capabilities]
    yield ReportTable("", ["Part", "Available", "Detail"], rows)


def _models(results: Results) -> Iterator[Block]:
    yield ReportTable("", ["Model", "Status", "Precision", "On", "Result"], model_rows(results))


def _matrix(results: Results) -> Iterator[Block]:
    comparison = results.comparison
    if comparison and comparison.models:  # An upgrade's two throughputs are of different times.
        cells = tuple(cell.updated(throughput=None) for cell in comparison.cells)
        comparison = comparison.updated(cells=cells)
    if comparison and comparison.cells:
        yield HeatMap(comparison)


def _jobs(results: Results) -> Iterator[Block]:
    yield ReportTable("", ["Architecture", "Models"], [(job.arch, ", ".join(job.models)) for job in results.matrix])


def _expectations(results: Results) -> Iterator[Block]:
    rows = [(e.model, e.arch or "", e.name, StatusText(e.status), e.detail) for e in results.expectations]
    yield ReportTable("", ["Model", "Architecture", "Expectation", "Status", "Detail"], rows)


def _builds(results: Results) -> Iterator[Block]:
    rows = [
        (b.name, b.backend, StatusText(b.status), f"{b.seconds:.1f} s" if b.seconds else "", first_sentence(b.detail))
        for b in results.builds
    ]
    yield ReportTable("", ["Build", "Backend", "Status", "Took", "Detail"], rows)


def _build_commands(results: Results) -> Iterator[Block]:
    """Yield the commands of a dry run. The command of a build that failed is in its finding."""
    for build in results.builds:
        if build.command and build.status != "failed":
            yield Paragraph(f"{build.name}: {build.command}", is_code=True)


def _conversions(results: Results) -> Iterator[Block]:
    rows = [
        (
            conversion.model,
            _converted_to(conversion, results),
            conversion.nodes,
            "" if conversion.quantized_share is None else f"{conversion.quantized_share:.0%}",
            len(conversion.fp32),
            StatusText(conversion.simulated.status if conversion.simulated else "not run"),
            conversion.simulated.detail if conversion.simulated else "",
        )
        for conversion in results.conversions
    ]
    yield ReportTable("", ["Model", "To", "Nodes", "Quantized", "Left in FP32", "Simulated", "Detail"], rows)


def _converted_to(conversion: Conversion, results: Results) -> str:
    """Name a conversion's precision, with its architectures if others keep different nodes in that precision."""
    alike = [c for c in results.conversions if (c.model, c.precision) == (conversion.model, conversion.precision)]
    is_alone = all(other.archs == conversion.archs for other in alike)
    return conversion.precision if is_alone else f"{conversion.precision} for {', '.join(conversion.archs)}"


def _interfaces(results: Results) -> Iterator[Block]:
    for model in results.models:
        rows = [
            (role, tensor.name, tensor.datatype, list(tensor.shape))
            for role, tensors in (("input", model.inputs), ("output", model.outputs))
            for tensor in tensors
        ]
        title = f"{model.name}: max_batch_size {model.max_batch_size}"
        yield ReportTable(title, ["Role", "Tensor", "Type", "Shape for clients"], rows, is_folded=True)


def _faults(results: Results) -> Iterator[Block]:
    for fault in results.faults:
        place = f" at {fault.node}" if fault.node else ""
        title = f"{fault.model} on {fault.arch}{place}: {fault.builds} builds in {fault.seconds:.0f} s"
        rows = [(cure.change, StatusText(cure.status), cure.detail) for cure in fault.cures]
        yield ReportTable(title, ["Change", "Whole plan", "Detail"], rows)


def _checks(results: Results) -> Iterator[Block]:
    for validation in results.validations:
        rows = [(c.name, StatusText(c.status), c.samples or "", c.detail) for c in validation.checks]
        version = f" version {validation.version}" if validation.version else ""
        simulated = " (simulated)" if validation.simulated else ""
        title = f"Accuracy of {validation.model}{version}{simulated}{_server(validation)}"
        yield ReportTable(title, ["Check", "Status", "Samples", "Detail"], rows, is_folded=True)
    unchecked = [
        (validation.model, validation.arch or "", StatusText(validation.status), validation.detail)
        for validation in results.validations
        if not validation.checks and not validation.scores
    ]
    yield ReportTable("Not validated", ["Model", "Architecture", "Status", "Why"], unchecked)


def _outputs(results: Results) -> Iterator[Block]:
    yield from (tables.output_table(validation) for validation in results.validations if validation.checks)


def _metrics(results: Results) -> Iterator[Block]:
    if not results.validations:
        for conversion in results.conversions:
            title = f"Metrics of {conversion.model} in {_converted_to(conversion, results)}, simulated"
            yield _metric_table(title, conversion.metrics)
    for validation in results.validations:
        title = f"Metrics of {validation.model} on {validation.device}"
        yield _metric_table(f"{title}, simulated" if validation.simulated else title, validation.metrics)


def _metric_table(title: str, metrics: Sequence[MetricResult]) -> ReportTable:
    rows = [
        (
            metric.name,
            "no budget"
            if (metric.status, metric.max_drop, metric.min) == ("passed", None, None)
            else StatusText(metric.status),
            f"{metric.value:.4f}",
            f"{metric.reference:.4f}",
            "{:.4f} ({:.4f} to {:.4f})".format(metric.drop, *metric.drop_interval),
            "" if metric.max_drop is None else metric.max_drop,
            f"about {metric.samples_needed:,}, not {metric.samples:,}" if metric.samples_needed else "",
            ", ".join(lost.name for lost in metric.classes[:3] if lost.recall < lost.reference),
        )
        for metric in metrics
    ]
    headers = [
        "Metric",
        "Status",
        "Served",
        "Source",
        "Drop (95%)",
        "Budget",
        "Samples needed",
        "Classes that lost most",
    ]
    return ReportTable(title, headers, rows)


def _classes(results: Results) -> Iterator[Block]:
    rows = [
        (
            _served_as(validation),
            lost.name,
            lost.samples,
            f"{lost.reference:.3f}",
            f"{lost.recall:.3f}",
            f"{lost.recall - lost.reference:+.3f}",
        )
        for validation in results.validations
        for lost in next((metric.classes for metric in validation.metrics if metric.classes), ())[:_MOST_CLASSES]
        if lost.recall < lost.reference
    ]
    yield ReportTable("", ["Served as", "Class", "Samples", "Recall in the source", "Served", "Change"], rows)


def _speeds(results: Results) -> Iterator[Block]:
    by_server = defaultdict(list)
    for measurement in results.measurements:
        by_server[_server(measurement)].append(_speed_row(measurement))
    headers = ["Model", "Load", "Status", "Samples/s", "p50 ms", "p99 ms", "Mean batch", "Queue+copy+compute ms", "GPU"]
    yield from (ReportTable(f"Speed{server}", headers, rows) for server, rows in by_server.items())


def _speed_row(measured: Measurement) -> list[str]:
    server, gpu = measured.server_ms, measured.gpu
    readings = ((gpu.utilization, "{:.0%}"), (gpu.memory_mb, "{:.0f} MB"), (gpu.power_w, "{:.0f} W")) if gpu else ()
    return [
        measured.model,
        (f"{measured.rate:g} requests/s" if measured.rate else f"concurrency {measured.concurrency}")
        + (f", batch size {measured.batch_size}" if measured.batch_size > 1 else ""),
        StatusText(measured.status),
        f"{measured.throughput:,.1f} ±{measured.margin:.0%}",
        f"{measured.latency_ms.p50:.2f}",
        f"{measured.latency_ms.p99:.2f}",
        f"{measured.achieved_batch_size:.1f}" if measured.achieved_batch_size else "",
        f"{server.queue:.2f} + {server.copy_in + server.copy_out:.2f} + {server.compute:.2f}" if server else "",
        ", ".join(form.format(value) for value, form in readings if value is not None),
    ]


def _speedups(results: Results) -> Iterator[Block]:
    rows = [
        (
            speedup.model,
            ", ".join(filter(None, [speedup.baseline, speedup.baseline_release])),
            StatusText(speedup.status),
            "{:.3f} ({:.3f} to {:.3f})".format(speedup.ratio, *speedup.interval),
            speedup.min_speedup,
        )
        for speedup in results.speedups
    ]
    yield ReportTable("", ["Model", "Baseline", "Status", "Ratio (99%)", "Required"], rows)


def _tunings(results: Results) -> Iterator[Block]:
    for tuning in results.tunings:
        marked = [*(("", trial) for trial in tuning.front), ("as it was", tuning.current), ("best", tuning.best)]
        rows = [
            (mark, t.setting, f"{t.throughput:,.1f}", f"{t.p99_ms:.2f}", f"{t.memory_mb:.0f}" if t.memory_mb else "")
            for mark, t in marked
        ]
        title = f"Throughput-latency front of {tuning.model}, from {len(tuning.trials)} measurements"
        yield ReportTable(title, ["", "Setting", "Samples/s", "p99 ms", "MB"], rows)


def _curves(results: Results) -> Iterator[Block]:
    """Yield a drawing for each source model, device and kind of server, since speeds across those do not compare."""
    drawings: dict[str, dict[str, Points]] = defaultdict(dict)
    for record in _compared(results):
        lines = defaultdict(list)
        for measured in sorted(record.measurements, key=lambda measured: measured.concurrency):
            kind = measured.server.kind if measured.server else "unknown"
            title = f"{measured.source_model or measured.model} on {measured.device}, {kind} server"
            name = ", ".join(filter(None, [measured.model, record.label or measured.triton]))
            lines[title, name].append((measured.throughput, measured.latency_ms.p99))
        for (title, name), points in lines.items():
            unique_name = f"{name}, {record.created:%Y-%m-%d %H:%M:%S}" if name in drawings[title] else name
            drawings[title][unique_name] = points
        for tuning in record.tunings:
            if front := [(trial.throughput, trial.p99_ms) for trial in tuning.front]:
                drawings[f"{tuning.model}, tuned"]["front"] = front
    if drawings:
        yield Curves(drawings)


def _engines(results: Results) -> Iterator[Block]:
    for record in _compared(results):
        for engine in record.explanations:
            summary, *details = tables.engine_tables(engine)
            yield replace(summary, title=", ".join(filter(None, [summary.title, record.label])))
            shares = [(share.name, share.name, share.time_share or 0) for share in engine.precisions]
            shares += [(share.name, "overhead", share.time_share or 0) for share in engine.overheads]
            if any(time_share for _, _, time_share in shares):
                yield ShareBar(shares)
            yield from (replace(table, is_folded=True) for table in details)


def _differences(results: Results) -> Iterator[Block]:
    for difference in dict.fromkeys(d for record in (results, *_compared(results)) for d in record.differences):
        table = tables.difference_table(difference)
        yield table
        if difference.detail or not table.rows:
            yield Paragraph(difference.detail if table.rows else f"{table.title}. {difference.detail}")


def _provenance(results: Results) -> Iterator[Block]:
    rows = dict.fromkeys(
        (
            ", ".join(filter(None, [_served_as(part), record.label or part.triton])),
            "see the note"
            if record.note
            else f"{record.host}, {record.created:%Y-%m-%d %H:%M}, tritongen {record.tritongen}",
            _triton(part),
            part.tensorrt or "",
            (part.artifact_digest or "")[:12],
            (part.samples_digest or "")[:12],
        )
        for record in _compared(results)
        for part in (*(v for v in record.validations if v.status != "not run"), *record.measurements)
    )
    yield ReportTable("", ["Served as", "Recorded", "Server", "TensorRT", "Artifact", "Samples"], list(rows))


def _served_as(evidence: Evidence) -> str:
    return ", ".join(filter(None, [evidence.model, evidence.device]))


def _triton(evidence: Evidence) -> str:
    if not (server := evidence.server):
        return ""
    detail = f" ({server.detail})" if server.detail else ""
    return f"{server.kind} Triton {server.version}{detail}"


def _server(evidence: Evidence) -> str:
    return f" on {evidence.device}, {_triton(evidence)}" if evidence.server else ""


SECTIONS = [
    Section("", _origin_notes, is_essential=True, is_per_record=False, in_upgrade="shown"),
    Section("", upgrade_blocks, is_essential=True, is_per_record=False, in_upgrade="shown"),
    Section("This machine", _capabilities, is_essential=True),
    Section("Errors", partial(_findings, "error"), is_essential=True, is_per_record=False, in_upgrade="shown"),
    Section("Models", _models, is_essential=True, is_per_record=False),
    Section("Matrix", _matrix, is_essential=True, is_per_record=False),
    Section("Live", live_models, is_essential=True),
    Section("Against what is live", against_live, is_essential=True),
    Section("Jobs", _jobs, is_essential=True),
    Section("Bundle", bundle_blocks, is_essential=True),
    Section("Cache", cache_blocks, is_essential=True),
    Section("Precision", choice_blocks, is_essential=True),
    Section("Replicas", replica_blocks, is_essential=True),
    Section("Tuning", _tunings, is_essential=True),
    Section("Warnings", partial(_findings, "warning"), is_essential=True, is_per_record=False, in_upgrade="shown"),
    Section("Cures tried", _faults, is_essential=True),
    Section("Notes", partial(_findings, "info"), is_essential=True, is_per_record=False, in_upgrade="shown"),
    Section("Expected", _expectations),
    Section("Checks", _checks),
    Section("Outputs", _outputs),
    Section("Metrics", _metrics),
    Section("Classes that lost most", _classes),
    Section("Speed against the baseline", _speedups),
    Section("Capacity", capacity_blocks),
    Section("Speed", _speeds, in_upgrade="left out"),
    Section("Throughput and latency", _curves, is_per_record=False, in_upgrade="left out"),
    Section("Time by layer and precision", _engines, is_per_record=False),
    Section("What changed between engines", _differences, is_per_record=False),
    Section("Builds", _builds),
    Section("Build commands", _build_commands, is_essential=True),
    Section("Conversions", _conversions),
    Section("Inputs and outputs", _interfaces),
    Section("Provenance", _provenance, is_per_record=False),
]


def sections_of(results: Results, *, brief: bool) -> Iterator[tuple[str, list[Block], bool]]:
    """Yield the title and the blocks of each section that has something to show, and whether it is folded."""
    is_upgrade = bool(results.comparison and results.comparison.models)
    sections = [section for section in SECTIONS if not (is_upgrade and section.in_upgrade == "left out")]
    for section in sorted(sections, key=lambda section: is_upgrade and section.in_upgrade == "folded"):
        is_folded = is_upgrade and section.in_upgrade == "folded"
        if brief and is_folded:
            continue
        blocks = _joined(section, _compared(results) if section.is_per_record else [results])
        if brief and not section.is_essential:
            blocks = [replace(b, rows=b.rows_needing_attention) for b in blocks if isinstance(b, ReportTable)]
        blocks = [block for block in blocks if not isinstance(block, ReportTable) or block.rows]
        blocks = [block.without_empty_columns() if isinstance(block, ReportTable) else block for block in blocks]
        if blocks:
            yield section.title, blocks, is_folded


def _joined(section: Section, records: Sequence[Results]) -> list[Block]:
    """Return a section's blocks for several records. Tables of one title are joined; a first column names the run."""
    if len(records) == 1:
        return list(section.blocks(records[0]))
    joined: dict[tuple[str, ...], ReportTable] = {}
    others: list[Block] = []
    for record, name in zip(records, tables.record_names(records), strict=True):
        for block in section.blocks(record):
            if isinstance(block, ReportTable):
                key = (block.title, *block.headers)
                rows = [*(joined[key].rows if key in joined else ()), *((name, *row) for row in block.rows)]
                joined[key] = replace(block, headers=["Run", *block.headers], rows=rows)
            else:
                others.append(block)
    return [*joined.values(), *others]
