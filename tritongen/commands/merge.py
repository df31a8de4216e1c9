"""`merge`: one repository from those that several hosts built."""

from collections import defaultdict
from pathlib import Path

from tritongen.errors import BadInput, Failed
from tritongen.findings import Finding
from tritongen.options import Sources, StrPath, source_list
from tritongen.records.results import Results
from tritongen.repository.listing import list_models
from tritongen.repository.merging import Part, differences, merged, verify
from tritongen.repository.store import altered_files, check_writable, locked, read_record
from tritongen.workflows.building import served_model
from tritongen.workflows.verdict import conclude


def merge(repositories: Sources, output: StrPath) -> Results:
    """Join repositories that tritongen built. With any conflict, nothing is written."""
    target, findings = Path(output), []
    parts: dict[str, list[Part]] = defaultdict(list)
    for model in (model for path in source_list(repositories) for model in list_models(Path(path))):
        if model.record is None:
            message = "It has no tritongen.json, so its files cannot be verified."
            raise BadInput("folder-not-ours", model.folder, message, "Move it away, and copy it in after the merge.")
        check_writable(target, model.name)
        parts[model.name].append((model.folder, model.record))
    models = []
    with locked(target) as store:
        ready = []
        for name, own in sorted(parts.items()):
            try:
                for part in own:
                    verify(*part)
                ready.append(merged([*own, *_already_there(target / name, own)], target / name))
            except Failed as error:
                findings.append(error.finding)
        for record, contents in [] if findings else ready:
            installed, notes = store.install(record, contents)
            models.append(served_model(installed))
            findings += notes or _listed(installed.name, [plan.arch for plan in installed.plans])
    results = Results(
        command="merge", repository=str(target) if models else None, findings=tuple(findings), models=tuple(models)
    )
    return conclude(results, strict=False, ran=True)


def _already_there(folder: Path, parts: list[Part]) -> list[Part]:
    """Plans in the output for architectures that no input has stay, if they match."""
    record = read_record(folder)
    if record is None or differences(record, parts[0][1]) or altered_files(folder, record):
        return []
    given = {plan.arch for _, part in parts for plan in part.plans}
    others = tuple(plan for plan in record.plans if plan.arch not in given)
    replaced = {name for plan in record.plans if plan.arch in given for name in record.plan_files(plan)}
    files = {name: digest for name, digest in record.files.items() if name not in replaced}
    return [(folder, record.model_copy(update={"plans": others, "files": files}))] if others else []


def _listed(name: str, archs: list[str]) -> list[Finding]:
    return [Finding("merged", "info", name, f"It has plans for {', '.join(archs)}.")] if archs else []
