"""Which failures and doubts still stand against one model, given all the records of it in their order.

A failure stands until a later run passes the same check: on the same device and samples, and with limits no looser.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritongen.records.base import Status
from tritongen.records.results import (
    UNDER_LOAD,
    Evidence,
    Gate,
    Measurement,
    MetricResult,
    Results,
    ServerInfo,
    Validation,
)

_WAIVERS = ("max_error", "max_channel_error")
"""A tolerance that states one of these replaces the default rule. Any other limit only adds to it."""


@dataclass(frozen=True)
class Judged:
    """One validation or gate, with the file that records it."""

    result: Validation | Gate
    path: str | None


@dataclass(frozen=True)
class Standing:
    entry: Judged
    status: Status
    what: str


def judged_in(records: Sequence[Results]) -> Iterator[Judged]:
    for record in records:
        results: list[Validation | Gate] = [
            *record.validations,
            *map(_load_gate, record.measurements),
            *(_load_gate(measured) for capacity in record.capacity for measured in capacity.measurements),
            *record.gates,
        ]
        yield from (Judged(result, record.path) for result in results if result.status != "not run")


def still_standing(entries: Sequence[Judged], own_source: str | None = None) -> Iterator[Standing]:
    """Yield the failures and doubts that no later run has settled.

    `entries` are of one model, oldest first, and `own_source` is the digest of the model that it was built from.
    """
    for index, entry in enumerate(entries):
        result = entry.result
        later = [other.result for other in entries[index + 1 :] if _is_same_place(result, other.result)]
        if isinstance(result, Validation):
            validations = [other for other in later if isinstance(other, Validation)]
            yield from (Standing(entry, *problem) for problem in _of_validation(result, validations, own_source))
        elif result.status != "passed" and not any(isinstance(g, Gate) and _meets(result, g) for g in later):
            yield Standing(entry, result.status, f"the gate on {result.name} ({result.detail.rstrip('.')})")


def _of_validation(old: Validation, later: list[Validation], own_source: str | None) -> Iterator[tuple[Status, str]]:
    if old.status == "failed" and not old.checks and not any(new.checks for new in later):
        yield "failed", f"loading ({old.detail.rstrip('.')})"
    repeats = [new for new in later if _repeats(old, new, own_source)]
    for check in old.checks:
        if check.status != "failed":
            continue
        again = (other for new in repeats for other in new.checks if other.name == check.name)
        # A random model, or one with no reference, is at best inconclusive, also once its requests succeed.
        enough: tuple[Status, ...] = ("passed",) if check.outputs else ("passed", "inconclusive")
        is_repeated = any(other.status in enough and other.samples >= check.samples for other in again)
        if not is_repeated:
            yield "failed", f"the check '{check.name}' ({check.detail.rstrip('.')})"
    for metric in old.metrics:
        if metric.status == "passed":
            continue
        # More samples are the way out of an inconclusive metric, so they need not be the same ones.
        runs = repeats if metric.status == "failed" else later
        enough = ("passed", "inconclusive") if metric.status == "failed" else ("passed",)
        is_settled = any(m.status in enough and _holds_as_tightly(metric, m) for new in runs for m in new.metrics)
        if not is_settled and not (metric.is_estimate and any(_outranks(new, old, metric) for new in runs)):
            yield metric.status, f"{metric.name} ({metric.value:.4f}, against {metric.reference:.4f} in the source)"


def _outranks(new: Validation, old: Validation, estimate: MetricResult) -> bool:
    """Return whether `new` passed as tight a budget on better evidence than the estimate: labels, or real samples."""
    is_more_real = (old.sample_origin, new.sample_origin) == ("generated", "real")
    better = [metric for metric in new.metrics if is_more_real or not metric.is_estimate]
    return new.status == "passed" and any(_is_at_most(metric.max_drop, estimate.max_drop) for metric in better)


def _is_same_place(old: Evidence, new: Evidence) -> bool:
    """Return whether `new` ran where it can settle `old`.

    A pass on the embedded server settles no other server's failure.
    """
    if old.device not in (None, new.device) or old.arch not in (None, new.arch):
        return False
    if old.server is None or new.server is None:
        return True
    if old.server.kind == "embedded":
        return new.server.kind != "embedded" or _has_same_runtimes(old.server, new.server) or old.device is None
    return new.server.kind != "embedded" and new.server.version == old.server.version


def _has_same_runtimes(old: ServerInfo, new: ServerInfo) -> bool:
    """Return whether the runtimes that both servers list have the same versions.

    An embedded server lists only the runtimes that its models need, as in "onnxruntime 1.22.0, Python 3.12".
    """
    before, after = (dict(part.partition(" ")[::2] for part in side.detail.split(", ")) for side in (old, new))
    return all(before[name] == after[name] for name in before.keys() & after.keys())


def _repeats(old: Validation, new: Validation, own_source: str | None) -> bool:
    """Return whether `new` repeats the checks of `old`.

    Corrected labels leave the inputs as they were, and still count.
    """
    has_inputs = old.samples_digest == new.samples_digest or (old.inputs_digest or "") == new.inputs_digest
    has_source = old.source_digest is None or new.source_digest in (old.source_digest, own_source)
    return has_inputs and has_source and not new.is_partial and _limits_hold(old, new) and _kinds(old) <= _kinds(new)


def _limits_hold(old: Validation, new: Validation) -> bool:
    """Return whether the limits of `new` are no looser than those of `old`.

    A limit that is not stated is the default rule, which is at least as tight as any number.
    """
    before, after = (side.tolerance.model_dump(exclude_none=True) if side.tolerance else {} for side in (old, new))
    if old.tolerance and any(key in after and key not in before for key in _WAIVERS):
        return False
    return all(
        after[key] >= limit if key.startswith("min_") else after[key] <= limit
        for key, limit in before.items()
        if key in after
    )


def _kinds(validation: Validation) -> set[tuple[str, str]]:
    return {(score.output, score.kind) for check in validation.checks for score in check.outputs if score.kind}


def _holds_as_tightly(old: MetricResult, new: MetricResult) -> bool:
    is_alike = new.name == old.name and new.samples >= old.samples
    return is_alike and _is_at_least(new.min, old.min) and _is_at_most(new.max_drop, old.max_drop)


def _meets(old: Gate, new: Gate) -> bool:
    return new.name == old.name and new.status == "passed" and asks_as_much(new, old.least, old.most)


def asks_as_much(gate: Gate, least: float | None, most: float | None) -> bool:
    """Return whether the gate's limits were at least as tight as these."""
    return _is_at_least(gate.least, least) and _is_at_most(gate.most, most)


def _is_at_least(value: float | None, limit: float | None) -> bool:
    return limit is None or (value is not None and value >= limit)


def _is_at_most(value: float | None, limit: float | None) -> bool:
    return limit is None or (value is not None and value <= limit)


def _load_gate(measured: Measurement) -> Gate:
    """Convert a measurement to a gate. A pass also covers lower loads."""
    status: Status = "failed" if measured.status == "failed" else "passed"
    name = f"{UNDER_LOAD} at a rate" if measured.rate else UNDER_LOAD
    detail = measured.wrong or f"{measured.errors} requests failed"
    return Gate.of(measured, name, status, detail, least=(measured.rate or measured.concurrency) * measured.batch_size)
