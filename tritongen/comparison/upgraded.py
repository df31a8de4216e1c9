"""One row for each model of an upgrade: the old side beside the new, and the verdict in words."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tritongen.comparison.changes import memory_of, race_of
from tritongen.comparison.entries import CellRecords, Key
from tritongen.records.base import Status
from tritongen.records.comparison import Aspect, Cell, Change, Comparison, UpgradedModel
from tritongen.records.results import RECORDED, RECORDED_SIZES
from tritongen.verdict.rule import worst

_WORST_FIRST: tuple[Status, ...] = ("failed", "inconclusive", "not run", "passed")
_NO_LOSS = 0.99995
"""An estimate above this reads 1.0000."""
_FAILURES: dict[Aspect, str] = {
    "build": "it no longer builds",
    "interface": "its clients will break",
    "answers": "its answers change",
    "accuracy": "it fails validation",
    "speed": "it is slower",
    "outlier": "it is worse on this GPU than on the others",
}
_DOUBTS: dict[Aspect, str] = {
    "build": "one side did not run",
    "answers": "its answers could have changed",
    "accuracy": "its accuracy could have fallen",
    "speed": "it could be slower",
}


def upgraded_models(
    comparison: Comparison, entries: Mapping[Key, CellRecords], already_there: Collection[Key], names: Sequence[str]
) -> tuple[UpgradedModel, ...]:
    """Return the rows, worst first. `names` lists all the models, so that one that was never served has a row too."""
    rows = []
    for cell in comparison.cells:
        if cell.release != comparison.baseline:
            old, new = entries.get((*cell.key[:3], comparison.baseline or "")), entries.get(cell.key)
            if old or new:
                changes = [change for change in comparison.changes if change.key == cell.key]
                rows.append(_row(cell, old, new, changes, is_old_fault=cell.key in already_there))
    served = {entry.name for entry in entries.values()}
    place = {"precision": "", "device": "", "release": comparison.releases[-1]}
    for name in dict.fromkeys(name for name in names if name not in served):
        rows.append(UpgradedModel(model=name, **place, status="not run", verdict="Not tried by itself."))
    return tuple(sorted(rows, key=lambda row: (_WORST_FIRST.index(row.status), bool(row.follows_from), row.model)))


def summary_of(rows: Sequence[UpgradedModel]) -> str:
    counts = Counter(row.status for row in rows)
    listed = ", ".join(f"{counts[status]} {status}" for status in _WORST_FIRST if counts[status])
    noun = "model" if len({row.model for row in rows}) == len(rows) else "cell"
    return f"Of {len(rows)} {noun}{'' if len(rows) == 1 else 's'}, {listed or 'none ran'}."


def _row(
    cell: Cell, old: CellRecords | None, new: CellRecords | None, changes: Sequence[Change], *, is_old_fault: bool
) -> UpgradedModel:
    is_open = any(change.status == "not run" for change in changes)
    status: Status = "inconclusive" if cell.status == "passed" and is_open else cell.status
    follows_from = new.follows_from if new else ()
    fields: dict[str, object] = {key: getattr(cell, key) for key in ("model", "precision", "device", "release")}
    fields |= {
        "status": status,
        "verdict": _in_words(status, cell, changes, follows_from, is_old_fault=is_old_fault),
        "follows_from": follows_from,
        "validation": (_against_source(old), _against_source(new)),
        "memory_mb": (old and memory_of(old), new and memory_of(new)),
    }
    replays = [version.replay for version in new.versions if version.replay] if new else []
    if replays:
        replay = min(replays, key=lambda replay: (_WORST_FIRST.index(replay.status), replay.answers == "identical"))
        fields |= {"answers": replay.answers, "answers_status": replay.status, "nearer": replay.nearer}
    if old and new and old.validation and new.validation:
        before = {metric.name: metric.value for metric in old.validation.metrics if metric.max_drop is not None}
        shared = [metric for metric in new.validation.metrics if metric.name in before]
        telling = [m for m in shared if not m.is_estimate or min(m.value, before[m.name]) < _NO_LOSS]
        if telling:
            metric = telling[0]
            fields |= {"metric": metric.name, "scores": (before[metric.name], metric.value)}
    for speed in (change for change in changes if change.aspect == "speed"):
        race = race_of(new) if new else None
        fields |= {"speed": speed.after, "speed_status": speed.status, "speed_interval": race and race.interval}
    return UpgradedModel.model_validate(fields)


def _against_source(entry: CellRecords | None) -> Status | None:
    """Return the cell's worst status against its source model.

    Return None where there is nothing but a recording to compare with, unless a check failed all the same.
    """
    statuses: list[Status] = []
    for version in entry.versions if entry else ():
        checked = [status for name, status in version.statuses if name not in (RECORDED, RECORDED_SIZES)]
        checked = [status for status in checked if status != "not run"] if version.checks else [version.status]
        statuses += [status for status in checked if version.has_reference or status == "failed"]
    return worst(statuses) if statuses else None


def _in_words(
    status: Status, cell: Cell, changes: Sequence[Change], follows_from: Sequence[str], *, is_old_fault: bool
) -> str:
    if status == "passed":
        return "Safe."
    if status == "not run":
        return f"Not run: {cell.detail.partition('. ')[0].rstrip('.')}."
    if status == "failed" and follows_from:
        return f"Not safe: it follows from {', '.join(follows_from)}."
    if status == "failed":
        reasons = [_FAILURES[change.aspect] for change in changes if change.severity == "error"]
        return f"Not safe: {', and '.join(dict.fromkeys(reasons)) or 'it fails a check'}."
    if is_old_fault:
        return "Not proven: it fails on the old side too."
    doubts = [_DOUBTS[change.aspect] for change in changes if change.status in ("inconclusive", "not run")]
    return f"Not proven: {', and '.join(dict.fromkeys(doubts)) or 'its validation is inconclusive'}."
