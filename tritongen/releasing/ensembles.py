"""Keeps an ensemble and its steps together. Its config pins their versions, so that one write changes them all."""

import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.releasing.candidates import next_entry
from tritongen.releasing.change import Change
from tritongen.releasing.destination import Destination
from tritongen.releasing.history import StoredRelease, serving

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
    """The changes with the steps first, and their pins set. A live ensemble joins them if one of its steps changes.

    A change that comes to what is live already keeps the live release.
    """
    every = {name: Change(model, model.live) for name, model in destination.items() if model.live} | dict(changes)
    done: dict[str, Change] = {}
    for name in steps_first({name: change.release.parsed for name, change in every.items()}):
        change, live = every[name], every[name].model.live
        steps = {step: done[step].release for step in _steps(change.release.parsed) if step in done}
        moved = [step for step in steps if live and step in changes and steps[step].number != live.steps.get(step)]
        moved += [step for step in steps if done[step].is_new]
        if live and not moved and (not change.is_new or _is_same(_pinned(change.release, steps), live, steps)):
            done[name] = replace(change, release=live)
            continue
        if not change.is_new:
            action = "rollback" if steps[moved[0]].action == "rollback" else "publish"
            entry = next_entry(change.model, action) | {"previous": change.release.number, "evidence": ()}
            change = replace(change, release=change.release.model_copy(update=entry))
        done[name] = replace(change, release=_pinned(change.release, steps))
    return {name: change for name, change in done.items() if name in changes or change.is_new}


def _pinned(release: StoredRelease, steps: Mapping[str, StoredRelease]) -> StoredRelease:
    config = release.parsed
    for index, step in enumerate(config.ensemble_scheduling.step):
        if index in release.following and step.model_name in steps:
            step.model_version = max(steps[step.model_name].versions)
    numbers = {name: step.number for name, step in steps.items()}
    versions = {name: max(step.versions) for name, step in steps.items()}
    return release.with_config(config).model_copy(update={"steps": numbers, "step_versions": versions})


def _is_same(release: StoredRelease, live: StoredRelease, steps: Mapping[str, StoredRelease]) -> bool:
    """A release that was found does not know the digests of all its versions."""
    if live.action == "found":
        live = _pinned(live, steps)
    has_files = all(release.files.get(key) == digest for key, digest in live.files.items())
    is_alike = serving(release.parsed, None) == serving(live.parsed, None) and release.versions == live.versions
    return is_alike and has_files and (live.action == "found" or release.files == live.files)


def broken_pins(changes: Mapping[str, Change], destination: Destination) -> Iterator[Finding]:
    """An ensemble that names a version stops working when that is no longer served."""
    configs = {name: model.config for name, model in destination.items() if model.step_names}
    for name, config in (configs | {name: change.release.parsed for name, change in changes.items()}).items():
        for step in config.ensemble_scheduling.step if config else ():
            change, there = changes.get(step.model_name), destination.get(step.model_name)
            if name in changes and not change and not (there and there.served):
                message = f"Its step {step.model_name} is not served there."
                yield Finding("step-version-gone", "error", name, message, "Publish the ensemble with its steps.")
            if change and change.is_new and step.model_version not in (-1, *change.release.versions):
                message = f"It runs version {step.model_version} of {step.model_name}, which would no longer be served."
                remedy = "Keep that version among those that are served, or change the ensemble with it."
                yield Finding("step-version-gone", "error", name, message, remedy)


def overlaps(changes: Mapping[str, Change], destination: Destination) -> tuple[dict[str, pbtxt.Config], list[Finding]]:
    """For each step of a live ensemble, the config that serves its old versions too, until the ensemble has changed."""
    configs, findings = {}, []
    in_use = {step for model in destination.values() if model.is_ours for step in model.step_names}
    for name, change in changes.items():
        old, new, versions = (
            change.model.config,
            change.release.parsed,
            {*change.model.served, *change.release.versions},
        )
        if name not in in_use or old is None or versions == set(change.release.versions):
            continue
        if _load_conditions(old) == _load_conditions(new):
            configs[name] = serving(new, versions)
        else:
            message = (
                "Its old and new versions cannot share a config, so requests to its ensemble may fail while a polling "
                "Triton loads them."
            )
            remedy = "To avoid that, give a step with a new interface a new name."
            findings.append(Finding("step-interface-changed", "warning", name, message, remedy))
    return configs, findings


def _load_conditions(config: pbtxt.Config) -> object:
    fields = pbtxt.to_mapping(config)
    tensors = [entry | {"label_filename": ""} for role in ("input", "output") for entry in fields.get(role, ())]
    return [tensors, *(fields.get(key) for key in _SHARED_BY_VERSIONS)]
