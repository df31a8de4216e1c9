"""The section on the cache."""

from collections.abc import Iterator

from rich.filesize import decimal

from tritongen.records.results import Results
from tritongen.reports.blocks import Block, Paragraph, ReportTable


def cache_blocks(results: Results) -> Iterator[Block]:
    if not (cache := results.cache):
        return
    rows = [
        (
            area.name,
            decimal(area.bytes),
            area.entries,
            area.in_use or "",
            f"{area.last_used.astimezone():%Y-%m-%d %H:%M}" if area.last_used else "",
            f"{area.removed} ({decimal(area.removed_bytes)})" if area.removed else "",
            area.holds,
        )
        for area in cache.areas
    ]
    removed = "To remove" if cache.dry_run else "Removed"
    yield ReportTable("", ["Area", "Size", "Entries", "In use", "Last used", removed, "Holds"], rows)
    left = sum(area.bytes for area in cache.areas)
    freed = sum(area.removed_bytes for area in cache.areas)
    if cache.dry_run:
        yield Paragraph(f"A prune would remove {decimal(freed)}, and leave {decimal(left)} in {cache.folder}.")
    elif cache.pruned:
        yield Paragraph(f"Removed {decimal(freed)}. {cache.folder} holds {decimal(left)}.")
    else:
        yield Paragraph(f"{cache.folder} holds {decimal(left)}.")
