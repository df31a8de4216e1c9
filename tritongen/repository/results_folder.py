"""Chooses the folder for a command's results, and saves them there."""

import re
import uuid
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.findings import Finding
from tritongen.records.results import Results


def results_folder(repository: Path, requested: Path | None) -> Path:
    """Return the folder for results. It lies outside the repository, where Triton takes every folder for a model."""
    root = repository.resolve()
    if requested is None:
        named = repository if repository.name not in ("", "..") else root
        return named.with_name(f"{named.name}-results")
    if requested.resolve().is_relative_to(root) or requested.is_file():
        message = "This is a file." if requested.is_file() else "Triton would take this folder for a model."
        raise BadInput("option-invalid", "--results", message, "Choose a folder outside the repository.")
    return requested


def save(results: Results, folder: Path) -> Results:
    """Save the results in a new file, so that hosts can share a folder. Results that have a file replace it."""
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
