"""The section on a bundle."""

from collections.abc import Iterator

from tritongen.records.results import Results
from tritongen.reports.blocks import Block, ReportTable


def bundle_blocks(results: Results) -> Iterator[Block]:
    if not (bundle := results.bundle):
        return
    rows = [
        ("Folder", bundle.folder),
        ("Files", ", ".join(bundle.files)),
        ("Image", f"{bundle.tag}, from {bundle.base_image}"),
        ("Models", ", ".join(bundle.models)),
        ("Polls", bundle.destination or ""),
        ("GPU", (", ".join(bundle.archs) or "any") if bundle.needs_gpu else "none"),
        ("Flags", " ".join(bundle.flags)),
        ("Requirements", ", ".join(bundle.requirements)),
    ]
    yield ReportTable("", ["Part", "Value"], [row for row in rows if row[1]])
