"""What a run does with recordings: it writes one, replays one, or both, for each version that it serves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tritongen.data.readers import trace_files
from tritongen.errors import BadInput
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach
from tritongen.inference.under_test import ModelUnderTest
from tritongen.proving.journal import Journal
from tritongen.recording.blame import replay_findings, with_blame
from tritongen.recording.folder import OpenRecording, new_recording, open_recording
from tritongen.recording.from_traces import recording_of_traces
from tritongen.recording.matching import check_interface, recorded_version
from tritongen.recording.recorder import Recorder
from tritongen.recording.replaying import Replayer
from tritongen.records.recording import RECORDING_INDEX
from tritongen.records.results import Validation
from tritongen.repository.listing import StoredModel, judged_alone
from tritongen.spec.schema import Settings
from tritongen.verdict.outcome import Outcome


@dataclass
class Recordings:
    recorder: Recorder | None = None
    against: OpenRecording | None = None
    models: Sequence[StoredModel] = ()
    """The models that the run was asked for."""
    _replayed: set[tuple[str, int]] = field(default_factory=set)

    def replay(self, loaded: LoadedModel, journal: Journal) -> Validation | None:
        """Replay the recorded requests against the model. Return None if the recording does not have this version."""
        is_default = loaded.version >= max(loaded.subject.stored.served_versions, default=0)
        recorded = recorded_version(self.against, loaded, is_default=is_default) if self.against else None
        if not (self.against and recorded):
            return None
        self._replayed.add((recorded.name, recorded.version))
        journal.findings += check_interface(self.against, recorded, loaded)
        return Replayer(loaded, self.against, recorded).run()

    def replay_parts(self, loaded: LoadedModel, journal: Journal) -> None:
        """Replay its steps and callees that get no turn of their own, since a change may have begun in one."""
        subject = loaded.subject
        alone = {model.name for model in judged_alone(self.models)}
        ensembles = [subject.stored, *subject.stored.steps]
        steps = [step for ensemble in ensembles for step in ensemble.config.ensemble_scheduling.step]
        parts = [subject.step(step.model_name, step.model_version) for step in steps]
        parts += [ModelUnderTest(callee.as_served(), Settings()) for callee in loaded.callees()]
        if not self.against:
            return
        for part in parts:
            if part and part.name not in alone and (part.name, part.stored.version) not in self._replayed:
                # How a step is wired inside its ensemble may change, and then only the ensemble can be compared.
                with suppress(BadInput):
                    validation = self.replay(attach(loaded.endpoint, part, loaded.connections, None), journal)
                    if validation:
                        journal.validations.append(validation)

    def note_recording(self, folder: Path, journal: Journal) -> None:
        """Say what the new recording holds. A model that it lacks has not been given what was asked for."""
        assert self.recorder
        recorded = self.recorder.recorded
        if recorded:
            message = f"It holds {sum(model.requests for model in recorded):,} requests, with the answers."
            remedy = f"On the other server, run `tritongen validate {journal.repository} --against {folder}`."
            journal.findings.append(Finding("recorded", "info", str(folder), message, remedy))
        tried = {validation.model for validation in journal.validations if validation.status != "not run"}
        for name in sorted(tried - {model.name for model in recorded}):
            journal.add_caveat(
                Outcome("not run", name, "It answered no request, so it is not recorded.", "not-recorded")
            )

    def conclude(self, journal: Journal, *, is_whole_repository: bool) -> None:
        """Blame the models that changed first, and note what was recorded and is no longer served."""
        if self.against is None:
            return
        journal.validations = with_blame(journal.validations, self.models)
        journal.findings += replay_findings(journal.validations)
        if self.against.index.is_traced:
            return
        names = {model.name for model in self.models}
        replayed = {name for name, _ in self._replayed}
        for recorded in self.against.index.models:
            is_model_gone = is_whole_repository and recorded.name not in names
            is_version_gone = (
                recorded.name in replayed & names and (recorded.name, recorded.version) not in self._replayed
            )
            if is_model_gone or is_version_gone:
                message = f"Version {recorded.version} was recorded, and is not served here."
                remedy = "Serve it, if clients still ask for it. Otherwise choose the other models with --name."
                journal.add_caveat(Outcome("not run", recorded.name, message, "recorded-not-served", remedy))


@contextmanager
def recordings_for(
    models: Sequence[StoredModel], repository: Path, record: Path | None, against: Path | None
) -> Iterator[Recordings]:
    """Open the recording to write and the one to replay. `against` is a recording's folder, or Triton's traces."""
    with ExitStack() as stack:
        recordings = Recordings(models=models)
        if against and not (against / RECORDING_INDEX).exists() and (files := trace_files(against)):
            recordings.against = recording_of_traces(against, files, models, stack.enter_context(scratch_folder()))
        elif against:
            recordings.against = open_recording(against)
        if record:
            recordings.recorder = Recorder(stack.enter_context(new_recording(record, repository)))
        yield recordings
