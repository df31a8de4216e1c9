"""A GPU on which a model scores worse than on the others. It needs no baseline."""

import statistics
from collections.abc import Iterator, Mapping

from tritongen.comparison.changes import CellDifference, Thresholds
from tritongen.comparison.entries import CellRecords

_SPREADS = 3


def outliers(row: Mapping[str, CellRecords], limits: Thresholds) -> Iterator[tuple[str, CellDifference]]:
    """Yield each device that scores clearly below the others.

    `row` is one model, precision and Triton release, by device.
    """
    scored = {device: entry for device, entry in row.items() if entry.scores and entry.validation}
    for device, entry in scored.items():
        peers = [other for other in scored.values() if other is not entry]
        alike = [other for other in peers if _samples(other) == _samples(entry)]
        if peers and not alike:
            yield (
                device,
                CellDifference("outlier", "not run", "It is not compared with other GPUs, whose samples differ."),
            )
        low_scores = []
        for name, value in entry.scores.items():
            others = [other.scores[name] for other in alike if name in other.scores]
            if not others:
                continue
            # Ties go to the higher score and the lower spread, so that a second bad GPU does not hide the first.
            median = statistics.median_high(others)
            spread = statistics.median_low(abs(other - median) for other in others)
            if median - value > max(2 * limits.max_drop, _SPREADS * spread):
                among = " to ".join(dict.fromkeys(f"{end:.4f}" for end in (min(others), max(others))))
                detail = f"{name} is {value:.4f} here, and {among} on the others."
                is_shown = name == next(iter(entry.scores))  # A cell shows its first score anyway.
                low_scores.append(
                    CellDifference(
                        "outlier", "failed", detail, median, value, None if is_shown else f"{name} {value:.4f}"
                    )
                )
        if low_scores:
            yield device, min(low_scores, key=lambda outlier: (outlier.after or 0) - (outlier.before or 0))


def _samples(entry: CellRecords) -> str | None:
    return entry.validation.samples_digest if entry.validation else None
