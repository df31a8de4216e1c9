"""The verdicts on a candidate against the model that is live."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tritongen.comparison.changes import Thresholds, broken_interface, changes
from tritongen.comparison.entries import CellRecords
from tritongen.findings import listed
from tritongen.publishing.destination.history import StoredRelease
from tritongen.records.base import Status
from tritongen.records.checks import Metric
from tritongen.records.interface import covers
from tritongen.records.model import ModelRecord, OnnxRecord
from tritongen.records.releases import ClassLoss, LiveDifference
from tritongen.records.results import MetricResult, OutputScore, ServedModel
from tritongen.verdict.rule import at_most, samples_to_settle, worst

ClassNames = Mapping[str, Sequence[str]]
_CLASSES_SHOWN, ENOUGH_SAMPLES = 10, 100
_MOST_RENAMED = 0.5
"""A few names may be corrected. If more than this share are gone, the label file is probably another model's."""


def interface_difference(
    interfaces: tuple[ServedModel, ServedModel],
    releases: tuple[StoredRelease, StoredRelease],
    names: tuple[ClassNames, ClassNames],
) -> LiveDifference:
    """Judge whether the candidate breaks the live model's clients. Each pair has the live model first."""
    live, candidate = releases
    is_known = all(side.inputs and side.outputs for side in interfaces)
    renamed = list(_renamed_classes(*names))
    broken = [
        *(broken_interface(*interfaces) if is_known else ()),
        *_lost_versions(live, candidate),
        *_lost_plans(live.record, candidate.record),
        *_moved_classes(*names),
        *(text for text, share in renamed if share > _MOST_RENAMED),
    ]
    if broken:
        return LiveDifference(aspect="interface", status="failed", detail=f"Clients will break: {'; '.join(broken)}.")
    if not is_known:
        return LiveDifference(aspect="interface", status="not run", detail="A config leaves its tensors to Triton.")
    gone = ", ".join(str(version) for version in live.versions if version not in candidate.versions)
    detail = "It takes and gives the same tensors."
    if gone:
        detail += f" Requests that name version {gone} will fail."
    detail += "".join(f" Clients that ask for labels will see that {text}." for text, _ in renamed)
    return LiveDifference(aspect="interface", status="passed", detail=detail)


def _lost_versions(live: StoredRelease, candidate: StoredRelease) -> Iterator[str]:
    """Describe the versions that clients may rely on and that the candidate drops.

    Clients may rely on a version's number if several were served, or if the model's own config named it. The record of
    a release that was found holds the destination's config, where tritongen itself names versions.
    """
    is_own_config = live.action != "found" or live.record.is_taken_over
    is_named = is_own_config and "specific" in live.record.config.get("version_policy", {})
    if is_named or len(live.versions) > 1:
        yield from (
            f"version {number} is no longer served" for number in live.versions if number not in candidate.versions
        )


def _lost_plans(live: ModelRecord, candidate: ModelRecord) -> Iterator[str]:
    if not (isinstance(live, OnnxRecord) and live.plans and isinstance(candidate, OnnxRecord) and candidate.plans):
        return
    if lost := [plan.arch for plan in live.plans if all(plan.arch != new.arch for new in candidate.plans)]:
        yield f"there is no plan for {', '.join(lost)} any more"
    for profile in live.interface.profiles:
        for name, sizes in profile.items():
            ranges = [new[name] for new in candidate.interface.profiles if name in new]
            ranges = [new for new in ranges if len(new.min) == len(sizes.min)]
            ends = [sizes.updated(min=end, max=end) for end in (sizes.min, sizes.max)]
            if ranges and not all(any(covers(new, end) for new in ranges) for end in ends):
                yield f"the input '{name}' took {sizes} and takes {', '.join(map(str, ranges))}"


def _moved_classes(live: ClassNames, candidate: ClassNames) -> Iterator[str]:
    """Describe lost labels, and classes whose index changed. A client that reads the index would misread those."""
    yield from (f"'{output}' has no labels any more" for output in live if output not in candidate)
    for output, names in live.items():
        new = {name: index for index, name in reversed(list(enumerate(candidate.get(output, ()))))}
        kept = candidate.get(output, ())
        moved = [(i, name) for i, name in enumerate(names) if name in new and list(kept[i : i + 1]) != [name]]
        yield from (f"in '{output}', the class {name} was {index} and is {new[name]}" for index, name in moved[:1])


def _renamed_classes(live: ClassNames, candidate: ClassNames) -> Iterator[tuple[str, float]]:
    """Yield a description and the share of names lost, for each output that loses class names."""
    for output in live:
        if output not in candidate:
            continue
        names = list(dict.fromkeys(filter(None, live[output])))
        kept = set(candidate[output])
        if gone := [name for name in names if name not in kept]:
            yield (
                f"'{output}' loses {len(gone)} of its {len(names)} class names ({listed(gone, 3)})",
                len(gone) / len(names),
            )


def paired_accuracy(
    metric: Metric | None, result: MetricResult, limits: Thresholds, live_samples: int = 0
) -> LiveDifference:
    """Hold the candidate's drop from the live model, with its interval, to the budget. An estimate has no `metric`.

    `live_samples` is the number that the live model was scored on. Far fewer than that can hide a loss.
    """
    budget = max(limits.max_drop, metric.max_drop or 0) if metric and metric.kind == "custom" else limits.max_drop
    (low, high), status = result.drop_interval, at_most(result.drop_interval, budget)
    detail = (
        f"On {result.samples} samples, {result.name} is {result.value:.4f} against {result.reference:.4f}, a change of "
        f"{0.0 - result.drop:+.4f} (95%: {0.0 - high:+.4f} to {0.0 - low:+.4f}); the allowed fall is {budget:g}."
    )
    if status == "inconclusive" and (needed := samples_to_settle(result.drop, (low, high), budget, result.samples)):
        detail += f" About {needed:,} samples would settle it."
    if status != "passed" and (lost := classes_that_lost([result])[:3]):
        detail += f" Recall fell most for {', '.join(f'{c.name} ({c.live:.2f} to {c.candidate:.2f})' for c in lost)}."
    elif status == "passed" and result.samples < min(live_samples, ENOUGH_SAMPLES):
        status, detail = "inconclusive", f"{detail} The live model was scored on {live_samples}."
    return LiveDifference(aspect="accuracy", status=status, detail=detail)


def classes_that_lost(results: Sequence[MetricResult]) -> list[ClassLoss]:
    changed = next((result.classes for result in results if result.classes), ())
    return [
        ClassLoss(name=change.name, live=change.reference, candidate=change.recall, samples=change.samples)
        for change in changed[:_CLASSES_SHOWN]
        if change.recall < change.reference
    ]


def decisions_changed(
    scores: Sequence[OutputScore],
    estimates: Sequence[MetricResult],
    labelled: Collection[str],
    limits: Thresholds,
    samples: str,
) -> Iterator[LiveDifference]:
    """Judge the outputs that are not `labelled`. `samples` says what they were sent, as in '64 generated samples'.

    Without labels nothing says which of the two is right, so a change beyond the budget is inconclusive, not failed.
    """
    is_blind = all(score.unproven for score in scores)
    for score in scores:
        if score.output in labelled:
            continue
        output_estimates = [estimate for estimate in estimates if estimate.output == score.output]
        detail = f"On {samples}, '{score.output}' {_change_of(score)}."
        is_proven = not score.fault
        if output_estimates:
            loss = max(output_estimates, key=lambda estimate: estimate.drop_interval[1])
            is_proven = paired_accuracy(None, loss, limits).status == "passed"
            (low, high), budget = loss.drop_interval, limits.max_drop
            interval = f" (95%: {low:.2%} to {high:.2%})" if low < high else ""
            detail += f" The {loss.name} falls by {loss.drop:.2%}{interval}; the allowed fall is {100 * budget:g}%."
        if is_blind:
            is_proven, detail = False, f"{detail} That shows little: {score.unproven}."
        if output_estimates or not is_proven:  # The rest are states and the like, on which no client decides.
            yield LiveDifference(aspect="decisions", status="passed" if is_proven else "inconclusive", detail=detail)


def _change_of(score: OutputScore) -> str:
    if score.fault:
        return f"cannot be compared: {score.fault}"
    if score.changed is not None:
        return f"changes {score.changed:.1%} of its decisions"
    if score.agreement is not None:
        return f"changes {1 - score.agreement:.1%} of its values"
    return f"differs by up to {score.error or 0:.2g} of a row's length"


def recorded_accuracy(
    live: StoredRelease, candidate: StoredRelease, limits: Thresholds, why: str, *, is_retrain: bool = True
) -> LiveDifference:
    """Compare the scores in the two records, for models that cannot be served here. The samples must be the same.

    With no scores, a retrain is not proven. Another build of the same source is held to that by its own validation.
    """
    drops = [
        (old.scores[name] - new.scores[name], name, old.scores[name], new.scores[name], new.device)
        for old in live.evidence
        for new in candidate.evidence
        if (old.samples_digest, old.device) == (new.samples_digest, new.device) and old.is_default and new.is_default
        for name in old.scores.keys() & new.scores.keys()
    ]
    if not drops:
        rest = " Their records have no scores on the same samples and device." if live.is_scored else ""
        status: Status = "inconclusive" if live.is_scored or is_retrain else "not run"
        return LiveDifference(aspect="accuracy", status=status, detail=f"Accuracy was not compared. {why}{rest}")
    drop, name, before, after, device = max(drops)
    detail = (
        f"By their records on {device}, {name} is {after:.4f} against {before:.4f}, budget {limits.max_drop:g}. "
        f"There is no interval. {why}"
    )
    return LiveDifference(aspect="accuracy", status=at_most((drop, drop), limits.max_drop), detail=detail)


def recorded_speed(live: StoredRelease, candidate: StoredRelease, limits: Thresholds) -> LiveDifference | None:
    """Compare the recorded speeds, and return the worst result among the devices on which both were measured."""
    speed_changes = []
    for device in {measured.device for measured in live.measurements} & {
        measured.device for measured in candidate.measurements
    }:
        old, new = (
            CellRecords("", host=side.measured_on, measurements=[m for m in side.measurements if m.device == device])
            for side in (live, candidate)
        )
        differences = changes(old, new, device or "", limits, is_other_release=False, is_upgrade=False)
        speed_changes += [change for change in differences if change.aspect == "speed"]
    status = worst(change.status for change in speed_changes if change.status != "not run")
    return next(
        (LiveDifference(aspect="speed", status=status, detail=c.detail) for c in speed_changes if c.status == status),
        None,
    )
