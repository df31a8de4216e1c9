"""One line for each model and place: its status, and its main figures or the reason why it has none."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritongen.comparison.entries import precision_of, scores_of
from tritongen.records.results import Build, Evidence, Measurement, Results, Validation
from tritongen.reports.blocks import Row, StatusText
from tritongen.reports.capacity import capacity_summary
from tritongen.targets.backends import backend
from tritongen.verdict.rule import worst

_LONGEST_REASON = 120


class _Line(NamedTuple):
    model: str
    status: str
    precision: str
    place: str
    text: str


def model_rows(results: Results) -> list[Row]:
    """Return the rows of the overview. Places with the same result, such as four architectures, share a row."""
    places: dict[_Line, list[str]] = defaultdict(list)
    for line in sorted(_lines(results), key=lambda line: line.model):
        places[line._replace(place="")].append(line.place)
    return [
        (line.model, StatusText(line.status), line.precision, ", ".join(dict.fromkeys(filter(None, names))), line.text)
        for line, names in places.items()
    ]


def first_sentence(detail: str) -> str:
    return detail.partition(". ")[0][:_LONGEST_REASON]


def _lines(results: Results) -> Iterator[_Line]:
    speeds: dict[tuple[str, str | None, int | None], list[Measurement]] = defaultdict(list)
    for measurement in results.measurements:
        speeds[_place_of(measurement)].append(measurement)
    for validation in results.validations:
        yield _served_line(results, validation, speeds.pop(_place_of(validation), []))
    for measurements in speeds.values():
        yield _served_line(results, measurements[0], measurements)
    served = {(part.model, part.arch) for part in (*results.validations, *results.measurements)}
    served |= {(model, None) for model, _ in served}
    for build in results.builds:
        if build.status == "failed" or (build.model, build.arch) not in served:
            yield _built_line(results, build)


def _place_of(evidence: Evidence) -> tuple[str, str | None, int | None]:
    return evidence.model, evidence.device, evidence.version


def _served_line(results: Results, part: Validation | Measurement, measurements: Sequence[Measurement]) -> _Line:
    place = part.device or part.arch or ""
    if part.server:
        place += f" ({part.server.kind})"
    if len({other.version for other in results.validations if other.model == part.model}) > 1:
        place += f" version {part.version}"
    precision = precision_of(part)
    if part.simulated and part.status != "not run":
        precision += " (simulated)"
    if part.status == "not run" and isinstance(part, Validation):
        return _Line(part.model, part.status, precision, place, first_sentence(part.detail))

    speedups = [speedup for speedup in results.speedups if speedup.model == part.model]
    expectations = [e for e in results.expectations if (e.model, e.arch) == (part.model, part.arch)]
    statuses = [*(speedup.status for speedup in speedups), *(e.status for e in expectations)]
    statuses += [gate.status for gate in results.gates if (gate.model, gate.device) == (part.model, part.device)]
    capacity = next((c for c in results.capacity if measurements and _place_of(c) == _place_of(part)), None)
    loads = [*measurements, *(capacity.measurements if capacity else ())]
    statuses += [measurement.status for measurement in loads if measurement.status == "failed"]
    status = worst([part.status if isinstance(part, Validation) else "passed", *statuses])

    figures = _accuracy(part) if isinstance(part, Validation) else []
    if capacity and capacity.status != "failed":
        figures.append(capacity_summary(capacity))
    elif fastest := max(measurements, key=lambda measurement: measurement.throughput, default=None):
        doubt = "" if fastest.status == "passed" else f" ({fastest.status})"
        figures.append(f"{fastest.throughput:,.0f} samples/s at p99 {fastest.latency_ms.p99:.2f} ms{doubt}")
    figures += [f"{speedup.ratio:.2f}x {speedup.baseline}" for speedup in speedups]
    figures += [f"{e.name} {e.status}" for e in expectations if e.status != "passed"]
    return _Line(part.model, status, precision, place, "; ".join(figures))


def _accuracy(validation: Validation) -> list[str]:
    scores = [f"{name} {value:.4f}" for name, value in scores_of(validation).items()][:1]
    if not validation.checks:
        return scores or list(filter(None, [first_sentence(validation.detail)]))
    samples = " on generated samples" if validation.sample_origin == "generated" else ""
    return [_check_counts(validation) + samples, *scores]


def _check_counts(validation: Validation) -> str:
    """Count the checks of each status, as in `6 checks passed, 2 inconclusive`."""
    (status, count), *others = Counter(check.status for check in validation.checks).most_common()
    checks = "1 check" if count == 1 else f"{count} checks"
    return ", ".join([f"{checks} {status}", *(f"{count} {status}" for status, count in others)])


def _built_line(results: Results, build: Build) -> _Line:
    """Return the line of a model that was not served. Its only figures are those of its simulation."""
    simulated = [
        f"simulated {metric.name} {metric.value:.4f}, source {metric.reference:.4f}"
        for conversion in results.conversions
        if (conversion.model, conversion.precision) == (build.model, build.precision) and conversion.is_for(build.arch)
        for metric in conversion.metrics
    ]
    text = "; ".join(filter(None, [build.backend, first_sentence(build.detail), *simulated[:1]]))
    precision = "" if backend(build.backend).serves in ("code", "steps") else build.precision
    return _Line(build.model, build.status, precision, build.arch or "", text)
