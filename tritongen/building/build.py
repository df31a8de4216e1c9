"""`build`: decide everything, build the plans, then write the repository."""

import dataclasses
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from tritongen.building.folders import FolderDraft, existing_drafts, model_drafts, steps_first
from tritongen.building.installing import install_model, with_plans
from tritongen.building.selecting import SpecModels, spec_models
from tritongen.building.spec_digests import spec_digests
from tritongen.errors import BadInput, Failed, TritongenError, suggest
from tritongen.findings import Finding
from tritongen.graph.for_plans import plan_source
from tritongen.linting.model import Target
from tritongen.linting.repository import LintResult, lint_repository
from tritongen.options import Sources, source_list
from tritongen.plans.requests import PreparedGraph
from tritongen.plans.responses import bound_tensors
from tritongen.plans.schedule import PlanResult, build_plans
from tritongen.preparing.models import PreparedModel
from tritongen.preparing.pipelines import Folder, ensemble, ensemble_order, python_model, with_pipeline
from tritongen.preparing.step_models import step_models
from tritongen.preparing.steps import PlannedSteps, plan_steps
from tritongen.pretrained.services import load_with_services, notes_on
from tritongen.records.choices import PrecisionChoice
from tritongen.records.model import AnyRecord, ModelRecord
from tritongen.records.results import Build, Conversion, Results, ServedModel
from tritongen.repository.config import config_tensors, model_config, served_tensors, wire_shape
from tritongen.repository.contents import generated_files
from tritongen.repository.recorded_settings import with_settings
from tritongen.repository.results_folder import results_folder
from tritongen.repository.server_flags import server_flags
from tritongen.repository.store import check_writable, locked
from tritongen.spec.matrix import Variant, only_for, repository_settings
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import Checks, RepositorySettings, Spec
from tritongen.targets.backends import UNKNOWN


@dataclass(frozen=True)
class BuildOrder:
    """What a spec and the options ask to be built. Nothing is converted or built yet."""

    spec: Spec
    repo_settings: RepositorySettings
    steps: PlannedSteps
    variants: Sequence[Variant]
    names: Collection[str]
    """Of all the variants, with those that `--only-arch` leaves out."""
    existing: Sequence[FolderDraft]
    digests: Mapping[str, str | None]
    refusals_fail_builds: bool
    builds: Sequence[Build]
    findings: Sequence[Finding]
    errors: Mapping[str, TritongenError]
    choices: Sequence[PrecisionChoice] = ()

    @property
    def has_auto(self) -> bool:
        return any(variant.is_auto for variant in self.variants)

    def before_validation(self) -> "BuildOrder":
        """For a build whose plans are about to be judged on all the samples, which a simulation then need not be."""
        if self.repo_settings.dry_run:
            return self
        variants = [dataclasses.replace(variant, simulates="first") for variant in self.variants]
        return dataclasses.replace(self, variants=variants)

    def without(self, model: str, error: TritongenError) -> "BuildOrder":
        failed = [_left_out(own, self.repo_settings, error) for own in self.variants if own.model == model]
        return dataclasses.replace(
            self,
            variants=[variant for variant in self.variants if variant.model != model],
            builds=[*self.builds, *failed],
            errors={**self.errors, model: error},
        )


@dataclass(frozen=True)
class BuiltRepository:
    results: Results
    repo_settings: RepositorySettings
    repository: Path
    prepared_models: Sequence[PreparedModel]


def build_order(
    source: Sources | Spec,
    given: ParsedOptions,
    *,
    refusals_fail_builds: bool = False,
    settled: Sequence[Build] = (),
    only: Collection[str] | None = None,
) -> BuildOrder:
    """With `refusals_fail_builds`, what the target release cannot build is a failed build, and not bad input.

    The existing models that `settled` names are left out, and those builds stand for them. `only` names the models to
    build, in place of those that `--name` selects.
    """
    name = given.options.get("name")
    spec = source if isinstance(source, Spec) else load_with_services(source_list(source), given.settings, name)
    models, asked = spec_models(spec, given.settings, name)
    _check_calls(spec, models.variants)
    repo_settings = repository_settings(spec, given.repo_settings, list(models.variants))
    selected = models.only(asked if only is None else only)
    # Taken before the build, so that a file that changes meanwhile counts as changed.
    digests = spec_digests(models, selected.names, repo_settings)
    spec, variants = _with_traces_by_name(selected, {*spec.names, *models.names})
    repository = repo_settings.output
    assert repository
    folder = results_folder(repository, repo_settings.results)
    builds, findings, errors = list(settled), list[Finding](), dict[str, TritongenError]()
    existing = existing_drafts(
        spec, given.settings, repo_settings, (repository, folder), builds, findings, errors, refusals_fail_builds
    )
    steps = plan_steps(spec, variants, given.settings)
    findings += [*notes_on(spec, steps.ensembles), *steps.findings]
    wanted = only_for(list(steps.variants), repo_settings.only_arch)
    names = {variant.name for variant in variants}
    return BuildOrder(
        spec, repo_settings, steps, wanted, names, existing, digests, refusals_fail_builds, builds, findings, errors
    )


def build_repository(order: BuildOrder) -> BuiltRepository:
    """`precision: auto` must have been decided, or is refused."""
    spec, repo_settings, steps, digests = order.spec, order.repo_settings, order.steps, order.digests
    repository = repo_settings.output
    assert repository
    folder = results_folder(repository, repo_settings.results)
    builds, findings, errors = list(order.builds), list(order.findings), dict(order.errors)
    refused = builds if order.refusals_fail_builds else None
    if undecided := next((variant for variant in order.variants if variant.is_auto), None):
        message = "`precision: auto` could give the two sides different precisions, which would hide a regression."
        raise BadInput("spec-invalid", undecided.name, message, "Pin what `tritongen run` chose in the spec.")
    drafts = list[FolderDraft]()
    for model, group in groupby(order.variants, lambda variant: variant.model):
        own = list(group)
        try:
            drafts += list(model_drafts(own, repo_settings, repository, refused))
        except TritongenError as error:
            errors[model] = error
            builds += [_left_out(variant, repo_settings, error) for variant in own]
    drafts = [_with_digest(draft, digests) for draft in (*drafts, *order.existing)]
    if not drafts and len({error.finding for error in errors.values()}) == 1:
        raise next(iter(errors.values()))
    findings += [error.about(model) for model, error in errors.items()]
    prepared_models = [model for draft in drafts for model in draft.prepared]
    # This raises for a mistake in a pipeline before anything is built.
    expected, is_partial = [draft.record for draft in drafts], bool(builds or repo_settings.only_arch)
    foreseen = _pipelines(spec, steps, repo_settings, repository, expected, skip_incomplete=is_partial)
    for name in [*spec.ensembles, *(record.name for record, _ in foreseen)]:
        check_writable(repository, name)
    plan_builds = [plan_build for model in prepared_models for plan_build in model.plan_builds]
    plan_results = build_plans(plan_builds, repo_settings.triton, dry_run=repo_settings.dry_run, results=folder)
    findings += dict.fromkeys(finding for model in prepared_models for finding in model.findings)
    findings += [plan_result.finding for plan_result in plan_results if plan_result.finding]
    records: list[ModelRecord] = []
    # An existing ensemble is written only with its steps, so that it is not blamed for their absence.
    unwritten = {*order.names, *spec.existing_models} - {draft.name for draft in drafts}
    excluded = unwritten - {build.model for build in builds} if repo_settings.only_arch else set()
    for draft in steps_first(drafts):
        if excluded & draft.steps:
            excluded.add(draft.name)
        elif lacking := sorted(unwritten & draft.steps):
            builds.append(_copied(draft.record, repo_settings, "not run", f"Its step {lacking[0]} was not built."))
            unwritten.add(draft.name)
        elif written := _write(draft, plan_results, repo_settings, repository, builds, findings):
            records.append(written)
        else:
            unwritten.add(draft.name)
    for record, contents in _pipelines(spec, steps, repo_settings, repository, records, skip_incomplete=True):
        record = _stamped(record, digests)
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
    linted = LintResult([], 0, [])
    if records and not repo_settings.dry_run:
        linted = lint_repository(repository, Target(), only=[record.name for record in records])
    findings += [*linted.findings, *linted.not_run_findings]
    if flags := server_flags(records, repository.absolute()):
        message = f"Triton must be started with {shlex.join(flags)}."
        findings.append(Finding("server-flags", "warning", str(repository), message, "tritongen's own servers are."))
    results = Results(
        command="build",
        exit_code=next((error.exit_code for error in errors.values()), 0),
        is_dry_run=repo_settings.dry_run,
        repository=str(repository) if records and not repo_settings.dry_run else None,
        findings=tuple(findings),
        models=tuple(map(served_model, records)),
        builds=tuple(builds),
        choices=tuple(order.choices),
        caveats=linted.caveats,
        manifests=tuple(filter(None, (plan_result.manifest for plan_result in plan_results))),
        conversions=_conversions(prepared_models),
    )
    return BuiltRepository(results, repo_settings, repository, prepared_models)


def _stamped(record: AnyRecord, digests: Mapping[str, str | None]) -> AnyRecord:
    return record.updated(spec_digest=digests.get(record.name))


def _with_digest(draft: FolderDraft, digests: Mapping[str, str | None]) -> FolderDraft:
    prepared = [dataclasses.replace(model, record=_stamped(model.record, digests)) for model in draft.prepared]
    carried = [(_stamped(record, digests), contents) for record, contents in draft.carried]
    return dataclasses.replace(draft, prepared=prepared, carried=carried)


def _with_traces_by_name(selected: SpecModels, names: Collection[str]) -> tuple[Spec, list[Variant]]:
    """Give each model the traced requests that are its own. Of `--data`, only traces fit a Python model or ensemble."""
    from tritongen.data.traced_models import traced_models, with_own_samples

    spec, variants, given = selected.spec, selected.variants, selected.overrides
    traced = traced_models(given.data) if given.data else {}
    pipelines: dict[str, dict[str, Checks]] = {
        "python_models": dict(spec.python_models),
        "ensembles": dict(spec.ensembles),
    }
    for entries in pipelines.values():
        for name, declared in entries.items():
            if name in traced:
                declared = declared.updated(data=given.data, targets=None, expected=None)
            entries[name] = with_own_samples(declared, [name], names)
    return spec.updated(**pipelines), [
        dataclasses.replace(one, settings=with_own_samples(one.settings, [one.name, one.model], names))
        for one in variants
    ]


def _check_calls(spec: Spec, variants: Sequence[Variant]) -> None:
    served = {*(variant.name for variant in variants), *spec.existing_models, *spec.python_models, *spec.ensembles}
    calls = {name: declared.calls for name, declared in spec.python_models.items()}
    calls |= {name: declared.calls for name, declared in spec.existing_models.items()}
    for name, callees in calls.items():
        for callee in (callee for callee in callees if callee not in served):
            message = f"It `calls` '{callee}', which is not a model of this spec."
            raise BadInput("spec-invalid", name, message, suggest(callee, served))


def build_alone(variants: Sequence[Variant], repo_settings: RepositorySettings) -> BuiltRepository:
    """Only these models, for a trial. What the target refuses is a failed build."""
    repository, builds = repo_settings.output, list[Build]()
    assert repository
    drafts = list(model_drafts(variants, repo_settings, repository, builds))
    prepared_models = [model for draft in drafts for model in draft.prepared]
    plan_builds = [plan_build for model in prepared_models for plan_build in model.plan_builds]
    plan_results = build_plans(plan_builds, repo_settings.triton, dry_run=repo_settings.dry_run)
    findings = [finding for model in prepared_models for finding in model.findings]
    records = [_write(draft, plan_results, repo_settings, repository, builds, findings) for draft in drafts]
    results = Results(
        command="build",
        findings=tuple(findings),
        models=tuple(map(served_model, filter(None, records))),
        builds=tuple(builds),
        conversions=_conversions(prepared_models),
    )
    return BuiltRepository(results, repo_settings, repository, prepared_models)


def _conversions(prepared_models: Sequence[PreparedModel]) -> tuple[Conversion, ...]:
    return tuple(graph.conversion for model in prepared_models for graph in model.graphs if graph.conversion)


def build_instead(prepared: PreparedModel, arch: str, graph: PreparedGraph, repository: Path) -> None:
    """Builds and installs the model for one architecture, from another graph than its own."""
    plan_build = prepared.plan_build_for(arch)
    model = plan_source(graph.model, plan_build.interface, plan_build.renamed, plan_build.environment.toolchain)
    (plan_result,) = build_plans([dataclasses.replace(plan_build, graph=dataclasses.replace(graph, model=model))], None)
    if plan_result.finding:
        raise Failed("build-failed", plan_build.name, plan_result.finding.message, plan_result.finding.remedy)
    with locked(repository) as store:
        (record, contents), _ = with_plans(store, prepared, [plan_result])
        store.install(record, contents | generated_files(record))


def served_model(record: ModelRecord) -> ServedModel:
    size, batching, roles = record.interface.max_batch_size, record.interface.batching, served_tensors(record)
    if record.is_taken_over:
        config = model_config(record)
        size, batching = config.max_batch_size, "as its own config says" if config.input else "as Triton completes it"
        roles = (config_tensors(config, "input") or roles[0], config_tensors(config, "output") or roles[1])
    inputs, outputs = (
        tuple(tensor.updated(shape=wire_shape(tensor, size > 0)) for tensor in tensors) for tensors in roles
    )
    return ServedModel(name=record.name, max_batch_size=size, batching=batching, inputs=inputs, outputs=outputs)


def _write(
    draft: FolderDraft,
    plan_results: Sequence[PlanResult],
    repo_settings: RepositorySettings,
    repository: Path,
    builds: list[Build],
    findings: list[Finding],
) -> ModelRecord | None:
    """Nothing is written unless every version can be. This adds to `builds` and `findings`."""
    built = [(model, [r for r in plan_results if r.plan_build.variant is model.variant]) for model in draft.prepared]
    own = [
        build
        for model, results in built
        for build in [result.build for result in results] or [_copy_build(model, repo_settings)]
    ]
    if draft.carried:
        own.append(_copied(draft.carried[-1][0], repo_settings, "to build" if repo_settings.dry_run else "built"))
    # A comparison has one cell for all the versions, and shows the last build of it.
    builds += sorted(own, key=lambda build: len(draft.record.versions) > 1 and build.status == "failed")
    if repo_settings.dry_run:
        return _foreseen(draft.prepared[-1]) if draft.prepared else draft.record
    if not all(any(r.plan for r in results) if results else model.graphs[0].is_usable for model, results in built):
        return None
    try:
        with locked(repository) as store:
            record, notes = install_model(store, built, draft.carried)
    except Failed as error:
        findings.append(error.finding)
        return None
    findings += notes
    return record


def _copied(
    record: ModelRecord, repo_settings: RepositorySettings, status: Any, detail: str = "Carried as it is."
) -> Build:
    return Build(
        name=record.name,
        model=record.name,
        backend=record.backend,
        precision=record.listed_precision,
        triton=repo_settings.triton,
        status=status,
        detail=detail,
    )


def _pipelines(
    spec: Spec,
    steps: PlannedSteps,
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
        if skip_incomplete and any(step.model not in (None, *members) for step in steps.ensembles[name].steps):
            continue
        built_in, declared = step_models(
            name, steps.ensembles[name], members, steps.tokenizers, repo_settings, repository
        )
        for step, _ in built_in:
            if step.name in members or step.name in spec.ensembles:
                raise BadInput("name-clash", step.name, f"A step of {name} gets this name too.", "Rename one of them.")
        members |= {record.name: record for record, _ in built_in}
        record, contents = ensemble(name, declared, members, repo_settings, repository)
        if spec.ensembles[name].has_built_in_steps:
            record = with_settings(record, steps.measuring, repository / name)
        folders += [*built_in, (with_pipeline(record, spec.ensembles[name], repository / name), contents)]
    return folders


def _foreseen(prepared: PreparedModel) -> ModelRecord:
    """For a dry run: with the types that TensorRT will give the inputs and outputs."""
    if not prepared.plan_builds:
        return prepared.record
    tensors = {
        role: bound_tensors(prepared.plan_builds[0], getattr(prepared.record.interface, role), {})
        for role in ("inputs", "outputs")
    }
    return prepared.record.updated(interface=prepared.record.interface.updated(**tensors))


def _left_out(variant: Variant, repo_settings: RepositorySettings, error: TritongenError) -> Build:
    return Build(
        name=variant.build_name(repo_settings.triton, None),
        model=variant.name,
        backend=variant.settings.backend or UNKNOWN.name,
        precision=variant.precision,
        triton=repo_settings.triton,
        status="not run",
        detail=error.finding.message,
    )


def _copy_build(prepared: PreparedModel, repo_settings: RepositorySettings) -> Build:
    return Build(
        name=prepared.variant.build_name(repo_settings.triton, None),
        model=prepared.record.name,
        backend=prepared.record.backend,
        precision=prepared.record.precision,
        triton=repo_settings.triton,
        status="failed" if not prepared.graphs[0].is_usable else "to build" if repo_settings.dry_run else "built",
    )
