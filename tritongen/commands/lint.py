"""`lint`: every load failure of a repository, with no GPU and no server."""

import re
from collections.abc import Sequence

from tritongen.errors import UNPROVEN, BadInput, suggest
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.linting.rules import RULES
from tritongen.options import StrPath
from tritongen.publishing.opening import is_in_store, read_repository
from tritongen.records.results import Results
from tritongen.spec.options import ParsedOptions
from tritongen.targets.releases import release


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
    """Check any repository against a Triton release and a fleet.

    With `strict`, warnings and checks that did not run count.
    """
    parsed = ParsedOptions.of({"triton": triton, "arch": arch})
    texts = [ignore] if isinstance(ignore, str) else ignore
    ignored = [code for text in texts for code in re.split(r"[, ]+", text) if code]
    for code in ignored:
        if code not in RULES:
            raise BadInput("option-invalid", "--ignore", f"There is no rule '{code}'.", suggest(code, RULES))
    target = Target(
        release(parsed.repo_settings.triton) if parsed.repo_settings.triton else None,
        parsed.settings.arch,
        autocomplete,
    )
    if fix and is_in_store(repository):
        message = "An object store is changed only by `publish` and `rollback`."
        raise BadInput("option-invalid", "--fix", message, "Fix the repository that was published, and publish it.")
    opened = read_repository(repository)
    linted = lint_repository(opened.folder, target, ignore=ignored, fix=fix)
    failing = ("error", "warning") if strict else ("error",)
    exit_code = int(any(finding.severity in failing for finding in linted.findings))
    if strict and linted.not_run and not exit_code:
        exit_code = UNPROVEN
    results = Results(
        command="lint",
        repository=str(repository),
        findings=(*linted.findings, *linted.not_run_findings),
        caveats=linted.caveats,
        exit_code=exit_code,
        checked=linted.checked,
    )
    return opened.shown(results)
