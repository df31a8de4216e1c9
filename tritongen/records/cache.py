"""What `cache` found and removed."""

from datetime import datetime

from tritongen.records.base import RecordModel


class CacheArea(RecordModel):
    """One area of the cache. Its figures are those after the prune, or after what a dry run would remove."""

    name: str
    holds: str
    entries: int
    bytes: int
    last_used: datetime | None = None
    in_use: int = 0
    """The entries that a running tritongen holds."""
    removed: int = 0
    removed_bytes: int = 0


class CacheUse(RecordModel):
    folder: str
    areas: tuple[CacheArea, ...]
    pruned: bool = False
    dry_run: bool = False
