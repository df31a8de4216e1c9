"""What `publish`, `rollback` and `status` share: making changes live, and saying what is live."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tritongen.errors import BadInput
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.ensembles import cannot_overlap, overlaps
from tritongen.publishing.destination.reading import Destination, Published, read_destination
from tritongen.publishing.destination.writing import Writer, apply, writer_of
from tritongen.records.model import MODEL_RECORD
from tritongen.records.releases import LiveModel, Release
from tritongen.repository.store import CONFIG
from tritongen.verdict.outcome import Outcome

DEFAULT_SETTLE_SECONDS = 600.0
"""Long enough for a server to poll, and to load a slow model."""


def settle_seconds(seconds: float | None) -> float:
    if seconds is not None and not 0 <= seconds <= 3600:
        raise BadInput(
            "option-invalid", "--settle", f"{seconds:g} is not from 0 to 3600 seconds.", "Correct the value."
        )
    return DEFAULT_SETTLE_SECONDS if seconds is None else seconds


def existing_destination(place: FileStore) -> Destination:
    if {CONFIG, MODEL_RECORD} & set(place.names("")):
        message = "This is one model's folder, not a destination."
        raise BadInput("repository-missing", place.shown, message, "Give the folder above it, and use --name.")
    if not (destination := read_destination(place)):
        remedy = "Give the folder or the s3://BUCKET/PREFIX that `tritongen publish` wrote to."
        raise BadInput("repository-missing", place.shown, "There is no model there.", remedy)
    return destination


def make_live(
    writer: Writer | None, changes: Sequence[Change], destination: Destination, settle: float
) -> list[Finding]:
    """Write the changes, and return the warnings about them. Without a writer, nothing is written."""
    configs = overlaps({change.model.name: change for change in changes}, destination, settle)
    if writer:
        apply(writer, changes, configs, settle)
    findings = [broken_ensemble(change).findings()[0] for change in changes if cannot_overlap(change)]
    return [replace(finding, severity="warning") for finding in findings]


def broken_ensemble(step: Change) -> Outcome:
    message = (
        "Its old and new versions cannot share a config, so requests to its ensemble would fail while a polling Triton "
        "loads them."
    )
    remedy = "Give a step with other tensors, batch size or architectures a new name, or pass --allow-incompatible."
    return Outcome("failed", step.model.name, message, "step-interface-changed", remedy)


def confirm_switch(place: FileStore, releases: Mapping[str, int]) -> None:
    """Stop serving the old steps, once a server has shown that it runs these releases, given by model and number."""
    with writer_of(place) as writer:
        destination = read_destination(place)
        live = {name: release for name in releases if name in destination and (release := destination[name].live)}
        if {name: release.number for name, release in live.items()} == dict(releases):
            apply(writer, [Change(destination[name], release) for name, release in live.items()], {}, 0)


def live_model(model: Published) -> LiveModel:
    history = [Release(**{key: getattr(release, key) for key in Release.model_fields}) for release in model.history]
    return LiveModel(
        model=model.name,
        versions=tuple(model.served),
        stored_versions=tuple(model.stored_versions),
        since=model.live and model.live.time,
        evidence=model.live.evidence if model.live else (),
        history=tuple(history[::-1]),
    )


def versions_text(versions: Sequence[int]) -> str:
    noun = "versions" if len(versions) > 1 else "version"
    return f"{noun} {', '.join(map(str, versions))}"


def served_text(release: Release) -> str:
    steps = ", ".join(f"{name} {version}" for name, version in sorted(release.step_versions.items()))
    versions = versions_text(release.versions)
    return f"{versions}, with the steps {steps}" if steps else versions
