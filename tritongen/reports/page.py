"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Sequence

from tritongen import templating
from tritongen.records.comparison import Cell
from tritongen.records.results import Results
from tritongen.reports import tables
from tritongen.reports.blocks import Curves
from tritongen.reports.curves import curve_svg
from tritongen.reports.sections import sections_of
from tritongen.verdict.decision import verdict_of

_MOST_DRAWINGS, _MOST_LINES = 24, 10
_HEAT_STEPS = (0.005, 0.01, 0.025, 0.1)
"""Each of these shortfalls from the row's best score makes a cell one shade warmer."""


def as_html(results: Results) -> str:
    page = templating.render(
        "report.html.j2",
        results=results,
        verdict=verdict_of(results),
        sections=sections_of(results, brief=False),
        kind_of=lambda block: type(block).__name__,
        matrix_rows=tables.matrix_rows,
        metric_of=tables.metric_of,
        heat_of=_heat,
        figures_of=_figures,
    )
    return tables.printable(page)


def _heat(cells: Sequence[Cell]) -> dict[tuple[str, ...], int]:
    """Rate from 0 to 4 how far each cell's score is below the best of its model and precision."""
    best: dict[tuple[str, str, str], float] = {}
    first_scores = [(cell, *next(iter(cell.scores.items()))) for cell in cells if cell.scores]
    for cell, name, value in first_scores:
        best[cell.model, cell.precision, name] = max(value, best.get((cell.model, cell.precision, name), value))
    shortfalls = {cell.key: best[cell.model, cell.precision, name] - value for cell, name, value in first_scores}
    return {key: sum(gap > step for step in _HEAT_STEPS) for key, gap in shortfalls.items()}


def _figures(curves: Curves) -> list[tuple[str, str]]:
    """Return the title and the SVG of each drawing."""
    return [
        (title, curve_svg(dict(list(lines.items())[:_MOST_LINES]), salt=str(index)))
        for index, (title, lines) in enumerate(list(curves.drawings.items())[:_MOST_DRAWINGS])
    ]
