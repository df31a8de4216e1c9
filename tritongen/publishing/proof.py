"""Whether the records prove a model, exactly as it would be published, on each architecture that it has a plan for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tritongen.comparison.standing import Judged, Standing, asks_as_much, still_standing
from tritongen.findings import Finding
from tritongen.publishing import older_evidence
from tritongen.records.checks import Expect
from tritongen.records.model import ModelRecord, plans_of, source_digest_of
from tritongen.records.results import SPEED, Gate, Results, Validation
from tritongen.repository.fingerprint import model_digest, weights_digest
from tritongen.repository.listing import StoredModel
from tritongen.verdict.outcome import Outcome


@dataclass(frozen=True)
class Allowed:
    """The objections that the command's options override."""

    unvalidated: bool = False
    inconclusive: bool = False
    worse: bool = False
    incompatible: bool = False
    rolled_back: bool = False

    @property
    def unproven(self) -> bool:
        return self.inconclusive or self.unvalidated


@dataclass(frozen=True)
class Objection:
    """A reason not to publish a model. It blocks the release unless it is a remark or an option overrides it."""

    outcome: Outcome
    is_overridden: bool = False
    is_remark: bool = False

    @property
    def finding(self) -> Finding:
        (finding,) = self.outcome.findings()
        if self.is_overridden:
            return replace(finding, severity="warning", remedy="")
        return replace(finding, severity="warning" if self.is_remark else "error")


def objections(
    model: StoredModel, entries: Sequence[Judged], allowed: Allowed, *, is_step: bool
) -> Iterator[Objection]:
    """Yield the objections to one version. A Python step is proven by its ensemble, but its own failures count."""
    model_entries = [entry for entry in entries if entry.result.model == model.name]
    archs: list[str | None] = [*model.common_archs]
    for arch in archs or [None]:
        subject_text = f"Its plan for {arch}" if arch else "It"
        digest = model_digest(model, arch, as_recorded=model.is_recorded)
        older = older_evidence.still_applying(model, arch, model_entries, digest)
        matching = [entry for entry in model_entries if entry.result.model_digest == digest or entry in older]
        source = source_digest_of(model.record)
        standing = list(still_standing(matching, source))
        weights = weights_digest(model, arch, as_recorded=model.is_recorded)
        inherited = still_standing(_accuracy_of_weights(model_entries, weights), source)
        if failures := [problem for problem in (*standing, *inherited) if problem.status == "failed"]:
            yield _failed(model, subject_text, failures)
            continue
        validations = [
            entry.result for entry in matching if isinstance(entry.result, Validation) and entry.result.checks
        ]
        if not validations and not is_step:
            yield _not_validated(model, arch, subject_text, model_entries, allowed)
        elif not is_step and (doubt := _doubt(validations, standing)):
            remedy = "`tritongen validate` says what would prove it. Or pass --allow-inconclusive."
            message = f"{subject_text} is not proven: {doubt}."
            outcome = Outcome("inconclusive", model.name, message, "validation-inconclusive", remedy)
            yield Objection(outcome, allowed.unproven)
        if remark := older_evidence.remark_on(model.name, subject_text, validations):
            yield Objection(remark, is_remark=True)
        elif validations and model.record:
            yield from _unchecked_gates(model.record, subject_text, matching, allowed)


def regressions(model: StoredModel, records: Sequence[Results], allowed: Allowed) -> Iterator[Objection]:
    """Yield what `compare` or `upgrade` found against these very files, unless that was on another Triton release."""
    compared = [(record, change) for record in records if record.comparison for change in record.comparison.changes]
    if not compared:
        return
    digests = {model_digest(model, arch, as_recorded=model.is_recorded) for arch in [*model.common_archs, None]}
    triton_release = model.record.triton if model.record else None
    files: dict[str, list[str]] = {}
    for record, change in compared:
        is_same_triton = None in (triton_release, change.triton) or triton_release == change.triton
        if is_same_triton and not digests.isdisjoint(change.model_digests):
            message = f"A comparison found a regression in {change.title}: {change.detail}"
            files.setdefault(message, []).append(record.path or "its record")
    for message, paths in files.items():
        remedy = f"Correct the model, or pass --allow-worse. If the comparison was mistaken, delete {', '.join(paths)}."
        yield Objection(Outcome("failed", model.name, message, "regression-recorded", remedy), allowed.worse)


def _accuracy_of_weights(model_entries: Sequence[Judged], digest: str) -> list[Judged]:
    """Return the accuracy checks of these weights on the user's samples. No change of config mends those."""
    entries = []
    for entry in model_entries:
        result = entry.result
        is_alike = result.model_digest and result.weights_digest == digest
        if is_alike and isinstance(result, Validation) and result.inputs_digest:
            checks = tuple(check for check in result.checks if check.name in ("grpc", "http"))
            entries.append(replace(entry, result=result.updated(checks=checks)))
    return entries


def _failed(model: StoredModel, subject_text: str, failures: Sequence[Standing]) -> Objection:
    first = failures[0]
    device = f" on {first.entry.result.device}" if first.entry.result.device else ""
    files = ", ".join(dict.fromkeys(failure.entry.path or "its record" for failure in failures))
    remedy = (
        "Correct the model, or pass that check again on the same samples with limits as tight. If the check itself "
        f"was mistaken, delete {files}."
    )
    return Objection(
        Outcome("failed", model.name, f"{subject_text} failed {first.what}{device}.", "validation-failed", remedy)
    )


def _not_validated(
    model: StoredModel, arch: str | None, subject_text: str, model_entries: Sequence[Judged], allowed: Allowed
) -> Objection:
    others = [
        entry.result
        for entry in model_entries
        if isinstance(entry.result, Validation) and entry.result.checks and arch in (None, entry.result.arch)
    ]
    on_disk = model_digest(model, arch)
    reason = ""
    if any(other.model_digest == on_disk for other in others):
        reason = " It was validated with files that tritongen did not write, and those are not published."
    elif any(other.model_digest for other in others):
        reason = " It, or one of its steps, has changed since it was last validated."
    elif any(other.server and other.server.kind == "url" for other in others):
        reason = " A server given by URL does not show which files it has loaded."
    elif others:
        reason = f" {older_evidence.NOT_COVERED}"
    remedy = "Validate it, name its records with --results, or pass --unvalidated."
    outcome = Outcome("not run", model.name, f"{subject_text} has no validation.{reason}", "not-validated", remedy)
    return Objection(outcome, allowed.unvalidated)


def _doubt(validations: Sequence[Validation], standing: Sequence[Standing]) -> str | None:
    """Return why the model is unproven, or None if it passed a complete validation on each device that it ran on."""
    if standing:
        return f"{standing[0].what} is inconclusive"
    proven = {v.device for v in validations if v.status == "passed" and not v.is_partial}
    for validation in validations[::-1]:
        if validation.device not in proven:
            details = [check.detail.rstrip(".") for check in validation.checks if check.status == "inconclusive"]
            return next(iter(details), None) or f"its validation left out {'; '.join(validation.left_out) or 'a check'}"
    return None


def _unchecked_gates(
    record: ModelRecord, subject_text: str, matching: Sequence[Judged], allowed: Allowed
) -> Iterator[Objection]:
    """Yield an objection for each gate of the spec that no run checked.

    A gate counts as checked only by a run whose limits were as tight as the spec's.
    """
    bench = record.bench
    gates = [entry.result for entry in matching if isinstance(entry.result, Gate)]
    checked: dict[str, bool] = {}
    if bench.min_throughput or bench.max_p99_ms:
        checked["a speed gate"] = any(
            gate.name == SPEED and asks_as_much(gate, bench.min_throughput, bench.max_p99_ms) for gate in gates
        )
    baselines = (bench.baseline, f"{record.model}_{bench.baseline}")
    if bench.baseline and record.name not in baselines:
        names = [f"speed against {name}" for name in baselines]
        checked["a `baseline`"] = any(
            gate.name in names and asks_as_much(gate, bench.min_speedup, None) for gate in gates
        )
    if plans_of(record) and record.expect != Expect():
        checked["`expect`"] = any(gate.name.startswith("expect") for gate in gates)
    for key in (key for key, is_checked in checked.items() if not is_checked):
        message = f"{subject_text} has {key} in its spec, and no record shows that it was checked with those limits."
        remedy = "Check it with `tritongen run`, or pass --allow-inconclusive."
        yield Objection(Outcome("not run", record.name, message, "gate-unchecked", remedy), allowed.unproven)
