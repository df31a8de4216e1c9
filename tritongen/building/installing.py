"""Writes one model's folder: all its versions at once, with the plans that were built and those that may stay."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tritongen.errors import Failed
from tritongen.findings import Finding
from tritongen.plans.schedule import PlanResult
from tritongen.preparing.models import PreparedModel
from tritongen.preparing.pipelines import Folder
from tritongen.preparing.versions import config_conflict
from tritongen.records.model import ModelRecord, OnnxRecord, PlanRecord, plans_of
from tritongen.repository.config import served_tensors
from tritongen.repository.contents import Contents, generated_files
from tritongen.repository.cuda_graphs import graph_findings
from tritongen.repository.listing import list_models
from tritongen.repository.store import Store, altered_files, read_record, read_records
from tritongen.targets.arch import capability

Built = tuple[PreparedModel, Sequence[PlanResult]]


def install_model(
    store: Store, built: Sequence[Built], carried: Sequence[Folder] = ()
) -> tuple[ModelRecord, list[Finding]]:
    """Install all the versions of a model, and return the record of the highest."""
    folders = [(_still_tuned(store, record), contents) for record, contents in carried]
    findings = []
    for prepared, plan_results in built:
        folder, notes = with_plans(store, prepared, plan_results)
        folders.append(folder)
        findings += notes
    folders.sort(key=lambda folder: folder[0].version)
    highest = folders[-1][0]
    records = [record.updated(tuned=highest.tuned) for record, _ in folders]
    if len(records) > 1 and (message := config_conflict(records)):
        raise Failed("versions-disagree", highest.name, message, "Build every version for the same architectures.")
    contents = {name: content for _, files in folders for name, content in files.items()}
    highest, notes = store.install_versions(records, contents | generated_files(highest))
    return highest, [
        *findings,
        *notes,
        *graph_findings(highest),
        *_dropped_inputs(highest),
        *_unserved(store.root, highest),
    ]


def with_plans(
    store: Store, prepared: PreparedModel, plan_results: Sequence[PlanResult]
) -> tuple[Folder, list[Finding]]:
    """Add the new plans to the model's record and files, with the earlier plans that still fit."""
    version, folder = prepared.record.version, store.root / prepared.record.name
    plans = [plan_result.plan for plan_result in plan_results if plan_result.plan]
    contents = prepared.contents | {
        f"{version}/{name}": path for plan_result in plan_results for name, path in plan_result.files.items()
    }
    findings: list[Finding] = []
    before = read_records(folder)
    if version in before:
        plans, contents, findings = _with_earlier_plans(folder, before[version], prepared.record, plans, contents)
    record = prepared.record.updated(plans=tuple(sorted(plans, key=lambda plan: capability(plan.arch))))
    return (_still_tuned(store, record), contents), findings


def _still_tuned(store: Store, record: ModelRecord) -> ModelRecord:
    """Keep what `tune --apply` wrote, unless the model or its config has changed."""
    folder = store.root / record.name
    previous = read_records(folder).get(record.version) or read_record(folder)
    if previous and _tuned_for(previous) == _tuned_for(record):
        return record.updated(tuned=previous.tuned)
    return record


def _tuned_for(record: ModelRecord) -> list[object]:
    """Return all that must stay the same for a tuning to hold."""
    if isinstance(record, OnnxRecord):
        return [record.recipe, record.config, record.instances, record.cuda_graphs, record.interface.sequencing]
    return [record.recipe, record.config]


def _dropped_inputs(record: ModelRecord) -> Iterator[Finding]:
    served = {record.source_name(tensor.name) for tensor in served_tensors(record)[0]}
    for tensor in record.interface.client_inputs:
        if tensor.name not in served:
            message = f"TensorRT dropped the unused input '{tensor.name}', so the config has none."
            yield Finding("input-dropped", "warning", record.name, message, "Clients must not send it.")


def _unserved(repository: Path, record: ModelRecord) -> Iterator[Finding]:
    folder, version = repository / record.name, record.version
    higher = [path.name for path in folder.glob("[1-9]*/") if path.name.isdecimal() and int(path.name) > version]
    if higher and not record.config.get("version_policy"):
        message = f"Version {version} was written, but Triton serves only the highest, {max(higher, key=int)}."
        remedy = "Delete the higher versions, or set `version_policy` under `config`."
        yield Finding("version-not-served", "warning", record.name, message, remedy)
    elif len(record.versions) > 1:
        served = list_models(repository, [record.name])[0].served_versions
        if idle := [str(number) for number in record.versions if number not in served]:
            message = f"These versions are written, but not served, and so they are not validated: {', '.join(idle)}."
            remedy = "To serve them, change `version_policy` under `config`."
            yield Finding("version-not-served", "info", record.name, message, remedy)


def _with_earlier_plans(
    folder: Path, previous: ModelRecord, record: ModelRecord, plans: list[PlanRecord], contents: Contents
) -> tuple[list[PlanRecord], Contents, list[Finding]]:
    """Keep the plans for other architectures, if they are intact and were built from the same recipe."""
    others = [plan for plan in plans_of(previous) if all(plan.arch != new.arch for new in plans)]
    if not others:
        return plans, contents, []
    altered = altered_files(folder, previous)
    toolchains = {plan.toolchain.version for plan in plans}
    dropped = []
    for plan in others:
        names = previous.plan_files(plan)
        if (
            previous.recipe == record.recipe
            and {plan.toolchain.version} == toolchains
            and not set(names) & set(altered)
        ):
            plans, contents = [*plans, plan], contents | {name: folder / name for name in names}
        else:
            dropped.append(plan.arch)
    message = f"The earlier plans for {', '.join(dropped)} do not match this build, and were removed."
    finding = Finding("plans-dropped", "warning", record.name, message, "Build them again.")
    return plans, contents, [finding] if dropped else []
