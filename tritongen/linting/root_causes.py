"""One fault gives one error: a finding that only follows from another error is left out.

Rules report all that they see, in any order. Each finding says what it is about, and what it relied on being right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tritongen.findings import Finding

Place = tuple[str | int, ...]
"""A model's name, followed by the path of a field in its config, or of a file in its folder.

What is absent has no path, and is named by a word instead, such as "versions".
"""


class Report(NamedTuple):
    finding: Finding
    about: Place | None
    """What has to be corrected. None where one place can hold several faults, as a graph or a whole block can."""
    relies_on: Sequence[Place]


def root_causes(reports: Sequence[Report]) -> list[Finding]:
    """Keep the first error about each place, and drop each finding that relied on a place with an error in it."""
    first_error: dict[Place, Report] = {}
    for report in reports:
        if report.about and report.finding.severity == "error":
            first_error.setdefault(report.about, report)
    faulty = {place[:length] for place in first_error for length in range(1, len(place) + 1)}
    kept = []
    for report in reports:
        is_repeat = report.finding.severity == "error" and report.about and first_error[report.about] is not report
        if not is_repeat and faulty.isdisjoint(report.relies_on):
            kept.append(report.finding)
    return kept
