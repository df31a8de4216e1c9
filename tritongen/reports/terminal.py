"""The summary at the end of a command. Names go in as `Text`, so that none is read as markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tritongen.findings import Finding
from tritongen.records.results import Results
from tritongen.reports import tables
from tritongen.reports.blocks import FindingList, HeatMap, Paragraph, ReportTable, StatusText
from tritongen.reports.sections import sections_of
from tritongen.verdict.decision import verdict_of

_TONES = {"good": "green", "bad": "bold red", "doubt": "yellow", "pending": "cyan"}
_SEVERITIES = {"error": "bold red", "warning": "yellow", "info": "cyan"}


def plain(text: object, style: str = "") -> Text:
    return Text(tables.printable(text), style)


def print_verdict(results: Results, console: Console) -> None:
    verdict = verdict_of(results)
    headline = plain(verdict.headline, f"bold {_TONES[verdict.tone]}")
    rest = f". {verdict.summary}".rstrip()
    if results.checked is not None:
        severities = [finding.severity for finding in results.findings]
        errors, warnings = severities.count("error"), severities.count("warning")
        rest += f" Models: {results.checked}, errors: {errors}, warnings: {warnings}."
    elif results.repository:
        rest += f" Repository: {results.repository}"
    console.print(headline + plain(rest), soft_wrap=True)


def print_results(results: Results, console: Console, *, brief: bool = False) -> None:
    """Print what follows the verdict: the sections, and then the files that were written."""
    for title, blocks, _ in sections_of(results, brief=brief):
        for block in blocks:
            match block:
                case ReportTable():
                    console.print("", _table(block, title, console.width))
                case HeatMap():
                    console.print("", _table(tables.matrix_table(block.comparison), title, console.width))
                case Paragraph():
                    console.print(plain(f"\n{block.text}"), soft_wrap=True)
                case FindingList():
                    console.print()
                    print_findings(block.findings, console)
    closing = [plain(f"Wrote {path}") for path in (results.path, *results.reports) if path]
    if brief and _has_statuses(results):
        closing.append(plain("Add --verbose to see every table.", "dim"))
    if closing:
        console.print("", *closing, sep="\n", soft_wrap=True)
    if results.try_it:
        heading = plain("To try it, serve it, and send a request from another terminal:", "bold")
        console.print("", heading, *(plain(f"  {line}") for line in results.try_it), sep="\n", soft_wrap=True)


def print_findings(findings: Iterable[Finding], console: Console) -> None:
    for finding in findings:
        label = plain(f"{finding.severity} [{finding.code}] ", _SEVERITIES[finding.severity])
        place = ":".join(str(part) for part in (finding.file, finding.line, finding.column) if part) or finding.subject
        console.print(label + plain(f"{place}: {finding.message}"), soft_wrap=True)
        if finding.fix:
            console.print(plain(f"  corrected: {finding.fix}", "green"), soft_wrap=True)
        if finding.remedy:
            console.print(plain(f"  {finding.remedy}", "dim"), soft_wrap=True)


def _table(block: ReportTable, section_title: str, console_width: int) -> Table:
    title = block.title or section_title
    table = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    table.min_width = min(len(title), 100)
    for index, header in enumerate(block.headers):
        # A narrow terminal wraps the other columns before it breaks a name in the first.
        is_name = index == 0 and all(len(str(row[0])) <= console_width // 4 for row in block.rows)
        table.add_column(plain(header), overflow="fold", no_wrap=is_name)
    for row in block.rows:
        table.add_row(*(plain(value, _TONES[value.tone] if isinstance(value, StatusText) else "") for value in row))
    return table


def _has_statuses(results: Results) -> bool:
    """Is there a result with a status, for which --verbose shows a table?"""
    cells = results.comparison.cells if results.comparison else ()
    return any(
        (results.builds, results.validations, results.measurements, results.speedups, results.expectations, cells)
    )
