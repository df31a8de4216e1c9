"""The report formats, and writing them."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.records.results import Results

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".xml": "junit", ".csv": "csv", ".json": "json"}
_MODULES = {"html": "page", "markdown": "markdown", "junit": "exports", "csv": "exports"}


def check_report_paths(paths: Sequence[str]) -> list[Path]:
    for path in map(Path, paths):
        if path.suffix.lower() not in _FORMATS or path.is_dir():
            message = "A report's format follows from its suffix, and this is a folder or has none of them."
            raise BadInput("option-invalid", path, message, f"End the file's name in {', '.join(_FORMATS)}.")
    return [Path(path) for path in paths]


def render(results: Results, format: str) -> bytes:
    if format == "json":
        return results.to_json().encode()
    module = importlib.import_module(f"tritongen.reports.{_MODULES[format]}")
    text: str = getattr(module, f"as_{format}")(results)
    return text.encode(errors="backslashreplace")


def write_reports(results: Results, paths: Sequence[Path]) -> Results:
    for path in paths:
        content = render(results, _FORMATS[path.suffix.lower()])
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)
    return results.updated(reports=tuple(map(str, paths)))
