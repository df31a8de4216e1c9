"""The tables of a matrix, a validation and an engine, as plain text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritongen.records.comparison import Cell, Comparison
from tritongen.records.engine import Difference, Explanation
from tritongen.records.results import Evidence, OutputScore, Results, Validation
from tritongen.reports.blocks import ReportTable, StatusText

_MOST_ROWS = 12


def printable(text: object) -> str:
    """Escape control characters, which would drive a terminal and are not allowed in XML."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def matrix_rows(comparison: Comparison) -> dict[tuple[str, str, str], dict[str, Cell]]:
    """Group the cells by model, precision and Triton release, and then by device."""
    rows: dict[tuple[str, str, str], dict[str, Cell]] = {}
    for cell in comparison.cells:
        rows.setdefault((cell.model, cell.precision, cell.release), {})[cell.device] = cell
    return rows


def cell_text(cell: Cell) -> str:
    if cell.figure:
        return f"{cell.status}: {cell.figure}" + (" (simulated)" if cell.simulated else "")
    figures = [f"{value:.4f}" for value in list(cell.scores.values())[:1]]
    if cell.throughput:
        figures.append(f"{cell.throughput:,.0f}/s")
    notes = [*cell.flags, "simulated"] if cell.simulated else cell.flags
    return " ".join([cell.status, *figures]) + (f" ({', '.join(notes)})" if notes else "")


def matrix_table(comparison: Comparison) -> ReportTable:
    rows = [
        [
            *key,
            metric_of(row),
            *(StatusText(cell_text(row[device])) if device in row else "" for device in comparison.devices),
        ]
        for key, row in matrix_rows(comparison).items()
    ]
    title = f"Against {comparison.baseline}" if comparison.baseline else ""
    headers = ["Model", "Precision", "Triton release", "Metric", *comparison.devices]
    return ReportTable(title, headers, rows).without_empty_columns()


def metric_of(row: dict[str, Cell]) -> str:
    return ", ".join(dict.fromkeys(next(iter(cell.scores)) for cell in row.values() if cell.scores))


def output_table(validation: Validation) -> ReportTable:
    """Show how each output was judged in the check that sent every sample."""
    scores = max(validation.checks, key=lambda check: check.name in ("grpc", "http") and check.samples).outputs
    rows = [
        (
            score.output,
            _output_status(score),
            score.kind or "",
            _error_ratio(score),
            "" if score.changed is None else f"{score.changed:.1%}",
            score.kind_reason or "",
        )
        for score in scores
        if score.kind
    ]
    headers = ["Output", "Status", "Judged as", "Times a right conversion's error", "Decisions changed", "Because"]
    rows.sort(key=lambda row: row[1] == "passed")  # A long table is cut, and must keep what did not pass.
    return _first_rows(ReportTable(f"Outputs of {validation.model} on {validation.device}", headers, rows))


def _output_status(score: OutputScore) -> StatusText:
    if not score.passed:
        return StatusText("failed")
    return StatusText("inconclusive" if score.unproven else "passed")


def _error_ratio(score: OutputScore) -> str:
    if score.ratio is None:
        return ""
    return f"{score.ratio:.2g}" if score.max_ratio is None else f"{score.ratio:.2g} of {score.max_ratio:.2g}"


def engine_title(engine: Explanation) -> str:
    facts = [
        engine.device,
        engine.tensorrt and f"TensorRT {engine.tensorrt}",
        engine.ms and f"{engine.ms:.4g} ms a run",
    ]
    return ", ".join([engine.name, *map(str, filter(None, facts))])


def engine_tables(engine: Explanation) -> Iterator[ReportTable]:
    summary, attention = engine.summary, engine.attention
    counts = [summary.layers, summary.reformats, attention.blocks, summary.fused_attention]
    counts += [summary.sparse_weights, summary.sparse_kernels]
    headers = ["Layers", "Reformats", "Attention blocks", "Fused", "2:4 weights", "Sparse kernels"]
    known = [_known(count) for count in counts]
    if attention.fused:
        known[headers.index("Fused")] += f" in {', '.join(attention.fused)}"
    yield ReportTable(engine_title(engine), headers, [known])
    shares = [
        (share.name, share.layers, _ms(share.ms), "" if share.time_share is None else f"{share.time_share:.1%}")
        for share in (*engine.precisions, *engine.overheads)
    ]
    if shares:
        yield ReportTable("Precision and overhead", ["", "Layers", "ms", "Share of time"], shares)
    if slowest := sorted((layer for layer in engine.layers if layer.ms), key=lambda layer: -(layer.ms or 0)):
        layers = [(_short(e.name), e.precision or "", _ms(e.ms), _short(", ".join(e.nodes))) for e in slowest]
        yield _first_rows(ReportTable("Slowest layers", ["Layer", "Precision", "ms", "ONNX nodes"], layers))
    if engine.sparsity:
        rows = [
            (_short(layer.name), *map(_known, (layer.pruned, layer.eligible, layer.chosen)), "; ".join(layer.reasons))
            for layer in engine.sparsity
        ]
        headers = ["Layer", "Pruned", "Eligible", "Chosen", "What speaks against it"]
        yield _first_rows(ReportTable("2:4 sparsity", headers, rows))


def difference_table(difference: Difference) -> ReportTable:
    rows = [(_short(c.node), c.before, c.after, _ms(c.before_ms), _ms(c.after_ms)) for c in difference.changes]
    headers = ["ONNX node", "Was", "Is", "Was, ms", "Is, ms"]
    return _first_rows(ReportTable(f"{difference.name} against {difference.baseline}", headers, rows))


def record_names(records: Sequence[Results]) -> list[str]:
    """Name each record by its label, or by its Triton release and GPU. Equal names also get their time."""
    names = []
    for record in records:
        parts: list[Evidence] = [*record.validations, *record.measurements]
        triton_releases = [record.label, *(part.triton for part in parts), *(build.triton for build in record.builds)]
        devices = [*(part.device for part in parts), *(build.gpu for build in record.builds)]
        firsts = [next(filter(None, choices), "") for choices in (triton_releases, devices)]
        names.append(record.label or ", ".join(filter(None, firsts)) or record.host)
    models = [{b.model for b in r.builds} | {e.model for e in (*r.validations, *r.measurements)} for r in records]
    counts = Counter((name, model) for name, model_names in zip(names, models, strict=True) for model in model_names)
    return [
        f"{name}, {record.created:%m-%d %H:%M:%S}" if any(counts[name, model] > 1 for model in model_names) else name
        for name, record, model_names in zip(names, records, models, strict=True)
    ]


def _first_rows(table: ReportTable) -> ReportTable:
    if len(table.rows) <= _MOST_ROWS:
        return table
    return replace(table, title=f"{table.title}: {_MOST_ROWS} of {len(table.rows)}", rows=table.rows[:_MOST_ROWS])


def _short(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:28]}…{text[-31:]}"


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _known(value: int | bool | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else str(value)
