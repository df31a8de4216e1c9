"""Throughput against latency, as inline SVG."""

import io
import re
import warnings
from collections.abc import Mapping

from tritongen.reports.blocks import Points
from tritongen.reports.tables import printable


def curve_svg(series: Mapping[str, Points], salt: str) -> str:
    """Draw the series. Text stays text, which matplotlib escapes. `salt` keeps the ids of several drawings apart."""
    import matplotlib
    from matplotlib.figure import Figure

    style = {"svg.fonttype": "none", "svg.hashsalt": salt, "text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore")  # It warns of glyphs that its font lacks, but the browser draws the text.
        figure = Figure(figsize=(4.8, 2.8 + 0.18 * len(series)), layout="constrained")
        axes = figure.subplots()
        lines = [
            axes.plot(*zip(*points, strict=True), marker="os^Dv"[index % 5])[0]
            for index, points in enumerate(series.values())
        ]
        axes.set(xlabel="Samples a second", ylabel="p99 latency, ms")
        axes.set(xlim=(0, axes.get_xlim()[1] * 1.05), ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(lines, [f" {printable(name)[:70]}" for name in series], loc="outside lower left", frameon=False)
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    text = drawing.getvalue()
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", text[text.index("<svg") :], count=2)
