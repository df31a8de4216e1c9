"""Sends a recording's requests to a model again, and gives the verdict on its answers."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tritongen import progress
from tritongen.accuracy.answers import comparable
from tritongen.accuracy.judge import describe, worst_score
from tritongen.accuracy.metrics import describe_metric
from tritongen.data.arrays import Feed, numpy_type
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import interleave, one_sequence, send_in_rounds
from tritongen.recording.exchanges import Conversation, Responses, are_identical
from tritongen.recording.folder import OpenRecording
from tritongen.recording.judging import ReplayJudge
from tritongen.recording.limits import ReplayLimits
from tritongen.recording.recorder import REPEATED_REQUESTS, answers_to, rows_of
from tritongen.records.base import Status
from tritongen.records.comparison import Answers, Nearer
from tritongen.records.recording import RecordedModel
from tritongen.records.results import RECORDED, RECORDED_SIZES, Check, OutputScore, Replay, Validation
from tritongen.server.client import RequestFailed, new_sequence_id
from tritongen.validation.checks import CONCURRENT_REQUESTS
from tritongen.validation.declared_outputs import check_declared_outputs, check_outputs_alone
from tritongen.verdict.rule import worst

AT_ONCE = "recorded requests at once"
_STREAMS = 4
_STEPS = 100


class Replayer:
    """Replays one version of one model."""

    def __init__(self, loaded: LoadedModel, recording: OpenRecording, recorded: RecordedModel) -> None:
        self._loaded = loaded
        self._recording = recording
        self._recorded = recorded
        self._singles: list[Conversation] = []
        self._is_noisy = recorded.differs_from_itself
        self._sent = 0

    def run(self) -> Validation:
        loaded = self._loaded
        try:
            self._replay_limits = self._first_requests()
            judges = self._every_request()
        except RequestFailed as error:
            detail = f"Request {self._sent} was answered when it was recorded, and now fails: {error.finding.message}"
            check = Check(name=RECORDED, status="failed", detail=detail)
            return self._validation([check], Replay(status="failed", answers="refused", detail=detail))
        main = next(iter(judges.values()))
        checks = [self._check(name, judge, is_main=judge is main) for name, judge in judges.items()]
        replay = self._outcome(judges, checks)
        if replay.status != "failed":
            first = next(self._conversations())[0].request
            others = [self._at_once(), check_outputs_alone(loaded, first), check_declared_outputs(loaded)]
            checks += filter(None, others)
        return self._validation(checks, replay)

    def _first_requests(self) -> ReplayLimits:
        """Send the first requests, and return the limits for the replay.

        Those requests show which models it calls, and so its precision. Against a trace, they also show whether it
        differs from itself.
        """
        is_traced = self._recording.index.is_traced
        if is_traced or self._loaded.subject.stored.makes_calls:
            for conversation in islice(self._conversations(), REPEATED_REQUESTS):
                first, second = self._send(conversation), self._send(conversation)
                self._is_noisy |= is_traced and not all(map(are_identical, first, second))
        return ReplayLimits(self._loaded, self._recorded.arithmetic, is_noisy=self._is_noisy)

    def _every_request(self) -> dict[str, ReplayJudge]:
        """Return a judge for each check. The first has the samples, if the recording holds any."""
        loaded, recorded = self._loaded, self._recorded
        samples, others = (ReplayJudge(loaded, recorded, self._replay_limits) for _ in range(2))
        with progress.step(f"Replaying the recording of {loaded.subject.title}", "requests") as update:
            for conversation in self._conversations():
                self._add(samples if conversation[0].is_sample else others, conversation)
                if rows_of(loaded, conversation[0].request) == 1 and len(self._singles) < self._most_singles:
                    self._singles.append(conversation[:_STEPS])
                self._sent += len(conversation)
                update(self._sent, recorded.requests)
        used = [judge for judge in (samples, others) if judge.samples]
        return dict(zip((RECORDED, RECORDED_SIZES), used, strict=False))

    @property
    def _most_singles(self) -> int:
        return 1 if self._loaded.open_sequences else CONCURRENT_REQUESTS

    def _add(self, judge: ReplayJudge, conversation: Conversation, found: Sequence[Responses] = ()) -> None:
        has_pair = self._recording.index.is_traced or conversation[0].repeated is not None
        found = found or self._send(conversation)
        judge.add(conversation, found, self._send(conversation) if self._is_noisy and has_pair else ())

    def _at_once(self) -> Check | None:
        """Send single rows together, which Triton can batch. Send a sequence as several streams, a step apart."""
        loaded = self._loaded
        if not self._singles:
            return None
        conversations = self._singles * min(_STREAMS, loaded.open_sequences or 1)
        streams = [
            one_sequence([exchange.request for exchange in exchanges], new_sequence_id()) for exchanges in conversations
        ]
        steps = interleave(streams, delay=1 if loaded.open_sequences else 0)
        judge = ReplayJudge(loaded, self._recorded, self._replay_limits)
        try:
            answers = list(zip(steps, send_in_rounds(loaded, steps), strict=True))
            for conversation, stream in zip(conversations, streams, strict=True):
                self._add(judge, conversation, [found for step, found in answers if step.mark.id == stream[0].mark.id])
        except RequestFailed as error:
            return Check(name=AT_ONCE, status="failed", detail=f"The request failed: {error.finding.message}")
        return self._check(AT_ONCE, judge, is_main=False)

    def _check(self, name: str, judge: ReplayJudge, *, is_main: bool) -> Check:
        scores = tuple(judge.scores())
        worst_output = worst_score(scores)
        status: Status = "passed" if worst_output.passed else "failed"
        detail = "identical" if judge.is_identical else describe(worst_output)
        if is_main and worst_output.passed:
            status, detail = self._doubt_or_loss(judge, scores) or (status, detail)
        return Check(name=name, status=status, detail=detail, samples=judge.samples, outputs=scores)

    def _doubt_or_loss(self, judge: ReplayJudge, scores: Sequence[OutputScore]) -> tuple[Status, str] | None:
        """Return why answers that are near the recorded ones still prove nothing, or cost too much."""
        missed = [result for result in judge.estimates() if result.status != "passed" and not judge.is_identical]
        if missed:
            estimate = max(missed, key=lambda result: (result.status == "failed", result.drop))
            needed = f"; about {estimate.samples_needed:,} samples would settle it" if estimate.samples_needed else ""
            return estimate.status, describe_metric(estimate) + needed
        if random := sorted(judge.random_outputs()):
            return "inconclusive", f"'{random[0]}' is random. No change shows in its distribution, but one could hide."
        unvaried = [score for score in scores if score.unproven]
        if unvaried and (len(unvaried) == len(scores) or self._recorded.sample_origin == "generated"):
            return "inconclusive", f"The recording of '{unvaried[0].output}' could not show a change: it never varies."
        recorded = {tensor.name for tensor in self._recorded.interface.outputs}
        untraced = [tensor.name for tensor in self._loaded.wire.interface.outputs if tensor.name not in recorded]
        if untraced and self._recording.index.is_traced:
            return "inconclusive", f"The traces hold no values of '{untraced[0]}'."
        if self._recorded.has_failed:
            return "inconclusive", "It answers as it was recorded, but it failed its validation then."
        return None

    def _outcome(self, judges: dict[str, ReplayJudge], checks: Sequence[Check]) -> Replay:
        status = worst(check.status for check in checks)
        check = next(check for check in checks if check.status == status)
        answers: Answers = "within its noise" if self._is_noisy else "within rounding"
        if status == "failed":
            return Replay(status=status, answers="changed", detail=check.detail, nearer=self._nearer(check))
        if all(judge.is_identical for judge in judges.values()):
            answers = "identical"
        elif any(judge.random_outputs() for judge in judges.values()):
            answers = "random"
        return Replay(status=status, answers=answers, detail=check.detail)

    def _nearer(self, check: Check) -> Nearer | None:
        """Ask the source model about the request that shows the change best. None if there is no source."""
        if not self._replay_limits.has_whole_source:
            return None
        score, conversation = worst_score(check.outputs), self._conversation_of(check)
        requests = [exchange.request for exchange in conversation]
        sides = zip(self._replay_limits.source_answers(requests), conversation, self._send(conversation), strict=True)
        distances = np.zeros(2)
        for source, exchange, found in sides:
            if source is None or score.output not in source:
                return None
            replies = (self._loaded.wire.joined(responses) for responses in (exchange.responses, found))
            distances += [_squared_distance(reply, source, score.output) for reply in replies]
        old, new = distances
        if 4 * old < new:
            return "old"
        if 4 * new < old:
            return "new"
        return "neither"

    def _conversation_of(self, check: Check) -> Conversation:
        """Read the conversation with the worst sample again, since the conversations are not held."""
        has_samples = any(conversation[0].is_sample for conversation in self._conversations())
        is_sample = has_samples and check.name == RECORDED
        sample = worst_score(check.outputs).sample or 0
        alike = (conversation for conversation in self._conversations() if conversation[0].is_sample == is_sample)
        for conversation in alike:
            sample -= sum(rows_of(self._loaded, exchange.request) for exchange in conversation)
            if sample < 0:
                break
        return conversation

    def _validation(self, checks: Sequence[Check], replay: Replay) -> Validation:
        loaded, recorded = self._loaded, self._recorded
        known = {"samples_digest": recorded.digest, "sample_origin": recorded.sample_origin, "version": loaded.version}
        return Validation(
            **dict(loaded.evidence) | known,
            status=worst(check.status for check in checks),
            checks=tuple(checks),
            interface=loaded.wire.interface,
            tolerance=loaded.subject.settings.tolerance,
            calls=loaded.called(),
            has_reference=False,
            replay=replay,
        )

    def _conversations(self) -> Iterator[Conversation]:
        """Yield the conversations, with each request in this server's types, and for a trace also in its shapes."""
        wire = self._loaded.wire
        types = {tensor.name: numpy_type(tensor.datatype) for tensor in wire.interface.inputs}

        def carried_over(request: Feed) -> Feed:
            if self._recording.index.is_traced:
                return wire.request(request)
            return {name: array.astype(types.get(name, array.dtype), copy=False) for name, array in request.items()}

        for conversation in self._recording.conversations(self._recorded):
            yield [exchange._replace(request=carried_over(exchange.request)) for exchange in conversation]

    def _send(self, conversation: Conversation) -> list[Responses]:
        return answers_to(self._loaded, [exchange.request for exchange in conversation])


def _squared_distance(reply: Feed, source: Feed, output: str) -> float:
    if output not in reply or reply[output].size != source[output].size:
        return np.inf
    found, right = reply[output].ravel(), source[output].ravel()
    if found.dtype.kind in "OUS":
        return float((comparable(found) != comparable(right)).sum())
    return float(np.nan_to_num(np.square(found.astype(np.float64) - right), nan=np.inf).sum())


def merged(validation: Validation, replayed: Validation) -> Validation:
    """Merge a version's validation against its source with its validation against its recording.

    For a model with no reference, the recording takes the place of the checks that could only be inconclusive.
    """
    kept_checks = [check for check in validation.checks if validation.has_reference or check.status == "failed"]
    checks = (*(check for check in replayed.checks if check.name in (RECORDED, RECORDED_SIZES)), *kept_checks)
    statuses = [check.status for check in checks if check.status != "not run"]
    return validation.updated(
        status=worst([*statuses, *(metric.status for metric in validation.metrics)]),
        detail=validation.detail if validation.has_reference else "",
        checks=checks,
        replay=replayed.replay,
        calls=tuple(sorted({*validation.calls, *replayed.calls})),
    )
