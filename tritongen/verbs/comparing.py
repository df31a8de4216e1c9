"""`compare` and `report`: functions of records alone."""

from collections.abc import Sequence
from pathlib import Path

from tritongen.comparison.changes import Thresholds
from tritongen.comparison.loading import load_results, measured
from tritongen.comparison.matrix import compare_records
from tritongen.errors import BadInput
from tritongen.records.results import Results
from tritongen.reports.files import check_report_paths, write_reports
from tritongen.verbs.options import Sources, source_list
from tritongen.verbs.verdict import conclude


def compare(
    results: Sources,
    output: Sources = (),
    *,
    baseline: str | None = None,
    max_regression: float | None = None,
    min_speedup: float | None = None,
    strict: bool = False,
) -> Results:
    """Join records into one matrix, and flag what is worse than in the baseline or on the other GPUs."""
    paths = check_report_paths(source_list(output))
    compared = compared_records(_load(results), baseline, thresholds(max_regression, min_speedup), strict=strict)
    return write_reports(compared, paths)


def report(results: Sources, output: Sources = "report.html") -> Results:
    """Render records as HTML, Markdown, JUnit, CSV or JSON, by each file's suffix. It passes if they are written."""
    paths, arguments = check_report_paths(source_list(output)), _load(results)
    records = [record for each in arguments for record in each]
    whole = records[0] if len(records) == 1 else compared_records(arguments, None, Thresholds(), strict=False)
    written = write_reports(with_matrix(whole), paths)
    return Results(command="report", reports=written.reports, parts=(written,))


def thresholds(max_drop: float | None, min_speedup: float | None) -> Thresholds:
    for option, value in (("--max-regression", max_drop), ("--min-speedup", min_speedup)):
        if value is not None and not 0 <= value < 1000:
            raise BadInput("option-invalid", option, f"{value} is not a share or a ratio.", "Give one from 0 up.")
    return Thresholds(Thresholds.max_drop if max_drop is None else max_drop, min_speedup or Thresholds.min_speedup)


def compared_records(
    arguments: Sequence[Sequence[Results]], baseline: str | None, limits: Thresholds, *, strict: bool
) -> Results:
    parts = [measured(records) for records in arguments]
    comparison, findings = compare_records(parts, baseline, limits)
    if not comparison.cells:
        message = "These records hold no build, validation or measurement."
        raise BadInput("results-missing", "compare", message, "Give those of `run`, `validate` or `bench`.")
    results = Results(
        command="compare",
        findings=tuple(findings),
        comparison=comparison,
        parts=tuple(measured([part for each in parts for part in each])),
    )
    ran = any(cell.status != "not run" for cell in comparison.cells) or len(comparison.releases) > 1
    return conclude(results, strict=strict, ran=ran)


def with_matrix(results: Results) -> Results:
    """For a report: one command's own record, with its own verdict."""
    return (
        results
        if results.comparison
        else results.updated(comparison=compare_records([[results]], None, Thresholds())[0])
    )


def _load(results: Sources) -> list[list[Results]]:
    if not (paths := source_list(results)):
        raise BadInput("results-missing", "RESULTS", "No records were given.", "Name files or folders of them.")
    return [load_results(Path(path)) for path in paths]
