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
    UNDER_LOAD,
    Build,
    Evidence,
    Gate,
    Measurement,
    OutputScore,
    Results,
    ServedModel,
    Speedup,
    Validation,
)
from tritongen.targets.backends import TENSORRT, backend
from tritongen.verdict.rule import worst

Key = tuple[str, str, str, str]
"""Model, precision, device and release."""
UNSTATED = "current"


@dataclass
class CellRecords:
    """Everything that is known about one cell. A newer record replaces what an older one said."""

    name: str
    """The model's name in Triton."""
    arch: str | None = None
    host: str = ""
    build: Build | None = None
    validation: Validation | None = None
    """The validation of its worst version."""
    versions: list[Validation] = field(default_factory=list)
    """The validation of every version in the newest record."""
    measurements: list[Measurement] = field(default_factory=list)
    interface: ServedModel | None = None
    explanation: Explanation | None = None
    expectations: list[Expectation] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)

    @property
    def evidence(self) -> Evidence | None:
        return self.measurements[0] if self.measurements else self.validation

    @property
    def model_digests(self) -> set[str]:
        return {part.model_digest for part in (self.validation, *self.measurements) if part and part.model_digest}

    @cached_property
    def scores(self) -> dict[str, float]:
        return scores_of(self.validation) if self.validation else {}

    @property
    def is_built(self) -> bool | None:
        if self.build and self.build.status == "failed":
            return False
        is_served = self.scores or self.measurements
        return True if is_served or (self.build and self.build.status in ("built", "cached")) else None

    @property
    def faults(self) -> set[object]:
        """All that has failed, in a form in which two cells with the same fault have the same item."""
        faults: set[object] = {"build"} if self.is_built is False else set()
        for validation in self.versions:
            if validation.status == "failed":
                failed = [name for name, status in validation.statuses if status == "failed"]
                faults |= {(validation.version, name) for name in failed or ["loading"]}
        demands: list[Expectation | Gate] = [*self.expectations, *self.gates]
        faults |= {demand.name for demand in demands if demand.status == "failed"}
        return faults | {UNDER_LOAD for measured in self.measurements if measured.status == "failed"}

    @property
    def follows_from(self) -> tuple[str, ...]:
        """The steps or callees that failed first, if all its failures follow from those."""
        failed = [validation for validation in self.versions if validation.status == "failed"]
        if not all(validation.follows_from for validation in failed):
            return ()
        return tuple(sorted({name for validation in failed for name in validation.follows_from}))

    @property
    def failed_figure(self) -> str | None:
        """The measured value that failed the cell's validation or one of its gates."""
        validation = self.validation
        if metric := next((m for m in (validation.metrics if validation else ()) if m.status == "failed"), None):
            limit = f"min {metric.min:g}" if metric.is_below_min else f"source {metric.reference:.4f}"
            return f"{metric.name} {metric.value:.4f}, {limit}"
        if check := next((c for c in (validation.checks if validation else ()) if c.status == "failed"), None):
            return (
                next((_figure(score) for score in check.outputs if not score.passed), None) or f"check '{check.name}'"
            )
        if self.measurements and any(gate.status == "failed" for gate in self.gates):
            best_throughput = max(m.throughput for m in self.measurements)
            best_p99 = min(m.latency_ms.p99 for m in self.measurements)
            ratios = [
                f"{s.ratio:.2f}x {s.baseline}" for s in self.speedups if s.status == "failed" and not s.baseline_release
            ]
            return ratios[0] if ratios else f"at most {best_throughput:,.0f}/s, p99 from {best_p99:.3g} ms"
        return None

    @property
    def outcome(self) -> tuple[Status, str]:
        validation = self.validation
        if self.build and self.build.status == "failed":
            return "failed", f"The build failed: {self.build.detail}"
        demands: list[Expectation | Gate] = [*self.expectations, *self.gates]
        reasons = [demand.detail for demand in demands if demand.status == "failed"]
        reasons += [
            measured.wrong or f"{measured.errors} requests failed."
            for measured in self.measurements
            if measured.status == "failed"
        ]
        if validation and validation.status == "failed":
            missed = [
                f"{m.name} is {m.value:.4f}, and {m.reference:.4f} in the source."
                for m in validation.metrics
                if m.status == "failed"
            ]
            missed += [
                f"Check '{check.name}': {check.detail}" for check in validation.checks if check.status == "failed"
            ]
            reasons = [*missed, validation.detail or "It failed validation."]
        if reasons:
            return "failed", reasons[0]
        if validation and validation.status != "not run":
            doubts = [demand.detail for demand in demands if demand.status == "inconclusive"]
            return ("inconclusive", doubts[0]) if doubts else (validation.status, validation.detail)
        if self.measurements:
            return "inconclusive", "Its speed was measured, but not its accuracy."
        return "not run", (validation.detail if validation else "") or (self.build.detail if self.build else "")


def _figure(score: OutputScore) -> str | None:
    over = [
        (score.ratio, score.max_ratio, "{:,.0f} times the right error"),
        (score.changed, score.max_changed, "{:.1%} of decisions changed"),
        (score.channel_error, score.max_channel_error, "channel error {:.2g}"),
        (score.error, score.max_error, "row error {:.2g}"),
        (score.min_cosine, score.cosine, f"cosine {score.cosine or 0:.4f}"),
        (score.min_agreement, score.agreement, f"{score.agreement or 0:.1%} equal"),
    ]
    return next((form.format(a) for a, b, form in over if a is not None and b is not None and a > b), None)


def _stands(old: Validation | None, new: Validation, record: Results) -> bool:
    """Return whether the cell keeps `old`: the worst version of one run, or a failure that `new` does not disprove."""
    if old is None:
        return False
    if any(old is other for other in record.validations):
        return new.status == "not run" or (old.status != "not run" and worst([old.status, new.status]) == old.status)
    is_same_model = old.model_digest is not None and old.model_digest == new.model_digest
    standing = still_standing([Judged(old, None), Judged(new, None)]) if is_same_model else ()
    return new.status == "not run" or (
        new.status != "failed" and any(s.entry.result is old and s.status == "failed" for s in standing)
    )


def entries_of(arguments: Sequence[Sequence[Results]]) -> dict[Key, CellRecords]:
    """Sort the records into cells.

    An argument that measures a cell again starts a new generation, so that `compare before after` works.
    """
    devices: dict[str | None, list[str]] = defaultdict(list)
    for evidence in (part for records in arguments for record in records for part in _evidence(record)):
        if evidence.device and evidence.device not in devices[evidence.arch]:
            devices[evidence.arch].append(evidence.device)
    generations: list[tuple[list[Results], set[tuple[object, ...]]]] = []
    for records in arguments:
        ran: set[tuple[object, ...]] = {
            (type(part), part.model, part.device, _triton_release(record, part, part.device))
            for record in records
            for part in _evidence(record)
            if part.device
        }
        index = max(
            (n + 1 for n, (_, seen) in enumerate(generations) if seen & ran), default=max(len(generations) - 1, 0)
        )
        if index == len(generations):
            generations.append(([], set()))
        generations[index][0].extend(records)
        generations[index][1].update(ran)
    entries: dict[Key, CellRecords] = {}
    for index, (records, _) in enumerate(generations, 1):
        for record in sorted(records, key=lambda record: record.created.timestamp()):
            _add(entries, record, devices, f" #{index}" if len(generations) > 1 else "")
    return entries


def scores_of(validation: Validation) -> dict[str, float]:
    """Return the task metrics or, if there are none, the worst cosine against the source model."""
    return validation.scores | {metric.name: metric.value for metric in validation.metrics} or worst_cosine(validation)


def worst_cosine(validation: Validation) -> dict[str, float]:
    cosines = [score.cosine for check in validation.checks for score in check.outputs if score.cosine is not None]
    return {"worst cosine": min(cosines)} if cosines else {}


def precision_of(part: Build | Evidence) -> str:
    """Return the precision that names a row. An ensemble has none, since each of its steps has its own."""
    return "ensemble" if _is_ensemble(part) else part.precision or "unknown"


def _is_ensemble(part: Build | Evidence) -> bool:
    return backend(part.backend).serves == "steps"


def _evidence(record: Results) -> Iterator[Validation | Measurement]:
    yield from record.validations
    yield from record.measurements


def _served_by(kind: str, record: Results) -> list[Build | Evidence]:
    parts: list[Build | Evidence] = [*record.builds, *_evidence(record)]
    return [part for part in parts if backend(part.backend).serves == kind]


def _triton_release(record: Results, part: Build | Evidence, device: str) -> str:
    """Return the label, Triton release or TensorRT version that names a column.

    An ensemble on a GPU takes the TensorRT of the plans in its record.
    """
    if stated := record.label or part.triton:
        return stated
    if _is_ensemble(part) and device != "cpu":
        part = next((plan for plan in _served_by("plans", record) if plan.tensorrt), part)
    traits = backend(part.backend)
    library = (traits if traits.serves == "plans" else TENSORRT).title
    return f"{library} {part.tensorrt}" if part.tensorrt else UNSTATED


def _possible_devices(
    record: Results, part: Build | Evidence, devices: dict[str | None, list[str]]
) -> dict[str, str | None]:
    """Return the devices, each with its architecture, for which a build or a validation that names no device holds."""
    if part.arch:
        return dict.fromkeys(devices.get(part.arch) or [part.arch], part.arch)
    if used := {other.device: other.arch for other in _evidence(record) if other.model == part.model and other.device}:
        return used
    is_on_cpu = backend(part.backend).serves == "onnx"
    if _is_ensemble(part):
        # A record does not list an ensemble's steps, so the ensemble is put wherever the record's plans are.
        plans = [plan for plan in _served_by("plans", record) if plan.arch]
        if plans:
            return {name: arch for plan in plans for name, arch in _possible_devices(record, plan, devices).items()}
        is_on_cpu = bool(_served_by("onnx", record))
    return dict.fromkeys(devices.get(None) or ["cpu" if is_on_cpu else "gpu"])


def _add(
    entries: dict[Key, CellRecords], record: Results, devices: dict[str | None, list[str]], generation: str
) -> None:
    touched: dict[Key, CellRecords] = {}

    def at(part: Build | Evidence, named_device: str | None) -> Iterator[CellRecords]:
        model = part.model if _is_ensemble(part) else re.sub(r"_(fp32|fp16|bf16|int8|fp8)$", "", part.model)
        places = {named_device: part.arch} if named_device else _possible_devices(record, part, devices)
        for device, arch in places.items():
            key = (model, precision_of(part), device, _triton_release(record, part, device) + generation)
            touched[key] = entries.setdefault(key, CellRecords(part.model, arch))
            yield touched[key]

    # Python models and ensembles are only written out, for no GPU or release, so their builds make no cells.
    for build in record.builds:
        if backend(build.backend).serves not in ("code", "steps"):
            for entry in at(build, build.gpu):
                if entry.build is None or build.status not in ("not run", "to build"):
                    entry.build = build
    for validation in record.validations:
        for entry in at(validation, validation.device):
            entry.versions = [
                *(known for known in entry.versions if any(known is v for v in record.validations)),
                validation,
            ]
            if not _stands(entry.validation, validation, record):
                entry.validation, entry.interface = validation, validation.interface or entry.interface
    replaced: set[int] = set()
    for measurement in record.measurements:
        for entry in at(measurement, measurement.device):
            if id(entry) not in replaced:
                entry.measurements, entry.gates, entry.host = [], [], record.host
                entry.speedups = [speedup for speedup in record.speedups if speedup.model == entry.name]
                replaced.add(id(entry))
            entry.measurements.append(measurement)
    for (_, _, device, _), entry in touched.items():
        entry.interface = entry.interface or next((model for model in record.models if model.name == entry.name), None)
        here = (engine for engine in record.explanations if (engine.model, engine.arch) == (entry.name, entry.arch))
        entry.explanation = next((engine for engine in here if engine.device in (device, None)), entry.explanation)
        judged = [
            expected for expected in record.expectations if (expected.model, expected.arch) == (entry.name, entry.arch)
        ]
        if any(expected.status != "not run" for expected in judged):
            entry.expectations = judged
        gates = [gate for gate in record.gates if gate.model == entry.name and gate.status != "not run"]
        entry.gates = [g for g in gates if g.device in (device, None) and g.arch in (entry.arch, None)] or entry.gates
