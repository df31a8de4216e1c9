"""`publish`: a validated repository goes to where Triton reads it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritongen.commands.rollback import rollback
from tritongen.comparison.changes import Thresholds
from tritongen.comparison.joining import thresholds
from tritongen.errors import BadInput, TritongenError
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.options import Options, Sources, StrPath, source_list
from tritongen.publishing.destination.candidates import versions_to_publish
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.history import version_in
from tritongen.publishing.destination.pruning import prunable
from tritongen.publishing.destination.reading import Destination, read_destination
from tritongen.publishing.destination.writing import writer_of
from tritongen.publishing.going_live import make_live, served_text, settle_seconds, versions_text
from tritongen.publishing.proof import Allowed
from tritongen.publishing.proof_gate import read_records
from tritongen.publishing.publication import Publication, plan_publication
from tritongen.publishing.reports import save_and_report
from tritongen.publishing.unchanged import nothing_to_publish
from tritongen.publishing.verify.answers import answers_of_releases, with_answers
from tritongen.publishing.verify.options import ServerToVerify, server_to_verify
from tritongen.records.model import calls_of
from tritongen.records.releases import LiveComparison
from tritongen.records.results import Results
from tritongen.reports.files import check_report_paths
from tritongen.repository import merging
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.repository.results_folder import results_folder
from tritongen.repository.shipping import check_recorded_files
from tritongen.repository.store import check_writable
from tritongen.spec.options import ParsedOptions
from tritongen.verdict.decision import conclude


def publish(
    repository: StrPath,
    destination: StrPath,
    *,
    results: Sources = (),
    name: str | None = None,
    unvalidated: bool = False,
    allow_inconclusive: bool = False,
    dry_run: bool = False,
    allow_worse: bool = False,
    allow_incompatible: bool = False,
    allow_rolled_back: bool = False,
    data: StrPath | None = None,
    targets: StrPath | None = None,
    server: str | None = None,
    max_regression: float | None = None,
    min_speedup: float | None = None,
    keep: int | None = None,
    settle: float | None = None,
    verify: str | None = None,
    verify_timeout: float | None = None,
    headers: Sequence[str] | None = None,
    ca_cert: StrPath | None = None,
    load: bool = False,
    output: Sources = (),
) -> Results:
    """Copy to a folder or an object store.

    Nothing is copied unless every model, as it is now, passed validation, and is no worse than the one that is live.
    With `verify`, it waits until the server at that URL has the release, and rolls back if its answers are wrong.
    """
    root = Path(repository)
    place = FileStore(str(destination))
    wait = settle_seconds(settle)
    options: Options = {"data": data, "targets": targets, "server": server}
    parsed = ParsedOptions.of(options)
    limits = thresholds(max_regression, min_speedup)
    if keep is not None and keep < 0:
        raise BadInput("option-invalid", "--keep", "It is negative.", "Give the number of old versions to keep.")
    if parsed.repo_settings.server_kind == "url":
        message = "The live model and the candidate each need a server that tritongen starts."
        raise BadInput("option-invalid", "--server", message, "Give embedded, docker or the path of a tritonserver.")
    paths = check_report_paths(source_list(output))
    records = read_records(root, results)
    folders = [*map(Path, source_list(results)), results_folder(root, None)]
    if nothing := nothing_to_publish(root, records, place, name):
        return save_and_report(conclude(nothing, strict=False), [], records, folders, paths)
    models = _intact_models(root, name, place)
    allowed = Allowed(unvalidated, allow_inconclusive, allow_worse, allow_incompatible, allow_rolled_back)
    names = [model.name for model in models]
    inherited = {model.name: model.inherited_digest for model in models}
    to_verify = server_to_verify(verify, verify_timeout, headers, ca_cert, load, dry_run=dry_run)
    while True:
        published = read_destination(place, names, inherited)
        publication = plan_publication(models, published, records, allowed)
        comparisons = (
            [] if publication.is_refused else _compared(models, publication, published, parsed, limits, allowed)
        )
        publication = publication.with_comparisons(comparisons, allowed)
        changes = publication.with_overrides_recorded(limits)
        if keep is not None:
            changes = [replace(change, removals=prunable(change, keep)) for change in changes]
        if dry_run or publication.is_refused:
            warnings = make_live(None, changes, published, wait)
            break
        archives = answers_of_releases(models, changes, published, folders, parsed if to_verify else None)
        changes = [with_answers(change, archives) for change in changes]
        with writer_of(place) as writer:
            # The comparison can take minutes, and a rollback must not have to wait for it.
            if _state(read_destination(place, names, inherited)) == _state(published):
                warnings = make_live(writer, changes, published, wait)
                break
    notes = [] if publication.is_refused else [note for change in changes for note in _notes(change, dry_run)]
    record = Results(
        command="publish",
        repository=None if dry_run or publication.is_refused else place.shown,
        findings=(*publication.findings, *warnings, *notes),
        evidence=tuple(proof for change in publication.changes.values() for proof in change.release.evidence),
        caveats=tuple(objection.outcome.as_caveat() for objection in publication.objections),
        against_live=tuple(comparisons),
        candidates=tuple(names),
    )
    record = conclude(record, strict=False)
    if to_verify and not publication.is_refused:
        record = _verified_on(to_verify, place, changes, archives, record)
    return save_and_report(record, models, records, folders, paths)


def _verified_on(
    server: ServerToVerify, place: FileStore, changes: Sequence[Change], archives: Mapping[str, bytes], results: Results
) -> Results:
    """Roll back the models that answer wrongly, with those that they use, as far as this publish changed them."""
    verification = server.verifier(place).after_change([change.model.name for change in changes], archives)
    results, wrong, moved = verification.added_to(results), set(verification.answers_wrongly), set[str]()
    for change in changes[::-1]:  # An ensemble comes first, and takes its steps back with it.
        name = change.model.name
        if name not in wrong:
            continue
        wrong |= {*change.release.steps, *calls_of(change.release.record)}
        current = read_destination(place, [name])[name].live
        if not (change.is_new and current and current.number == change.release.number):
            continue
        undone = _rolled_back(place, change)
        moved |= {live.model for live in undone.live}
        results = results.updated(findings=(*results.findings, *undone.findings))
    return server.verifier(place).after_change(moved).added_to(results) if moved else results


def _rolled_back(place: FileStore, change: Change) -> Results:
    name, before = change.model.name, change.model.live
    try:
        if before:
            return rollback(place.shown, name=name, release=before.number)
        message = "It has no earlier release, so this one stays live."
        finding = Finding("rollback-impossible", "error", name, message, "Mend the model or the server.")
    except TritongenError as error:
        finding = error.finding
    return Results(command="rollback", findings=(finding,))


def _intact_models(repository: Path, name: str | None, place: FileStore) -> list[StoredModel]:
    """Return the models to publish, the steps first, after checking their files against their records."""
    if place.is_local and Path(place.root).is_file():
        raise BadInput("output-invalid", place.shown, "This is a file, not a folder.", "Choose another destination.")
    if place.is_local and Path(place.root).resolve().is_relative_to(repository.resolve()):
        raise BadInput("output-invalid", place.shown, "This is the repository itself, or inside it.", "Choose another.")
    chosen = list_models(repository, [name] if name else [])
    models = {part.name: part for model in chosen for part in [model, *model.members]}
    for model in models.values():
        if model.record is None:
            message = "It has no tritongen.json, so its files cannot be verified."
            remedy = "Take the repository over with `tritongen init`, or choose the others with --name."
            raise BadInput("folder-not-ours", model.folder, message, remedy)
        merging.verify(model.folder, model.record)
        recorded = dict(model.record.files)
        for record in (v.record for v in versions_to_publish(model) if v.record and v.version != model.version):
            version_files = {key: digest for key, digest in record.files.items() if version_in(key) == record.version}
            merging.verify(model.folder, record.updated(files=version_files))
            recorded |= version_files
        check_recorded_files(model.folder, recorded, model.config)
        if place.is_local and not (model.inherited_digest and Path(place.root, model.name).is_dir()):
            check_writable(Path(place.root), model.name)
    return sorted(models.values(), key=lambda model: len(model.members))


def _compared(
    models: Sequence[StoredModel],
    publication: Publication,
    published: Destination,
    parsed: ParsedOptions,
    limits: Thresholds,
    allowed: Allowed,
) -> list[LiveComparison]:
    replacing = [
        model for model in judged_alone(models) if published[model.name].live and publication.changes[model.name].is_new
    ]
    if not replacing:
        return []
    from tritongen.proving.tester import server_options_of
    from tritongen.publishing.live_gate import LiveGate  # It imports the servers, which a first release does not need.

    gate = LiveGate(
        published, parsed.settings, server_options_of(parsed, parsed.repo_settings), limits, allowed.unvalidated
    )
    return [comparison for model in replacing for comparison in gate.compare(model, publication)]


def _state(destination: Destination) -> Mapping[str, Any]:
    return {name: (model.sizes, model.config, len(model.history)) for name, model in destination.items()}


def _notes(change: Change, dry_run: bool) -> Iterator[Finding]:
    name = change.model.name
    versions = served_text(change.release)
    if not change.is_new:
        yield Finding("unchanged", "info", name, "It is there already.")
    elif dry_run:
        yield Finding("publishable", "info", name, f"It would be published as {versions}.")
    else:
        yield Finding("published", "info", name, f"It was published as {versions}.")
    if pruned := sorted({version for key in change.removals if (version := version_in(key)) is not None}):
        yield Finding("pruned", "info", name, f"{'To be removed' if dry_run else 'Removed'}: {versions_text(pruned)}.")
    if change.is_new and change.model.live and change.model.live.action == "found" and change.model.live.previous:
        message = "The config there was changed by hand, and this release replaces it."
        yield Finding("edit-set-aside", "warning", name, message, "Put the change in the spec, or roll back to it.")
