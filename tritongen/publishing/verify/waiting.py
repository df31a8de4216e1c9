"""Waits until someone else's server has loaded the releases that are live at a destination."""

import time
from collections.abc import Mapping, Sequence

from tritongen import pbtxt, progress
from tritongen.errors import Failed
from tritongen.inference.loading import prevent_updates
from tritongen.publishing.destination.reading import Destination, Published
from tritongen.publishing.going_live import versions_text
from tritongen.repository.listing import StoredModel
from tritongen.server import reloading
from tritongen.server.client import Client

_ASK_EVERY_SECONDS = 0.25
_KEPT_AS_WRITTEN = ("max_batch_size", "ensemble_scheduling", "instance_group", "dynamic_batching")
"""Triton adds its defaults to these fields of a config, and changes nothing that they state."""


def await_releases(
    client: Client, models: Sequence[StoredModel], destination: Destination, seconds: float
) -> dict[str, str]:
    """Return the models that the server did not get to in time, each with what it has instead.

    `models` has the steps first, and they are loaded in that order if the server may be asked to.
    """
    refusals = {}
    if client.endpoint.may_load:
        for model in models:
            if _lag(client, destination[model.name]):
                refusals[model.name] = load_anew(client, model)
    deadline = time.monotonic() + seconds
    with progress.step("Waiting for the server to have the release ready"):
        while True:
            lags = {model.name: _lag(client, destination[model.name]) for model in models}
            if not any(lags.values()) or time.monotonic() > deadline:
                return {name: _with_refusal(lag, name, refusals) for name, lag in lags.items() if lag}
            time.sleep(_ASK_EVERY_SECONDS)


def load_anew(client: Client, model: StoredModel) -> str | None:
    """Ask the server to load the model, and return its refusal, if any.

    A polling server always refuses, and loads by itself.
    """
    try:
        with progress.step(f"Loading {model.name}"):
            prevent_updates(client, model)
            client.load(model.name)
    except Failed as error:
        return error.finding.message
    return None


def _with_refusal(lag: str, name: str, refusals: Mapping[str, str | None]) -> str:
    return f"{lag}, and it refused to load it ({refusals[name]})" if refusals.get(name) else lag


def _lag(client: Client, model: Published) -> str | None:
    """Say how the server differs from the live release, if it does."""
    release = model.live
    assert release
    try:
        ready = sorted(client.ready_versions(model.name))
        others = set(ready) - set(release.versions)
        if not set(release.versions) <= set(ready) or (others and not model.is_step):
            return f"it serves {versions_text(ready)}" if ready else "it serves no version"
        served = client.config(model.name, str(max(release.versions)))
    except Failed as error:
        return f"it says: {error.finding.message.rstrip('.')}"
    if fields := _differing_fields(served, release.as_served):
        return f"it serves {versions_text(ready)} with another {' and '.join(fields)}"
    return None


def _differing_fields(served: pbtxt.Config, written: pbtxt.Config) -> list[str]:
    served_fields, written_fields = pbtxt.to_mapping(served), pbtxt.to_mapping(written)
    fields = [
        key
        for key in _KEPT_AS_WRITTEN
        if key in written_fields and not reloading.includes(served_fields, {key: written_fields[key]})
    ]
    parameters = {key: value for key, value in served_fields.get("parameters", {}).items() if key != reloading.MARK}
    if parameters != written_fields.get("parameters", {}):
        fields.append("parameters")
    labels = {entry.name: entry.label_filename for entry in served.output}
    if any(labels.get(entry.name) != entry.label_filename for entry in written.output):
        fields.append("label_filename")
    return fields
