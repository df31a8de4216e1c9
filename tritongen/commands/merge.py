"""`merge`: one repository from those that several hosts built."""

from collections import defaultdict
from pathlib import Path

from tritongen.building.build import served_model
from tritongen.errors import BadInput, Failed
from tritongen.findings import Finding
from tritongen.options import Sources, StrPath, source_list
from tritongen.records.model import OnnxRecord, plans_of
from tritongen.records.results import Results
from tritongen.repository.listing import list_models
from tritongen.repository.merging import FolderPart, differences, merged_versions, verify
from tritongen.repository.store import altered_files, check_writable, locked, read_records
from tritongen.verdict.decision import conclude


def merge(repositories: Sources, output: StrPath) -> Results:
    """Join repositories that tritongen built. With any conflict, nothing is written."""
    target = Path(output)
    findings = []
    parts: dict[str, list[list[FolderPart]]] = defaultdict(list)
    for model in (model for path in source_list(repositories) for model in list_models(Path(path))):
        if model.record is None:
            message = "It has no tritongen.json, so its files cannot be verified."
            raise BadInput("folder-not-ours", model.folder, message, "Move it away, and copy it in after the merge.")
        check_writable(target, model.name)
        for lacking in (version for version in model.built_versions if not version.is_recorded):
            message = f"Its version {lacking.version} has no tritongen.json, so its files cannot be verified."
            raise BadInput("record-invalid", model.folder, message, "Copy that repository again, or build it again.")
        parts[model.name].append([(model.folder, version.record) for version in model.built_versions if version.record])
    models = []
    with locked(target) as store:
        ready = []
        for name, copies in sorted(parts.items()):
            try:
                for part in (part for versions in copies for part in versions):
                    verify(*part)
                ready.append(merged_versions([*copies, *_already_there(target / name, copies)], target / name))
            except Failed as error:
                findings.append(error.finding)
        for records, contents in [] if findings else ready:
            installed, notes = store.install_versions(records, contents)
            models.append(served_model(installed))
            findings += notes or _listed(installed.name, [plan.arch for plan in plans_of(installed)])
    results = Results(
        command="merge", repository=str(target) if models else None, findings=tuple(findings), models=tuple(models)
    )
    return conclude(results, strict=False)


def _already_there(folder: Path, parts: list[list[FolderPart]]) -> list[list[FolderPart]]:
    """Return the output's plans for architectures that no input has. They stay only if every version matches."""
    existing = read_records(folder)
    kept: list[FolderPart] = []
    incoming_archs = {plan.arch for versions in parts for _, part in versions for plan in plans_of(part)}
    for _, wanted in parts[0]:
        record = existing.get(wanted.version)
        if not isinstance(record, OnnxRecord) or differences(record, wanted) or altered_files(folder, record):
            return []
        others = tuple(plan for plan in record.plans if plan.arch not in incoming_archs)
        if not others:
            return []
        replaced = {name for plan in record.plans if plan.arch in incoming_archs for name in record.plan_files(plan)}
        files = {name: digest for name, digest in record.files.items() if name not in replaced}
        kept.append((folder, record.updated(plans=others, files=files)))
    return [kept]


def _listed(name: str, archs: list[str]) -> list[Finding]:
    return [Finding("merged", "info", name, f"It has plans for {', '.join(archs)}.")] if archs else []
