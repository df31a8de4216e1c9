"""Says which Python functions a repository's records name, before they run."""

from collections.abc import Sequence

from tritongen import progress
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.code import sample_code
from tritongen.records.model import ModelRecord


def without_inputs(record: ModelRecord) -> ModelRecord:
    """Return a copy that names no samples and no metrics, so that serving its model runs no function."""
    files = ("data", "data_function", "calibration", "calibration_function", "targets", "expected")
    return record.updated(**{**dict.fromkeys(files), "metrics": ()})


def announce_code(subjects: Sequence[ModelUnderTest]) -> None:
    """Name on stderr each function that a record names, unless the command's own options replace it."""
    for subject in subjects:
        functions: list[str | None] = []
        for part in (subject.stored, *subject.stored.members):
            for record in filter(None, (part.at(version).record for version in part.served_versions)):
                is_own, given = part.name == subject.name, subject.given_settings
                functions.append(sample_code(record.calibration, record.calibration_function))
                if not (is_own and given.data):
                    functions.append(sample_code(record.data, record.data_function))
                if not (is_own and given.metrics):
                    functions += [metric.function for metric in record.metrics]
        for function in dict.fromkeys(filter(None, functions)):
            progress.log.warning("The record of %s names Python code, which may be run: %s", subject.name, function)
