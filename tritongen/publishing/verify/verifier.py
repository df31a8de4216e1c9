"""`--verify URL`: does that server run the releases that are live at a destination, and answer as they did?"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritongen.errors import UNPROVEN, BadInput, Failed, Unavailable
from tritongen.files.cache import scratch_folder
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach
from tritongen.inference.under_test import ModelUnderTest
from tritongen.publishing.destination.local_copy import local_copy
from tritongen.publishing.destination.reading import Destination, Published, read_destination
from tritongen.publishing.going_live import confirm_switch, served_text
from tritongen.publishing.verify.answers import release_digest
from tritongen.publishing.verify.rescoring import against_publication
from tritongen.publishing.verify.waiting import await_releases, load_anew
from tritongen.recording.archive import unpacked
from tritongen.recording.folder import OpenRecording
from tritongen.recording.generated import judge_answers
from tritongen.records.base import Status
from tritongen.records.model import calls_of
from tritongen.records.results import Evidence, Gate, Results
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.spec.schema import Settings
from tritongen.targets.backends import UNKNOWN
from tritongen.verdict.outcome import Outcome

READY, ANSWERS, SCORES = "release is ready", "answers of the release", "scores at publication"
"""The names of the gates."""


@dataclass
class Verification:
    gates: list[Gate] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    answers_wrongly: list[str] = field(default_factory=list)
    """The models that the server has ready, and that do not answer as they were recorded."""

    @property
    def has_failed(self) -> bool:
        return any(gate.status == "failed" for gate in self.gates)

    def added_to(self, results: Results) -> Results:
        """Add the gates to concluded results. An objection that an option overrode does not make them unproven."""
        exit_code = UNPROVEN if any(gate.status != "passed" for gate in self.gates) else 0
        return results.updated(
            findings=(*results.findings, *self.findings),
            gates=(*results.gates, *self.gates),
            exit_code=Failed.exit_code if self.has_failed else results.exit_code or exit_code,
        )


class Verifier:
    """Verifies one server, once."""

    def __init__(self, endpoint: Endpoint, seconds: float, place: FileStore) -> None:
        self._endpoint, self._seconds, self._place = endpoint, seconds, place
        self._destination = read_destination(place)
        self._verification = Verification()

    def after_change(self, names: Collection[str], archives: Mapping[str, bytes] | None = None) -> Verification:
        """Verify new releases and, unless that fails, stop serving their old steps.

        `archives` are newer than the stored ones.
        """
        with Client(self._endpoint) as client:
            models = self._verify(client, names, archives or {}, None)
            if not self._verification.has_failed:
                lives = {model.name: self._destination[model.name].live for model in models}
                confirm_switch(self._place, {name: live.number for name, live in lives.items() if live})
                for model in models if self._endpoint.may_load else ():
                    if (live := lives[model.name]) and tuple(self._destination[model.name].served) != live.versions:
                        load_anew(client, model)
        return self._verification

    def with_scores(self, names: Collection[str], samples: Settings) -> Verification:
        """Verify and score the models, and change nothing. `samples` replace those that a model was published with."""
        with Client(self._endpoint) as client:
            self._verify(client, names, {}, samples)
        return self._verification

    def _verify(
        self, client: Client, names: Collection[str], archives: Mapping[str, bytes], samples: Settings | None
    ) -> list[StoredModel]:
        """Return the models that were waited for, the steps first."""
        names = self._destination.keys() & names
        wanted = _with_members(names, self._destination)
        for name in [model.name for model in wanted if not (model.live and model.served)]:
            message = "It has no live release of tritongen's, so nothing says what it should answer."
            self._note(READY, Outcome("not run", name, message, "verify-inconclusive", "Choose others with --name."))
        published = [model.name for model in wanted if model.live and model.served]
        if not published:
            return []
        models = sorted(list_models(local_copy(wanted), published), key=lambda model: len(model.members))
        lags = await_releases(client, models, self._destination, self._seconds)
        for name, lag in lags.items():
            self._note_lag(name, lag)
        # If none has scores, each says so, since samples may have been given to compare them.
        scored = [name for name in names if (live := self._destination[name].live) and live.is_scored] or names
        for model in judged_alone(models):
            if not lags.keys() & {model.name, *(member.name for member in model.members)}:
                self._check_answers(client, model, archives.get(model.name))
                if (
                    samples is not None
                    and model.name in scored
                    and model.name not in self._verification.answers_wrongly
                ):
                    self._check_scores(client, model, samples)
        return models

    def _note_lag(self, name: str, lag: str) -> None:
        live = self._destination[name].live
        assert live
        message = (
            f"Release {live.number} is live at the destination, with {served_text(live)}. "
            f"After {self._seconds:g} s, the server does not have it: {lag}."
        )
        remedy = (
            "Check that it reads this destination, and its log. Pass --load if it does not poll, or raise "
            "--verify-timeout. `tritongen rollback` takes the release back."
        )
        self._note(READY, Outcome("failed", name, message, "release-not-served", remedy))

    def _check_answers(self, client: Client, model: StoredModel, archive: bytes | None) -> None:
        published = self._destination[model.name]
        assert published.live
        with scratch_folder() as scratch:
            recording = self._recording(published, archive, scratch)
            for version in published.live.versions:
                status, detail = self._judged(client, model.at(version), recording)
                message = f"The server has version {version} ready, {'and' if status == 'passed' else 'but'} {detail}."
                if status == "failed":
                    self._verification.answers_wrongly.append(model.name)
                    code = "verify-failed"
                    remedy = "Check that the server reads this destination, and validate the model on its release."
                else:
                    code = "verify-inconclusive"
                    remedy = f"Check it with `tritongen validate REPO --server {self._endpoint.info.detail}`."
                self._note(ANSWERS, Outcome(status, model.name, message, code, remedy), version)

    def _recording(self, model: Published, archive: bytes | None, folder: Path) -> OpenRecording | str:
        """Return the release's recording, or why there is none to go by."""
        key = model.live and model.live.answers
        if not (content := archive or (model.read(key) if key else None)):
            return "the release has no recording to check its answers against"
        try:
            recording, dependencies = unpacked(content, folder, model.name)
        except BadInput:
            return f"its recording, {key}, is damaged"
        for name, digest in dependencies.items():
            live = self._destination[name].live if name in self._destination else None
            if live is None or release_digest(live) != digest:
                return f"its answers were recorded with another release of {name}"
        return recording

    def _judged(self, client: Client, model: StoredModel, recording: OpenRecording | str) -> tuple[Status, str]:
        if isinstance(recording, str):
            return "inconclusive", recording
        if not (recorded := recording.versions_of(model.name).get(model.version)):
            return "inconclusive", "the release's recording does not have this version"
        try:
            return judge_answers(self._attached(client, model, Settings()), recording, recorded)
        except (Failed, BadInput, Unavailable) as error:
            # A server that has gone away says nothing about the release.
            is_refused = isinstance(error, RequestFailed) and client.is_ready(model.name, str(model.version))
            reason = error.finding.message.rstrip(".")
            if is_refused:
                return "failed", f"it refuses a request that was answered before: {reason}"
            return "inconclusive", f"its answers were not checked: {reason}"

    def _check_scores(self, client: Client, model: StoredModel, samples: Settings) -> None:
        for status, message in self._scores(client, model, samples):
            code = "score-fell" if status == "failed" else "verify-inconclusive"
            remedy = "Give the labelled samples that it was published with, or more of them, and name it with --name."
            if status == "failed":
                remedy = "Check the samples and their labels. If they are right, retrain the model or roll it back."
            self._note(SCORES, Outcome(status, model.name, message, code, remedy), model.version)

    def _scores(self, client: Client, model: StoredModel, samples: Settings) -> Iterator[tuple[Status, str]]:
        """Yield a verdict on each score. Scores that cannot be compared are unproven only if samples were given."""
        live = self._destination[model.name].live
        is_asked = bool(samples.data or samples.targets)
        proofs = [proof for proof in (live.evidence if live else ()) if proof.scores and proof.is_default]
        obstacle = "Its samples come from code that is not run here." if proofs else "It was published without scores."
        try:
            if proofs and (loaded := self._attached(client, model, samples)).request_inputs.dataset:
                yield from (
                    verdict for verdict in against_publication(loaded, proofs) if is_asked or verdict[0] != "not run"
                )
                return
        except (Failed, BadInput, Unavailable) as error:
            obstacle = error.finding.message
        message = f"Its scores were not compared with those at publication. {obstacle}"
        if is_asked:
            yield "not run", message
        elif proofs:
            remedy = "Give labelled samples with --data and --targets."
            self._verification.findings.append(Finding("scores-not-compared", "info", model.name, message, remedy))

    def _attached(self, client: Client, model: StoredModel, samples: Settings) -> LoadedModel:
        return attach(self._endpoint, ModelUnderTest(model, samples), {client.protocol: client}, None)

    def _note(self, gate: str, outcome: Outcome, version: int | None = None) -> None:
        live = self._destination[outcome.subject].live
        backend = live.record.backend if live else UNKNOWN.name
        evidence = Evidence(model=outcome.subject, backend=backend, server=self._endpoint.info, version=version)
        self._verification.gates.append(Gate.of(evidence, gate, outcome.status, outcome.message))
        self._verification.findings += outcome.findings() or [
            Finding("verified", "info", outcome.subject, outcome.message)
        ]


def _with_members(names: Collection[str], destination: Destination) -> list[Published]:
    """Return these models with their steps and their declared callees, at any depth."""
    members = list(names)
    for model in (destination[name] for name in members):
        used = model.step_names | set(calls_of(model.live.record) if model.live else ())
        members += sorted((used & destination.keys()) - set(members))
    return [destination[name] for name in sorted(members)]
