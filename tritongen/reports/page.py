"""The HTML report: one file, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tritongen import templating
from tritongen.records.comparison import Cell
from tritongen.records.results import Evidence, Results
from tritongen.reports import sheets
from tritongen.reports.curves import curve_svg
from tritongen.reports.sheets import Sheet

_MOST_CURVES, _MOST_CLASSES = 24, 5
_FULL_HEAT = 0.1
"""The shortfall from the row's best score that gets the deepest colour."""


def as_html(results: Results) -> str:
    parts, comparison = results.parts or (results,), results.comparison
    cells = comparison.cells if comparison else ()
    engines = [(part.label, each) for part in parts for each in part.explanations if each.layers or each.sparsity]
    differences = dict.fromkeys(each for part in (results, *parts) for each in part.differences)
    page = templating.render(
        "report.html.j2",
        results=results,
        verdict=sheets.verdict(results),
        notes=list(dict.fromkeys(part.note for part in parts if part.note)),
        findings={
            severity: [each for each in results.findings if each.severity == severity]
            for severity in ("error", "warning", "info")
        },
        rows=[(key, sheets.metric_of(row), row) for key, row in sheets.matrix_rows(comparison).items()]
        if comparison
        else [],
        heat=_heat(cells),
        curves=list(_curves(parts))[:_MOST_CURVES],
        classes=_classes(parts),
        engines=[(label, each, list(sheets.engine_sheets(each))) for label, each in engines],
        differences=[(each.detail, sheets.difference_sheet(each)) for each in differences],
        expected=sheets.expectation_sheet(results),
        provenance=_provenance(parts),
    )
    return sheets.printable(page)


def _heat(cells: Sequence[Cell]) -> dict[tuple[str, ...], int]:
    """From 0 to 4: how far a cell's score is below the best of its model and precision."""
    best: dict[tuple[str, str, str], float] = {}
    firsts = [(cell, *next(iter(cell.scores.items()))) for cell in cells if cell.scores]
    for cell, name, value in firsts:
        best[cell.model, cell.precision, name] = max(value, best.get((cell.model, cell.precision, name), value))
    shortfalls = {cell.key: best[cell.model, cell.precision, name] - value for cell, name, value in firsts}
    return {key: sum(gap > _FULL_HEAT / part for part in (20, 10, 4, 1)) for key, gap in shortfalls.items()}


def _where(part: Results, each: Evidence) -> str:
    return ", ".join(filter(None, [each.model, each.device, part.label or each.triton]))


def _curves(parts: Sequence[Results]) -> Iterator[tuple[str, str]]:
    """One drawing for each source model, device and kind of server, since speeds across those do not compare."""
    drawings: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(dict)
    for part in parts:
        points = defaultdict(list)
        for each in sorted(part.measurements, key=lambda each: each.concurrency):
            kind = each.server.kind if each.server else "unknown"
            title = f"{each.source_model or each.model} on {each.device}, {kind} server"
            points[title, ", ".join(filter(None, [each.model, part.label or each.triton]))].append(
                (each.throughput, each.latency_ms.p99)
            )
        for (title, name), line in points.items():
            drawings[title][name if name not in drawings[title] else f"{name}, {part.created:%Y-%m-%d %H:%M:%S}"] = line
        for tuning in part.tunings:
            drawings[f"{tuning.model}, tuned"]["front"] = [(each.throughput, each.p99_ms) for each in tuning.front] or [
                (0, 0)
            ]
    for index, (title, series) in enumerate(drawings.items()):
        yield title, curve_svg(dict(list(series.items())[:10]), str(index))


def _classes(parts: Sequence[Results]) -> Sheet:
    rows = [
        (
            _where(part, each),
            lost.name,
            lost.samples,
            f"{lost.reference:.3f}",
            f"{lost.recall:.3f}",
            f"{lost.recall - lost.reference:+.3f}",
        )
        for part in parts
        for each in part.validations
        for classes in [metric.classes for metric in each.metrics if metric.classes][:1]
        for lost in classes[:_MOST_CLASSES]
        if lost.recall < lost.reference
    ]
    return Sheet("", ["Served as", "Class", "Samples", "Recall in the source", "Served", "Change"], rows)


def _provenance(parts: Sequence[Results]) -> Sheet:
    rows = dict.fromkeys(
        (
            _where(part, each),
            f"{part.host}, {part.created:%Y-%m-%d %H:%M}, tritongen {part.tritongen}"
            if not part.note
            else "see the note",
            f"{each.server.kind} {each.server.version} ({each.server.detail})" if each.server else "",
            each.tensorrt or "",
            (each.artifact_digest or "")[:12],
            (each.samples_digest or "")[:12],
        )
        for part in parts
        for each in (*(each for each in part.validations if each.status != "not run"), *part.measurements)
    )
    return Sheet("", ["Served as", "Recorded", "Triton", "TensorRT", "Artifact", "Samples"], list(rows))
