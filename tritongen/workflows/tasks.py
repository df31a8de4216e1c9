"""What `validate`, `bench` and `run` do with each model once a server is up."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tritongen.benchmarking.bench import bench_model
from tritongen.benchmarking.gates import speed_gate
from tritongen.inference.loaded import LoadedModel, attach, bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.results import SPEED, Validation
from tritongen.server.client import RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.validation.batching import with_batching_check
from tritongen.validation.replay import read_failure
from tritongen.validation.source_faults import with_source_faults
from tritongen.validation.verdict import replay_failure, validate_model
from tritongen.workflows.journal import Journal
from tritongen.workflows.testing import not_run


def validate(endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    with bring_up(endpoint, subject) as live:
        _validate_versions(live, journal)


def measure(endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    with bring_up(endpoint, subject) as live:
        _measure(live, journal)


def validate_and_measure(endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    with bring_up(endpoint, subject) as live:
        if _validate_versions(live, journal):  # The speed of wrong answers is of no use.
            journal.save_progress()
            _measure(live, journal)


def replay(path: Path, endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
    version = read_failure(path)[0].version
    with bring_up(endpoint, subject) as live:
        if version is not None and version != subject.stored.version:
            live = attach(endpoint, subject.at(version), live.clients, None)
        validation, findings = replay_failure(live, path)
    journal.validations.append(validation)
    journal.findings += findings


def _measure(live: LoadedModel, journal: Journal) -> None:
    measurements, findings = bench_model(live)
    journal.measurements += measurements
    journal.findings += findings
    bench = live.subject.settings.bench
    if gate := speed_gate(live.subject.name, measurements, bench):
        journal.add_gate(measurements[0], SPEED, gate, least=bench.min_throughput, most=bench.max_p99_ms)
    if _wants_capacity(live.subject) and all(measured.status != "failed" for measured in measurements):
        from tritongen.benchmarking.capacity import find_capacity

        journal.save_progress()
        capacity, findings = find_capacity(live, measurements)
        journal.capacity += [capacity] if capacity else []
        journal.findings += findings


def _wants_capacity(subject: ModelUnderTest) -> bool:
    """The command's own options win. A `bench` that names its loads is asked for just those figures."""
    given, asked = subject.given_settings, subject.options.get("bench") or {}
    if asked.get("capacity") or asked.get("target_rate"):
        return given.bench.capacity is not False
    return subject.settings.bench.capacity is not False and not (given.concurrency or given.bench.rates)


def _validate_versions(live: LoadedModel, journal: Journal) -> bool:
    """Returns whether none of them failed."""
    statuses = []
    for version in _ready_versions(live, journal):
        validation, findings = validate_model(version)
        validation, doubts = with_batching_check(version, validation)
        validation, faults = with_source_faults(version, validation)
        journal.validations.append(validation)
        journal.findings += [*findings, *doubts, *faults]
        statuses.append(validation.status)
    if live.evidence.arch:
        journal.validations += not_run(live.subject, live.evidence.arch, "this machine has no such GPU")
    return "failed" not in statuses


def _ready_versions(live: LoadedModel, journal: Journal) -> Iterator[LoadedModel]:
    """Starting with the one that was built. One that there is nothing to compare with is noted as inconclusive."""
    subject, ready = live.subject, []
    with suppress(RequestFailed):
        ready = sorted(live.client.ready_versions(subject.name), reverse=True)
    own = int(subject.version or max(ready, default=subject.stored.version))
    if ready in ([], [own]):
        yield replace(live, evidence=live.evidence.model_copy(update={"version": own}))
        return
    for version in dict.fromkeys([own, *ready]):
        other = subject.at(version)
        if subject.stored.record or subject.reference_location or other.stored.version_folder.is_dir():
            yield attach(live.endpoint, other, live.clients, live.evidence.load_seconds)
        else:
            reason = f"the server has version {version}, and the repository does not"
            evidence = dict(live.evidence) | {"version": version}
            journal.validations.append(Validation(**evidence, status="inconclusive", detail=reason))
