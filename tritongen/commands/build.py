"""`build`: a model repository, from ONNX files or a spec."""

from typing import Any, Unpack

from tritongen.options import Options, Sources, StrPath
from tritongen.records.results import Results
from tritongen.verdict.decision import conclude
from tritongen.workflows.building import build_repository
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.saving import results_folder, save


def build(source: Sources = (), output: StrPath | None = None, **options: Unpack[Options]) -> Results:
    """Write the model repository for ONNX files, URLs or a spec."""
    built = build_repository(source, ParsedOptions.of(options, output), choose=_choose_precisions)
    repo_settings = built.repo_settings
    results = conclude(built.results, strict=repo_settings.strict)
    return (
        save(results, results_folder(built.repository, repo_settings.results))
        if repo_settings.results and not repo_settings.dry_run
        else results
    )


def _choose_precisions(*arguments: Any) -> Any:
    from tritongen.workflows.choosing import choose_precisions  # It imports all that serving needs.

    return choose_precisions(*arguments)
