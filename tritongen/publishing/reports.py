"""The record of a `publish`, and its reports, which hold both the validations and the comparison with what is live."""

from collections.abc import Sequence
from pathlib import Path

from tritongen.comparison.changes import Thresholds
from tritongen.comparison.matrix import compare_records
from tritongen.publishing.destination.candidates import versions_to_publish
from tritongen.publishing.destination.evidence import recorded_digests
from tritongen.records.results import Results
from tritongen.reports.files import write_reports
from tritongen.repository.listing import StoredModel
from tritongen.repository.results_folder import save


def save_and_report(
    results: Results,
    models: Sequence[StoredModel],
    records: Sequence[Results],
    folders: Sequence[Path],
    paths: list[Path],
) -> Results:
    """Save the record and write its reports.

    It goes to the first of `folders` that exists, where `report` and `compare` find it.
    """
    if folder := next((folder for folder in folders if folder.is_dir()), None):
        results = save(results, folder)
    if relevant := _about(models, records):
        results = results.updated(comparison=compare_records([relevant], None, Thresholds())[0])
    return write_reports(results, paths)


def _about(models: Sequence[StoredModel], records: Sequence[Results]) -> list[Results]:
    """Return the records, with only what they found of these very files."""
    versions = [version for model in models for version in versions_to_publish(model)]
    digests = {digest for version in versions for digest in recorded_digests(version)}
    kept = []
    for record in records:
        fields = ("validations", "measurements", "gates")
        relevant = {key: tuple(part for part in getattr(record, key) if part.model_digest in digests) for key in fields}
        names = {part.model for parts in relevant.values() for part in parts}
        for key in ("builds", "conversions", "speedups", "expectations", "capacity"):
            relevant[key] = tuple(part for part in getattr(record, key) if part.model in names)
        if names:
            kept.append(record.updated(**relevant))
    return kept
