"""Gives each release a recording of generated inputs, and finds it again when a server is verified."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from tritongen import pbtxt, progress
from tritongen.errors import BadInput, TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.files.digests import digest_of
from tritongen.publishing.destination.candidates import versions_to_publish
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.evidence import recorded_digests
from tritongen.publishing.destination.history import StoredRelease, files_of_version, is_served_file, serving
from tritongen.publishing.destination.reading import Destination
from tritongen.recording.archive import answers_file, packed, unpacked
from tritongen.repository.listing import StoredModel, judged_alone
from tritongen.spec.options import ParsedOptions


def release_digest(release: StoredRelease) -> str:
    """Return a digest of what decides the release's answers. A destination never reuses a version's number."""
    return digest_of([release.versions, pbtxt.to_mapping(serving(release.parsed, None))])


def answers_of_releases(
    models: Sequence[StoredModel],
    changes: Sequence[Change],
    destination: Destination,
    results: Sequence[Path],
    serve_with: ParsedOptions | None,
) -> dict[str, bytes]:
    """Return each model's archive, from the answers that its validation kept.

    `results` are records or their folders. With `serve_with`, a model that has none is served here to record them.
    """
    releases = {name: model.live for name, model in destination.items() if model.live}
    releases |= {change.model.name: change.release for change in changes}
    archives = {}
    for model in judged_alone(models):
        used = {member.name for member in model.members} | model.named_callees
        dependencies = {name: release_digest(releases[name]) for name in sorted(used & releases.keys())}
        with scratch_folder() as scratch:
            recordings = {}
            for number, version in _by_number(model, releases[model.name]).items():
                if content := _kept(version, results) or (serve_with and _recorded(version, serve_with)):
                    with suppress(BadInput):  # A release without answers is never verified as passed.
                        recordings[number] = unpacked(content, scratch / str(number), model.name)[0]
            if recordings:
                archives[model.name] = packed(recordings, dependencies)
    return archives


def with_answers(change: Change, archives: Mapping[str, bytes]) -> Change:
    """Add the model's recorded answers to a new release.

    An ensemble that only follows a new step has no archive, and loses that of its earlier release.
    """
    if not change.is_new:
        return change
    key = None
    uploads = dict(change.uploads)
    if content := archives.get(change.model.name):
        key = f"tritongen-answers-{hashlib.sha256(content).hexdigest()[:12]}.zip"
        uploads[key] = content
    return replace(change, release=change.release.updated(answers=key), uploads=uploads)


def _by_number(model: StoredModel, release: StoredRelease) -> dict[int, StoredModel]:
    """Return the repository's versions by their numbers in the release, where those have the same files."""
    versions: dict[int, StoredModel] = {}
    for version in versions_to_publish(model):
        files = files_of_version(version.record.files if version.record else {}, version.version)
        served = {name: digest for name, digest in files.items() if is_served_file(name)}
        versions |= {
            number: version for number in release.versions if files_of_version(release.files, number) == served
        }
    return versions


def _kept(version: StoredModel, results: Sequence[Path]) -> bytes | None:
    for name, place in product(map(answers_file, recorded_digests(version)), results):
        if paths := sorted(place.parent.glob(name) if place.is_file() else place.rglob(name)):
            return paths[0].read_bytes()
    return None


def _recorded(version: StoredModel, parsed: ParsedOptions) -> bytes | None:
    # These import the servers, which most publishes do not need.
    from tritongen.inference.loading import bring_up
    from tritongen.inference.under_test import ModelUnderTest
    from tritongen.proving.tester import server_options_of
    from tritongen.recording.generated import generated_answers
    from tritongen.server.choice import choose_server
    from tritongen.spec.schema import Settings

    try:
        server = choose_server(server_options_of(parsed, parsed.repo_settings), [version])
        if not (obstacle := server.obstacle(version)):
            with (
                server.start(version.folder.parent, [version]) as endpoint,
                bring_up(endpoint, ModelUnderTest(version, Settings())) as loaded,
            ):
                return generated_answers(loaded)
    except TritongenError as error:
        obstacle = error.finding.message
    progress.log.warning("The answers of %s cannot be recorded here: %s", version.name, obstacle)
    return None
