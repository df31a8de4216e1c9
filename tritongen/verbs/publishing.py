"""`publish`: a validated repository goes to where Triton reads it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tritongen import progress
from tritongen.comparison.loading import load_results, measured
from tritongen.errors import BadInput
from tritongen.files.places import Place
from tritongen.findings import Finding
from tritongen.measure.subject import Subject
from tritongen.records.results import Results, Validation
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.repository.merging import verify
from tritongen.repository.publishing import check_destination, publish_model
from tritongen.spec.schema import Settings
from tritongen.verbs.options import Sources, StrPath, source_list
from tritongen.verbs.verdict import conclude, results_folder


def publish(
    repository: StrPath,
    destination: StrPath,
    *,
    results: Sources = (),
    name: str | None = None,
    unvalidated: bool = False,
    dry_run: bool = False,
) -> Results:
    """Copy to a folder or an object store. Nothing is copied unless every plan and ONNX file passed validation."""
    root, place = Path(repository), Place(str(destination))
    if place.is_local and Path(place.root).resolve().is_relative_to(root.resolve()):
        raise BadInput("output-invalid", destination, "This is the repository itself, or inside it.", "Choose another.")
    chosen = list_models(root, [name] if name else [])
    # An ensemble comes after its steps.
    models = sorted(
        {each.name: each for model in chosen for each in [model, *model.members]}.values(), key=lambda m: len(m.members)
    )
    for model in models:
        if model.record is None:
            message = "It has no tritongen.json, so its files cannot be verified."
            raise BadInput("folder-not-ours", model.folder, message, "Choose the others with --name.")
        verify(model.folder, model.record)
        check_destination(place, model.name)
    default = results_folder(root, None)
    paths = [*map(Path, source_list(results))] or [default] * any(default.glob("*.json"))
    validations = [
        each for part in measured([r for path in paths for r in load_results(path)]) for each in part.validations
    ]
    findings = [f for model in judged_alone(models) for f in _unproven(model, validations, unvalidated)]
    for model in models if not dry_run and all(each.severity != "error" for each in findings) else ():
        assert model.record
        with progress.step(f"Publishing {model.name}"):
            version = publish_model(model.folder, model.record, place)
        message = f"It is version {version} there." if version else "It is there already."
        findings.append(Finding("published" if version else "unchanged", "info", model.name, message))
        if "version_policy" in model.record.config:
            message = "Its `version_policy` is left out: only the version that was published is served."
            findings.append(Finding("version-policy-replaced", "warning", model.name, message))
    is_written = any(each.code in ("published", "unchanged") for each in findings)
    done = Results(command="publish", repository=place.shown if is_written else None, findings=tuple(findings))
    return conclude(done, strict=False, ran=True)


def _unproven(model: StoredModel, validations: Sequence[Validation], allowed: bool) -> Iterator[Finding]:
    """By the digest of the very file. The latest on each GPU model holds."""
    assert model.record
    subject = Subject(model, Settings())
    archs: list[str | None] = [plan.arch for plan in model.record.plans]
    for arch in archs or [None]:
        digest, what = subject.artifact_digest(arch), f"Its plan for {arch}" if arch else "It"
        own = {e.device: e for e in validations if (e.model, e.artifact_digest) == (model.name, digest) and e.checks}
        if failed := [str(device) for device, each in own.items() if each.status == "failed"]:
            message, remedy = f"{what} failed validation on {', '.join(failed)}.", "Mend that, and validate again."
            yield Finding("validation-failed", "error", model.name, message, remedy)
        elif not own:
            remedy = "" if allowed else "Validate it, name its records with --results, or pass --unvalidated."
            yield Finding(
                "not-validated", "warning" if allowed else "error", model.name, f"{what} has no validation.", remedy
            )
        elif any(each.status == "inconclusive" for each in own.values()):
            yield Finding("validation-inconclusive", "warning", model.name, f"{what} has an inconclusive validation.")
