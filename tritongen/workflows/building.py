"""`build`: decide everything, build the plans, then write the repository."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen.drafting.models import PreparedModel, prepare_model, prepare_what_builds
from tritongen.drafting.pipelines import Folder, ensemble, ensemble_order, python_model
from tritongen.errors import Failed
from tritongen.findings import Finding
from tritongen.graph.for_plans import plan_source
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.options import Sources, source_list
from tritongen.plans.requests import PreparedGraph
from tritongen.plans.responses import bound_tensors
from tritongen.plans.schedule import PlanResult, build_plans
from tritongen.records.model import ModelRecord, PlanRecord
from tritongen.records.results import Build, Results, ServedModel
from tritongen.repository.config import served_tensors, wire_shape
from tritongen.repository.contents import Contents, warmup_files
from tritongen.repository.cuda_graphs import graph_findings
from tritongen.repository.server_flags import server_flags
from tritongen.repository.store import Store, altered_files, check_writable, locked, read_record
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import expand, only_for, repository_settings
from tritongen.spec.schema import RepositorySettings, Spec
from tritongen.targets.arch import capability
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.verdict import results_folder


@dataclass(frozen=True)
class BuiltRepository:
    results: Results
    repo_settings: RepositorySettings
    repository: Path
    prepared_models: Sequence[PreparedModel]

    @property
    def anything(self) -> bool:
        return any(build.status != "not run" for build in self.results.builds)


def build_repository(source: Sources, given: ParsedOptions, *, refusals_fail_builds: bool = False) -> BuiltRepository:
    """With `refusals_fail_builds`, what the target release cannot build is a failed build, and not bad input."""
    spec = load_spec(source_list(source))
    variants = expand(spec, given.settings, given.options.get("name"))
    repo_settings = repository_settings(spec, given.repo_settings, variants)
    repository, variants = repo_settings.output, only_for(variants, repo_settings.only_arch)
    assert repository
    results_folder(repository, repo_settings.results)
    builds: list[Build] = []
    if refusals_fail_builds:
        prepared_models = [
            model for variant in variants for model in prepare_what_builds(variant, repo_settings, repository, builds)
        ]
    else:
        prepared_models = [prepare_model(variant, repo_settings, repository) for variant in variants]
    for name in [*spec.python_models, *spec.ensembles]:
        check_writable(repository, name)
    # The result is not used: this raises for a mistake in a pipeline before anything is built.
    expected = [model.record for model in prepared_models]
    _pipelines(spec, repo_settings, repository, expected, skip_incomplete=bool(builds or repo_settings.only_arch))
    plan_builds = [plan_build for model in prepared_models for plan_build in model.plan_builds]
    plan_results = build_plans(plan_builds, repo_settings.triton, dry_run=repo_settings.dry_run)
    findings = [finding for model in prepared_models for finding in model.findings]
    findings += [plan_result.finding for plan_result in plan_results if plan_result.finding]
    records: list[ModelRecord] = []
    for model in prepared_models:
        own = [plan_result for plan_result in plan_results if plan_result.plan_build.variant is model.variant]
        builds += [plan_result.build for plan_result in own] or [_copy_build(model, repo_settings)]
        if repo_settings.dry_run:
            records.append(_foreseen(model))
        elif any(plan_result.plan for plan_result in own) or (not own and model.graphs[0].is_usable):
            try:
                with locked(repository) as store:
                    record, notes = _install(store, model, own)
                records.append(record)
                findings += notes
            except Failed as error:
                findings.append(error.finding)
    for record, contents in _pipelines(spec, repo_settings, repository, records, skip_incomplete=True):
        records.append(record)
        builds.append(
            Build(
                name=record.name,
                model=record.name,
                backend=record.backend,
                precision="fp32",
                status="to build" if repo_settings.dry_run else "built",
            )
        )
        if not repo_settings.dry_run:
            with locked(repository) as store:
                findings += store.install(record, contents)[1]
    if records and not repo_settings.dry_run:
        findings += lint_repository(repository, Target(), only=[record.name for record in records])[0]
    if flags := server_flags(records, repository.absolute()):
        message = f"Triton must be started with {shlex.join(flags)}."
        findings.append(Finding("server-flags", "warning", str(repository), message, "tritongen's own servers are."))
    results = Results(
        command="build",
        repository=str(repository) if records and not repo_settings.dry_run else None,
        findings=tuple(findings),
        models=tuple(map(served_model, records)),
        builds=tuple(builds),
        manifests=tuple(filter(None, (plan_result.manifest for plan_result in plan_results))),
        conversions=tuple(graph.conversion for model in prepared_models for graph in model.graphs if graph.conversion),
    )
    return BuiltRepository(results, repo_settings, repository, prepared_models)


def build_instead(prepared: PreparedModel, arch: str, graph: PreparedGraph, repository: Path) -> None:
    """Builds and installs the model for one architecture, from another graph than its own."""
    plan_build = prepared.plan_build_for(arch)
    model = plan_source(graph.model, plan_build.interface, plan_build.renamed)
    (plan_result,) = build_plans([dataclasses.replace(plan_build, graph=dataclasses.replace(graph, model=model))], None)
    if plan_result.finding:
        raise Failed("build-failed", plan_build.name, plan_result.finding.message, plan_result.finding.remedy)
    with locked(repository) as store:
        _install(store, prepared, [plan_result])


def served_model(record: ModelRecord) -> ServedModel:
    size = record.interface.max_batch_size
    inputs, outputs = (
        tuple(tensor.model_copy(update={"shape": wire_shape(tensor, size > 0)}) for tensor in tensors)
        for tensors in served_tensors(record)
    )
    return ServedModel(
        name=record.name, max_batch_size=size, batching=record.interface.batching, inputs=inputs, outputs=outputs
    )


def _pipelines(
    spec: Spec,
    repo_settings: RepositorySettings,
    repository: Path,
    records: Sequence[ModelRecord],
    *,
    skip_incomplete: bool = False,
) -> list[Folder]:
    """An ensemble takes its tensors' types from its steps as they were built, so it comes last."""
    folders = [python_model(name, declared, repo_settings, repository) for name, declared in spec.python_models.items()]
    for name in ensemble_order(spec.ensembles):
        members = {record.name: record for record in [*records, *(record for record, _ in folders)]}
        if not skip_incomplete or all(step.model in members for step in spec.ensembles[name].steps):
            folders.append(ensemble(name, spec.ensembles[name], members, repo_settings, repository))
    return folders


def _foreseen(prepared: PreparedModel) -> ModelRecord:
    """For a dry run: with the types that TensorRT will give the inputs and outputs."""
    if not prepared.plan_builds:
        return prepared.record
    tensors = {
        role: bound_tensors(prepared.plan_builds[0], getattr(prepared.record.interface, role), {})
        for role in ("inputs", "outputs")
    }
    return prepared.record.model_copy(update={"interface": prepared.record.interface.model_copy(update=tensors)})


def _copy_build(prepared: PreparedModel, repo_settings: RepositorySettings) -> Build:
    return Build(
        name=prepared.variant.build_name(repo_settings.triton, None),
        model=prepared.record.name,
        backend=prepared.record.backend,
        precision=prepared.record.precision,
        triton=repo_settings.triton,
        status="failed" if not prepared.graphs[0].is_usable else "to build" if repo_settings.dry_run else "built",
    )


def _install(
    store: Store, prepared: PreparedModel, plan_results: Sequence[PlanResult]
) -> tuple[ModelRecord, list[Finding]]:
    version, folder = prepared.record.version, store.root / prepared.record.name
    plans = [plan_result.plan for plan_result in plan_results if plan_result.plan]
    contents = prepared.contents | {
        f"{version}/{name}": path for plan_result in plan_results for name, path in plan_result.files.items()
    }
    findings: list[Finding] = []
    if previous := read_record(folder):
        plans, contents, findings = _with_earlier_plans(folder, previous, prepared.record, plans, contents)
    record = prepared.record.model_copy(update={"plans": tuple(sorted(plans, key=lambda plan: capability(plan.arch)))})
    unchanged = ("recipe", "config", "instances", "cuda_graphs")
    if previous and all(getattr(previous, key) == getattr(record, key) for key in unchanged):
        record = record.model_copy(update={"tuned": previous.tuned})
    record, notes = store.install(record, contents | warmup_files(record))
    notes += graph_findings(record)
    served = {record.source_name(tensor.name) for tensor in served_tensors(record)[0]}
    for name in (tensor.name for tensor in record.interface.inputs if tensor.name not in served):
        message = f"TensorRT dropped the unused input '{name}', so the config has none."
        notes.append(Finding("input-dropped", "warning", record.name, message, "Clients must not send it."))
    higher = [path.name for path in folder.iterdir() if path.name.isdecimal() and int(path.name) > version]
    if higher and "version_policy" not in record.config:
        message = f"Version {version} was written, but Triton serves only the highest, {max(higher, key=int)}."
        remedy = "Delete the higher versions, or set `version_policy` under `config`."
        notes.append(Finding("version-not-served", "warning", record.name, message, remedy))
    return record, findings + notes


def _with_earlier_plans(
    folder: Path, previous: ModelRecord, record: ModelRecord, plans: list[PlanRecord], contents: Contents
) -> tuple[list[PlanRecord], Contents, list[Finding]]:
    """Plans for other architectures stay, if they are intact and were built from the same recipe."""
    others = [plan for plan in previous.plans if all(plan.arch != new.arch for new in plans)]
    if not others or previous.version != record.version:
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
