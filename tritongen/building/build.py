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
    """What a spec and the options ask to be built, before anything is converted or built."""

    spec: Spec
    repo_settings: RepositorySettings
    steps: PlannedSteps
    variants: Sequence[Variant]
    names: Collection[str]
    """The names of all the variants, including those that `--only-arch` leaves out."""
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
        """Return the order with shorter simulations, for plans that will next be validated on all the samples."""
        if self.repo_settings.dry_run:
            return self
        variants = [dataclasses.replace(variant, simulates="first") for variant in self.variants]
        return dataclasses.replace(self, variants=variants)

    def without(self, model: str, error: TritongenError) -> "BuildOrder":
        """Return the order with the model's variants recorded as not built, because of `error`."""
        failed = [
            _unbuilt_variant(variant, self.repo_settings, error) for variant in self.variants if variant.model == model
        ]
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
    parsed: ParsedOptions,
    *,
    refusals_fail_builds: bool = False,
    settled: Sequence[Build] = (),
    only: Collection[str] | None = None,
) -> BuildOrder:
    """Decide what to build from the sources and the options.

    With `refusals_fail_builds`, what the target Triton release cannot build is a failed build, and not bad input. The
    existing models that `settled` names are left out, and those builds stand for them. `only` names the models to
    build, in place of those that `--name` selects.
    """
    name = parsed.options.get("name")
    spec = source if isinstance(source, Spec) else load_with_services(source_list(source), parsed.settings, name)
    models, asked = spec_models(spec, parsed.settings, name)
    _check_calls(spec, models.variants)
    repo_settings = repository_settings(spec, parsed.repo_settings, list(models.variants))
    selected = models.only(asked if only is None else only)
    # Taken before the build, so that a file that changes meanwhile counts as changed.
    digests = spec_digests(models, selected.names, repo_settings)
    spec, variants = _with_traces_by_name(selected, {*spec.names, *models.names})
    repository = repo_settings.output
    assert repository
    folder = results_folder(repository, repo_settings.results)
    builds = list(settled)
    findings: list[Finding] = []
    errors: dict[str, TritongenError] = {}
    existing = existing_drafts(
        spec, parsed.settings, repo_settings, (repository, folder), builds, findings, errors, refusals_fail_builds
    )
    steps = plan_steps(spec, variants, parsed.settings)
    findings += [*notes_on(spec, steps.ensembles), *steps.findings]
    wanted = only_for(list(steps.variants), repo_settings.only_arch)
    names = {variant.name for variant in variants}
    return BuildOrder(
        spec, repo_settings, steps, wanted, names, existing, digests, refusals_fail_builds, builds, findings, errors
    )


def build_repository(order: BuildOrder) -> BuiltRepository:
    """Build the plans, write the models and lint them. An undecided `precision: auto` is refused."""
    repo_settings = order.repo_settings
    repository = repo_settings.output
    assert repository
    folder = results_folder(repository, repo_settings.results)
    builds, findings, errors = list(order.builds), list(order.findings), dict(order.errors)

    drafts = _draft_folders(order, repository, builds, errors)
    findings += [error.about(model) for model, error in errors.items()]
    _check_pipelines(order, drafts, repository, is_partial=bool(builds or repo_settings.only_arch))

    prepared_models = [model for draft in drafts for model in draft.prepared]
    plan_builds = [plan_build for model in prepared_models for plan_build in model.plan_builds]
    plan_results = build_plans(plan_builds, repo_settings.triton, dry_run=repo_settings.dry_run, results=folder)
    findings += dict.fromkeys(finding for model in prepared_models for finding in model.findings)
    findings += [plan_result.finding for plan_result in plan_results if plan_result.finding]

    records = _write_models(order, drafts, plan_results, repository, builds, findings)
    records += _write_pipelines(order, records, repository, builds, findings)

    is_written = bool(records) and not repo_settings.dry_run
    linted = LintResult([], 0, [])
    if is_written:
        linted = lint_repository(repository, Target(), only=[record.name for record in records])
    findings += [*linted.findings, *linted.not_run_findings]
    if flags := server_flags(records, repository.absolute()):
        message = f"Triton must be started with {shlex.join(flags)}."
        findings.append(Finding("server-flags", "warning", str(repository), message, "tritongen's own servers are."))
    results = Results(
        command="build",
        exit_code=next((error.exit_code for error in errors.values()), 0),
        is_dry_run=repo_settings.dry_run,
        repository=str(repository) if is_written else None,
        findings=tuple(findings),
        models=tuple(map(served_model, records)),
        builds=tuple(builds),
        choices=tuple(order.choices),
        caveats=linted.caveats,
        manifests=tuple(plan_result.manifest for plan_result in plan_results if plan_result.manifest),
        conversions=_conversions(prepared_models),
    )
    return BuiltRepository(results, repo_settings, repository, prepared_models)


def _draft_folders(
    order: BuildOrder, repository: Path, builds: list[Build], errors: dict[str, TritongenError]
) -> list[FolderDraft]:
    """Prepare every model, and add those that fail to `builds` and `errors`. Raise if one error stops them all."""
    if undecided := next((variant for variant in order.variants if variant.is_auto), None):
        message = "`precision: auto` could give the two sides different precisions, which would hide a regression."
        raise BadInput("spec-invalid", undecided.name, message, "Pin what `tritongen run` chose in the spec.")
    refused = builds if order.refusals_fail_builds else None
    drafts: list[FolderDraft] = []
    for model, group in groupby(order.variants, lambda variant: variant.model):
        variants = list(group)
        try:
            drafts += list(model_drafts(variants, order.repo_settings, repository, refused))
        except TritongenError as error:
            errors[model] = error
            builds += [_unbuilt_variant(variant, order.repo_settings, error) for variant in variants]
    drafts = [_with_digest(draft, order.digests) for draft in (*drafts, *order.existing)]
    if not drafts and len({error.finding for error in errors.values()}) == 1:
        raise next(iter(errors.values()))
    return drafts


def _check_pipelines(order: BuildOrder, drafts: Sequence[FolderDraft], repository: Path, *, is_partial: bool) -> None:
    """Raise for a mistake in a Python model or an ensemble, before time is spent on building plans."""
    pipelines = _pipelines(order, repository, [draft.record for draft in drafts], skip_incomplete=is_partial)
    for name in [*order.spec.ensembles, *(record.name for record, _ in pipelines)]:
        check_writable(repository, name)


def _write_models(
    order: BuildOrder,
    drafts: Sequence[FolderDraft],
    plan_results: Sequence[PlanResult],
    repository: Path,
    builds: list[Build],
    findings: list[Finding],
) -> list[ModelRecord]:
    """Write the drafted folders and return their records. Add to `builds` and `findings`."""
    repo_settings = order.repo_settings
    records = []
    # An existing ensemble is written only with its steps, so that it is not blamed for their absence.
    unwritten = {*order.names, *order.spec.existing_models} - {draft.name for draft in drafts}
    excluded = unwritten - {build.model for build in builds} if repo_settings.only_arch else set()
    for draft in steps_first(drafts):
        if excluded & draft.steps:
            excluded.add(draft.name)
        elif lacking := sorted(unwritten & draft.steps):
            builds.append(
                _carried_build(draft.record, repo_settings, "not run", f"Its step {lacking[0]} was not built.")
            )
            unwritten.add(draft.name)
        elif written := _write(draft, plan_results, repo_settings, repository, builds, findings):
            records.append(written)
        else:
            unwritten.add(draft.name)
    return records


def _write_pipelines(
    order: BuildOrder, members: Sequence[ModelRecord], repository: Path, builds: list[Build], findings: list[Finding]
) -> list[ModelRecord]:
    """Write the Python models, and the ensembles whose steps were built. Add to `builds` and `findings`."""
    dry_run = order.repo_settings.dry_run
    records = []
    for record, contents in _pipelines(order, repository, members, skip_incomplete=True):
        record = _stamped(record, order.digests)
        records.append(record)
        builds.append(
            Build(
                name=record.name,
                model=record.name,
                backend=record.backend,
                precision="fp32",
                status="to build" if dry_run else "built",
            )
        )
        if not dry_run:
            with locked(repository) as store:
                findings += store.install(record, contents)[1]
    return records


def _stamped(record: AnyRecord, digests: Mapping[str, str | None]) -> AnyRecord:
    return record.updated(spec_digest=digests.get(record.name))


def _with_digest(draft: FolderDraft, digests: Mapping[str, str | None]) -> FolderDraft:
    prepared = [dataclasses.replace(model, record=_stamped(model.record, digests)) for model in draft.prepared]
    carried = [(_stamped(record, digests), contents) for record, contents in draft.carried]
    return dataclasses.replace(draft, prepared=prepared, carried=carried)


def _with_traces_by_name(selected: SpecModels, names: Collection[str]) -> tuple[Spec, list[Variant]]:
    """Give each model the traced requests that name it. Python models and ensembles take only traces from `--data`."""
    from tritongen.data.traced_models import traced_models, with_own_samples

    spec, variants, overrides = selected.spec, selected.variants, selected.overrides
    traced = traced_models(overrides.data) if overrides.data else {}
    pipelines: dict[str, dict[str, Checks]] = {
        "python_models": dict(spec.python_models),
        "ensembles": dict(spec.ensembles),
    }
    for entries in pipelines.values():
        for name, declared in entries.items():
            if name in traced:
                declared = declared.updated(data=overrides.data, targets=None, expected=None)
            entries[name] = with_own_samples(declared, [name], names)
    return spec.updated(**pipelines), [
        dataclasses.replace(variant, settings=with_own_samples(variant.settings, [variant.name, variant.model], names))
        for variant in variants
    ]


def _check_calls(spec: Spec, variants: Sequence[Variant]) -> None:
    served = {*(variant.name for variant in variants), *spec.existing_models, *spec.python_models, *spec.ensembles}
    calls = {name: declared.calls for name, declared in spec.python_models.items()}
    calls |= {name: declared.calls for name, declared in spec.existing_models.items()}
    for name, callees in calls.items():
        for callee in callees:
            if callee not in served:
                message = f"It `calls` '{callee}', which is not a model of this spec."
                raise BadInput("spec-invalid", name, message, suggest(callee, served))


def build_alone(variants: Sequence[Variant], repo_settings: RepositorySettings) -> BuiltRepository:
    """Build only these variants, for a trial. What the target refuses is a failed build."""
    repository = repo_settings.output
    builds: list[Build] = []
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
    """Build the model's plan for one architecture from `graph`, and install it."""
    plan_build = prepared.plan_build_for(arch)
    model = plan_source(graph.model, plan_build.interface, plan_build.renamed, plan_build.environment.toolchain)
    (plan_result,) = build_plans([dataclasses.replace(plan_build, graph=dataclasses.replace(graph, model=model))], None)
    if plan_result.finding:
        raise Failed("build-failed", plan_build.name, plan_result.finding.message, plan_result.finding.remedy)
    with locked(repository) as store:
        (record, contents), _ = with_plans(store, prepared, [plan_result])
        store.install(record, contents | generated_files(record))


def served_model(record: ModelRecord) -> ServedModel:
    """Describe the model as its clients see it."""
    size, batching = record.interface.max_batch_size, record.interface.batching
    inputs, outputs = served_tensors(record)
    if record.is_taken_over:
        config = model_config(record)
        size = config.max_batch_size
        batching = "as its own config says" if config.input else "as Triton completes it"
        inputs = config_tensors(config, "input") or inputs
        outputs = config_tensors(config, "output") or outputs
    return ServedModel(
        name=record.name,
        max_batch_size=size,
        batching=batching,
        inputs=tuple(tensor.updated(shape=wire_shape(tensor, size > 0)) for tensor in inputs),
        outputs=tuple(tensor.updated(shape=wire_shape(tensor, size > 0)) for tensor in outputs),
    )


def _write(
    draft: FolderDraft,
    plan_results: Sequence[PlanResult],
    repo_settings: RepositorySettings,
    repository: Path,
    builds: list[Build],
    findings: list[Finding],
) -> ModelRecord | None:
    """Write one folder if all its versions were built, and return its record. Add to `builds` and `findings`."""
    built = []
    folder_builds: list[Build] = []
    for model in draft.prepared:
        results = [result for result in plan_results if result.plan_build.variant is model.variant]
        built.append((model, results))
        folder_builds += [result.build for result in results] or [_onnx_build(model, repo_settings)]
    if draft.carried:
        folder_builds.append(
            _carried_build(draft.carried[-1][0], repo_settings, "to build" if repo_settings.dry_run else "built")
        )
    # A comparison has one cell for all the versions, and shows the last build of it.
    builds += sorted(folder_builds, key=lambda build: len(draft.record.versions) > 1 and build.status == "failed")
    if repo_settings.dry_run:
        return _dry_run_record(draft.prepared[-1]) if draft.prepared else draft.record
    for model, results in built:
        is_usable = any(result.plan for result in results) if results else model.graphs[0].is_usable
        if not is_usable:
            return None
    try:
        with locked(repository) as store:
            record, notes = install_model(store, built, draft.carried)
    except Failed as error:
        findings.append(error.finding)
        return None
    findings += notes
    return record


def _carried_build(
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
    order: BuildOrder, repository: Path, records: Sequence[ModelRecord], *, skip_incomplete: bool
) -> list[Folder]:
    """Prepare the Python models, then the ensembles, which take their tensors' types from their steps as built."""
    spec, steps, repo_settings = order.spec, order.steps, order.repo_settings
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


def _dry_run_record(prepared: PreparedModel) -> ModelRecord:
    """Return the record for a dry run, with the types that TensorRT will give the inputs and outputs."""
    if not prepared.plan_builds:
        return prepared.record
    plan_build, interface = prepared.plan_builds[0], prepared.record.interface
    inputs = bound_tensors(plan_build, interface.inputs, {})
    outputs = bound_tensors(plan_build, interface.outputs, {})
    return prepared.record.updated(interface=interface.updated(inputs=inputs, outputs=outputs))


def _unbuilt_variant(variant: Variant, repo_settings: RepositorySettings, error: TritongenError) -> Build:
    return Build(
        name=variant.build_name(repo_settings.triton, None),
        model=variant.name,
        backend=variant.settings.backend or UNKNOWN.name,
        precision=variant.precision,
        triton=repo_settings.triton,
        status="not run",
        detail=error.finding.message,
    )


def _onnx_build(prepared: PreparedModel, repo_settings: RepositorySettings) -> Build:
    """Return the build of a model that is served as an ONNX file, and so has no plans."""
    status: Any = "to build" if repo_settings.dry_run else "built"
    return Build(
        name=prepared.variant.build_name(repo_settings.triton, None),
        model=prepared.record.name,
        backend=prepared.record.backend,
        precision=prepared.record.precision,
        triton=repo_settings.triton,
        status=status if prepared.graphs[0].is_usable else "failed",
    )
