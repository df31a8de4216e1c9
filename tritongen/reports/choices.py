"""What `precision: auto` chose, and why the others lost."""

from collections.abc import Iterator

from tritongen.findings import listed
from tritongen.records.choices import PrecisionChoice, all_nodes
from tritongen.records.results import Results
from tritongen.reports.blocks import Block, ReportTable, Row


def choice_blocks(results: Results) -> Iterator[Block]:
    """Yield the table of choices. Architectures with the same choice and reasons share their rows."""
    archs_by_choice: dict[PrecisionChoice, list[str]] = {}
    for choice in results.choices:
        archs_by_choice.setdefault(choice.updated(arch=None), []).append(choice.arch or "")
    rows = list[Row]()
    for choice, archs in archs_by_choice.items():
        rows.append((choice.model, ", ".join(archs), choice.precision, "chosen", _why(choice)))
        rows += [
            ("", "", loss.precision, loss.reason, loss.detail) for loss in choice.lost if loss.reason != "not tried"
        ]
    yield ReportTable("", ["Model", "Architecture", "Precision", "Outcome", "Why"], rows)


def _why(choice: PrecisionChoice) -> str:
    why = "By simulated accuracy alone: no GPU measured its speed."
    if choice.device:
        speed = f"its engine takes {choice.throughput:,.0f} samples/s" if choice.throughput else "no other was proven"
        why = f"On {choice.device}, {speed}."
    if nodes := all_nodes(choice.kept):
        why += f" Its plan keeps {listed(nodes)} in higher precision."
    elif choice.is_repaired:
        why += " It keeps the budget after a repair."
    if choice.sparsity:
        why += " Sparse kernels are allowed."
    return why
