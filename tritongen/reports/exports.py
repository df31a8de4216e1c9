"""The matrix for other programs: JUnit for CI, and CSV for spreadsheets."""

import csv
import io
from xml.etree import ElementTree

from tritongen.records.comparison import Cell
from tritongen.records.results import Results
from tritongen.reports.tables import cell_text, printable

_COLUMNS = (
    *("model", "precision", "device", "arch", "release", "status", "simulated", "server"),
    *("throughput", "p99_ms", "engine_ms", "load_seconds", "memory_mb", "flags", "detail", "fallback"),
    "sample_origin",
)


def as_junit(results: Results) -> str:
    """Render a test case for each cell, each comparison with a live model and each other error.

    What did not run, is inconclusive or was overridden is skipped, and never passed.
    """
    cells = results.comparison.cells if results.comparison else ()
    suite = ElementTree.Element("testsuite", name=printable(f"tritongen {results.command}"))

    def case(group: str, name: str, outcome: str | None, message: str) -> None:
        testcase = ElementTree.SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        attributes = {"message": printable(message)} if outcome else {}
        ElementTree.SubElement(testcase, outcome or "system-out", attributes).text = printable(message)

    for cell in cells:
        # A cell that failed only in the baseline is skipped, since this run did not break it.
        outcome = {"passed": None, "failed": "failure" if cell.is_judged else "skipped"}.get(cell.status, "skipped")
        samples = cell.sample_origin and f"The samples were {cell.sample_origin}."
        message = " ".join(filter(None, [f"{cell_text(cell)}.", samples, cell.detail, cell.fallback]))
        case(cell.model, f"{cell.precision} on {cell.device}, {cell.release}", outcome, message)
    records = (results, *results.parts)
    for record in records:
        outcomes = {"passed": None, "failed": "skipped" if record.passed else "failure"}
        for live in record.against_live:
            for difference in live.differences:
                name = f"{difference.aspect} against the live model"
                case(
                    live.model,
                    name,
                    outcomes.get(difference.status, "skipped"),
                    f"{difference.status}: {difference.detail}",
                )
    for name in dict.fromkeys(name for record in records for name in record.unchanged):
        case(name, "unchanged", None, "The destination has it, with proof.")
    failing = {
        name
        for cell in cells
        if cell.status == "failed"
        for name in (cell.title, cell.model, f"{cell.model}_{cell.precision}")
    }
    for finding in results.findings:
        if finding.severity == "error" and finding.subject not in failing:
            case(finding.subject, finding.code, "failure", f"{finding.message} {finding.remedy}")
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_csv(results: Results) -> str:
    cells = results.comparison.cells if results.comparison else ()
    metrics = list(dict.fromkeys(name for cell in cells for name in cell.scores))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_without_formula, [*_COLUMNS, *metrics]))
    writer.writerows([*_row(cell), *(cell.scores.get(name, "") for name in metrics)] for cell in cells)
    return text.getvalue()


def _row(cell: Cell) -> list[object]:
    values = cell.model_dump() | {"flags": " ".join(cell.flags), "simulated": str(cell.simulated).lower()}
    return [_without_formula(values[column]) for column in _COLUMNS]


def _without_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula, quoted or not."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
