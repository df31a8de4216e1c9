"""Which versions of a candidate are compared with which versions of the live model."""

from collections.abc import Iterator
from dataclasses import dataclass

from tritongen.publishing.destination.candidates import versions_to_publish
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.history import StoredRelease, files_of_version, serving, shared_files
from tritongen.publishing.publication import Publication
from tritongen.records.model import OnnxRecord
from tritongen.repository.listing import StoredModel


@dataclass(frozen=True)
class VersionPair:
    candidate: StoredModel
    live_version: int
    is_default: bool
    """True for the version that clients get when they name none."""
    is_changed: bool
    """False if its files, its config and its steps are the live one's, so that it needs no serving."""
    is_retrain: bool
    """False if the two, and their steps, were built from the same sources."""


def version_pairs(model: StoredModel, publication: Publication) -> Iterator[VersionPair]:
    """Yield the default version first. It is compared with the live default, since those clients move to it.

    Any other is compared with the live version that has its files, or else its number, or else with the live default.
    """
    change, numbers = publication.changes[model.name], publication.numbers[model.name]
    live, release = change.model.live, change.release
    assert live
    members = [publication.changes[member.name] for member in model.members]
    is_reconfigured = serving(live.parsed, None) != serving(release.parsed, None)
    is_reconfigured |= shared_files(live.files) != shared_files(release.files)
    for version in sorted(versions_to_publish(model), key=lambda version: -numbers[version.version]):
        number = numbers[version.version]
        is_default = number == max(release.versions)
        files = files_of_version(release.files, number)
        alike = [
            old for old in live.versions if old == number or (files and files == files_of_version(live.files, old))
        ]
        preferred = [] if is_default else [old for old in (*alike, version.version) if old in live.versions]
        old = next(iter(preferred), max(live.versions))
        has_same_source = old in alike or (is_default and _has_same_source(live, release))
        yield VersionPair(
            version,
            old,
            is_default,
            is_changed=old not in alike or is_reconfigured or any(member.is_new for member in members),
            is_retrain=not has_same_source or any(map(_is_retrained, [change, *members] if members else [])),
        )


def _has_same_source(live: StoredRelease, candidate: StoredRelease) -> bool:
    old, new = live.record, candidate.record
    if not (isinstance(old, OnnxRecord) and isinstance(new, OnnxRecord)):
        return False
    return (old.source.digest, old.folding) == (new.source.digest, new.folding)


def _is_retrained(change: Change) -> bool:
    """Return whether a member of an ensemble, or a caller, computes something else.

    An ensemble's source is its wiring.
    """
    live, release = change.model.live, change.release
    if live is None:
        return True
    old, new = (files_of_version(side.files, max(side.versions)) for side in (live, release))
    return not (old == new or _has_same_source(live, release)) or _wiring(live) != _wiring(release)


def _wiring(release: StoredRelease) -> object:
    steps = release.parsed.ensemble_scheduling.step
    return [(step.model_name, dict(step.input_map), dict(step.output_map)) for step in steps]
