"""Keeps an ensemble and its steps together. Its config pins their versions, so that one write changes them all."""

import copy
import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.publishing.destination.candidates import next_entry, with_policy
from tritongen.publishing.destination.change import Change, Switch, record_at_destination
from tritongen.publishing.destination.flattening import flattened
from tritongen.publishing.destination.history import StoredRelease, serving, version_in
from tritongen.publishing.destination.reading import Destination, Published
from tritongen.records.model import MODEL_RECORD
from tritongen.repository.config import render

_SHARED_BY_VERSIONS = ("platform", "backend", "max_batch_size", "default_model_filename", "cc_model_filenames")


def steps_first(configs: Mapping[str, pbtxt.Config]) -> list[str]:
    graph = {name: sorted(_steps(config) & configs.keys()) for name, config in configs.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        message = f"These ensembles would contain each other: {' -> '.join(error.args[1])}."
        raise BadInput("spec-invalid", "ensembles", message, "Break the circle.") from error


def _steps(config: pbtxt.Config) -> set[str]:
    return {step.model_name for step in config.ensemble_scheduling.step}


def settled(changes: Mapping[str, Change], destination: Destination) -> dict[str, Change]:
    """Return the changes with the steps first and their versions pinned.

    A live ensemble is added if a step of it changes. A change that comes to what is live already keeps the live
    release.
    """
    all_changes = {name: Change(model, model.live) for name, model in destination.items() if model.live} | dict(changes)
    releases = [change.release for change in all_changes.values()]
    all_changes = {name: _as_default(change, releases) for name, change in all_changes.items()}
    pinned: dict[str, Change] = {}
    for name in steps_first({name: change.release.parsed for name, change in all_changes.items()}):
        change, live = all_changes[name], all_changes[name].model.live
        steps = {step: pinned[step].release for step in _steps(change.release.parsed) if step in pinned}
        moved = [step for step in steps if live and step in changes and steps[step].number != live.steps.get(step)]
        moved += [step for step in steps if pinned[step].is_new]
        if live and not moved and (not change.is_new or _is_same(_pinned(change.release, steps), live, steps)):
            pinned[name] = replace(change, release=live)
            continue
        if not change.is_new:
            action = "rollback" if steps[moved[0]].action == "rollback" else "publish"
            entry = next_entry(change.model, action) | {"previous": change.release.number, "evidence": ()}
            change = replace(change, release=change.release.updated(**entry))
        pinned[name] = replace(change, release=_pinned(change.release, steps))
    return {name: change for name, change in pinned.items() if name in changes or change.is_new}


def _pinned(release: StoredRelease, steps: Mapping[str, StoredRelease]) -> StoredRelease:
    config = release.parsed
    for index, step in enumerate(config.ensemble_scheduling.step):
        if index in release.following and step.model_name in steps:
            step.model_version = max(steps[step.model_name].versions)
    numbers = {name: step.number for name, step in steps.items()}
    versions = {name: max(step.versions) for name, step in steps.items()}
    inner = {name: step.as_served for name, step in steps.items() if _steps(step.parsed)}
    flat = render(flattened(config, inner), release.record.interface.batching) if inner else None
    return release.with_config(config).updated(steps=numbers, step_versions=versions, flat_config=flat)


def pinned_as_it_runs(ensemble: Published) -> Switch | None:
    """Return the switch that pins a live ensemble to the step versions it runs, or None if it is pinned already."""
    live = ensemble.live
    config = copy.deepcopy(ensemble.config)
    if live is None or config is None:
        return None
    for step in config.ensemble_scheduling.step:
        if step.model_version < 0:
            step.model_version = live.step_versions.get(step.model_name, step.model_version)
    return Switch(Change(ensemble, live), config) if config != ensemble.config else None


def _as_default(change: Change, releases: Sequence[StoredRelease]) -> Change:
    """Give a step that returns to a lower version a copy of it with the highest number.

    The version that it leaves stays served for its ensemble, and would otherwise stay the one that other clients get.
    """
    model, release, live = change.model, change.release, change.model.live
    if not (change.is_new and model.is_step and live and len(release.versions) == 1):
        return change
    (old,) = release.versions
    if old >= max(model.served, default=0) or any(_names_a_version(other, model.name) for other in releases):
        return change
    is_live = live.contents[1:] == release.contents[1:]
    if is_live:
        new = live.versions[0]
    else:
        new = max(*model.stored_versions, *(max(past.versions) for past in model.history)) + 1

    def renumbered(key: str) -> str:
        return f"{new}/{key.partition('/')[2]}" if version_in(key) == old else key

    files = {renumbered(key): digest for key, digest in release.files.items()}
    release = release.updated(versions=(new,), files=files)
    release = release.with_config(with_policy(release.parsed, (new,), model))
    uploads = {renumbered(key): content for key, content in change.uploads.items()}
    copies = dict(change.copies)
    if not is_live:
        copies |= {renumbered(key): key for key in model.version_keys(old)}
        uploads[f"{new}/{MODEL_RECORD}"] = record_at_destination(release, release.config).to_json().encode()
    return replace(change, release=release, uploads=uploads, copies=copies)


def _names_a_version(ensemble: StoredRelease, step: str) -> bool:
    steps = enumerate(ensemble.parsed.ensemble_scheduling.step)
    return any(entry.model_name == step and index not in ensemble.following for index, entry in steps)


def _is_same(release: StoredRelease, live: StoredRelease, steps: Mapping[str, StoredRelease]) -> bool:
    """Return whether the release serves what is live already.

    A release that was found does not know the digests of all its versions.
    """
    if live.action == "found":
        live = _pinned(live, steps)
    has_files = all(release.files.get(key) == digest for key, digest in live.files.items())
    is_alike = serving(release.parsed, None) == serving(live.parsed, None) and release.versions == live.versions
    return is_alike and has_files and (live.action == "found" or release.files == live.files)


def broken_pins(changes: Mapping[str, Change], destination: Destination) -> Iterator[Finding]:
    """Yield an error for each ensemble that would lose a step.

    An ensemble that names a version stops working when that is no longer served.
    """
    configs = {name: model.config for name, model in destination.items() if model.step_names}
    for name, config in (configs | {name: change.release.as_served for name, change in changes.items()}).items():
        for step in config.ensemble_scheduling.step if config else ():
            change = changes.get(step.model_name)
            published = destination.get(step.model_name)
            if name in changes and not change and not (published and published.served):
                message = f"Its step {step.model_name} is not served there."
                yield Finding("step-version-gone", "error", name, message, "Publish the ensemble with its steps.")
            if change and change.is_new and step.model_version not in (-1, *change.release.versions):
                message = f"It runs version {step.model_version} of {step.model_name}, which would no longer be served."
                remedy = "Keep that version among those that are served, or change the ensemble with it."
                yield Finding("step-version-gone", "error", name, message, remedy)


def overlaps(changes: Mapping[str, Change], destination: Destination, settle: float) -> dict[str, pbtxt.Config]:
    """Return, for each step of a live ensemble, a config that serves the step's old versions too.

    A server may still run the ensemble that pins those. So they go only with a later release, and only once the release
    that replaced them is `settle` seconds old.
    """
    configs = {}
    is_later_release = any(change.is_new for change in changes.values())
    ensembles = [model.config for model in destination.values() if model.config is not None and model.served]
    pins = {
        (step.model_name, step.model_version) for ensemble in ensembles for step in ensemble.ensemble_scheduling.step
    }
    for name, change in changes.items():
        model = change.model
        now = datetime.now(UTC)
        if not (model.is_step and model.live) or cannot_overlap(change):
            continue
        recent = [old for old, new in pairwise(model.history) if (now - new.time).total_seconds() < settle]
        wanted = {version for release in (*recent, model.live) for version in release.versions}
        kept = {
            version for version in model.served if not is_later_release or version in wanted or (name, version) in pins
        }
        if not kept <= set(change.release.versions):
            configs[name] = serving(change.release.as_served, {*kept, *change.release.versions})
    return configs


def cannot_overlap(change: Change) -> bool:
    """Return whether a step's old version cannot load under its new config, so that its ensemble fails meanwhile."""
    model = change.model
    if not (change.is_new and model.is_step and model.config is not None) or change.release.steps:
        return False
    has_new_version = not set(model.served) <= set(change.release.versions)
    return has_new_version and _load_conditions(model.config) != _load_conditions(change.release.parsed)


def _load_conditions(config: pbtxt.Config) -> object:
    fields = pbtxt.to_mapping(config)
    tensors = [entry | {"label_filename": ""} for role in ("input", "output") for entry in fields.get(role, ())]
    return [tensors, *(fields.get(key) for key in _SHARED_BY_VERSIONS)]
