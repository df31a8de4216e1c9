"""`compare` and `report`: they read records, and start no server."""

from pathlib import Path

from tritongen.comparison.changes import Thresholds
from tritongen.comparison.joining import compared_records, thresholds, with_matrix, with_regressions_saved
from tritongen.comparison.loading import load_results
from tritongen.errors import BadInput
from tritongen.options import Sources, source_list
from tritongen.records.results import Results
from tritongen.reports.files import check_report_paths, write_reports
from tritongen.verdict.decision import conclude


def compare(
    results: Sources,
    output: Sources = (),
    *,
    baseline: str | None = None,
    max_regression: float | None = None,
    min_speedup: float | None = None,
    strict: bool = True,
) -> Results:
    """Join records into one matrix, and flag what is worse than in the baseline or on the other GPUs.

    A regression is saved beside the records of the model that has it, where `publish` and `bundle` find it.
    """
    paths = check_report_paths(source_list(output))
    arguments = _load(results)
    compared = compared_records(arguments, baseline, thresholds(max_regression, min_speedup))
    for path, records in zip(map(Path, source_list(results)), arguments, strict=True):
        compared = with_regressions_saved(compared, records, path if path.is_dir() else path.parent)
    return write_reports(conclude(compared, strict=strict), paths)


def report(results: Sources, output: Sources = "report.html") -> Results:
    """Render records as HTML, Markdown, JUnit, CSV or JSON, by each file's suffix. It passes if they are written."""
    paths = check_report_paths(source_list(output))
    arguments = _load(results)
    records = [record for argument in arguments for record in argument]
    whole = records[0] if len(records) == 1 else conclude(compared_records(arguments, None, Thresholds()), strict=False)
    written = write_reports(with_matrix(whole), paths)
    return Results(command="report", reports=written.reports, parts=(written,))


def _load(results: Sources) -> list[list[Results]]:
    if not (paths := source_list(results)):
        raise BadInput("results-missing", "RESULTS", "No records were given.", "Name files or folders of them.")
    return [load_results(Path(path)) for path in paths]
