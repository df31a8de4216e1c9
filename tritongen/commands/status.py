"""`status`: what a destination serves, since when, and on what evidence."""

from collections.abc import Iterator

from tritongen.errors import BadInput, suggest
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.options import StrPath
from tritongen.records.results import Results
from tritongen.releasing.destination import Published
from tritongen.workflows.releasing import existing_destination, live_model, versions_text
from tritongen.workflows.verdict import conclude


def status(destination: StrPath, *, name: str | None = None) -> Results:
    """Read a folder or an object store. It asks no server, so it shows what Triton is told to serve."""
    place = FileStore(str(destination))
    there = existing_destination(place)
    if name is not None and name not in there:
        raise BadInput("model-missing", place.shown, f"It has no model '{name}'.", suggest(name, there))
    models = [model for model in there.values() if name in (None, model.name)]
    findings = tuple(finding for model in models for finding in _findings(model))
    results = Results(command="status", repository=place.shown, findings=findings, live=tuple(map(live_model, models)))
    return conclude(results, strict=False, ran=True)


def _findings(model: Published) -> Iterator[Finding]:
    live, again = model.live, "Run the `publish` or the `rollback` again, unless it is still running."
    if model.damage:
        yield model.damage.finding
    elif not model.served:
        yield Finding(
            "nothing-live", "warning", model.name, "Its config is unreadable, or serves no version that is there."
        )
    elif live is None:
        yield Finding("history-missing", "info", model.name, "tritongen did not publish it, so it has no history.")
    elif list(live.versions) != model.served:
        message = f"It should serve only {versions_text(live.versions)}, and a change was left unfinished."
        yield Finding("release-unfinished", "warning", model.name, message, again)
    elif altered := [key for key, digest in live.files.items() if model.digest(key) != digest]:
        message = f"Changed or missing since it went live: {', '.join(altered)}."
        yield Finding("files-altered", "error", model.name, message, "Publish it again, or roll it back.")
    elif live.action == "found" and len(model.history) > 1:
        message = "Its config is not the one that tritongen wrote last, so no evidence covers it."
        yield Finding("files-altered", "warning", model.name, message, "Put the change in the spec, and publish it.")
