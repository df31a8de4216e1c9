"""`cache`: shows and prunes what tritongen can make again."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from tritongen.errors import BadInput, Unavailable
from tritongen.files import holds
from tritongen.files.cache import cache_root
from tritongen.files.cache_areas import AREAS, Area, Entry, entries_of
from tritongen.files.pruning import prune_entries, remove_entry
from tritongen.findings import Finding
from tritongen.records.cache import CacheArea, CacheUse
from tritongen.records.results import Results

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def cache(
    *,
    prune: bool = False,
    older_than: str | timedelta | None = None,
    max_size: str | int | None = None,
    dry_run: bool = False,
) -> Results:
    """Show the cache by area. With `prune`, remove what no running tritongen uses: all, or what is over a limit."""
    used_before = None if older_than is None else time.time() - _seconds(older_than)
    limit = None if max_size is None else _bytes(max_size)
    if not prune and (dry_run or (used_before, limit) != (None, None)):
        message = "--older-than, --max-size and --dry-run belong to a prune."
        raise BadInput("option-invalid", "--prune", message, "Add --prune.")
    root = cache_root()
    if prune and not holds.ARE_SUPPORTED:
        message = "This system lacks the file locks that tell which entries are in use."
        raise Unavailable("cache-unwritable", root, message, "Delete the folder while no tritongen runs.")
    findings = _linked_areas(root)
    try:
        entries = [entry for area in AREAS for entry in entries_of(root, area)]
    except OSError as error:
        message = f"The cache cannot be read: {error.strerror}."
        raise Unavailable(
            "cache-unwritable", error.filename, message, "Check its permissions, or set TRITONGEN_CACHE."
        ) from error

    def remove(entry: Entry) -> bool:
        try:
            return not holds.is_held(root, entry.hold) if dry_run else remove_entry(root, entry)
        except OSError as error:
            message = f"An entry cannot be removed: {error.strerror or error}."
            remedy = "Run the prune as the user who owns the files."
            findings.append(Finding("cache-unwritable", "error", str(root / entry.area.name), message, remedy))
            return False

    removed = set(prune_entries(entries, used_before, limit, remove) if prune else ())
    areas = [
        _summary(root, area, in_area, removed) for area in AREAS if (in_area := [e for e in entries if e.area == area])
    ]
    if limit is not None and sum(area.bytes for area in areas) > limit and any(area.in_use for area in areas):
        message = "It stays over --max-size, because a running tritongen uses what is left."
        findings.append(Finding("cache-in-use", "warning", str(root), message, "Prune again when that has ended."))
    return Results(
        command="cache",
        cache=CacheUse(folder=str(root), areas=tuple(areas), pruned=prune and not dry_run, dry_run=dry_run),
        findings=tuple(dict.fromkeys(findings)),
        exit_code=int(any(finding.severity == "error" for finding in findings)),
    )


def _summary(root: Path, area: Area, entries: Sequence[Entry], removed: set[Entry]) -> CacheArea:
    left = [entry for entry in entries if entry not in removed]
    return CacheArea(
        name=area.name,
        holds=area.holds,
        entries=len(left),
        bytes=sum(entry.size for entry in left),
        last_used=datetime.fromtimestamp(max(entry.last_used for entry in left), UTC) if left else None,
        in_use=sum(holds.is_held(root, entry.hold) for entry in left),
        removed=len(entries) - len(left),
        removed_bytes=sum(entry.size for entry in entries if entry in removed),
    )


def _linked_areas(root: Path) -> list[Finding]:
    message = "This area is a link, so it is neither counted nor pruned."
    linked = (root / area.name for area in AREAS if (root / area.name).is_symlink())
    return [Finding("cache-linked", "info", str(path), message) for path in linked]


def _seconds(age: str | timedelta) -> float:
    if isinstance(age, timedelta) and age >= timedelta():
        return age.total_seconds()
    if match := re.fullmatch(rf"(\d+(?:\.\d+)?) *({'|'.join(_SECONDS)})", str(age).strip().lower()):
        return float(match[1]) * _SECONDS[match[2]]
    remedy = "Give a number and one of s, min, h, d or w, as in 30d."
    raise BadInput("option-invalid", "--older-than", f"'{age}' is not an age.", remedy)


def _bytes(size: str | int) -> int:
    """Parse a size. Text needs a unit, since someone who types 20 does not mean bytes."""
    remedy = "Give a number and a unit, as in 20GB or 500MiB."
    refusal = BadInput("option-invalid", "--max-size", f"'{size}' is not a size.", remedy)
    if isinstance(size, str) and not re.fullmatch(r"0|\d+(\.\d+)? *([kmgt]i?b|[bkmgt])", size.strip().lower()):
        raise refusal
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError as error:
        raise refusal from error
