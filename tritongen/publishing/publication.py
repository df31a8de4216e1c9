"""Decides what a `publish` would change at its destination, and what speaks against that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tritongen.comparison.changes import Thresholds
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.publishing.destination.candidates import Candidate, plan_candidate, versions_to_publish
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.copies import stage_for_lint
from tritongen.publishing.destination.ensembles import broken_pins, cannot_overlap, settled
from tritongen.publishing.destination.evidence import evidence_of
from tritongen.publishing.destination.reading import Destination, check_ours
from tritongen.publishing.going_live import broken_ensemble
from tritongen.publishing.proof import Allowed, Objection
from tritongen.publishing.proof_gate import ProofGate
from tritongen.publishing.rolled_back import rollback_undone_by
from tritongen.publishing.unchanged import is_validated_as_specified, with_spec_digest, without_proven
from tritongen.records.releases import LiveComparison
from tritongen.records.results import Results
from tritongen.repository.listing import StoredModel, judged_alone
from tritongen.verdict.outcome import Outcome

_WAYS_TO_PROVE = {
    "accuracy": (
        "Give more labelled samples with --data and --targets, on a machine that can run both, or pass "
        "--allow-inconclusive."
    ),
    "decisions": (
        "Only labels can say which model is right. Give samples with --data, and their labels with --targets or as an "
        "array named 'labels'; a further output needs an entry in the spec's `metrics`. Or pass --allow-inconclusive."
    ),
}


@dataclass(frozen=True)
class Publication:
    changes: Mapping[str, Change]
    """The steps come before their ensembles."""
    objections: Sequence[Objection]
    notes: Sequence[Finding]
    """The findings about the files, as opposed to the proof."""
    numbers: Mapping[str, Mapping[int, int]]
    """For each model of the repository, the number that each of its versions has at the destination."""

    @property
    def findings(self) -> list[Finding]:
        return [*(objection.finding for objection in self.objections), *self.notes]

    @property
    def is_refused(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def with_comparisons(self, comparisons: Sequence[LiveComparison], allowed: Allowed) -> "Publication":
        against_live = [objection for comparison in comparisons for objection in _against_live(comparison, allowed)]
        return replace(self, objections=[*self.objections, *against_live])

    def with_overrides_recorded(self, limits: Thresholds) -> list[Change]:
        """Return the changes, with the overridden objections and the loosened limits noted for the history."""
        changes, loosened = [], []
        if limits.max_drop > Thresholds.max_drop:
            loosened.append(f"A score could fall by {limits.max_drop:g}.")
        if limits.min_speedup < Thresholds.min_speedup:
            loosened.append(f"Its speed could fall to {limits.min_speedup:g} times.")
        for name, change in self.changes.items():
            overridden = [objection.outcome for objection in self.objections if objection.is_overridden]
            overrides = [o.message for o in overridden if name in (o.subject, o.subject.rpartition(" version ")[0])]
            recorded = change.release.updated(overrides=(*overrides, *loosened))
            changes.append(replace(change, release=recorded) if change.is_new else change)
        return changes


def plan_publication(
    models: Sequence[StoredModel], destination: Destination, records: Sequence[Results], allowed: Allowed
) -> Publication:
    """Plan each model's change, and collect the objections. `models` lists the steps first."""
    proof = ProofGate(models, records, allowed)
    alone = {model.name for model in judged_alone(models)}
    candidates: dict[str, Candidate] = {}
    unproven: dict[str, list[Objection]] = {}
    objections, findings = list[Objection](), list[Finding]()
    for model in models:
        check_ours(destination[model.name], is_inherited=bool(model.inherited_digest))
        versions = versions_to_publish(model)
        candidate = plan_candidate(model, destination[model.name], candidates)
        release = candidate.change.release.updated(**evidence_of(versions, records))
        candidates[model.name] = replace(candidate, change=replace(candidate.change, release=release))
        unproven[model.name] = list(proof.objections(versions))
        findings += _versions_left_out(model, versions)
    changes = settled({name: candidate.change for name, candidate in candidates.items()}, destination)
    for model in models:
        name, release = model.name, candidates[model.name].change.release
        objections += unproven[name] if release.evidence else without_proven(model, changes[name], unproven[name])
        is_proven = not unproven[name] and (name not in alone or is_validated_as_specified(model, records))
        changes[name] = with_spec_digest(changes[name], release, is_proven=is_proven)
    findings += _load_failures({name: replace(candidates[name], change=changes[name]) for name in candidates})
    objections += [
        Objection(broken_ensemble(change), allowed.incompatible)
        for change in changes.values()
        if cannot_overlap(change)
    ]
    objections += _ensembles_left_behind(changes, candidates, destination, allowed)
    objections += _rollbacks_undone([changes[name] for name in candidates], allowed)
    numbers = {name: candidate.numbers for name, candidate in candidates.items()}
    return Publication(changes, objections, [*findings, *broken_pins(changes, destination)], numbers)


def _rollbacks_undone(changes: Sequence[Change], allowed: Allowed) -> Iterator[Objection]:
    for change in changes:
        if change.is_new and (rollback := rollback_undone_by(change.release, change.model.history)):
            message = f"These files were rolled back on {rollback.time:%Y-%m-%d}, by release {rollback.number}."
            remedy = "Publish a corrected model. If the rollback was a mistake, pass --allow-rolled-back."
            outcome = Outcome("failed", change.model.name, message, "was-rolled-back", remedy)
            yield Objection(outcome, allowed.rolled_back)


def _versions_left_out(model: StoredModel, versions: Sequence[StoredModel]) -> Iterator[Finding]:
    numbers = [version.version for version in versions]
    if "version_policy" in (model.record.config if model.record else {}) and set(model.served_versions) != set(numbers):
        message = f"Only version {', '.join(map(str, numbers))} is published and served; the others have no record."
        yield Finding("version-policy-replaced", "warning", model.name, message, "List them under `versions`.")


def _ensembles_left_behind(
    changes: Mapping[str, Change], candidates: Mapping[str, Candidate], destination: Destination, allowed: Allowed
) -> Iterator[Objection]:
    """Object to each live ensemble that would run a new step without having been validated with it."""
    for name, ensemble in destination.items():
        new = sorted(step for step in ensemble.step_names if step in changes and changes[step].is_new)
        if new and name not in candidates:
            message = f"It is at the destination, and would run the new {', '.join(new)} without a validation."
            remedy = "Validate and publish it with its steps, or pass --unvalidated."
            yield Objection(Outcome("not run", name, message, "not-validated", remedy), allowed.unvalidated)


def _load_failures(candidates: Mapping[str, Candidate]) -> list[Finding]:
    """Lint the models as they would be at the destination, where their files have other names."""
    with scratch_folder() as scratch:
        for candidate in candidates.values():
            stage_for_lint(candidate.change, candidate.sources, scratch)
        findings = lint_repository(scratch, Target())[0]
    return [
        replace(
            finding,
            message=f"Once published, it would not load: {finding.message}",
            file=None,
            line=None,
            column=None,
            fix=None,
        )
        for finding in findings
        if finding.severity == "error"
    ]


def _against_live(comparison: LiveComparison, allowed: Allowed) -> Iterator[Objection]:
    for difference in comparison.differences:
        if difference.status == "passed":
            continue
        title = comparison.model if comparison.version is None else f"{comparison.model} version {comparison.version}"
        message = f"Against the live version {comparison.live_version}: {difference.detail}"
        outcome = partial(Outcome, difference.status, title, message)
        if difference.status == "failed" and difference.aspect == "interface":
            remedy = "Publish it under a new name, or once the clients are ready, pass --allow-incompatible."
            yield Objection(outcome("incompatible-with-live", remedy), allowed.incompatible)
        elif difference.status == "failed":
            yield Objection(outcome("worse-than-live", "Improve the model, or pass --allow-worse."), allowed.worse)
        elif difference.aspect == "speed":
            if difference.status == "inconclusive" and not difference.is_advisory:
                yield Objection(outcome("speed-inconclusive"), is_remark=True)
        elif difference.status == "inconclusive":
            remedy = _WAYS_TO_PROVE[difference.aspect]
            yield Objection(outcome("live-inconclusive", remedy), allowed.unproven or allowed.worse)
        else:
            yield Objection(outcome("live-not-compared"), is_remark=True)
