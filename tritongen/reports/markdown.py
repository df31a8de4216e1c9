"""A summary for a pull request or a CI step. Like the terminal's, it has detail only on what needs attention."""

import re
from collections.abc import Iterator, Sequence

from tritongen.findings import Finding
from tritongen.records.results import Results
from tritongen.reports.blocks import Block, FindingList, HeatMap, Paragraph, ReportTable, StatusText
from tritongen.reports.sections import sections_of
from tritongen.reports.tables import matrix_table, printable
from tritongen.verdict.decision import verdict_of

_MOST_FINDINGS = 50


def as_markdown(results: Results) -> str:
    verdict = verdict_of(results)
    pieces = [
        f"## tritongen {_escaped(results.command)}: {verdict.headline}",
        *filter(None, [_escaped(verdict.summary)]),
    ]
    for title, blocks, _ in sections_of(results, brief=True):
        if body := [piece for block in blocks for piece in _pieces(block)]:
            pieces += [f"### {title}", *body] if title else body
    return "\n\n".join(pieces) + "\n"


def _pieces(block: Block) -> Iterator[str]:
    match block:
        case ReportTable():
            yield from _table(block)
        case HeatMap():
            yield from _table(matrix_table(block.comparison))
        case Paragraph():
            yield f"> {_escaped(block.text)}"
        case FindingList():
            yield _findings(block.findings)


def _findings(findings: Sequence[Finding]) -> str:
    lines = [
        f"- **{finding.severity}** " + _escaped(f"{finding.subject}: {finding.message} {finding.remedy}")
        for finding in findings[:_MOST_FINDINGS]
    ]
    if len(findings) > _MOST_FINDINGS:
        lines.append(f"- and {len(findings) - _MOST_FINDINGS} more")
    return "\n".join(lines)


def _table(table: ReportTable) -> Iterator[str]:
    def cell(value: object) -> str:
        return f"**{_escaped(value)}**" if isinstance(value, StatusText) and value.tone == "bad" else _escaped(value)

    if table.title:
        yield f"**{_escaped(table.title)}**"
    rows = [map(_escaped, table.headers), ["---"] * len(table.headers), *(map(cell, row) for row in table.rows)]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(value: object) -> str:
    """Escape a value, so that no name can become a link, an image, a tag, a mention or another cell."""
    line = " ".join(printable(value).split())
    escaped = re.sub(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>\N{WORD JOINER}", escaped)
