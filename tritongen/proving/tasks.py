"""What `validate`, `bench` and `run` do with each model once a server is up."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tritongen.benchmarking.bench import bench_model
from tritongen.benchmarking.gates import speed_gate
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach, bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.proving.journal import Journal
from tritongen.proving.recordings import Recordings
from tritongen.proving.tester import not_run
from tritongen.recording.generated import keep_generated_answers
from tritongen.recording.replaying import merged
from tritongen.records.results import SPEED, Validation
from tritongen.server.client import RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.validation.batching import with_batching_check
from tritongen.validation.failures import read_failure
from tritongen.validation.source_faults import with_source_faults
from tritongen.validation.verdict import replay_failure, validate_model


def validate(
    endpoint: Endpoint, subject: ModelUnderTest, journal: Journal, recordings: Recordings | None = None
) -> None:
    with bring_up(endpoint, subject) as loaded:
        _validate_versions(loaded, journal, recordings or Recordings())


def measure(endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    with bring_up(endpoint, subject) as loaded:
        _measure(loaded, journal)


def validate_and_measure(
    endpoint: Endpoint, subject: ModelUnderTest, journal: Journal, recordings: Recordings | None = None
) -> None:
    with bring_up(endpoint, subject) as loaded:
        if _validate_versions(loaded, journal, recordings or Recordings()):  # The speed of wrong answers is of no use.
            journal.save_progress()
            _measure(loaded, journal)


def compare_with_recording(
    endpoint: Endpoint, subject: ModelUnderTest, journal: Journal, recordings: Recordings
) -> None:
    with bring_up(endpoint, subject) as loaded:
        for version in _ready_versions(loaded, journal, needs_folder=False):
            reason = "the recording does not have this model and version"
            journal.validations.append(
                recordings.replay(version, journal)
                or Validation(**dict(version.evidence), status="not run", detail=reason)
            )
            recordings.replay_parts(version, journal)
        _note_other_plans(loaded, journal)


def replay(path: Path, endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    version = read_failure(path)[0].version
    with bring_up(endpoint, subject) as loaded:
        if version is not None and version != subject.stored.version:
            loaded = attach(endpoint, subject.at(version), loaded.connections, None)
        validation, findings = replay_failure(loaded, path)
    journal.validations.append(validation)
    journal.findings += findings


def _measure(loaded: LoadedModel, journal: Journal) -> None:
    measurements, findings = bench_model(loaded)
    journal.measurements += measurements
    journal.findings += findings
    bench = loaded.subject.settings.bench
    if gate := speed_gate(loaded.subject.name, measurements, bench):
        journal.add_gate(measurements[0], SPEED, gate, least=bench.min_throughput, most=bench.max_p99_ms)
    if _wants_capacity(loaded.subject) and all(measured.status != "failed" for measured in measurements):
        from tritongen.benchmarking.capacity import find_capacity

        journal.save_progress()
        capacity, findings = find_capacity(loaded, measurements)
        if capacity:
            journal.capacity.append(capacity)
        journal.findings += findings


def _wants_capacity(subject: ModelUnderTest) -> bool:
    """Return whether to search for the capacity.

    The command's options win, and one that names its loads gets only those.
    """
    overrides = subject.given_settings
    asked = subject.options.get("bench") or {}
    if asked.get("capacity") or asked.get("target_rate"):
        return overrides.bench.capacity is not False
    return subject.settings.bench.capacity is not False and not (overrides.concurrency or overrides.bench.rates)


def _validate_versions(loaded: LoadedModel, journal: Journal, recordings: Recordings) -> bool:
    """Validate each version that is ready, and return whether none failed."""
    statuses = []
    for version in _ready_versions(loaded, journal):
        if recordings.recorder:
            recordings.recorder.record(version)
        replayed = None
        with suppress(BadInput):  # The comparison of the two sides reports another interface.
            replayed = recordings.replay(version, journal)
        recordings.replay_parts(version, journal)
        validation, findings = _validated(version, may_lack_source=bool(recordings.recorder or replayed))
        if replayed:
            findings = [finding for finding in findings if validation.has_reference or finding.severity == "error"]
            validation = merged(validation, replayed)
        if recordings.recorder and validation.status == "failed":
            recordings.recorder.note_failure(version)
        journal.validations.append(validation)
        journal.findings += findings
        if (
            journal.folder
            and validation.model_digest
            and validation.status != "failed"
            and version.subject.stored.record
        ):
            keep_generated_answers(version, journal.folder, validation.model_digest)
        statuses.append(validation.status)
    _note_other_plans(loaded, journal)
    return "failed" not in statuses


def _validated(loaded: LoadedModel, *, may_lack_source: bool) -> tuple[Validation, list[Finding]]:
    try:
        _ = loaded.subject.source
    except BadInput as error:
        if not may_lack_source:
            raise
        detail = error.finding.message
        validation = Validation(**dict(loaded.evidence), status="inconclusive", detail=detail, has_reference=False)
        return validation, [replace(error.finding, severity="warning")]
    validation, findings = validate_model(loaded)
    validation, doubts = with_batching_check(loaded, validation)
    validation, faults = with_source_faults(loaded, validation)
    return validation, [*findings, *doubts, *faults]


def _note_other_plans(loaded: LoadedModel, journal: Journal) -> None:
    if loaded.evidence.arch:
        journal.validations += not_run(loaded.subject, loaded.evidence.arch, "this machine has no such GPU")


def _ready_versions(loaded: LoadedModel, journal: Journal, *, needs_folder: bool = True) -> Iterator[LoadedModel]:
    """Yield each ready version, the built one first. One that the repository lacks is noted as inconclusive instead."""
    subject, ready = loaded.subject, []
    with suppress(RequestFailed):
        ready = sorted(loaded.client.ready_versions(subject.name), reverse=True)
    built = int(subject.version or max(ready, default=subject.stored.version))
    if ready in ([], [built]):
        yield replace(loaded, evidence=loaded.evidence.updated(version=built))
        return
    for version in dict.fromkeys([built, *ready]):
        other = subject.at(version)
        has_files = subject.stored.record or subject.reference_location or other.stored.version_folder.is_dir()
        if has_files or not needs_folder:
            yield attach(loaded.endpoint, other, loaded.connections, loaded.evidence.load_seconds)
        else:
            reason = f"the server has version {version}, and the repository does not"
            evidence = dict(loaded.evidence) | {"version": version}
            journal.validations.append(Validation(**evidence, status="inconclusive", detail=reason))
