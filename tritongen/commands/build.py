"""`build`: a model repository, from ONNX files or a spec."""

from typing import Unpack

from tritongen.building.build import build_order, build_repository
from tritongen.options import Options, Sources, StrPath
from tritongen.records.results import Results
from tritongen.repository.results_folder import results_folder, save
from tritongen.spec.options import ParsedOptions
from tritongen.verdict.decision import conclude


def build(source: Sources = (), output: StrPath | None = None, **options: Unpack[Options]) -> Results:
    """Write the model repository for ONNX files, URLs or a spec."""
    parsed = ParsedOptions.for_command("build", options, output)
    order = build_order(source, parsed)
    if order.has_auto:
        from tritongen.auto_precision.search import with_precisions_chosen  # It imports all that serving needs.

        order = with_precisions_chosen(order, parsed)
    built = build_repository(order)
    repo_settings = built.repo_settings
    results = conclude(built.results, strict=repo_settings.strict)
    if repo_settings.results and not repo_settings.dry_run:
        return save(results, results_folder(built.repository, repo_settings.results))
    return results
