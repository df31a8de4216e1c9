"""What follows a build in `run` and `upgrade`: serve, validate, measure and explain, then report."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tritongen.building.build import BuiltRepository
from tritongen.comparison.joining import with_matrix
from tritongen.diagnosis.repair import failed_plans, repair_failed_plans
from tritongen.inference.under_test import ModelUnderTest
from tritongen.plans.schedule import build_plans
from tritongen.preparing.models import PreparedModel
from tritongen.proving import tasks
from tritongen.proving.baselines import baseline_pairs, race_baselines
from tritongen.proving.journal import Journal
from tritongen.proving.on_nodes import prove_on_nodes
from tritongen.proving.recordings import recordings_for
from tritongen.proving.tester import ModelTester
from tritongen.records.checks import Bench, Expect
from tritongen.records.results import Results, Validation
from tritongen.reports.files import write_reports
from tritongen.repository.listing import list_models
from tritongen.repository.results_folder import results_folder, save
from tritongen.runners.placement import runs_on_nodes
from tritongen.server.kinds import ServerOptions
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import Settings
from tritongen.targets.gpus import local_gpus
from tritongen.verdict.decision import conclude

if TYPE_CHECKING:
    from tritongen.proving.inspecting import Inspection


def prove(
    built: BuiltRepository,
    parsed: ParsedOptions,
    options: ServerOptions,
    *,
    capacity: bool = True,
    record: Path | None = None,
    against: Path | None = None,
) -> Results:
    """Validate, measure and explain a built repository.

    With `record`, it also records the answers there. With `against`, it also judges them by that recording.
    """
    results = built.results.updated(command="run")
    if runs_on_nodes(built.repo_settings):
        results = prove_on_nodes(built, results, record, against)
        results = _with_faults(results, built, results.validations, parsed)
        repairs = repair_failed_plans(built, results.validations, options)
        results = results.updated(findings=(*results.findings, *(repair.finding for repair in repairs)))
        return conclude(results, strict=built.repo_settings.strict)
    tester = _tested(built, parsed, options, Settings() if capacity else _without_capacity(), record, against)
    results = _with_faults(results, built, tester.journal.validations, parsed)
    repairs = repair_failed_plans(built, tester.journal.validations, options)
    tester.journal.findings += [repair.finding for repair in repairs]
    names = [model.name for model in results.models]
    prepared_models = [model for model in built.prepared_models if model.variant.name in names]
    if any(_archs_to_inspect(model) for model in prepared_models):
        results = _inspect(built.repository, prepared_models).into(results)
    return tester.concluded(results)


def _with_faults(
    results: Results, built: BuiltRepository, validations: Sequence[Validation], parsed: ParsedOptions
) -> Results:
    if parsed.options.get("locate") is False or not any(failed_plans(built, validations)):
        return results
    from tritongen.diagnosis.describing import finding_of
    from tritongen.diagnosis.faults import locate_faults

    faults = tuple(locate_faults(built, validations, parsed))
    return results.updated(faults=faults, findings=(*results.findings, *map(finding_of, faults)))


def try_out(built: BuiltRepository, parsed: ParsedOptions, options: ServerOptions) -> Results:
    """Validate and measure, for a trial that needs no verdict."""
    if runs_on_nodes(built.repo_settings):
        return prove_on_nodes(built, built.results)
    return _tested(built, parsed, options, _without_capacity()).journal.added_to(built.results)


def _without_capacity() -> Settings:
    return Settings(bench=Bench(capacity=False))


def _tested(
    built: BuiltRepository,
    parsed: ParsedOptions,
    options: ServerOptions,
    overrides: Settings,
    record: Path | None = None,
    against: Path | None = None,
) -> ModelTester:
    tester = _tester(built, [model.name for model in built.results.models], parsed, options, overrides)
    pairs = baseline_pairs(tester)
    models = [subject.stored for subject in tester.subjects]
    with recordings_for(models, built.repository, record, against) as recordings:
        task = partial(tasks.validate_and_measure, recordings=recordings)
        tester.serve_each(task, validates=True, checks_inputs=not (record or against))
    recordings.conclude(tester.journal, is_whole_repository=False)
    race_baselines(tester, pairs)
    return tester


def _tester(
    built: BuiltRepository, names: list[str], parsed: ParsedOptions, options: ServerOptions, overrides: Settings
) -> ModelTester:
    folder = results_folder(built.repository, built.repo_settings.results)
    # The records hold what the options and the spec came to, so those need not override them.
    models = list_models(built.repository, names) if names else []
    without_reference = parsed.options.copy()
    without_reference.pop("reference", None)
    subjects = [ModelUnderTest(model.as_served(), overrides, without_reference, folder) for model in models]
    pythons = {model.variant.name: model.variant.settings.builder.python for model in built.prepared_models}
    journal = Journal("run", built.repository, folder, exit_code=built.results.exit_code)
    settings = built.repo_settings
    asked_release = parsed.repo_settings.triton
    return ModelTester(subjects, options, journal, settings.strict, asked_release, pythons, settings.only_arch)


def save_with_report(results: Results, folder: Path) -> Results:
    """Save the record, and its HTML report beside it."""
    saved = save(results, folder)
    if saved.path is None:
        return saved
    page = Path(saved.path).with_suffix(".html")
    with suppress(OSError):  # The record is safe, and `report` can render it again.
        return saved.updated(reports=write_reports(with_matrix(saved), [page]).reports)
    return saved


def _archs_to_inspect(prepared: PreparedModel) -> list[str]:
    """Return the architectures of this machine's GPUs.

    With `expect`, add the others, which are judged on their builds.
    """
    here = {gpu.arch for gpu in local_gpus()}
    return [
        plan_build.arch
        for plan_build in prepared.plan_builds
        if plan_build.arch in here or prepared.record.expect != Expect()
    ]


def _inspect(repository: Path, prepared_models: list[PreparedModel]) -> "Inspection":
    from tritongen.proving.inspecting import Inspection

    inspection = Inspection()
    for prepared in prepared_models:
        (model,) = list_models(repository, [prepared.variant.name])
        inspection.builder = prepared.variant.settings.builder
        for arch in _archs_to_inspect(prepared):
            inspection.of_version(model.at(prepared.record.version), [arch], _dense_twin(prepared, arch))
    inspection.pair_up()
    return inspection


def _dense_twin(prepared: PreparedModel, arch: str) -> Path | None:
    """Build the same plan without sparsity, to measure what sparsity gained. It stays out of the repository."""
    plan_build = prepared.plan_build_for(arch)
    settings = prepared.variant.settings
    if not (plan_build.gpu and settings.builder.sparsity and plan_build.interface.pruned_layers):
        return None
    dense = prepared.variant.with_settings(builder=settings.builder.updated(sparsity=False))
    twin = dataclasses.replace(plan_build, name=f"{plan_build.name}-dense", variant=dense)
    (plan_result,) = build_plans([twin], None)
    plan = plan_result.files.get(f"model.{arch}.plan")
    return plan if isinstance(plan, Path) else None
