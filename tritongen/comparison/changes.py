"""One cell against the same cell of the baseline. A difference is given only between like measurements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongen.comparison.entries import CellRecords, scores_of, worst_cosine
from tritongen.findings import Severity
from tritongen.records.base import Status
from tritongen.records.comparison import Aspect
from tritongen.records.results import Measurement, MetricResult, ServedModel, Speedup, Validation
from tritongen.verdict.rule import Interval, at_least, at_most, worst

_ENGINE_NOISE, _ENGINE_FLOOR_MS = 1.1, 0.005
_GROWTH: dict[Aspect, tuple[float, float, str]] = {"load": (1.5, 1, "s"), "memory": (1.2, 64, "MB")}
"""Growth is reported only if it exceeds both this factor and this amount, which is in this unit."""
_SEVERITIES: dict[Status, Severity] = {"failed": "error", "passed": "info"}


@dataclass(frozen=True)
class Thresholds:
    max_drop: float = 0.01
    min_speedup: float = 0.95


class CellDifference(NamedTuple):
    """One difference between a cell and its baseline, or its peers on other GPUs."""

    aspect: Aspect
    status: Status
    detail: str
    before: float | None = None
    after: float | None = None
    figure: str | None = None
    """The figure that decided it, short enough to fit in a cell of the matrix."""

    @property
    def severity(self) -> Severity:
        """Load time and memory are reported, but fail nothing."""
        return "warning" if self.aspect in _GROWTH else _SEVERITIES.get(self.status, "warning")


def changes(
    old: CellRecords,
    new: CellRecords | None,
    device: str,
    limits: Thresholds,
    *,
    is_other_release: bool,
    is_upgrade: bool,
) -> Iterator[CellDifference]:
    """Yield the differences between a cell and its baseline.

    `is_other_release` is false for two runs of one release. In an upgrade, the answers must have been compared.
    """
    if new is None or new.outcome[0] == "not run":
        if old.outcome[0] != "not run":
            yield CellDifference("build", "not run", "The baseline has results for it, and this side has none.")
        if new is None:
            return
    elif old.outcome[0] == "not run":
        yield CellDifference(
            "build", "not run", f"The baseline did not run, so nothing is compared. {old.outcome[1]}".strip()
        )
    if old.is_built and new.is_built is False:
        yield CellDifference("build", "failed", f"It built before. {new.outcome[1]}")
    elif old.is_built is False and new.is_built:
        yield CellDifference("build", "passed", "It did not build before, and does now.")
    if old.interface and new.interface and (broken := list(broken_interface(old.interface, new.interface))):
        yield CellDifference("interface", "failed", f"Clients will break: {'; '.join(broken)}.")
    if is_upgrade and old.is_built and new.is_built and not any(version.replay for version in new.versions):
        yield CellDifference(
            "answers", "not run", "Its answers are not compared, since the two sides answered no like request."
        )
    yield from _accuracy(old, new, limits)
    # Engines are timed at different times. Where the served speed was measured in turns, that decides.
    is_timed = not (is_upgrade or race_of(new))
    if is_timed and old.explanation and new.explanation and old.explanation.shapes == new.explanation.shapes:
        yield from _engine(old.explanation.ms, new.explanation.ms, limits)
    if old.measurements and new.measurements:
        if refusal := _unlike(old, new, device):
            yield CellDifference("speed", "not run", f"Speed is not compared, because {refusal}.")
            return
        for change in _speed(old, new, limits):
            if is_upgrade and not race_of(new):
                detail = f"Measured at different times, it has {change.after:.2f} times the speed"
                change = change._replace(detail=f"{detail}; {limits.min_speedup:g} is required.")
            yield _softened_if_embedded(change, new, device) if is_other_release else change
        yield from _growth("memory", memory_of(old), memory_of(new))
    if old.evidence and new.evidence and not _unlike_servers(old, new, device):
        yield from _growth("load", old.evidence.load_seconds, new.evidence.load_seconds)


def changed_answers(new: CellRecords, others: Sequence[Validation]) -> Iterator[CellDifference]:
    """Yield the versions whose answers differ from the recording.

    `others` are the validations of the same Triton release.
    """
    for validation in new.versions:
        if validation.replay and validation.replay.status != "passed" and not _is_only_old_fault(validation):
            version = f"Version {validation.version}. " if len(new.versions) > 1 else ""
            detail = f"{version}{validation.replay.sentence} {validation.followers_among(others)}".strip()
            yield CellDifference(
                "answers", validation.replay.status, detail, figure=f"answers {validation.replay.answers}"
            )


def _is_only_old_fault(validation: Validation) -> bool:
    """Return whether the replay shows only a failure that the recorded model had too.

    A replay is inconclusive where the recorded model had failed. The failure itself is then what is reported.
    """
    return bool(validation.replay and validation.replay.status == "inconclusive" and validation.status == "failed")


def race_of(entry: CellRecords) -> Speedup | None:
    """Return its speed against the same model on the old release, measured in turns."""
    return next((speedup for speedup in entry.speedups if speedup.baseline_release), None)


def _softened_if_embedded(change: CellDifference, new: CellRecords, device: str) -> CellDifference:
    """Make a slowdown inconclusive on the embedded CPU server, which runs neither Triton release's own code."""
    server = new.evidence.server if new.evidence else None
    if change.status != "failed" or device != "cpu" or not server or server.kind != "embedded":
        return change
    return change._replace(
        status="inconclusive", detail=f"{change.detail} This is the embedded server on a CPU, not the release."
    )


def memory_of(entry: CellRecords) -> float | None:
    return max((measured.memory_mb for measured in entry.measurements if measured.memory_mb), default=None)


def broken_interface(old: ServedModel, new: ServedModel) -> Iterator[str]:
    if new.max_batch_size < old.max_batch_size:
        yield f"max_batch_size falls from {old.max_batch_size} to {new.max_batch_size}"
    for role in ("input", "output"):
        before, after = ({tensor.name: tensor for tensor in getattr(side, f"{role}s")} for side in (old, new))
        yield from (f"the {role} '{name}' is gone" for name in before if name not in after)
        yield from (f"the input '{name}' is new" for name in after if name not in before and role == "input")
        for name in before:
            if name not in after:
                continue
            old_tensor, new_tensor = before[name], after[name]
            if old_tensor.datatype != new_tensor.datatype:
                yield f"the {role} '{name}' was {old_tensor.datatype} and is {new_tensor.datatype}"
            if len(old_tensor.shape) != len(new_tensor.shape) or any(
                y not in (x, -1) for x, y in zip(old_tensor.shape, new_tensor.shape, strict=False)
            ):
                yield f"the {role} '{name}' was {list(old_tensor.shape)} and is {list(new_tensor.shape)}"


def _accuracy(old: CellRecords, new: CellRecords, limits: Thresholds) -> Iterator[CellDifference]:
    if not old.validation or not new.validation or "not run" in (old.validation.status, new.validation.status):
        return
    is_alike = old.validation.samples_digest == new.validation.samples_digest
    score_changes = list(_score_changes(old.validation, new.validation, limits.max_drop)) if is_alike else []
    failed = [change for change in score_changes if change.status == "failed"]
    if failed:
        yield max(failed, key=lambda change: (change.before or 0) - (change.after or 0))
    elif new.validation.replay and new.validation.replay.status == "failed":
        return  # Its changed answers are reported, with the side that is nearer to the source.
    elif new.validation.status == "failed" != old.validation.status:
        yield CellDifference("accuracy", "failed", f"It passed validation before. {new.outcome[1]}")
    elif old.scores and new.scores and not score_changes and not new.validation.replay:
        reason = "the two have no metric in common" if is_alike else "the samples differ"
        yield CellDifference("accuracy", "not run", f"Accuracy is not compared, because {reason}.")
    else:
        yield from [change for change in score_changes if change.status == "inconclusive"][:1]


def _score_changes(old: Validation, new: Validation, max_drop: float) -> Iterator[CellDifference]:
    before, after = scores_of(old), scores_of(new)
    if not (old.metrics or old.scores) or not (new.metrics or new.scores):
        if new.replay:  # The answers themselves were compared, which says more than two cosines.
            return
        before, after = worst_cosine(old), worst_cosine(new)
    for name in before:
        if name not in after:
            continue
        drop = before[name] - after[name]
        low, high = _drop_interval(drop, *(next((m for m in v.metrics if m.name == name), None) for v in (old, new)))
        detail = f"{name} goes from {before[name]:.4f} to {after[name]:.4f}"
        if low < high:
            detail += f", a drop of {low:.4f} to {high:.4f} (95%)"
        detail += f"; {max_drop:g} is allowed."
        figure = f"{name} {after[name]:.4f}, was {before[name]:.4f}"
        yield CellDifference("accuracy", at_most((low, high), max_drop), detail, before[name], after[name], figure)


def _drop_interval(drop: float, old: MetricResult | None = None, new: MetricResult | None = None) -> Interval:
    """Join the two sides' intervals against their source. Equal results are the same answers, which differ by 0."""
    if not old or not new or (old.value, old.drop_interval) == (new.value, new.drop_interval):
        return drop, drop
    below = math.hypot(new.drop - new.drop_interval[0], old.drop_interval[1] - old.drop)
    above = math.hypot(new.drop_interval[1] - new.drop, old.drop - old.drop_interval[0])
    return drop - below, drop + above


def _engine(before: float | None, after: float | None, limits: Thresholds) -> Iterator[CellDifference]:
    """Yield a slowdown of the engine alone. Copies and queues can hide a slower kernel from the server's throughput."""
    if before and after and after > max(before * _ENGINE_NOISE, before / limits.min_speedup, before + _ENGINE_FLOOR_MS):
        detail = f"The engine alone takes {after / before - 1:.0%} longer: {after:.4g} ms, against {before:.4g}."
        yield CellDifference("speed", "failed", detail, before, after, f"engine {after:.4g} ms, was {before:.4g}")


def _load_of(measured: Measurement) -> tuple[object, ...]:
    load = (measured.rate, measured.arrival) if measured.rate else measured.concurrency
    return load, measured.batch_size, measured.protocol, measured.shared_memory, sorted(measured.shapes.items())


def _pairs(old: CellRecords, new: CellRecords) -> list[tuple[Measurement, Measurement]]:
    return [
        (before, after)
        for before in old.measurements
        for after in new.measurements
        if _load_of(before) == _load_of(after)
    ]


def _unlike_servers(old: CellRecords, new: CellRecords, device: str) -> str | None:
    kinds = [side.evidence.server.kind if side.evidence and side.evidence.server else "unknown" for side in (old, new)]
    if kinds[0] != kinds[1]:
        return "the servers are of different kinds, {} and {}".format(*kinds)
    if device == "cpu" and old.host != new.host and kinds[0] != "url":
        return f"they ran on the CPUs of different hosts, {old.host} and {new.host}"
    return None


def _unlike(old: CellRecords, new: CellRecords, device: str) -> str | None:
    if old.measurements[0].samples_digest != new.measurements[0].samples_digest:
        return "the samples differ"
    return _unlike_servers(old, new, device) or (None if _pairs(old, new) else "the load settings differ")


def _speed(old: CellRecords, new: CellRecords, limits: Thresholds) -> Iterator[CellDifference]:
    required = f"{limits.min_speedup:g} is required."
    if race := race_of(new):
        detail = "Measured in turns, it has {:.3f} times the throughput (99%: {:.3f} to {:.3f}); ".format(
            race.ratio, *race.interval
        )
        status = at_least(race.interval, limits.min_speedup)
        yield CellDifference("speed", status, detail + required, 1, race.ratio, f"{race.ratio:.2f}x the speed")
        return
    by_load = []
    for before, after in _pairs(old, new):
        if not (before.throughput and after.throughput):
            continue
        if before.rate:  # At a fixed rate both sides have the same throughput, so latency is compared.
            old_p50, new_p50 = before.latency_ms.p50, after.latency_ms.p50
            ratio = old_p50 / max(new_p50, 1e-9)
            # A median is recorded without an interval. Only one that settled is known to within a tenth.
            ends = (ratio, 1.1 * ratio) if before.status == after.status == "passed" else (0, math.inf)
            detail = f"At {before.rate:g} requests/s, p50 goes from {old_p50:.4g} to {new_p50:.4g} ms"
        else:
            ratio = after.throughput / before.throughput
            margin = math.hypot(before.margin, after.margin)
            ends = ratio * (1 - margin), ratio * (1 + margin)
            detail = f"At concurrency {before.concurrency}, throughput goes from "
            detail += f"{before.throughput:,.1f} to {after.throughput:,.1f}"
        status = at_least(ends, limits.min_speedup)
        detail += f": {ratio:.3f} times the speed; {required}"
        by_load.append(CellDifference("speed", status, detail, 1, ratio, f"{ratio:.2f}x the speed"))
    status = worst(change.status for change in by_load)
    yield from sorted((change for change in by_load if change.status == status), key=lambda change: change.after or 0)[
        :1
    ]


def _growth(aspect: Aspect, before: float | None, after: float | None) -> Iterator[CellDifference]:
    factor, amount, unit = _GROWTH[aspect]
    if before and after and after > max(before * factor, before + amount):
        what = "Loading takes" if aspect == "load" else "Memory in use is"
        yield CellDifference(aspect, "failed", f"{what} {after:,.1f} {unit}, against {before:,.1f}.", before, after)
