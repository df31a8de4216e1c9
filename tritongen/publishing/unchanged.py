"""What a destination already serves with proof, so that neither `run --since` nor `publish` has to prove it again.

A release keeps its record's `spec_digest` only if it was proven with those very inputs, and nothing was waived.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tritongen.building.selecting import SpecModels, spec_models
from tritongen.building.spec_digests import spec_digests
from tritongen.files.stores import FileStore
from tritongen.findings import Finding, listed
from tritongen.publishing.destination.candidates import versions_to_publish
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.history import History, StoredRelease
from tritongen.publishing.destination.reading import Destination, read_destination
from tritongen.publishing.proof import Objection
from tritongen.records.model import HISTORY, plans_of
from tritongen.records.results import Results
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import read_record
from tritongen.spec.matrix import layered, only_for, repository_settings
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import RepositorySettings, Settings, Spec
from tritongen.targets.gpus import local_gpus


@dataclass(frozen=True)
class Selection:
    names: set[str]
    """The models to build."""
    unchanged: Mapping[str, str]
    repository: Path
    place: FileStore

    def noted_in(self, results: Results) -> Results:
        ending = f"To build and prove: {listed(sorted(self.names))}." if self.names else "There is nothing to build."
        note = _note(self.unchanged, self.place, ending)
        return results.updated(findings=(*results.findings, note), unchanged=dict(self.unchanged))


def select_since(spec: Spec, parsed: ParsedOptions, place: FileStore) -> Selection:
    models, asked = spec_models(spec, parsed.settings, parsed.options.get("name"))
    repo_settings = repository_settings(spec, parsed.repo_settings, list(models.variants))
    repository = repo_settings.output
    assert repository
    digests = spec_digests(models, asked, repo_settings)
    destination = read_destination(place, sorted(asked))
    changed = {
        name
        for name, digest in digests.items()
        if not is_served(destination, name, digest)
        or _has_other_plans(models, destination[name].live)
        or _is_stale(repository / name, digest)
    }
    selected = set[str]()
    while (affected := {name for name in asked if models.with_needs([name]) & changed}) - selected:
        selected = models.with_needs(affected)
        # A plan that is built again can have other bytes, so all that use it have to be proven with it.
        changed |= {name for name in selected if (live := destination[name].live) and plans_of(live.record)}
    unchanged = {name: digest for name, digest in sorted(digests.items()) if digest and name not in selected}
    return Selection(_for_this_job(models, selected, repo_settings), unchanged, repository, place)


def is_served(destination: Destination, name: str, digest: str | None) -> bool:
    """Return whether the destination serves the model as it was built from these inputs, intact and with proof."""
    model = destination[name]
    live = model.live
    if not (digest and live and live.record.spec_digest == digest and live.action != "found"):
        return False
    is_python_step = live.record.backend == "python" and any(name in other.step_names for other in destination.values())
    return (
        (is_python_step or _is_proven(live))
        and set(live.versions) <= set(model.served)
        and all(step in destination and destination[step].served for step in model.step_names)
        and all(model.digest(key) == expected for key, expected in live.files.items())
    )


def _is_proven(release: StoredRelease) -> bool:
    """Return whether all its validations passed. Without a spec digest, any override may have waived the proof."""
    has_passed = {proof.status for proof in release.evidence} == {"passed"}
    return has_passed and bool(release.record.spec_digest or not release.overrides)


def _has_other_plans(models: SpecModels, live: StoredRelease | None) -> bool:
    """Return whether the live plans are for other architectures than the spec's.

    The spec may have changed, or one job of a CI matrix was published without the others.
    """
    if not (live and plans_of(live.record)):
        return False
    name = live.record.name
    present = {plan.arch for plan in plans_of(live.record)}
    if existing := models.spec.existing_models.get(name):
        return not present >= set(layered(Settings, models.spec, existing, models.overrides).arch)
    stated = {arch for variant in models.variants if variant.name == name for arch in variant.settings.arch}
    return present != stated if stated else not present >= {gpu.arch for gpu in local_gpus()}


def _is_stale(folder: Path, digest: str | None) -> bool:
    """Return whether the folder holds a build from other inputs, which `publish` would take if it stayed."""
    record = read_record(folder)
    return record is not None and record.spec_digest != digest


def _for_this_job(models: SpecModels, selected: set[str], repo_settings: RepositorySettings) -> set[str]:
    """Leave out the models that `--only-arch` gives to other jobs, and those that need them."""
    here = {variant.name for variant in only_for(list(models.variants), repo_settings.only_arch)}
    elsewhere = {variant.name for variant in models.variants} - here
    return {name for name in selected if not models.with_needs([name]) & elsewhere}


def _note(unchanged: Mapping[str, str], place: FileStore, ending: str) -> Finding:
    message = f"It already holds, with proof: {listed(list(unchanged))}. {ending}"
    if not unchanged:
        message = f"It holds none of these models unchanged. {ending}"
    return Finding("unchanged", "info", place.shown, message)


def nothing_to_publish(
    repository: Path, records: Sequence[Results], place: FileStore, name: str | None
) -> Results | None:
    """Return the result of a `publish` whose models `run --since` left out, if this destination still has them."""
    runs = {record.host: record for record in records if record.command == "run"}.values()
    unchanged = {model: digest for run in runs for model, digest in run.unchanged.items() if name in (None, model)}
    if name:
        is_built = (repository / name).exists()
    else:
        is_built = any(not run.is_up_to_date for run in runs) or any(repository.glob("[!.]*/"))
    if is_built or not unchanged or not all(run.passed for run in runs):
        return None
    destination = read_destination(place, list(unchanged))
    if not all(is_served(destination, model, digest) for model, digest in unchanged.items()):
        return None
    evidence = tuple(proof for model in unchanged if (live := destination[model].live) for proof in live.evidence)
    note = _note(unchanged, place, "There is nothing to publish.")
    return Results(command="publish", findings=(note,), evidence=evidence, unchanged=unchanged)


def without_proven(model: StoredModel, change: Change, objections: Sequence[Objection]) -> list[Objection]:
    """Drop the objections to missing records, if the model is the live one and that was proven."""
    if change.is_new or not _is_proven(change.release):
        return list(objections)
    if not _file_digests(model) <= {proof.model_digest for proof in change.release.evidence}:
        return list(objections)
    return [objection for objection in objections if objection.outcome.status != "not run"]


def is_validated_as_specified(model: StoredModel, records: Sequence[Results]) -> bool:
    """Return whether the files passed under this very spec. Older records may have other limits or samples."""
    digest = model.record and model.record.spec_digest
    passed = (validation for record in records for validation in record.validations if validation.status == "passed")
    return _file_digests(model) <= {
        validation.model_digest for validation in passed if validation.spec_digest == digest
    }


def _file_digests(model: StoredModel) -> set[str]:
    versions = versions_to_publish(model)
    return {
        model_digest(version, arch, as_recorded=True)
        for version in versions
        for arch in version.common_archs or (None,)
    }


def with_spec_digest(change: Change, candidate: StoredRelease, *, is_proven: bool) -> Change:
    """Keep the spec's digest only in a proven release. `candidate` is the release that the repository would give.

    Other samples or limits can leave the files as they are. That is no new release, but the live one gets the new
    record and evidence, or `run --since` would select the model for ever.
    """
    release = change.release
    if change.is_new:
        record = release.record if is_proven else release.record.updated(spec_digest=None)
        return replace(change, release=release.updated(record=record))
    digest = candidate.record.spec_digest
    adds_proof = digest != release.record.spec_digest or (candidate.evidence and not release.evidence)
    if not (is_proven and digest and adds_proof) or release.action == "found":
        return change
    fields = ("record", "evidence", "measurements", "measured_on")
    amended = release.updated(**{key: getattr(candidate, key) for key in fields})
    history = (*change.model.history[:-1], amended)
    uploads = {**change.uploads, HISTORY: History(releases=history).to_json().encode()}
    return replace(change, model=replace(change.model, history=history), release=amended, uploads=uploads)
