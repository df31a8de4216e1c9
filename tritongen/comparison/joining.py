"""Records joined into one comparison."""

from collections.abc import Sequence
from pathlib import Path

from tritongen.comparison.changes import Thresholds
from tritongen.comparison.loading import current_publishes, measured
from tritongen.comparison.matrix import compare_records
from tritongen.errors import BadInput, Failed
from tritongen.records.results import Results
from tritongen.repository.results_folder import save


def thresholds(max_drop: float | None, min_speedup: float | None) -> Thresholds:
    for option, value in (("--max-regression", max_drop), ("--min-speedup", min_speedup)):
        if value is not None and not 0 <= value < 1000:
            raise BadInput("option-invalid", option, f"{value} is not a share or a ratio.", "Give one from 0 up.")
    return Thresholds(Thresholds.max_drop if max_drop is None else max_drop, min_speedup or Thresholds.min_speedup)


def compared_records(
    arguments: Sequence[Sequence[Results]], baseline: str | None, limits: Thresholds, *, is_upgrade: bool = False
) -> Results:
    parts = [measured(records) for records in arguments]
    comparison, findings = compare_records(parts, baseline, limits, is_upgrade=is_upgrade)
    records = measured([part for argument in parts for part in argument])
    publishes = current_publishes(records)
    is_up_to_date = not comparison.cells and any(record.is_up_to_date for record in records)
    if not comparison.cells and not is_up_to_date:
        message = "These records hold no build, validation or measurement."
        raise BadInput("results-missing", "compare", message, "Give those of `run`, `validate` or `bench`.")
    findings += [finding for record in publishes for finding in record.findings]
    if is_up_to_date:
        comparison = comparison.updated(verdict="No model has changed.")
    return Results(
        command="compare",
        is_up_to_date=is_up_to_date,
        findings=tuple(findings),
        comparison=comparison,
        parts=tuple(record for record in records if record.command != "publish" or record in publishes),
    )


def with_regressions_saved(compared: Results, records: Sequence[Results], folder: Path) -> Results:
    """Save the regressions of the models in `records` to a folder where `publish` looks for their proof.

    The compared records are left out, so that a later comparison does not find the baseline's in that folder.
    """
    digests = {
        part.model_digest for record in measured(records) for part in (*record.validations, *record.measurements)
    }
    comparison = compared.comparison
    if not comparison or all(digests.isdisjoint(change.model_digests) for change in comparison.changes):
        return compared
    saved = save(Results(command="compare", exit_code=Failed.exit_code, comparison=comparison), folder)
    return compared.updated(findings=(*compared.findings, *saved.findings))


def with_matrix(results: Results) -> Results:
    """Add the matrix to one command's record, for a report. The record keeps its own verdict."""
    if results.comparison:
        return results
    return results.updated(comparison=compare_records([[results]], None, Thresholds())[0])
