"""The summary at the end of a command. Names go in as `Text`, so that none is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tritongen.findings import Finding
from tritongen.records.results import Evidence, Measurement, MetricResult, Results
from tritongen.reports import sheets

_STYLES = {
    **dict.fromkeys(["passed", "yes", "built", "cached"], "green"),
    **dict.fromkeys(["failed", "error"], "bold red"),
    **dict.fromkeys(["inconclusive", "not run", "no", "warning"], "yellow"),
    **dict.fromkeys(["info", "to build"], "cyan"),
}


def plain(text: object, style: str = "") -> Text:
    return Text(sheets.printable(text), style)


def _style(cell: str) -> str:
    return _STYLES.get(cell) or _STYLES.get(cell.partition(" ")[0] * cell.startswith(("passed", "failed", "incon")), "")


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    made.min_width = min(len(title), 100)
    for header in headers:
        made.add_column(header, overflow="fold")
    for row in rows:
        made.add_row(*(plain(cell, _style(str(cell))) for cell in row))
    return made


def print_results(results: Results, console: Console) -> None:
    for part in _tables(results):
        console.print(part)
        console.print()
    for found in results.differences:
        sheet = sheets.difference_sheet(found)
        console.print(table(*sheet) if sheet.rows else plain(sheet.title, "bold"), plain(found.detail), "", sep="\n")
    for note in dict.fromkeys(part.note for part in results.parts if part.note and results.comparison):
        console.print(plain(note, "dim"), soft_wrap=True)
    for build in results.builds:
        if build.status != "failed" and build.command:
            console.print(plain(f"{build.name}: {build.command}"), soft_wrap=True)


def print_findings(findings: Iterable[Finding], console: Console) -> None:
    for finding in sorted(findings, key=lambda each: ["info", "warning", "error"].index(each.severity)):
        label = plain(f"{finding.severity} [{finding.code}] ", _STYLES[finding.severity])
        place = ":".join(str(part) for part in (finding.file, finding.line, finding.column) if part) or finding.subject
        console.print(label + plain(f"{place}: {finding.message}"), soft_wrap=True)
        if finding.fix:
            console.print(plain(f"  corrected: {finding.fix}", "green"), soft_wrap=True)
        if finding.remedy:
            console.print(plain(f"  {finding.remedy}", "dim"), soft_wrap=True)


def print_verdict(results: Results, console: Console) -> None:
    parts = results.outcomes
    open_ends = [
        f"{count} {status}"
        for status in ("not run", "inconclusive")
        if (count := sum(part.status == status for part in parts))
    ]
    verdict = (
        sheets.verdict(results)
        if results.validations or results.checked or results.comparison or results.exit_code
        else "Done"
    )
    line = plain(
        verdict, "bold yellow" if verdict == "Inconclusive" else "bold green" if results.passed else "bold red"
    )
    if results.comparison:
        line += plain(f". {results.comparison.verdict}")
    else:
        line += plain(
            f"{':' if verdict == 'Inconclusive' else ', with'} {' and '.join(open_ends)}." if open_ends else "."
        )
    if results.checked is not None:
        counts = [
            sum(finding.severity == severity for finding in results.findings) for severity in ("error", "warning")
        ]
        line += plain(" Models: {}, errors: {}, warnings: {}.".format(results.checked, *counts))
    elif results.repository:
        line += plain(f" Repository: {results.repository}")
    for path in filter(None, (results.path, *results.reports)):
        line += plain(f"\nWrote {path}")
    console.print(line, soft_wrap=True)


def where(evidence: Evidence) -> str:
    server = evidence.server
    return f" on {evidence.device}, {server.kind} Triton {server.version} ({server.detail})" if server else ""


def _metrics(title: str, metrics: Sequence[MetricResult]) -> Table:
    rows = [
        (
            *(
                m.name,
                m.status if m.max_drop is not None or m.min is not None else "no budget",
                f"{m.value:.4f}",
                f"{m.reference:.4f}",
            ),
            "{:.4f} ({:.4f} to {:.4f})".format(m.drop, *m.drop_interval),
            "" if m.max_drop is None else m.max_drop,
            ", ".join(each.name for each in m.classes[:3] if each.recall < each.reference),
        )
        for m in metrics
    ]
    return table(title, ["Metric", "Status", "Served", "Source", "Drop (95%)", "Budget", "Lost most"], rows)


def _tables(results: Results) -> Iterable[Table]:
    if results.capabilities:
        able = [(each.name, "yes" if each.available else "no", each.detail) for each in results.capabilities]
        yield table("This machine", ["", "", ""], able)
    for model in results.models:
        rows = [
            (role, tensor.name, tensor.datatype, list(tensor.shape))
            for role, tensors in (("input", model.inputs), ("output", model.outputs))
            for tensor in tensors
        ]
        title = f"{model.name}: max_batch_size {model.max_batch_size}"
        yield table(title, ["", "Tensor", "Type", "Shape for clients"], rows)
    if results.builds:
        builds = [
            (b.name, b.backend, b.status, f"{b.seconds:.1f} s" if b.seconds else b.detail.partition(". ")[0][:120])
            for b in results.builds
        ]
        yield table("Builds", ["Build", "Backend", "Status", ""], builds)
    if results.conversions:
        changes = [
            (
                c.model,
                c.precision,
                c.nodes,
                "" if c.quantized_share is None else f"{c.quantized_share:.0%}",
                len(c.fp32),
                c.simulated.detail if c.simulated else "not run",
            )
            for c in results.conversions
        ]
        yield table("Conversions", ["Model", "To", "Nodes", "Quantized", "Left in FP32", "Simulated"], changes)
    for conversion in (each for each in results.conversions if each.metrics and not results.validations):
        yield _metrics(f"Metrics of {conversion.model} in {conversion.precision}, simulated", conversion.metrics)
    for validation in (validation for validation in results.validations if validation.checks):
        checks = [(check.name, check.status, check.samples or "", check.detail) for check in validation.checks]
        version = f" version {validation.version}" if validation.version else ""
        title = f"Accuracy of {validation.model}{version}{' (simulated)' * validation.simulated}{where(validation)}"
        yield table(title, ["Check", "Status", "Samples", "Worst output"], checks)
        if (outputs := sheets.output_sheet(validation)).rows:
            yield table(*outputs)
        if validation.metrics:
            yield _metrics(f"Metrics of {validation.model}{', simulated' * validation.simulated}", validation.metrics)
    if unchecked := [(v.model, v.arch or "", v.status, v.detail) for v in results.validations if not v.checks]:
        yield table("Not validated", ["Model", "Architecture", "Status", "Why"], unchecked)
    for title in dict.fromkeys(f"Speed{where(each)}" for each in results.measurements):
        speeds = [_speed(each) for each in results.measurements if f"Speed{where(each)}" == title]
        yield table(
            title, ["Model", "Load", "Samples/s", "p50 ms", "p99 ms", "Batch", "Queue+copy+compute ms", "GPU"], speeds
        )
    if results.speedups:
        ratios = [
            (s.model, s.baseline, "{:.3f} ({:.3f} to {:.3f})".format(s.ratio, *s.interval), s.min_speedup, s.status)
            for s in results.speedups
        ]
        yield table("Speed against the baseline", ["Model", "Baseline", "Ratio (99%)", "Least", "Status"], ratios)
    for engine in results.explanations:
        shown = list(sheets.engine_sheets(engine))
        yield from (table(*sheet) for sheet in (shown if results.command == "explain" else shown[:2]))
    if results.matrix:
        yield table(
            "Jobs", ["Architecture", "Models"], [(each.arch, ", ".join(each.models)) for each in results.matrix]
        )
    if results.expectations:
        yield table(*sheets.expectation_sheet(results))
    if results.comparison:
        yield table(*sheets.matrix_sheet(results.comparison))
    for tuning in results.tunings:
        marked = [*(("", each) for each in tuning.front), ("as it was", tuning.current), ("best", tuning.best)]
        points = [
            (mark, t.setting, f"{t.throughput:,.1f}", f"{t.p99_ms:.2f}", f"{t.memory_mb:.0f}" if t.memory_mb else "")
            for mark, t in marked
        ]
        title = f"Throughput-latency front of {tuning.model}, from {len(tuning.trials)} measurements"
        yield table(title, ["", "Setting", "Samples/s", "p99 ms", "MB"], points)


def _speed(each: Measurement) -> list[str]:
    low, high = each.throughput_interval
    server, gpu = each.server_ms, each.gpu
    readings = ((gpu.utilization, "{:.0%}"), (gpu.memory_mb, "{:.0f} MB"), (gpu.power_w, "{:.0f} W")) if gpu else ()
    return [
        each.model,
        (f"{each.rate:g}/s" if each.rate else f"{each.concurrency} at once")
        + (f" x {each.batch_size}" if each.batch_size > 1 else ""),
        f"{each.throughput:,.1f} ±{(high - low) / 2 / max(each.throughput, 1e-9):.0%}"
        + f" {each.status}" * (each.status != "passed"),
        f"{each.latency_ms.p50:.2f}",
        f"{each.latency_ms.p99:.2f}",
        f"{each.achieved_batch_size:.1f}" if each.achieved_batch_size else "",
        f"{server.queue:.2f} + {server.copy_in + server.copy_out:.2f} + {server.compute:.2f}" if server else "",
        ", ".join(form.format(value) for value, form in readings if value is not None),
    ]
