"""`run`: the main job. Build, then serve, validate, measure and explain, then report."""

from dataclasses import replace
from typing import Unpack

from tritongen.auto_precision.search import with_precisions_chosen
from tritongen.building.build import build_order, build_repository
from tritongen.bundling.curl import commands_to_try
from tritongen.files.stores import FileStore
from tritongen.options import Options, Sources, StrPath, source_list
from tritongen.pretrained.services import load_with_services
from tritongen.proving.on_nodes import tools_image
from tritongen.proving.prove import prove, save_with_report
from tritongen.proving.tester import server_options_of
from tritongen.publishing.unchanged import select_since
from tritongen.records.results import Results
from tritongen.repository.results_folder import results_folder, save
from tritongen.runners.placement import runs_on_nodes
from tritongen.server.choice import choose_server
from tritongen.spec.matrix import layered
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import RepositorySettings
from tritongen.verdict.decision import conclude


def run(
    source: Sources = (), output: StrPath | None = None, *, since: StrPath | None = None, **options: Unpack[Options]
) -> Results:
    """Build the repository, serve it, validate it, measure it and write the report.

    With `since`, a destination of `publish`, the models that it already has with proof are left out.
    """
    parsed = ParsedOptions.for_command("run", options, output)
    choose_server(server_options_of(parsed, parsed.repo_settings), [])  # A mistyped server is reported before any work.
    spec = load_with_services(source_list(source), parsed.settings, options.get("name"))
    repo_settings = layered(RepositorySettings, spec, parsed.repo_settings)
    if runs_on_nodes(repo_settings) and not repo_settings.dry_run:
        tools_image(repo_settings)
    selection = None if since is None else select_since(spec, parsed, FileStore(str(since)))
    if selection and not selection.names:
        nothing = Results(command="run", is_dry_run=repo_settings.dry_run, is_up_to_date=True)
        results = conclude(selection.noted_in(nothing), strict=repo_settings.strict)
        folder = results_folder(selection.repository, repo_settings.results)
        return results if repo_settings.dry_run else save(results, folder)
    order = build_order(spec, parsed, only=selection.names if selection else None).before_validation()
    built = build_repository(with_precisions_chosen(order, parsed))
    if selection:
        built = replace(built, results=selection.noted_in(built.results))
    if built.repo_settings.dry_run:
        return conclude(built.results.updated(command="run"), strict=built.repo_settings.strict)
    results = prove(built, parsed, server_options_of(parsed, built.repo_settings))
    saved = save_with_report(results, results_folder(built.repository, built.repo_settings.results))
    answering = [
        validation.model for validation in saved.validations if validation.status in ("passed", "inconclusive")
    ]
    server = None if built.repo_settings.server_kind == "url" else built.repo_settings.server
    return saved.updated(try_it=commands_to_try(built.repository, answering, server))
