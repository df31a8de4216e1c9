"""The records that `compare` and `report` are given: files, or folders of them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.text import read_text
from tritongen.records.results import Results

_REMEDY = "Give the JSON files, or the REPO-results folders, that `run`, `validate` or `bench` wrote."


def load_results(path: Path) -> list[Results]:
    if not path.is_dir():
        if _kind(path) in ("model", "plan", "tuning"):
            raise BadInput("record-invalid", path, "This is a tritongen record, but not one of results.", _REMEDY)
        return [Results.load(path)]
    files = [file for file in sorted(path.rglob("*.json")) if file.is_file() and not file.name.startswith(".")]
    # A file that does not parse is reported, since it may be a host's results cut short.
    records = [Results.load(file) for file in files if _kind(file) in ("results", None)]
    if not records:
        raise BadInput("results-missing", path, "This folder holds no results.", _REMEDY)
    return records


def measured(records: Sequence[Results]) -> list[Results]:
    """Return the records, oldest first and without repeats. A comparison is replaced by the records that it holds."""
    flat = [part for record in records for part in (measured(record.parts) if record.parts else [record])]
    # Of two copies of a record, keep the fuller one: `upgrade` adds the speed-ups to the copy in its comparison.
    flat.sort(key=lambda record: len(record.speedups) + len(record.gates))
    unique = {(record.created, record.host, record.command, record.label, record.path): record for record in flat}
    return sorted(unique.values(), key=lambda record: record.created.timestamp())


def current_publishes(records: Sequence[Results]) -> list[Results]:
    """Return the records of `publish` that judged a model which no later record validates or judges.

    The oldest is first.
    """
    current = list[Results]()
    later = set[str]()
    for record in measured(records)[::-1]:
        if set(record.candidates) - later:
            current.insert(0, record)
        later |= {*record.candidates, *record.unchanged, *(validation.model for validation in record.validations)}
    return current


def _kind(path: Path) -> object:
    with suppress(ValueError, RecursionError):
        content = json.loads(read_text(path, "a record of results"))
        is_ours = isinstance(content, dict) and "schema" in content
        return content.get("kind", "results") if is_ours else "other"
    return None
