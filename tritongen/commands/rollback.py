"""`rollback`: a destination serves an earlier release again, with its config and labels."""

from collections.abc import Sequence
from contextlib import nullcontext

from tritongen.errors import BadInput, suggest
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.options import StrPath
from tritongen.publishing.destination.ensembles import broken_pins, settled
from tritongen.publishing.destination.reading import Destination, Published, check_ours, read_destination
from tritongen.publishing.destination.rollback import plan_rollback
from tritongen.publishing.destination.writing import writer_of
from tritongen.publishing.going_live import existing_destination, live_model, make_live, served_text, settle_seconds
from tritongen.publishing.verify.options import server_to_verify
from tritongen.records.results import Results
from tritongen.verdict.decision import conclude


def rollback(
    destination: StrPath,
    *,
    name: str | None = None,
    to: int | None = None,
    release: int | None = None,
    dry_run: bool = False,
    settle: float | None = None,
    verify: str | None = None,
    verify_timeout: float | None = None,
    headers: Sequence[str] | None = None,
    ca_cert: StrPath | None = None,
    load: bool = False,
) -> Results:
    """Serve the release before the live one again, or the one that `to` or `release` names.

    An ensemble moves with its steps. With `verify`, it waits until the server at that URL has followed.
    """
    place = FileStore(str(destination))
    wait = settle_seconds(settle)
    if to is not None and release is not None:
        raise BadInput("option-invalid", "--release", "It cannot be combined with --to.", "Give one of them.")
    if discarded := _discard_unfinished(place, name, dry_run=dry_run):
        return conclude(Results(command="rollback", findings=tuple(discarded)), strict=False)
    name = _chosen(existing_destination(place), name, place)
    to_verify = server_to_verify(verify, verify_timeout, headers, ca_cert, load, dry_run=dry_run)
    with nullcontext() if dry_run else writer_of(place) as writer:
        published = read_destination(place)
        planned, findings = plan_rollback(published, name, to, release)
        changes = settled(planned, published)
        if refusals := list(broken_pins(changes, published)):
            return conclude(Results(command="rollback", findings=tuple(refusals)), strict=False)
        findings += make_live(writer, list(changes.values()), published, wait)
    for moved, change in changes.items():
        versions = served_text(change.release)
        if change.is_needed:
            message = f"The live release at the destination {'would be' if dry_run else 'is now'} {versions}."
            findings.append(Finding("would-roll-back" if dry_run else "rolled-back", "info", moved, message))
        elif moved == name:
            findings.append(Finding("unchanged", "info", moved, f"The live release is {versions} already."))
    live = tuple(
        live_model(model) for moved, model in read_destination(place).items() if moved in changes and not dry_run
    )
    results = Results(
        command="rollback", repository=None if dry_run else place.shown, findings=tuple(findings), live=live
    )
    results = conclude(results, strict=False)
    return to_verify.verifier(place).after_change(changes).added_to(results) if to_verify else results


def _discard_unfinished(place: FileStore, name: str | None, *, dry_run: bool) -> list[Finding]:
    """Remove the models whose first upload never ended, since half a model makes a server unready."""

    def unfinished() -> list[Published]:
        published = existing_destination(place).values()
        return [model for model in published if model.is_unfinished and name in (None, model.name)]

    models = unfinished()
    if models and not dry_run:
        with writer_of(place) as writer:
            models = unfinished()  # The upload may have been running, and have ended by now.
            for model in models:
                writer.discard(model)
    message = f"Its first upload never ended, so its folder {'would be' if dry_run else 'is'} removed."
    return [Finding("would-roll-back" if dry_run else "rolled-back", "info", model.name, message) for model in models]


def _chosen(destination: Destination, name: str | None, place: FileStore) -> str:
    published = [key for key, model in destination.items() if model.live]
    if name is None and len(published) != 1:
        raise BadInput("option-invalid", "--name", f"There are {len(published)} published models there.", "Name one.")
    if name is not None and name not in destination:
        raise BadInput("model-missing", place.shown, f"It has no model '{name}'.", suggest(name, destination))
    if name is not None and name not in published:
        check_ours(destination[name])
        message = "tritongen did not publish it, or it serves nothing, so there is no release to return to."
        raise BadInput("folder-not-ours", destination[name].where(), message, "Publish the model that it should serve.")
    return name or published[0]
