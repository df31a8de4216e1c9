"""From what happened to an exit code, and the record of it on disk."""

import re
import uuid
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.findings import Finding
from tritongen.records.results import Results


def conclude(results: Results, *, strict: bool, ran: bool) -> Results:
    """What this host cannot run does not fail it, unless nothing ran or `strict` is set."""
    findings = list(dict.fromkeys(results.findings))
    parts = results.outcomes
    open_ends = [part for part in parts if part.status in ("not run", "inconclusive")]
    is_open = bool(open_ends) or any(
        f.code in ("speed-inconclusive", "not-comparable", "sides-identical", "release-not-run") for f in findings
    )
    exit_code = 1 if any(finding.severity == "error" for finding in findings) else 0
    if not exit_code and (not ran or (strict and is_open)):
        reasons = "; ".join(dict.fromkeys(filter(None, (getattr(part, "detail", "") for part in open_ends))))
        message = (
            f"{len(open_ends) or 1} of {len(parts)} did not run or were inconclusive" if ran else "Nothing could run"
        )
        remedy = "Run it on a machine that has what is missing; `tritongen doctor` shows what this one has."
        if ran and (results.comparison or all(part.status != "not run" for part in open_ends)):
            remedy = "The warnings say what would settle each."
        message += f": {reasons.rstrip('.')}." if reasons else "."
        findings.append(Finding("strict" if ran else "nothing-ran", "error", results.command, message, remedy))
        exit_code = 1 if ran else 3
    return results.updated(findings=tuple(findings), exit_code=exit_code)


def results_folder(repository: Path, given: Path | None) -> Path:
    """Beside the repository, since Triton takes every folder inside for a model."""
    root = repository.resolve()
    if given is None:
        named = repository if repository.name not in ("", "..") else root
        return named.with_name(f"{named.name}-results")
    if given.resolve().is_relative_to(root) or given.is_file():
        message = "This is a file." if given.is_file() else "Triton would take this folder for a model."
        raise BadInput("option-invalid", "--results", message, "Choose a folder outside the repository.")
    return given


def save(results: Results, folder: Path) -> Results:
    """Each run has a file of its own, so hosts can share a folder. Results that have a file replace it."""
    stamp = f"{results.created:%Y%m%dT%H%M%S}-{re.sub(r'[^A-Za-z0-9.-]', '', results.host)[:40]}"
    path = Path(results.path) if results.path else folder / f"{results.command}-{stamp}-{uuid.uuid4().hex[:4]}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(path, results.updated(path=str(path)).to_json())
    except OSError as error:
        message = f"The results cannot be saved: {error.strerror}."
        finding = Finding("results-unsaved", "warning", str(folder), message, "Choose a folder with --results.")
        return results.updated(findings=(*results.findings, finding))
    return results.updated(path=str(path))
