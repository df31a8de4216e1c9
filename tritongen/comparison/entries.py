"""Sorts what the records hold into the cells of the matrix."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tritongen.comparison.standing import Judged, still_standing
from tritongen.records.base import Status
from tritongen.records.engine import Expectation, Explanation
from tritongen.records.results import (
    Build,
    Evidence,
    Measurement,
    OutputScore,
    Results,
    ServedModel,
    Speedup,
    Validation,
)

Key = tuple[str, str, str, str]
"""Model, precision, device and release."""
UNSTATED = "current"
_BADNESS = ("not run", "passed", "inconclusive", "failed")


@dataclass
class CellRecords:
    """Everything that is known about one cell. Of two records, the newer holds."""

    name: str
    """In Triton."""
    arch: str | None = None
    host: str = ""
    build: Build | None = None
    validation: Validation | None = None
    measurements: list[Measurement] = field(default_factory=list)
    interface: ServedModel | None = None
    explanation: Explanation | None = None
    expectations: list[Expectation] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)
    gates: list[str] = field(default_factory=list)

    @property
    def evidence(self) -> Evidence | None:
        return self.measurements[0] if self.measurements else self.validation

    @cached_property
    def scores(self) -> dict[str, float]:
        """The task metrics, or failing those, the worst cosine against the source model."""
        found = self.validation
        if found is None:
            return {}
        cosines = [each.cosine for check in found.checks for each in check.outputs if each.cosine is not None]
        metrics = found.scores | {metric.name: metric.value for metric in found.metrics}
        return metrics or ({"worst cosine": min(cosines)} if cosines else {})

    @property
    def is_built(self) -> bool | None:
        if self.build and self.build.status == "failed":
            return False
        is_served = self.scores or self.measurements
        return True if is_served or (self.build and self.build.status in ("built", "cached")) else None

    @property
    def failed_figure(self) -> str | None:
        """The measured value by which its own validation or gates failed it."""
        validation = self.validation
        for metric in (m for m in (validation.metrics if validation else ()) if m.status == "failed"):
            return f"{metric.name} {metric.value:.4f}, source {metric.reference:.4f}"
        for check in (check for check in (validation.checks if validation else ()) if check.status == "failed"):
            return (
                next((_figure(score) for score in check.outputs if not score.passed), None) or f"check '{check.name}'"
            )
        if self.gates and self.measurements:
            fastest, quickest = (
                max(m.throughput for m in self.measurements),
                min(m.latency_ms.p99 for m in self.measurements),
            )
            ratios = [
                f"{s.ratio:.2f}x {s.baseline}" for s in self.speedups if s.status == "failed" and not s.baseline_release
            ]
            return ratios[0] if ratios else f"at most {fastest:,.0f}/s, p99 from {quickest:.3g} ms"
        return None

    @property
    def outcome(self) -> tuple[Status, str]:
        validation = self.validation
        if self.build and self.build.status == "failed":
            return "failed", f"The build failed: {self.build.detail}"
        reasons = [each.detail for each in self.expectations if each.status == "failed"] + self.gates
        reasons += [
            each.wrong or f"{each.errors} requests failed." for each in self.measurements if each.status == "failed"
        ]
        if validation and validation.status == "failed":
            missed = [
                f"{m.name} is {m.value:.4f}, and {m.reference:.4f} in the source."
                for m in validation.metrics
                if m.status == "failed"
            ]
            missed += [f"Check '{each.name}': {each.detail}" for each in validation.checks if each.status == "failed"]
            reasons = [*missed, validation.detail or "It failed validation."]
        if reasons:
            return "failed", reasons[0]
        if validation and validation.status != "not run":
            return validation.status, validation.detail
        if self.measurements:
            return "inconclusive", "Its speed was measured, but not its accuracy."
        return "not run", (validation.detail if validation else "") or (self.build.detail if self.build else "")


def _figure(score: OutputScore) -> str | None:
    over = [
        (score.changed, score.max_changed, "{:.1%} of decisions changed"),
        (score.channel_error, score.max_channel_error, "channel error {:.2g}"),
        (score.error, score.max_error, "row error {:.2g}"),
        (score.min_cosine, score.cosine, f"cosine {score.cosine or 0:.4f}"),
        (score.min_agreement, score.agreement, f"{score.agreement or 0:.1%} equal"),
    ]
    return next((form.format(a) for a, b, form in over if a is not None and b is not None and a > b), None)


def _stands(old: Validation | None, new: Validation, record: Results) -> bool:
    """A cell is as bad as its worst version, and a weaker run of the same model does not undo a failure."""
    if old is None:
        return False
    if any(old is other for other in record.validations):
        return _BADNESS.index(old.status) >= _BADNESS.index(new.status)
    is_same_model = old.model_digest is not None and old.model_digest == new.model_digest
    standing = still_standing([Judged(old, None), Judged(new, None)]) if is_same_model else ()
    return new.status == "not run" or (
        new.status != "failed" and any(s.entry.result is old and s.status == "failed" for s in standing)
    )


def entries_of(arguments: Sequence[Sequence[Results]]) -> dict[Key, CellRecords]:
    """An argument that measures a cell again starts another generation, so that `compare before after` works."""
    devices: dict[str | None, list[str]] = defaultdict(list)
    for evidence in (each for records in arguments for record in records for each in _evidence(record)):
        if evidence.device and evidence.device not in devices[evidence.arch]:
            devices[evidence.arch].append(evidence.device)
    generations: list[tuple[list[Results], set[tuple[object, ...]]]] = []
    for records in arguments:
        ran: set[tuple[object, ...]] = {
            (type(each), each.model, each.device, _release(record, each))
            for record in records
            for each in _evidence(record)
            if each.device
        }
        index = max(
            (n + 1 for n, (_, seen) in enumerate(generations) if seen & ran), default=max(len(generations) - 1, 0)
        )
        generations += [([], set())][: index == len(generations)]
        generations[index][0].extend(records)
        generations[index][1].update(ran)
    entries: dict[Key, CellRecords] = {}
    for index, (records, _) in enumerate(generations, 1):
        for record in sorted(records, key=lambda each: each.created.timestamp()):
            _add(entries, record, devices, f" #{index}" * (len(generations) > 1))
    return entries


def _evidence(record: Results) -> Iterator[Validation | Measurement]:
    yield from record.validations
    yield from record.measurements


def _release(record: Results, part: Build | Evidence) -> str:
    library = "RTX" if part.backend == "tensorrt_rtx" else "TensorRT"
    return record.label or part.triton or (f"{library} {part.tensorrt}" if part.tensorrt else UNSTATED)


def _add(
    entries: dict[Key, CellRecords], record: Results, devices: dict[str | None, list[str]], generation: str
) -> None:
    touched: dict[Key, CellRecords] = {}

    def at(part: Build | Evidence, device: str | None) -> Iterator[CellRecords]:
        """A part that names no GPU holds for every GPU of its architecture."""
        own = [each.device for each in _evidence(record) if each.model == part.model and each.device and not part.arch]
        known = own or devices.get(part.arch) or [part.arch or ("cpu" if part.backend == "onnxruntime" else "gpu")]
        model = re.sub(r"_(fp32|fp16|bf16|int8|fp8)$", "", part.model)
        for each in [device] if device else dict.fromkeys(known):
            key = (model, part.precision or "unknown", each, _release(record, part) + generation)
            touched[key] = entries.setdefault(key, CellRecords(part.model, part.arch))
            yield touched[key]

    for build in (each for each in record.builds if each.backend != "python"):
        for entry in at(build, build.gpu):
            if entry.build is None or build.status not in ("not run", "to build"):
                entry.build = build
    for validation in record.validations:
        for entry in at(validation, validation.device):
            if not _stands(entry.validation, validation, record):
                entry.validation, entry.interface = validation, validation.interface or entry.interface
    replaced: set[int] = set()
    for measurement in record.measurements:
        for entry in at(measurement, measurement.device):
            if id(entry) not in replaced:
                entry.measurements, entry.host = [], record.host
                gates = (each for each in record.findings if each.code.endswith("-gate") and each.severity == "error")
                entry.gates = [each.message for each in gates if each.subject == entry.name]
                entry.speedups = [each for each in record.speedups if each.model == entry.name]
                replaced.add(id(entry))
            entry.measurements.append(measurement)
    for (_, _, device, _), entry in touched.items():
        entry.interface = entry.interface or next((each for each in record.models if each.name == entry.name), None)
        here = (each for each in record.explanations if (each.model, each.arch) == (entry.name, entry.arch))
        entry.explanation = next((each for each in here if each.device in (device, None)), entry.explanation)
        judged = [each for each in record.expectations if (each.model, each.arch) == (entry.name, entry.arch)]
        if any(each.status != "not run" for each in judged):
            entry.expectations = judged
