"""Which earlier release a rollback returns to, for a model and for all that must move with it."""

from collections.abc import Iterator

from tritongen.errors import BadInput, Failed
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.graph.declared import precision_of
from tritongen.graph.onnx_file import load_model
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.publishing.destination.candidates import next_entry, with_policy
from tritongen.publishing.destination.change import Change, content_name
from tritongen.publishing.destination.copies import download
from tritongen.publishing.destination.history import StoredRelease, serving, shared_files, version_in
from tritongen.publishing.destination.reading import Destination, Published, record_without_source
from tritongen.records.model import MODEL_RECORD, ModelRecord, OnnxRecord, TakenOverRecord
from tritongen.repository.listing import list_models


def plan_rollback(
    destination: Destination, name: str, to: int | None, number: int | None
) -> tuple[dict[str, Change], list[Finding]]:
    """Plan a rollback. After an interruption it finishes that rollback, and does not go back a second step."""
    findings = list[Finding]()
    is_named = to is not None or number is not None
    group = {} if is_named else _linked(destination, name)
    behind = [other for other, change in group.items() if _lags_its_steps(change.release, destination)]
    if not behind and any(change.is_needed and change.release.action == "rollback" for change in group.values()):
        return group, []
    name = behind[0] if behind else name
    targets = {
        name: _target(destination[name], to, findings) if number is None else _numbered(destination[name], number)
    }
    pending = [name]
    for moved in pending:
        for other, release in _companions(destination, moved, targets[moved], findings):
            if other not in targets:
                targets[other] = release
                pending.append(other)
            elif not _serves_alike(targets[other], release):
                message = f"The ensembles that use {other} would need different releases of it."
                raise Failed("rollback-impossible", name, message, "Build the earlier models again, and publish them.")
    return {
        moved: _change(destination[moved], release, is_named=is_named) for moved, release in targets.items()
    }, findings


def _linked(destination: Destination, name: str) -> dict[str, Change]:
    """Return the live releases of the model, and of those that ensembles link it with."""
    group = [name]
    for member in group:
        users = {other for other, model in destination.items() if member in model.step_names}
        group += sorted((users | destination[member].step_names & destination.keys()) - set(group))
    return {other: Change(destination[other], live) for other in group if (live := destination[other].live)}


def _lags_its_steps(ensemble: StoredRelease, destination: Destination) -> bool:
    """Return whether one of the ensemble's steps has been rolled back since this release."""
    steps = ((destination[step].live, number) for step, number in ensemble.steps.items() if step in destination)
    return any(live and live.action == "rollback" and live.number > number for live, number in steps)


def _numbered(model: Published, number: int) -> StoredRelease:
    if release := model.release(number):
        return release
    message = f"It has no release {number}; it has 1 to {len(model.history)}."
    raise BadInput("rollback-impossible", model.name, message, "`tritongen status` lists them.")


def _target(model: Published, to: int | None, findings: list[Finding]) -> StoredRelease:
    """Return the release to go back to: the previous one or, with `to`, the newest that served that version."""
    live = model.live
    assert live
    if to is None and not model.served:  # Its config was broken since.
        return live
    if to is None and (earlier := model.release(live.previous)):
        return earlier
    lower = [version for version in model.stored_versions if version < min(live.versions)]
    if to is None and not (lower and _began_unrecorded(model, live)):
        remedy = "Name a version with --to, or a release with --release; `tritongen status` lists them."
        if live.action == "found" and live.steps:
            remedy = f"It has no history, so roll back each of its steps that changed: {', '.join(sorted(live.steps))}."
        raise BadInput("rollback-impossible", model.name, "There is no earlier release to go back to.", remedy)
    version = lower[-1] if to is None else to
    if version not in model.stored_versions:
        message = f"It has no version {version}; it has {', '.join(map(str, model.stored_versions))}."
        raise BadInput("rollback-impossible", model.name, message, "Give one of those to --to.")
    newest_first = model.history[::-1]
    if release := next((release for release in newest_first if max(release.versions) == version), None):
        return release
    if release := next((release for release in newest_first if version in release.versions), None):
        return _up_to(model, release, version)
    message = f"Nothing records the config and the labels that version {version} had, so it gets the present ones."
    findings.append(Finding("rollback-config-unknown", "warning", model.name, message, "Check its answers."))
    return _checked(model, _up_to(model, live, version).updated(evidence=(), previous=None))


def _began_unrecorded(model: Published, release: StoredRelease) -> bool:
    """Return whether the model was served before its history began, so that its lower versions may have been live."""
    return model.history[0].action == "found" and release.previous is None


def _up_to(model: Published, release: StoredRelease, version: int) -> StoredRelease:
    """Return the release with this version as its highest."""
    versions = (*(lower for lower in release.versions if lower < version and version in release.versions), version)
    files = shared_files(release.files)
    files |= {key: model.digest(key) or "" for number in versions for key in model.version_keys(number)}
    fallback = release.record if version == max(release.versions) else record_without_source(model, version)
    record = model.read_record(ModelRecord, f"{version}/{MODEL_RECORD}") or fallback
    changed = release.updated(versions=versions, files=files, record=record, measurements=())
    return changed.with_config(serving(release.parsed, versions))


def _checked(model: Published, release: StoredRelease) -> StoredRelease:
    """Lint a release whose config is not known to fit its version, and raise if it would not load."""
    if release.steps:  # An ensemble's version has no files that could disagree with its config.
        return release
    with scratch_folder() as scratch:
        download(model, release, scratch)
        for finding in lint_repository(scratch, Target())[0]:
            if finding.severity == "error":
                message = f"Version {max(release.versions)} would not load with the present config: {finding.message}"
                raise Failed("rollback-impossible", model.name, message, "Build that version again, and publish it.")
        (stored,) = list_models(scratch, [model.name])
        record = release.record
        if isinstance(record, OnnxRecord) or not isinstance(record, TakenOverRecord) or not stored.onnx_file.is_file():
            return release
        precision = precision_of(load_model(stored.onnx_file))
    return release.updated(record=record.updated(precision=precision))


def _companions(
    destination: Destination, name: str, target: StoredRelease, findings: list[Finding]
) -> Iterator[tuple[str, StoredRelease]]:
    """Yield the releases that move with `target`: its steps as they were then, and the ensembles that ran with it."""
    for step, number in target.steps.items():
        if step in destination and (release := destination[step].release(number)):
            yield step, release
    model = destination[name]
    if model.live and _serves_alike(model.live, target):
        return
    for other, ensemble in destination.items():
        if not ensemble.live or name not in ensemble.live.steps:
            continue
        used = ((release, model.release(release.steps.get(name))) for release in ensemble.history[::-1])
        if release := next((release for release, step in used if step and _serves_alike(step, target)), None):
            yield other, release
        elif ensemble.history[0].action != "found":
            message = f"The ensemble {other} uses it, and has never run with version {max(target.versions)}."
            raise Failed("rollback-impossible", name, message, "Validate the two together, and publish them.")
        else:
            message = f"Nothing records which of its other steps ran with version {max(target.versions)} of {name}."
            findings.append(
                Finding("rollback-config-unknown", "warning", other, message, "Roll back those that changed with it.")
            )


def _serves_alike(first: StoredRelease, second: StoredRelease) -> bool:
    return first.contents == second.contents and serving(first.parsed, None) == serving(second.parsed, None)


def _change(model: Published, target: StoredRelease, *, is_named: bool) -> Change:
    """Return the change that serves `target` again, and restores its shared files.

    Raise if any of its files is gone.
    """
    copies: dict[str, str] = {}
    for key, digest in target.files.items():
        if model.digest(key) == digest:
            continue
        if version_in(key) is not None or model.digest(content_name(key, digest)) != digest:
            message = (
                f"{key} was pruned, deleted or changed, so version {max(target.versions)} cannot be served as it was."
            )
            raise Failed(
                "rollback-impossible", model.name, message, "Name another version with --to, or publish it again."
            )
        if existing_digest := model.digest(key):
            copies[content_name(key, existing_digest)] = key
        copies[key] = content_name(key, digest)
    release = target.updated(**next_entry(model, "rollback"))
    # The next rollback returns to the release that this one leaves.
    if is_named and model.live and target.number > (model.live.previous or 0):
        release = release.updated(previous=model.live.number)
    return Change(model, release.with_config(with_policy(target.parsed, target.versions, model)), copies=copies)
