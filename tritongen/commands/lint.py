"""`lint`: every load failure of a repository, with no GPU and no server."""

import re
from collections.abc import Sequence
from pathlib import Path

from tritongen.errors import BadInput, suggest
from tritongen.findings import Finding
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.linting.rules import RULES
from tritongen.options import StrPath
from tritongen.records.results import Results
from tritongen.targets.releases import release
from tritongen.workflows.options import ParsedOptions


def lint(
    repository: StrPath,
    *,
    triton: str | None = None,
    arch: str | Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    fix: bool = False,
    autocomplete: bool = True,
    strict: bool = False,
) -> Results:
    """Check any repository against a release and a fleet. With `strict`, warnings fail it too."""
    given = ParsedOptions.of({"triton": triton, "arch": arch})
    ignored = [
        code for text in ([ignore] if isinstance(ignore, str) else ignore) for code in re.split(r"[, ]+", text) if code
    ]
    for code in (code for code in ignored if code not in RULES):
        raise BadInput("option-invalid", "--ignore", f"There is no rule '{code}'.", suggest(code, RULES))
    target = Target(
        release(given.repo_settings.triton) if given.repo_settings.triton else None, given.settings.arch, autocomplete
    )
    findings, count = lint_repository(Path(repository), target, ignore=ignored, fix=fix)
    if target.release and target.release.tensorrt is None:
        message = "This release is not in tritongen's table, so plan and ONNX versions were not checked against it."
        findings.append(Finding("release-unknown", "warning", target.release.name, message, "Upgrade tritongen."))
    failing = ("error", "warning") if strict else ("error",)
    exit_code = int(any(finding.severity in failing for finding in findings))
    return Results(
        command="lint", repository=str(repository), findings=tuple(findings), exit_code=exit_code, checked=count
    )
