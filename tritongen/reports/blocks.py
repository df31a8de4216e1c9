"""The blocks that a section of a report is made of. They hold plain text, which each format escapes in its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tritongen.findings import Finding
from tritongen.records.comparison import Comparison

Row = Sequence[object]
Points = Sequence[tuple[float, float]]


class StatusText(str):
    """A value in a table that has a status. It is coloured, and decides whether a brief report has its row."""

    _status = ""

    @classmethod
    def of(cls, status: str, text: str) -> "StatusText":
        """Give a status to a text that does not start with one."""
        value = cls(text)
        value._status = status
        return value

    @property
    def tone(self) -> str:
        status = self._status or self
        if status.startswith(("passed", "built", "cached", "yes")):
            return "good"
        if status.startswith("failed"):
            return "bad"
        return "pending" if status == "to build" else "doubt"

    @property
    def needs_attention(self) -> bool:
        return (self._status or self).startswith(("failed", "inconclusive", "to build"))


@dataclass(frozen=True)
class ReportTable:
    """A table. Without a title, it is shown under its section's."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Row]
    is_folded: bool = False
    """The HTML page shows only its title until it is clicked, unless a row needs attention."""

    @property
    def rows_needing_attention(self) -> list[Row]:
        return [row for row in self.rows if any(isinstance(cell, StatusText) and cell.needs_attention for cell in row)]

    def without_empty_columns(self) -> "ReportTable":
        kept = [index for index in range(len(self.headers)) if any(row[index] != "" for row in self.rows)]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, headers=[self.headers[index] for index in kept], rows=rows)


@dataclass(frozen=True)
class Paragraph:
    text: str
    is_code: bool = False


@dataclass(frozen=True)
class FindingList:
    findings: Sequence[Finding]


@dataclass(frozen=True)
class HeatMap:
    """The matrix. The formats that cannot draw it show it as a table."""

    comparison: Comparison


@dataclass(frozen=True)
class Curves:
    """Throughput against latency, by the title of each drawing and the name of each line. Only HTML shows it."""

    drawings: Mapping[str, Mapping[str, Points]]


@dataclass(frozen=True)
class ShareBar:
    """The name, the kind and the share of each part of an engine's time. Only HTML shows it."""

    shares: Sequence[tuple[str, str, float]]


@dataclass(frozen=True)
class Bars:
    """The name, the kind and the value of each bar, drawn to one scale. Only HTML shows it."""

    title: str
    bars: Sequence[tuple[str, str, float]]


Block = Bars | ReportTable | Paragraph | FindingList | HeatMap | Curves | ShareBar
