"""Finds the models that changed first. An ensemble or a caller that failed only follows from those."""

from collections.abc import Iterator, Sequence

from tritongen.findings import Finding
from tritongen.records.results import RECORDED, Validation
from tritongen.repository.listing import StoredModel
from tritongen.verdict.outcome import Outcome


def with_blame(validations: Sequence[Validation], models: Sequence[StoredModel]) -> list[Validation]:
    """Give each failed validation the failed models that it uses, and that use none themselves."""
    stored = {part.name: part for model in models for part in (*model.members, model)}
    failed = [validation for validation in validations if validation.status == "failed"]
    causes = {id(user): [other for other in failed if _uses(user, other, stored)] for user in failed}
    blamed = []
    for validation in validations:
        first = {other.model for other in causes.get(id(validation), ()) if not causes[id(other)]}
        blamed.append(validation.updated(follows_from=tuple(sorted(first))))
    return blamed


def _uses(user: Validation, other: Validation, stored: dict[str, StoredModel]) -> bool:
    model = stored.get(user.model)
    if model is None or other.model == user.model or other.arch not in (None, user.arch):
        return False
    if other.model in user.calls:
        return True
    members = {member.name: member for member in model.members}
    used = [(name, -1) for part in (model, *model.members) for name in part.declared_calls]
    for part in (model, *model.members):
        used += [(step.model_name, step.model_version) for step in part.config.ensemble_scheduling.step]
    versions = {
        members[name].for_step(version).version for name, version in used if name == other.model and name in members
    }
    # A model that did not load has one validation for all its versions.
    return bool(versions) and (other.version in versions or not other.checks)


def replay_findings(validations: Sequence[Validation]) -> Iterator[Finding]:
    """Report each change once, at the model that changed first."""
    for validation in validations:
        if not validation.replay or validation.follows_from:
            continue
        has_versions = any(
            other.model == validation.model and other.version != validation.version for other in validations
        )
        title = f"{validation.model} version {validation.version}" if has_versions else validation.model
        yield from _outcome(validation, title, validations).findings()


def _outcome(validation: Validation, title: str, validations: Sequence[Validation]) -> Outcome:
    assert validation.replay
    check = next(check for check in validation.checks if check.status == validation.status)
    if validation.replay.status == "failed":
        message = f"{validation.replay.sentence} {validation.followers_among(validations)}".strip()
        remedy = "Find what changed in the model or its server. If the change is meant, record the new answers."
        return Outcome("failed", title, message, "answers-changed", remedy)
    if validation.status == "failed":
        remedy = "Its answers match the recording otherwise. `validate` without --against tries this in more ways."
        return Outcome("failed", title, f"Check '{check.name}': {check.detail}", "validation-failed", remedy)
    remedy = (
        "Record more real samples with --data." if validation.replay.answers != "random" else "Give it a fixed seed."
    )
    return Outcome(validation.status, title, f"Check '{RECORDED}': {check.detail}", "validation-inconclusive", remedy)
