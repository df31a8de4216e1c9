"""Serves a repository's models one after another, and gives each to a task, such as validating or measuring it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritongen.data.dataset import Dataset
from tritongen.data.sample_check import check_samples
from tritongen.data.traced_models import with_own_samples
from tritongen.errors import BadInput, Failed, ServerDown, TritongenError, Unavailable
from tritongen.findings import Finding
from tritongen.inference.loading import bound_to_files, known_evidence
from tritongen.inference.under_test import ModelUnderTest
from tritongen.proving.journal import Journal
from tritongen.proving.recorded_code import announce_code
from tritongen.records.model import requirements_of, source_digest_of
from tritongen.records.results import UNDER_LOAD, Gate, Results, Validation
from tritongen.repository.listing import StoredModel, judged_alone, list_models, model_folders
from tritongen.repository.results_folder import results_folder, save
from tritongen.repository.store import altered_files
from tritongen.server.choice import choose_server, other_release
from tritongen.server.endpoint import Endpoint
from tritongen.server.kinds import Server, ServerOptions
from tritongen.server.launch import widest_sharing
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import RepositorySettings, Settings
from tritongen.targets.backends import UNKNOWN
from tritongen.validation.ahead import answer_ahead, answering_ahead
from tritongen.verdict.decision import conclude

Task = Callable[[Endpoint, ModelUnderTest, Journal], None]
_WAYS_TO_TRY = (
    "In the spec, give it the `data`, the `shapes` or the version's `reference` that it lacks. "
    "`upgrade` takes a source as --onnx NAME=FILE."
)


class ServerLost(Exception):
    """A task raises it to be given the same model again, on a new server."""


def server_options_of(parsed: ParsedOptions, repo_settings: RepositorySettings) -> ServerOptions:
    return ServerOptions(
        server=repo_settings.server_name,
        triton=repo_settings.triton,
        image=repo_settings.image,
        headers=parsed.options.get("headers") or (),
        ca_cert=parsed.path("ca_cert"),
        load=bool(parsed.options.get("load")),
        builder_python=parsed.settings.builder.python,
    )


@dataclass
class ModelTester:
    subjects: Sequence[ModelUnderTest]
    server_options: ServerOptions
    journal: Journal
    strict: bool
    asked_release: str | None = None
    """The Triton release that the command is meant to run."""
    builder_pythons: Mapping[str, str | None] = field(default_factory=dict)
    """By model, the Python that has the TensorRT which built it."""
    only_arch: Sequence[str] = ()
    """If set, only the plans for these architectures are tested."""

    @classmethod
    def of_repository(cls, command: str, repository: Path, parsed: ParsedOptions) -> "ModelTester":
        name, reference = parsed.options.get("name"), parsed.options.get("reference")
        folders = model_folders(repository, [name] if name else [])
        journal = Journal(command, repository, results_folder(repository, parsed.repo_settings.results))
        models = _readable(folders, journal)
        sources = {source_digest_of(model.record) or model.name for model in models}
        if reference and len(sources) > 1:
            message = "It is for one model, but the repository has several."
            raise BadInput("option-invalid", "--reference", message, "Choose one with --name.")
        names = [folder.name for folder in model_folders(repository)]
        subjects = [
            ModelUnderTest(
                model.as_served(), _with_model_samples(parsed.settings, model, names), parsed.options, journal.folder
            )
            for model in models
        ]
        announce_code(subjects)
        return cls(
            subjects,
            server_options_of(parsed, parsed.repo_settings),
            journal,
            parsed.repo_settings.strict,
            parsed.repo_settings.triton,
            only_arch=parsed.repo_settings.only_arch,
        )

    def __post_init__(self) -> None:
        asked = [subject for subject in self.subjects if self._is_asked(*subject.stored.common_archs)]
        if self.subjects and not asked:
            message = f"No model has a plan for {', '.join(self.only_arch)}."
            raise BadInput("option-invalid", "--only-arch", message, "Build one, or name another architecture.")
        self.subjects = asked

    def server_for(self, model: StoredModel) -> Server:
        """Return the server for a model.

        All models get the same kind of server, but each gets the TensorRT that built it.
        """
        shared_memory = widest_sharing(subject.settings.bench.shared_memory for subject in self.subjects)
        python = self.builder_pythons.get(model.name) or self.server_options.builder_python
        options = replace(self.server_options, shared_memory=shared_memory, builder_python=python)
        return choose_server(options, [subject.stored for subject in self.subjects])

    def runnable(self) -> list[ModelUnderTest]:
        alone = {model.name for model in judged_alone([subject.stored for subject in self.subjects])}
        subjects = [subject for subject in self.subjects if subject.name in alone]
        server = self.server_for(subjects[0].stored) if subjects else None
        return [subject for subject in subjects if server and not server.obstacle(subject.stored)]

    def serve_each(self, task: Task, *, validates: bool, checks_inputs: bool = True) -> None:
        """Serve each model, and run the task on it.

        Without `checks_inputs`, a model is served although its source or its samples may be missing.
        """
        if not self.subjects:
            return
        server = self.server_for(self.subjects[0].stored)
        runnable = {s.name: s for s in self.runnable()}
        for model in judged_alone([subject.stored for subject in self.subjects]):
            if model.name in runnable:
                try:
                    if checks_inputs:
                        self._check_inputs(runnable[model.name], needs_source=validates)
                    self._note_altered_files(runnable[model.name])
                except TritongenError as error:
                    self._leave_untried(runnable.pop(model.name), error)
            else:
                subject = next(subject for subject in self.subjects if subject.name == model.name)
                self.journal.validations += not_run(subject, None, server.obstacle(model) or "")
        self.journal.to_validate = [known_evidence(subject) for subject in runnable.values() if validates]
        groups = server.groups([subject.stored for subject in runnable.values()])
        for group in groups:
            # Each is a copy, so that the reference that it loads is freed once it is done.
            pending = [replace(runnable[model.name]) for model in group]
            try:
                while pending:  # A model that kills the server costs only itself.
                    self._serve(self.server_for(group[0]), pending, task, validates)
            except TritongenError as error:  # The server did not start.
                if len(parts := _by_requirements([subject.stored for subject in pending])) > 1:
                    groups += parts
                elif not pending or (len(groups) == 1 and not self.journal.validations):
                    raise
                else:
                    for subject in pending:
                        self._leave_untried(subject, error)

    def concluded(self, results: Results) -> Results:
        self.journal.validations = [
            validation
            for validation in self.journal.validations
            if validation.status != "not run" or self._is_asked(*filter(None, [validation.arch]))
        ]
        return conclude(self.journal.added_to(results), strict=self.strict)

    def finish(self) -> Results:
        journal = self.journal
        results = self.concluded(Results(command=journal.command, repository=str(journal.repository)))
        return save(results, journal.folder) if journal.folder else results

    def _is_asked(self, *archs: str) -> bool:
        """Return whether `--only-arch` includes one of these architectures.

        A model without plans is always included.
        """
        return not (archs and self.only_arch) or any(arch in self.only_arch for arch in archs)

    def _check_inputs(self, subject: ModelUnderTest, *, needs_source: bool) -> None:
        """Read the model's source and samples, so that bad input is reported before a server is started."""
        interface = subject.interface
        if needs_source:
            _ = subject.source
            findings = check_samples(check) if (check := subject.sample_check) else []
            self.journal.findings += [finding for finding in findings if finding not in self.journal.findings]
        elif subject.data and interface:
            next(Dataset(subject.data, subject.sent_inputs(interface.inputs), subject.targets).labelled())

    def _note_altered_files(self, subject: ModelUnderTest) -> None:
        records = [version.record for version in subject.stored.built_versions if version.record]
        if altered := dict.fromkeys(
            name for record in records for name in altered_files(subject.stored.folder, record)
        ):
            message = f"Changed or missing since the build: {', '.join(altered)}."
            remedy = "Build again to restore what the record describes."
            self.journal.findings.append(Finding("files-altered", "warning", subject.name, message, remedy))

    def _serve(self, server: Server, pending: list[ModelUnderTest], task: Task, validates: bool) -> None:
        first = pending[0]
        models = [subject.stored for subject in pending]
        with ExitStack() as stack:
            # Beside the server's start, but not beside loading, whose time is compared between releases.
            with answering_ahead(first) if validates else nullcontext():
                endpoint = stack.enter_context(server.start(self.journal.repository, models))
            if other := other_release(endpoint, self.asked_release, models):
                if self.asked_release:
                    self.journal.add_caveat(other)
                else:
                    self.journal.findings += [replace(finding, severity="info") for finding in other.findings()]
            while pending:
                subject = pending.pop(0)
                try:
                    if validates and subject is not first:
                        answer_ahead(subject)
                    task(endpoint, subject, self.journal)
                except ServerLost:
                    pending.insert(0, subject)
                    return
                except (BadInput, Unavailable) as error:
                    self._leave_untried(subject, error)
                except Failed as error:
                    self._add_failure(endpoint, subject, error, validates)
                    if isinstance(error, ServerDown):
                        return
                finally:
                    self.journal.save_progress()

    def _leave_untried(self, subject: ModelUnderTest, error: TritongenError) -> None:
        """Go on with the other models. One that was taken over need not have come with its samples or its source."""
        if len(self.subjects) == 1 and not self.journal.exit_code:
            raise error
        record = subject.stored.record
        self.journal.validations += not_run(subject, None, error.finding.message)
        if record and record.is_taken_over and isinstance(error, BadInput) and not subject.given_settings.data:
            self.journal.findings.append(replace(error.finding, severity="warning", remedy=_WAYS_TO_TRY))
        else:
            self.journal.add_error(subject.name, error)

    def _add_failure(self, endpoint: Endpoint, subject: ModelUnderTest, error: Failed, validates: bool) -> None:
        journal = self.journal
        place = dict[str, object](server=endpoint.info)
        if endpoint.gpus and subject.stored.has_plans:
            place |= {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch}
        evidence = bound_to_files(known_evidence(subject).updated(**place), subject)
        journal.findings.append(error.finding)
        if validates and not journal.has_validation(subject.name):
            journal.validations.append(Validation(**dict(evidence), status="failed", detail=error.finding.message))
        else:
            journal.gates.append(Gate.of(evidence, UNDER_LOAD, "failed", error.finding.message))


def _with_model_samples(settings: Settings, model: StoredModel, names: Sequence[str]) -> Settings:
    model_names = [model.name, *([model.record.model] if model.record else [])]
    return with_own_samples(settings, model_names, names)


def _by_requirements(models: Sequence[StoredModel]) -> list[list[StoredModel]]:
    """Group the models by their Python packages, since one that cannot be installed keeps a server from starting."""
    groups: dict[frozenset[str], list[StoredModel]] = {}
    for model in models:
        packages = frozenset(package for record in model.records for package in requirements_of(record))
        groups.setdefault(packages, []).append(model)
    return list(groups.values())


def _readable(folders: Sequence[Path], journal: Journal) -> list[StoredModel]:
    """Return the models whose records, and those of whose steps, can be read. The others are noted as not run."""
    models = []
    for folder in folders:
        try:
            (model,) = list_models(folder.parent, [folder.name])
            _ = model.members
            models.append(model)
        except BadInput as error:
            if len(folders) == 1:
                raise
            journal.add_error(folder.name, error)
            untried = Validation(
                model=folder.name, backend=UNKNOWN.name, status="not run", detail=error.finding.message
            )
            journal.validations.append(untried)
    return models


def not_run(subject: ModelUnderTest, served_arch: str | None, reason: str) -> list[Validation]:
    """Return a "not run" validation for each plan that was not served, or a single one for a model without plans."""
    evidence = dict(known_evidence(subject))
    plans = [plan for plan in subject.stored.plans if plan.arch != served_arch]
    places = [{"arch": plan.arch, "precision": plan.precision} for plan in plans] or ([] if served_arch else [{}])
    return [Validation(**evidence | place, status="not run", detail=reason) for place in places]
