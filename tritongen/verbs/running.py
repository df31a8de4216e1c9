"""`run`: the main job. Build, then serve, validate, measure and explain, then report."""

import dataclasses
import itertools
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tritongen.drafting.models import Draft
from tritongen.plans.schedule import build_plans
from tritongen.records.checks import Expect
from tritongen.records.results import Results
from tritongen.reports.files import write_reports
from tritongen.repository.listing import list_models
from tritongen.server.choice import ServerOptions, choose_server
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import layered
from tritongen.spec.schema import Job, Settings
from tritongen.targets.gpus import local_gpus
from tritongen.verbs.building import Built, build_repository
from tritongen.verbs.comparing import with_matrix
from tritongen.verbs.measuring import Session
from tritongen.verbs.on_nodes import prove_on_nodes, runs_on_nodes, tools_image
from tritongen.verbs.options import Given, Options, Sources, StrPath, source_list
from tritongen.verbs.serving import server_options
from tritongen.verbs.verdict import conclude, results_folder, save

if TYPE_CHECKING:
    from tritongen.verbs.inspecting import Inspection


def run(source: Sources = (), output: StrPath | None = None, **options: Unpack[Options]) -> Results:
    """Build the repository, serve it, validate it, measure it and write the report."""
    given = Given.of(options, output)
    choose_server(server_options(given, given.job), [])  # A mistyped server is reported before any work.
    job = layered(Job, load_spec(source_list(source)), given.job)
    if runs_on_nodes(job) and not job.dry_run:
        tools_image(job)
    built = build_repository(source, given)
    if built.job.dry_run:
        return conclude(built.results.updated(command="run"), strict=built.job.strict, ran=True)
    results = prove(built, given, server_options(given, built.job))
    return publish_results(results, results_folder(built.repository, built.job.results))


def prove(built: Built, given: Given, options: ServerOptions) -> Results:
    results = built.results.updated(command="run")
    if runs_on_nodes(built.job):
        results = prove_on_nodes(built, results)
        return conclude(results, strict=built.job.strict, ran=any(each.checks for each in results.validations))
    session = Session(built.repository, given, built.job, "run", options)
    if names := [model.name for model in results.models]:
        pythons = {each.variant.name: each.variant.settings.builder.python for each in built.drafts}
        # The records hold what the options and the spec came to, so nothing needs to override them.
        session.go(list_models(built.repository, names), Settings(), pythons)
    for each, validation in itertools.product(built.drafts, session.validations):
        lowered = any(low.conversion and not low.blueprint.calibration for low in each.lowered)
        missed = (validation.model, validation.status) == (each.variant.name, "failed") and validation.checks
        if missed and lowered and validation.arch and each.variant.settings.quantization.repair:
            from tritongen.verbs.plan_repair import repair_on_plans

            chosen = dataclasses.replace(options, builder_python=each.variant.settings.builder.python)
            session.findings.append(repair_on_plans(each, validation.arch, chosen))
    drafts = [each for each in built.drafts if each.variant.name in names]
    if any(_archs_to_inspect(each) for each in drafts):
        results = _inspect(built.repository, drafts).into(results)
    return session.concluded(results).updated(path=session.path and str(session.path))


def publish_results(results: Results, folder: Path) -> Results:
    """The record, and beside it the report."""
    saved = save(results, folder, Path(results.path) if results.path else None)
    if saved.path is None:
        return saved
    page = Path(saved.path).with_suffix(".html")
    with suppress(OSError):  # The record is safe, and `report` can render it again.
        return saved.updated(reports=write_reports(with_matrix(saved), [page]).reports)
    return saved


def _archs_to_inspect(each: Draft) -> list[str]:
    """Those of this machine's GPUs; with `expect`, also the others, as far as their builds show it."""
    here = {gpu.arch for gpu in local_gpus()}
    return [cell.arch for cell in each.cells if cell.arch in here or each.record.expect != Expect()]


def _inspect(repository: Path, drafts: list[Draft]) -> "Inspection":
    from tritongen.verbs.inspecting import Inspection

    inspection = Inspection()
    for each in drafts:
        (model,) = list_models(repository, [each.variant.name])
        inspection.python = each.variant.settings.builder.python
        for arch in _archs_to_inspect(each):
            inspection.of_model(model, [arch], _dense_twin(each, arch))
    inspection.pair_up()
    return inspection


def _dense_twin(each: Draft, arch: str) -> Path | None:
    """The only way to tell what sparsity bought. It stays in the cache, and out of the repository."""
    cell, settings = next(cell for cell in each.cells if cell.arch == arch), each.variant.settings
    if not (cell.gpu and settings.builder.sparsity and cell.interface.pruned_layers):
        return None
    dense = settings.model_copy(update={"builder": settings.builder.model_copy(update={"sparsity": False})})
    twin = dataclasses.replace(
        cell, name=f"{cell.name}-dense", variant=dataclasses.replace(each.variant, settings=dense)
    )
    (outcome,) = build_plans([twin], None)
    plan = outcome.files.get(f"model.{arch}.plan")
    return plan if isinstance(plan, Path) else None
