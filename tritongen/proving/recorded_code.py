"""Says which Python functions a repository's records name, before they run."""

from collections.abc import Sequence

from tritongen import progress
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.code import calibration_code, sample_code


def announce_code(subjects: Sequence[ModelUnderTest]) -> None:
    """Name on stderr each function that a record names, unless the command's own options replace it."""
    for subject in subjects:
        functions: list[str | None] = []
        for part in (subject.stored, *subject.stored.members):
            for record in filter(None, (part.at(version).record for version in part.served_versions)):
                is_own = part.name == subject.name
                overrides = subject.given_settings
                functions.append(calibration_code(record))
                if not (is_own and overrides.data):
                    functions.append(sample_code(record.data, record.data_function))
                if not (is_own and overrides.metrics):
                    functions += [metric.function for metric in record.metrics]
        for function in dict.fromkeys(filter(None, functions)):
            progress.log.warning("The record of %s names Python code, which may be run: %s", subject.name, function)
