"""`publish`: a validated repository goes to where Triton reads it."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tritongen import progress
from tritongen.comparison.loading import load_results, measured
from tritongen.comparison.proof import Allowed, objections
from tritongen.comparison.standing import judged_in
from tritongen.errors import BadInput
from tritongen.files.cache import cache_dir
from tritongen.files.stores import FileStore
from tritongen.findings import Finding, Severity
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.options import Sources, StrPath, source_list
from tritongen.records.results import Results
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.repository.merging import verify
from tritongen.repository.publishing import check_destination, ensembles_at, is_published, publish_model, rehearse
from tritongen.workflows.verdict import conclude, results_folder


def publish(
    repository: StrPath,
    destination: StrPath,
    *,
    results: Sources = (),
    name: str | None = None,
    unvalidated: bool = False,
    allow_inconclusive: bool = False,
    dry_run: bool = False,
) -> Results:
    """Copy to a folder or an object store. Nothing is copied unless every model, as it is now, passed validation."""
    root, place = Path(repository), FileStore(str(destination))
    if place.is_local and Path(place.root).resolve().is_relative_to(root.resolve()):
        raise BadInput("output-invalid", destination, "This is the repository itself, or inside it.", "Choose another.")
    models = _steps_first(list_models(root, [name] if name else []))
    for model in models:
        if model.record is None:
            message = "It has no tritongen.json, so its files cannot be verified."
            raise BadInput("folder-not-ours", model.folder, message, "Choose the others with --name.")
        verify(model.folder, model.record)
        check_destination(place, model.name)
    entries = list(judged_in(_records(root, results)))
    allowed, alone = Allowed(unvalidated, allow_inconclusive), {model.name for model in judged_alone(models)}
    findings = [f for model in models for f in objections(model, entries, allowed, is_step=model.name not in alone)]
    findings += _load_failures(models)
    findings += _ensembles_left_behind(models, place, allowed)
    versions: dict[str, dict[int, int]] = {}
    for model in models if not dry_run and all(finding.severity != "error" for finding in findings) else ():
        assert model.record
        with progress.step(f"Publishing {model.name}"):
            version, is_new = publish_model(model.folder, model.record, place, versions)
        versions[model.name] = {model.record.version: version}
        message = f"It is version {version} there." if is_new else "It is there already."
        findings.append(Finding("published" if is_new else "unchanged", "info", model.name, message))
        if "version_policy" in model.record.config:
            message = "Its `version_policy` is left out: only the version that was published is served."
            findings.append(Finding("version-policy-replaced", "warning", model.name, message))
    done = Results(command="publish", repository=place.shown if versions else None, findings=tuple(findings))
    return conclude(done, strict=False, ran=True)


def _steps_first(chosen: Sequence[StoredModel]) -> list[StoredModel]:
    by_name = {part.name: part for model in chosen for part in [model, *model.members]}
    return sorted(by_name.values(), key=lambda model: len(model.members))


def _records(repository: Path, given: Sources) -> list[Results]:
    """Those beside the repository are always read, so that naming other records cannot hide a failure."""
    default = results_folder(repository, None)
    paths = [*map(Path, source_list(given)), *([default] if any(default.glob("*.json")) else [])]
    return measured([record for path in paths for record in load_results(path)])


def _ensembles_left_behind(models: Sequence[StoredModel], place: FileStore, allowed: Allowed) -> Iterator[Finding]:
    """An ensemble that is live takes a new step at once, and no record shows the two together."""
    by_name = {model.name: model for model in models}
    for ensemble, steps in ensembles_at(place).items():
        used = [part for step in steps & by_name.keys() for part in [by_name[step], *by_name[step].members]]
        used = [] if ensemble in by_name else used
        if new := sorted({m.name for m in used if m.record and not is_published(m.folder, m.record, place)}):
            message = f"It is at the destination, and would run the new {', '.join(new)} without a validation."
            remedy = "" if allowed.unvalidated else "Validate and publish it with its steps, or pass --unvalidated."
            severity: Severity = "warning" if allowed.unvalidated else "error"
            yield Finding("not-validated", severity, ensemble, message, remedy)


def _load_failures(models: Sequence[StoredModel]) -> list[Finding]:
    """Lints the models as they would be at the destination, where their files have other names."""
    with tempfile.TemporaryDirectory(dir=cache_dir("jobs")) as scratch:
        for model in models:
            assert model.record
            rehearse(model.folder, model.record, Path(scratch, model.name))
        findings = lint_repository(Path(scratch), Target())[0]
    return [
        replace(
            f, message=f"Once published, it would not load: {f.message}", file=None, line=None, column=None, fix=None
        )
        for f in findings
        if f.severity == "error"
    ]
