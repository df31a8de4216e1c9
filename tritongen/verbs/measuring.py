"""`validate` and `bench`: start a server, and put each model through its paces."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Unpack

from tritongen.data.dataset import Dataset
from tritongen.errors import INTERRUPTED, BadInput, Failed
from tritongen.findings import Finding
from tritongen.measure.bench import bench_model
from tritongen.measure.gates import speed_gate
from tritongen.measure.live import Live, attach, bound_to_files, bring_up, known_evidence
from tritongen.measure.speedup import speedup_findings
from tritongen.measure.subject import Subject
from tritongen.records.results import UNDER_LOAD, Evidence, Gate, Measurement, Results, Speedup, Validation
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.repository.store import altered_files
from tritongen.server.choice import ServerOptions, choose_server, obstacle, other_release, server_groups, start
from tritongen.server.client import RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.spec.schema import Job, Settings
from tritongen.validation.replay import read_failure
from tritongen.validation.verdict import replay_failure, validate_model
from tritongen.verbs.options import Given, Options, StrPath
from tritongen.verbs.racing import Side, race
from tritongen.verbs.serving import server_options
from tritongen.verbs.verdict import conclude, results_folder, save


def validate(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Check through a running Triton that each model gives its source model's answers."""
    if replay := options.get("replay"):
        options["name"] = options.get("name") or read_failure(Path(replay))[0].model
    return _on_repository("validate", Path(repository), Given.of(options))


def bench(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Measure each model's throughput and latency through a running Triton."""
    return _on_repository("bench", Path(repository), Given.of(options))


def _on_repository(command: str, repository: Path, given: Given) -> Results:
    name = given.options.get("name")
    models = list_models(repository, [name] if name else [])
    sources = {m.record.source.digest if m.record and m.record.source else m.name for m in models}
    if given.options.get("reference") and len(sources) > 1:
        message = "It is for one model, but the repository has several."
        raise BadInput("option-invalid", "--reference", message, "Choose one with --name.")
    session = Session(repository, given, given.job, command, server_options(given, given.job))
    session.go(models, given.settings, {})
    results = Results(command=command, repository=str(repository))
    return session.concluded(results) if session.replay else session.finish(results)


@dataclass
class Session:
    repository: Path
    given: Given
    job: Job
    command: str
    options: ServerOptions
    findings: list[Finding] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    ran: bool = False
    path: Path | None = None
    """The record of what has finished so far, which the final record replaces."""
    _unfinished: list[Subject] = field(default_factory=list)

    @property
    def replay(self) -> Path | None:
        path = self.given.options.get("replay")
        return Path(path) if path and self.command == "validate" else None

    def go(self, models: Sequence[StoredModel], settings: Settings, pythons: Mapping[str, str | None]) -> None:
        folder = results_folder(self.repository, self.job.results)
        server = choose_server(self.options, models)
        reference = self.given.options.get("reference")
        subjects = {m.name: Subject(m, settings, os.fspath(reference) if reference else None, folder) for m in models}
        runnable = []
        for model in judged_alone(models):
            if reason := obstacle(server, model):
                self._list_unserved(subjects[model.name], None, reason)
            else:
                self._check_inputs(subjects[model.name])
                runnable.append(model)
        is_shared = any(subject.settings.bench.shared_memory != "none" for subject in subjects.values())
        options = dataclasses.replace(self.options, shares_memory=is_shared)
        pairs = self._baselines(runnable, subjects) if self.command in ("run", "bench") else []
        # Copies without their reference, so that each model's memory is freed once it is done.
        self._unfinished = [dataclasses.replace(subjects[model.name]) for model in runnable]
        for group in server_groups(server, runnable):
            python = pythons.get(group[0].name) or options.builder_python
            pending = [subjects.pop(model.name) for model in group]
            while pending:  # A model that kills the server costs only itself.
                self._serve(server, pending, dataclasses.replace(options, builder_python=python))
        for pair in pairs:
            if not any(f.severity == "error" and f.subject in (pair[0].name, pair[1].name) for f in self.findings):
                pair_pythons = (pythons.get(subject.name) or options.builder_python for subject in pair)
                ours, theirs = (
                    Side(self.repository, subject, dataclasses.replace(options, builder_python=python))
                    for subject, python in zip(pair, pair_pythons, strict=True)
                )
                self._add_speedup(race(server, ours, theirs, pair[0].settings.bench.min_speedup))

    def _baselines(
        self, runnable: Sequence[StoredModel], subjects: Mapping[str, Subject]
    ) -> list[tuple[Subject, Subject]]:
        pairs = []
        for model in runnable:
            subject = subjects[model.name]
            wanted = subject.settings.bench.baseline
            if wanted is None:
                if subject.settings.bench.min_speedup:
                    raise BadInput("option-invalid", model.name, "`min_speedup` has no `baseline`.", "Name one.")
                continue
            variant = f"{model.record.model}_{wanted}" if model.record else wanted
            (other,) = list_models(self.repository, [variant if (self.repository / variant).is_dir() else wanted])
            if reason := obstacle(choose_server(self.options, [other]), other):
                message = f"Its baseline {other.name} cannot run, because {reason}."
                self.findings.append(Finding("speed-inconclusive", "warning", model.name, message))
            elif other.name != model.name:
                pairs.append((subject, dataclasses.replace(subject, stored=other)))
        return pairs

    def _add_speedup(self, speedup: Speedup) -> None:
        findings = speedup_findings(speedup)
        self.speedups.append(speedup)
        self.findings += findings
        name, detail = f"speed against {speedup.baseline}", "".join(finding.message for finding in findings)
        for measured in [measured for measured in self.measurements if measured.model == speedup.model][:1]:
            self.gates.append(Gate.of(measured, name, speedup.status, detail, least=speedup.min_speedup))

    def finish(self, results: Results) -> Results:
        return save(self.concluded(results), results_folder(self.repository, self.job.results), self.path)

    def concluded(self, results: Results) -> Results:
        return conclude(self._joined(results), strict=self.job.strict, ran=self.ran)

    def _joined(self, results: Results) -> Results:
        return results.updated(
            created=datetime.now(UTC),  # Records are put in order by when their checks ended.
            findings=(*results.findings, *self.findings),
            validations=tuple(self.validations),
            measurements=tuple(self.measurements),
            speedups=tuple(self.speedups),
            gates=(*results.gates, *self.gates),
        )

    def _save_progress(self) -> None:
        """It reads as interrupted until the command replaces it, so a kill at any moment leaves a true record."""
        if self.replay:
            return
        done, reason = {validation.model for validation in self.validations}, "the command ended before its turn"
        waiting = (subject for subject in self._unfinished if subject.name not in done and self.command != "bench")
        skipped = [Validation(**dict(known_evidence(subject)), status="not run", detail=reason) for subject in waiting]
        finding = Finding("interrupted", "error", self.command, "It ended before it was done.", "Run it again.")
        start = Results(
            command=self.command, repository=str(self.repository), exit_code=INTERRUPTED, findings=(finding,)
        )
        results = self._joined(start).updated(validations=(*self.validations, *skipped))
        saved = save(results, results_folder(self.repository, self.job.results), self.path)
        self.path = Path(saved.path) if saved.path else None

    def _check_inputs(self, subject: Subject) -> None:
        """Before a server is started for it."""
        interface = subject.interface
        if self.command != "bench":
            _ = subject.source
        if subject.data and interface:
            next(Dataset(subject.data, interface.inputs, subject.targets).labelled())
        record = subject.stored.record
        if record and (altered := altered_files(subject.stored.folder, record)):
            message = f"Changed or missing since the build: {', '.join(altered)}."
            remedy = "Build again to restore what the record describes."
            self.findings.append(Finding("files-altered", "warning", subject.name, message, remedy))

    def _serve(self, server: str, pending: list[Subject], options: ServerOptions) -> None:
        with start(server, self.repository, [subject.stored for subject in pending], options) as endpoint:
            self.ran = True
            is_asked = self.command != "run" and self.given.job.triton is not None  # For `run`, it names the target.
            self.findings += other_release(endpoint, options, [subject.stored for subject in pending], is_asked)
            while pending:
                subject = pending.pop(0)
                try:
                    self._exercise(endpoint, subject)
                except Failed as error:
                    self._add_failure(endpoint, subject, error)
                    if error.finding.code in ("server-died", "server-hung"):
                        return
                finally:
                    if self.validations or self.measurements:
                        self._save_progress()

    def _add_failure(self, endpoint: Endpoint, subject: Subject, error: Failed) -> None:
        self.findings.append(error.finding)
        place: dict[str, object] = {"server": endpoint.info}
        if endpoint.gpus and subject.stored.has_plans:
            place |= {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch}
        evidence = bound_to_files(known_evidence(subject).model_copy(update=place), subject)
        if self.command != "bench" and all(validation.model != subject.name for validation in self.validations):
            self.validations.append(Validation(**dict(evidence), status="failed", detail=error.finding.message))
        else:
            self.gates.append(Gate.of(evidence, UNDER_LOAD, "failed", error.finding.message))

    def _exercise(self, endpoint: Endpoint, subject: Subject) -> None:
        with bring_up(endpoint, subject) as live:
            if self.command != "bench":
                is_right = self._validate_versions(live)
                if live.evidence.arch:
                    self._list_unserved(subject, live.evidence.arch, "this machine has no such GPU")
                if not is_right or self.command == "validate":
                    return  # The speed of wrong answers is of no use.
                self._save_progress()
            measurements, findings = bench_model(live)
            self.measurements += measurements
            self.findings += findings
            if gate := speed_gate(measurements, subject.settings.bench):
                self.gates.append(gate)

    def _validate_versions(self, live: Live) -> bool:
        statuses = []
        for version in self._versions(live):
            validation, findings = replay_failure(version, self.replay) if self.replay else validate_model(version)
            self.validations.append(validation)
            self.findings += findings
            statuses.append(validation.status)
        return "failed" not in statuses

    def _versions(self, live: Live) -> Iterator[Live]:
        """Each version that the server has ready, starting with the one that was built."""
        subject, ready = live.subject, []
        with suppress(RequestFailed):
            ready = sorted(live.client.ready_versions(subject.name), reverse=True)
        own = int(subject.version or max(ready, default=subject.stored.version))
        wanted = (
            [read_failure(self.replay)[0].version or own] if self.replay else [own, *(v for v in ready if v != own)]
        )
        for version in wanted:
            if wanted == [own]:
                yield dataclasses.replace(live, evidence=live.evidence.model_copy(update={"version": own}))
            elif (
                subject.stored.record
                or subject.reference_location
                or subject.at(version).stored.version_folder.is_dir()
            ):
                yield attach(live.endpoint, subject.at(version), live.clients, live.evidence.load_seconds)
            else:
                self._list_unknown(live.evidence, version)

    def _list_unknown(self, evidence: Evidence, version: int) -> None:
        reason = f"the server has version {version}, and the repository does not"
        self.validations.append(
            Validation(**dict(evidence) | {"version": version}, status="inconclusive", detail=reason)
        )

    def _list_unserved(self, subject: Subject, served: str | None, reason: str) -> None:
        record = subject.stored.record
        cells = [{"arch": plan.arch, "precision": plan.precision} for plan in record.plans] if record else []
        for cell in [cell for cell in cells if cell["arch"] != served] or ([] if served else [{}]):
            evidence = dict(known_evidence(subject)) | cell
            self.validations.append(Validation(**evidence, status="not run", detail=reason))
