"""Whether a candidate would bring back what a rollback took out of service."""

from collections.abc import Sequence

from tritongen import pbtxt
from tritongen.files.digests import digest_of
from tritongen.publishing.destination.history import StoredRelease, files_of_version, serving, shared_files
from tritongen.records.model import plans_of


def rollback_undone_by(candidate: StoredRelease, history: Sequence[StoredRelease]) -> StoredRelease | None:
    """Return the rollback that withdrew one of its versions, or all of it. What has been live since does not count."""
    withdrawn: dict[str, StoredRelease] = {}
    before: set[str] = set()
    for release in history:
        served = _contents(release)
        if release.action == "rollback":
            withdrawn |= dict.fromkeys(before, release)
        withdrawn = {digest: rollback for digest, rollback in withdrawn.items() if digest not in served}
        before = served
    return next((withdrawn[digest] for digest in sorted(_contents(candidate)) if digest in withdrawn), None)


def _contents(release: StoredRelease) -> set[str]:
    """Return a digest of each version, and one of the whole with its config. None depends on a version's number."""
    versions = [digest_of(files) for number in release.versions if (files := files_of_version(release.files, number))]
    if plans_of(release.record):
        # TensorRT gives other bytes at each build, so the highest version is known by what went into its plans.
        versions[-1:] = [digest_of(sorted(plan.key for plan in plans_of(release.record)))]
    config = pbtxt.to_mapping(serving(release.parsed, None))
    return {*versions, digest_of([versions, config, shared_files(release.files)])}
