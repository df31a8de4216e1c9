"""`run`: the main job. Build, then serve, validate, measure and explain, then report."""

from typing import Unpack

from tritongen.options import Options, Sources, StrPath, source_list
from tritongen.records.results import Results
from tritongen.server.choice import choose_server
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import layered
from tritongen.spec.schema import RepositorySettings
from tritongen.verdict.decision import conclude
from tritongen.workflows.building import build_repository
from tritongen.workflows.choosing import choose_precisions
from tritongen.workflows.on_nodes import runs_on_nodes, tools_image
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.proving import prove, save_with_report
from tritongen.workflows.saving import results_folder
from tritongen.workflows.testing import server_options_of


def run(source: Sources = (), output: StrPath | None = None, **options: Unpack[Options]) -> Results:
    """Build the repository, serve it, validate it, measure it and write the report."""
    given = ParsedOptions.of(options, output)
    choose_server(server_options_of(given, given.repo_settings), [])  # A mistyped server is reported before any work.
    repo_settings = layered(RepositorySettings, load_spec(source_list(source)), given.repo_settings)
    if runs_on_nodes(repo_settings) and not repo_settings.dry_run:
        tools_image(repo_settings)
    built = build_repository(source, given, choose=choose_precisions)
    if built.repo_settings.dry_run:
        return conclude(built.results.updated(command="run"), strict=built.repo_settings.strict)
    results = prove(built, given, server_options_of(given, built.repo_settings))
    return save_with_report(results, results_folder(built.repository, built.repo_settings.results))
