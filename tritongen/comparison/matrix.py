"""The whole comparison: every cell, what is flagged in it, and one verdict."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tritongen.comparison.changes import CellDifference, Thresholds, changed_answers, changes, memory_of
from tritongen.comparison.entries import UNSTATED, CellRecords, Key, entries_of
from tritongen.comparison.outliers import outliers
from tritongen.comparison.upgraded import summary_of, upgraded_models
from tritongen.errors import BadInput, suggest
from tritongen.findings import Finding
from tritongen.precisions import FASTEST_FIRST
from tritongen.records.comparison import Cell, Change, Comparison
from tritongen.records.results import Results, Validation

_PRECISIONS: tuple[str, ...] = FASTEST_FIRST[::-1]
_CODES = {"failed": "{}-regressed", "inconclusive": "{}-inconclusive", "not run": "not-comparable"}
_OWN_CODES: dict[tuple[str, str], str] = {
    ("outlier", "failed"): "gpu-outlier",
    ("build", "not run"): "cell-missing",
    ("answers", "failed"): "answers-changed",
}
_WAYS_TO_SETTLE = {
    "answers": "Give more real samples with --data. A random model needs a fixed seed.",
    "accuracy": "Validate both sides on more samples, or raise --max-regression.",
    "speed": "Measure both sides on their own servers with a smaller `bench: {margin: ...}`, or lower --min-speedup.",
}


def compare_records(
    arguments: Sequence[Sequence[Results]], baseline: str | None, limits: Thresholds, *, is_upgrade: bool = False
) -> tuple[Comparison, list[Finding]]:
    entries = entries_of(arguments)
    labels = {record.label for records in arguments for record in records}
    releases = list(dict.fromkeys(key[3] for key in entries))
    if not labels & set(releases):  # Labels keep the order in which they were given.
        releases.sort(key=lambda name: (name.rpartition("#")[2] if "#" in name else "", _version(name)))
    if baseline is not None and baseline not in releases:
        raise BadInput("option-invalid", "--baseline", f"No record is of '{baseline}'.", suggest(baseline, releases))
    differences: dict[Key, list[CellDifference]] = defaultdict(list)
    already_there: set[Key] = set()
    rows: dict[tuple[str, str], set[str]] = defaultdict(set)
    for model, precision, _, triton_release in entries:
        rows[model, precision].add(triton_release)
    # Rows may have different releases, so without --baseline a row is compared with its own oldest release.
    bases = {row: baseline or min(row_releases, key=releases.index) for row, row_releases in rows.items()}
    is_shared = any(len(row_releases) > 1 for row_releases in rows.values())
    for (model, precision, device, base), old in entries.items():
        later = releases[releases.index(base) + 1 :] if is_shared else ()
        for triton_release in (
            dict.fromkeys([*later, *rows[model, precision]]) if base == bases[model, precision] else ()
        ):
            key = (model, precision, device, triton_release)
            if triton_release != base:
                is_other = _named(triton_release) != _named(base)
                differences[key] += changes(
                    old, entries.get(key), device, limits, is_other_release=is_other, is_upgrade=is_upgrade
                )
                if is_upgrade and key in entries and set() < entries[key].faults <= old.faults:
                    already_there.add(key)
    _add_changed_answers(differences, entries)
    _add_outliers(differences, entries, limits)
    archs = {key[2]: entry.arch for key, entry in entries.items()}
    devices = sorted(archs, key=lambda device: (_version(archs[device] or ""), device))
    order = sorted(rows, key=lambda row: (row[0], _rank(row[1])))
    keys = [
        (*row, device, triton_release)
        for row in order
        for device in devices
        for triton_release in releases
        if (triton_release in rows[row] or is_shared) and _belongs(row, device, entries, archs)
    ]
    cells = [
        _cell(key, archs[key[2]], entries.get(key), differences[key], is_old_fault=key in already_there) for key in keys
    ]
    cells = _with_fallbacks(cells, entries)
    listed = [_change(key, change, entries, bases[key[:2]]) for key in keys for change in differences[key]]
    superseded = {cell.key for cell in cells if len(rows[cell.key[:2]]) > 1 and cell.release == bases[cell.key[:2]]}
    superseded |= {cell.key for cell in cells if is_upgrade and cell.release == baseline and cell.key not in entries}
    judged = entries.keys() - superseded
    cells = [cell.updated(is_judged=cell.key in judged) for cell in cells]
    reported = [
        cell for cell in cells if cell.is_judged or not is_upgrade
    ]  # An upgrade's own table shows the old side.
    findings = list(_findings(reported, listed, superseded, entries, already_there))
    comparison = Comparison(
        baseline=baseline or (releases[0] if is_shared else None),
        releases=tuple(releases),
        devices=tuple(devices),
        cells=tuple(cells),
        changes=tuple(listed),
        verdict=_verdict([cell for cell in cells if cell.key not in superseded], listed),
    )
    if is_upgrade:
        names = [build.model for records in arguments for record in records for build in record.builds]
        models = upgraded_models(comparison, entries, already_there, names)
        comparison = comparison.updated(models=models, verdict=summary_of(models))
    return comparison, findings


def _add_changed_answers(differences: dict[Key, list[CellDifference]], entries: dict[Key, CellRecords]) -> None:
    by_release: dict[str, list[Validation]] = defaultdict(list)
    for key, entry in entries.items():
        by_release[key[3]] += entry.versions
    for key, entry in entries.items():
        differences[key] = [*changed_answers(entry, by_release[key[3]]), *differences[key]]


def _add_outliers(
    differences: dict[Key, list[CellDifference]], entries: dict[Key, CellRecords], limits: Thresholds
) -> None:
    by_row: dict[tuple[str, str, str], dict[str, CellRecords]] = defaultdict(dict)
    for (model, precision, device, triton_release), entry in entries.items():
        by_row[model, precision, triton_release][device] = entry
    for (model, precision, triton_release), row in by_row.items():
        for device, outlier in outliers(row, limits):
            differences[model, precision, device, triton_release].append(outlier)


def _change(key: Key, difference: CellDifference, entries: dict[Key, CellRecords], base: str) -> Change:
    """Convert a difference to a stored change. A regression names the digests of the files that have it."""
    change = Change(**_place(key), **difference._asdict(), severity=difference.severity)
    entry = entries.get(key)
    if difference.severity != "error" or not entry or not entry.evidence:
        return change
    digests = entry.model_digests
    old = entries.get((*key[:3], base))
    if difference.aspect == "speed" and old and _named(base) == _named(key[3]):
        digests -= old.model_digests  # The same files on the same release were slowed by the machine.
    return change.updated(model_digests=tuple(sorted(digests)), triton=entry.evidence.triton)


def _belongs(row: tuple[str, str], device: str, entries: dict[Key, CellRecords], archs: dict[str, str | None]) -> bool:
    """Return whether the row has a cell on this device. Plans have none on the CPU, and CPU models none on a GPU."""
    row_devices = {key[2] for key in entries if key[:2] == row} if "cpu" in archs else {device}
    return device in row_devices or (device != "cpu" and row_devices != {"cpu"})


def _named(triton_release: str) -> str:
    """Return the release's name without the number that tells two runs of it apart."""
    return triton_release.partition(" #")[0]


def _version(name: str) -> tuple[int, ...]:
    """Return a key that sorts names by their numbers, with the unstated release last."""
    if name == UNSTATED:
        return (10**9,)
    return tuple(int(part) for part in re.findall(r"\d{1,9}", name))


def _rank(precision: str) -> int:
    return _PRECISIONS.index(precision) if precision in _PRECISIONS else -1


def _place(key: Key) -> dict[str, str]:
    return dict(zip(("model", "precision", "device", "release"), key, strict=True))


def _cell(
    key: Key, arch: str | None, entry: CellRecords | None, differences: Sequence[CellDifference], *, is_old_fault: bool
) -> Cell:
    if entry is None:
        return Cell(**_place(key), arch=arch, status="not run", detail="No record has it.")
    status, detail = entry.outcome
    errors = [change.detail for change in differences if change.severity == "error"]
    doubts = [change.detail for change in differences if change.status == "inconclusive"]
    if is_old_fault:
        status, detail = (
            "inconclusive",
            f"The old side fails in the same way, so this is not the upgrade's doing. {detail}",
        )
    elif status == "passed" and doubts:
        status, detail = "inconclusive", doubts[0]
    best = max(entry.measurements, key=lambda measured: measured.throughput, default=None)
    evidence = entry.evidence
    return Cell(
        **_place(key),
        arch=arch,
        status="failed" if errors else status,
        detail=" ".join(errors) or detail,
        scores=entry.scores,
        sample_origin=evidence.sample_origin if evidence else None,
        simulated=bool(evidence and evidence.simulated),
        server=evidence.server.kind if evidence and evidence.server else None,
        throughput=best.throughput if best else None,
        p99_ms=best.latency_ms.p99 if best else None,
        engine_ms=entry.explanation.ms if entry.explanation else None,
        load_seconds=evidence.load_seconds if evidence else None,
        memory_mb=memory_of(entry),
        figure=_figure(entry, differences),
        flags=tuple(dict.fromkeys(change.aspect for change in differences if change.status == "failed")),
    )


def _figure(entry: CellRecords, differences: Sequence[CellDifference]) -> str | None:
    """Return the figure that a failed or inconclusive cell shows in place of its score and throughput."""
    errors = [change for change in differences if change.severity == "error"]
    if errors or entry.outcome[0] == "failed":
        return next((change.figure for change in errors if change.figure), None) or entry.failed_figure
    return next((change.figure for change in differences if change.status == "inconclusive"), None)


def _with_fallbacks(cells: list[Cell], entries: dict[Key, CellRecords]) -> list[Cell]:
    """Give each failed cell the fastest precision of its source model that passed on that GPU and release."""

    def family(cell: Cell) -> tuple[str, str, str]:
        evidence = entries[cell.key].evidence
        return (evidence.source_model if evidence else None) or cell.model, cell.device, cell.release

    passing = defaultdict(list)
    for cell in cells:
        if cell.status == "passed":
            passing[family(cell)].append(cell.precision)
    mended = []
    for cell in cells:
        can_help = cell.status == "failed" and set(cell.flags) != {"interface"}
        others = [other for other in passing[family(cell)] if other != cell.precision] if can_help else []
        best = max(others, key=lambda other: (_rank(other) < _rank(cell.precision), _rank(other)), default=None)
        line = f"arch_precision: {{{cell.arch}: {best}}}" if cell.arch else f"precision: {best}"
        mended.append(cell.updated(fallback=line) if best else cell)
    return mended


def _findings(
    cells: Sequence[Cell],
    listed: Sequence[Change],
    superseded: set[Key],
    entries: dict[Key, CellRecords],
    already_there: set[Key],
) -> Iterator[Finding]:
    """Yield the findings of the matrix.

    A failure that only follows from a step's or a callee's is named in that model's finding.
    """
    followers = {key for key, entry in entries.items() if entry.follows_from}
    remedies = {cell.key: f"This passed there; put it in the spec: {cell.fallback}" for cell in cells if cell.fallback}
    for change in listed:
        if change.status == "passed":
            continue
        if change.key in followers and change.aspect in ("answers", "accuracy"):
            continue
        code = _OWN_CODES.get((change.aspect, change.status)) or _CODES[change.status].format(change.aspect)
        severity = "warning" if change.key in superseded else change.severity
        remedy = remedies.get(change.key, "") if severity == "error" else ""
        if change.status == "inconclusive":
            remedy = _WAYS_TO_SETTLE[change.aspect]
        yield Finding(code, severity, change.title, change.detail, remedy)
    doubted = {change.key for change in listed if (change.aspect, change.status) == ("answers", "inconclusive")}
    for cell in cells:
        if not (cell.status == "inconclusive" and cell.is_judged):
            continue
        if cell.key in already_there and cell.key not in followers:
            yield Finding("fault-already-there", "warning", cell.title, cell.detail, "Mend it on either release.")
        elif entries[cell.key].outcome[0] == "inconclusive" and cell.key not in doubted:
            message = cell.detail or "Its validation is inconclusive."
            remedy = "Its own record says what would settle it."
            yield Finding("validation-inconclusive", "warning", cell.title, message, remedy)
    explained = followers | {change.key for change in listed if change.severity == "error"}
    for cell in cells:
        if cell.status == "failed" and cell.key not in explained:
            severity = "warning" if cell.key in superseded else "error"
            yield Finding("cell-failed", severity, cell.title, cell.detail, remedies.get(cell.key, ""))


def _verdict(cells: Sequence[Cell], listed: Sequence[Change]) -> str:
    counts = {
        status: sum(cell.status == status for cell in cells)
        for status in ("failed", "passed", "inconclusive", "not run")
    }
    text = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    open_ends = sum(change.status in ("inconclusive", "not run") for change in listed)
    sentence = f"Of {len(cells)} cell{'' if len(cells) == 1 else 's'}, {text or 'none ran'}."
    if open_ends:
        sentence += f" {open_ends} comparison{' is' if open_ends == 1 else 's are'} inconclusive or could not be made."
    return sentence
