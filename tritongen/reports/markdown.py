"""A summary for a pull request or a CI step."""

import re
from collections.abc import Iterator

from tritongen.records.results import Results
from tritongen.reports.sheets import Sheet, expectation_sheet, matrix_sheet, printable, verdict

_MOST_FINDINGS = 50


def as_markdown(results: Results) -> str:
    return "\n\n".join(_blocks(results)) + "\n"


def _blocks(results: Results) -> Iterator[str]:
    yield f"## tritongen {_text(results.command)}: {verdict(results)}"
    if results.comparison:
        yield _text(results.comparison.verdict)
        yield _table(matrix_sheet(results.comparison))
    for note in dict.fromkeys(part.note for part in (results, *results.parts) if part.note):
        yield f"> {_text(note)}"
    if results.expectations:
        yield _table(expectation_sheet(results))
    findings = sorted(results.findings, key=lambda each: ["error", "warning", "info"].index(each.severity))
    lines = [f"- **{f.severity}** {_text(f'{f.subject}: {f.message} {f.remedy}')}" for f in findings[:_MOST_FINDINGS]]
    lines += [f"- and {len(findings) - _MOST_FINDINGS} more"] * (len(findings) > _MOST_FINDINGS)
    lines += [f"- {_text(f'{d.name} against {d.baseline}: {d.detail}')}" for d in results.differences if d.detail]
    if lines:
        yield "\n".join(lines)


def _table(sheet: Sheet) -> str:
    def cell(value: object) -> str:
        return f"**{_text(value)}**" if str(value).startswith("failed") else _text(value)

    rows = [map(_text, sheet.headers), ["---"] * len(sheet.headers), *(map(cell, row) for row in sheet.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(value: object) -> str:
    """No name can become a link, an image, a tag, a mention or another cell."""
    line = " ".join(printable(value).split())
    escaped = re.sub(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>\N{WORD JOINER}", escaped)
