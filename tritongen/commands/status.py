"""`status`: what is live at a destination, since when, and on what evidence."""

from collections.abc import Iterator, Sequence

from tritongen.errors import BadInput, suggest
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.options import StrPath
from tritongen.publishing.destination.history import StoredRelease
from tritongen.publishing.destination.reading import Destination, Published
from tritongen.publishing.going_live import existing_destination, live_model, versions_text
from tritongen.publishing.verify.options import server_to_verify
from tritongen.records.results import Results
from tritongen.spec.options import ParsedOptions
from tritongen.verdict.decision import conclude


def status(
    destination: StrPath,
    *,
    name: str | None = None,
    verify: str | None = None,
    verify_timeout: float | None = None,
    headers: Sequence[str] | None = None,
    ca_cert: StrPath | None = None,
    load: bool = False,
    data: StrPath | None = None,
    targets: StrPath | None = None,
) -> Results:
    """Read a folder or an object store. That shows what Triton is told to serve; only `verify` asks a server.

    It then also scores the models, on `data` or on their own samples, against their scores at publication.
    """
    if verify is None and (data or targets):
        message = "The samples are sent to the server that --verify names."
        raise BadInput("option-invalid", "--data" if data else "--targets", message, "Add --verify URL.")
    to_verify = server_to_verify(verify, verify_timeout, headers, ca_cert, load)
    place = FileStore(str(destination))
    published = existing_destination(place)
    if name is not None and name not in published:
        raise BadInput("model-missing", place.shown, f"It has no model '{name}'.", suggest(name, published))
    models = [model for model in published.values() if name in (None, model.name)]
    findings = tuple(finding for model in models for finding in _findings(model, published))
    results = Results(command="status", repository=place.shown, findings=findings, live=tuple(map(live_model, models)))
    results = conclude(results, strict=False)
    if to_verify is None:
        return results
    samples = ParsedOptions.of({"data": data, "targets": targets}).settings
    return to_verify.verifier(place).with_scores([model.name for model in models], samples).added_to(results)


def _findings(model: Published, destination: Destination) -> Iterator[Finding]:
    live, name, restore = model.live, model.name, "Publish it again, or roll it back."
    if missing := sorted(step for step in model.step_names if not (step in destination and destination[step].served)):
        yield Finding(
            "step-version-gone", "error", name, f"Its step {', '.join(missing)} has no live version there.", restore
        )
    if model.damage:
        yield model.damage.finding
    elif model.is_unfinished:
        message = "Its first upload never ended, and a server may read as unready because of it."
        yield Finding("release-unfinished", "error", name, message, "Publish it again, or remove it with `rollback`.")
    elif not model.served:
        message = "Its config is unreadable, or names no version that is there."
        yield Finding("nothing-live", "error" if live else "warning", name, message, restore if live else "")
    elif live is None:
        yield Finding("history-missing", "info", name, "tritongen did not publish it, so it has no history.")
    elif lagging := [step for step, number in live.steps.items() if _has_moved_on(destination.get(step), number)]:
        message = f"It still runs the earlier {', '.join(lagging)}, since a change is unfinished."
        remedy = "Run the `publish` or the `rollback` again, unless it is still running."
        yield Finding("release-unfinished", "warning", name, message, remedy)
    elif _serves_other_versions(model, live):
        message = f"Its config should name only {versions_text(live.versions)}. Its folder was changed by hand."
        yield Finding("files-altered", "warning", name, message, restore)
    elif altered := [key for key, digest in live.files.items() if model.digest(key) != digest]:
        message = f"Changed or missing since it went live: {', '.join(altered)}."
        yield Finding("files-altered", "error", name, message, restore)
    elif live.action == "found" and len(model.history) > 1:
        gone = [version for version in model.history[-2].versions if version not in model.stored_versions]
        cause = f"Its {versions_text(gone)} was deleted" if gone else "Its config was changed by hand"
        message = f"{cause}, so no evidence covers what is live."
        yield Finding("files-altered", "error" if gone else "warning", name, message, restore)


def _serves_other_versions(model: Published, live: StoredRelease) -> bool:
    """Return whether the served versions differ from the live release's. A step may also serve earlier releases'."""
    released = {version for release in model.history for version in release.versions}
    return not set(model.served) <= released or (list(live.versions) != model.served and not model.is_step)


def _has_moved_on(step: Published | None, number: int) -> bool:
    return bool(step and step.live and step.live.number > number and step.live.action != "found")
