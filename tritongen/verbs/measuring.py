"""`validate` and `bench`: start a server, and put each model through its paces."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from tritongen.data.dataset import Dataset
from tritongen.errors import BadInput, Failed
from tritongen.findings import Finding
from tritongen.measure.bench import bench_model
from tritongen.measure.live import bring_up, known_evidence
from tritongen.measure.speedup import speedup_findings
from tritongen.measure.subject import Subject
from tritongen.measure.validation import validate_model
from tritongen.records.results import Measurement, Results, Speedup, Validation
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.repository.store import altered_files
from tritongen.server.choice import ServerOptions, choose_server, obstacle, server_groups, start
from tritongen.server.endpoint import Endpoint
from tritongen.spec.schema import Job, Settings
from tritongen.verbs.options import Given, Options, StrPath
from tritongen.verbs.racing import Side, race
from tritongen.verbs.serving import server_options
from tritongen.verbs.verdict import conclude, results_folder, save


def validate(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Check through a running Triton that each model gives its source model's answers."""
    return _on_repository("validate", Path(repository), Given.of(options))


def bench(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Measure each model's throughput and latency through a running Triton."""
    return _on_repository("bench", Path(repository), Given.of(options))


def _on_repository(command: str, repository: Path, given: Given) -> Results:
    name = given.options.get("name")
    models = list_models(repository, [name] if name else [])
    if (
        given.options.get("reference")
        and len({m.record.source.digest if m.record and m.record.source else m.name for m in models}) > 1
    ):
        message = "It is for one model, but the repository has several."
        raise BadInput("option-invalid", "--reference", message, "Choose one with --name.")
    session = Session(repository, given, given.job, command, server_options(given, given.job))
    session.go(models, given.settings, {})
    return session.finish(Results(command=command, repository=str(repository)))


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
    ran: bool = False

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
        for group in server_groups(server, runnable):
            python = pythons.get(group[0].name) or options.builder_python
            pending = [subjects.pop(model.name) for model in group]
            while pending:  # A model that kills the server costs only itself.
                self._serve(server, pending, dataclasses.replace(options, builder_python=python))
        for pair in pairs:
            if not any(f.severity == "error" and f.subject in (pair[0].name, pair[1].name) for f in self.findings):
                sides = [
                    Side(
                        self.repository,
                        each,
                        dataclasses.replace(options, builder_python=pythons.get(each.name) or options.builder_python),
                    )
                    for each in pair
                ]
                self.speedups.append(race(server, sides[0], sides[1], pair[0].settings.bench.min_speedup))
                self.findings += speedup_findings(self.speedups[-1])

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

    def finish(self, results: Results) -> Results:
        return save(self.concluded(results), results_folder(self.repository, self.job.results))

    def concluded(self, results: Results) -> Results:
        results = results.updated(
            findings=(*results.findings, *self.findings),
            validations=tuple(self.validations),
            measurements=tuple(self.measurements),
            speedups=tuple(self.speedups),
        )
        return conclude(results, strict=self.job.strict, ran=self.ran)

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
            while pending:
                subject = pending.pop(0)
                try:
                    self._exercise(endpoint, subject)
                except Failed as error:
                    self.findings.append(error.finding)
                    if self.command != "bench" and all(v.model != subject.name for v in self.validations):
                        evidence = dict(known_evidence(subject)) | {"server": endpoint.info}
                        if endpoint.gpus and subject.stored.has_plans:
                            evidence |= {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch}
                        self.validations.append(Validation(**evidence, status="failed", detail=error.finding.message))
                    if error.finding.code in ("server-died", "server-hung"):
                        return

    def _exercise(self, endpoint: Endpoint, subject: Subject) -> None:
        with bring_up(endpoint, subject) as live:
            if self.command != "bench":
                validation, findings = validate_model(live)
                self.validations.append(validation)
                self.findings += findings
                if live.evidence.arch:
                    self._list_unserved(subject, live.evidence.arch, "this machine has no such GPU")
                if validation.status == "failed":
                    return  # The speed of wrong answers is of no use.
            if self.command != "validate":
                measurements, findings = bench_model(live)
                self.measurements += measurements
                self.findings += findings

    def _list_unserved(self, subject: Subject, served: str | None, reason: str) -> None:
        record = subject.stored.record
        cells = [{"arch": plan.arch, "precision": plan.precision} for plan in record.plans] if record else []
        for cell in [cell for cell in cells if cell["arch"] != served] or ([] if served else [{}]):
            evidence = dict(known_evidence(subject)) | cell
            self.validations.append(Validation(**evidence, status="not run", detail=reason))
