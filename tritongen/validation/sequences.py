"""The checks of a model that takes sequences. The reference is stepped by hand, one sequence at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from tritongen import progress
from tritongen.accuracy.answers import Simulate, simulated_together
from tritongen.accuracy.frozen import FrozenReference
from tritongen.accuracy.judge import Judge, worst_score
from tritongen.accuracy.metrics import Batch, Tally
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.data.sequences import marked
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.request_inputs import GENERATED_SAMPLES
from tritongen.inference.sequences import Step, interleave, one_sequence, play, rounds
from tritongen.records.results import Check
from tritongen.server.client import RequestFailed, new_sequence_id
from tritongen.validation.comparing import Comparer
from tritongen.validation.failures import Failure
from tritongen.validation.oracle import Oracle
from tritongen.validation.time_budget import TimeBudget

INTERLEAVED = "interleaved sequences"

_STREAMS = 8
_STEPS = 100
_FEWEST_STEPS = 12
_LONGEST = 1000
"""A sequence's answers are held until it ends, so the samples are cut into sequences of no more steps."""
_CROWD = 64
"""The number of short sequences that are sent at once, to make Triton form a batch."""
_TRIES_TO_FORM_A_BATCH = 6

Sample = tuple[Labelled, Feed | None]
"""One step, with the outputs that the user expects of it."""


class SequenceChecks:
    def __init__(self, loaded: LoadedModel, oracle: Oracle, comparer: Comparer, time_budget: TimeBudget) -> None:
        self._loaded = loaded
        self._oracle = oracle
        self._comparer = comparer
        self._time_budget = time_budget

    def every_step(self, name: str, judge: Judge, tally: Tally | None, reference: FrozenReference) -> Check | None:
        """Give the judge the user's samples in their order, or one generated sequence.

        Return the failed check if the server refuses a request.
        """
        loaded, time_budget = self._loaded, self._time_budget
        with progress.step(f"Validating {loaded.subject.title}", "samples") as update:
            for samples in self._sequences():
                if loaded.request_inputs.dataset and judge.samples and time_budget.has_spent(0.5):
                    time_budget.leave_out(f"the samples after the first {judge.samples}")
                    break
                steps = _steps(samples)
                try:
                    expected = self._expected(samples, steps)
                    found = self._replies(steps, expected)
                except RequestFailed as error:
                    return self._comparer.refused(name, error, _failure(steps, len(steps) - 1, {}, {}))
                simulations = [None] * len(steps) if loaded.subject.expected else self._simulations(steps)
                for ((feed, labels), _), reply, answer, simulate in zip(
                    samples, found, expected, simulations, strict=True
                ):
                    judge.add(feed, reply, reference.run(feed, answer), simulate)
                    if tally:
                        tally.add_reply(Batch(feed, reply, answer, labels), loaded.outputs.names)
                update(judge.samples, loaded.request_inputs.count(GENERATED_SAMPLES))
        return None

    def interleaved(self) -> Check:
        """Check streams that begin at different times. Some of them start anew, with and without an end."""
        loaded, wanted = self._loaded, _STREAMS * _STEPS
        length = self._time_budget.affordable(wanted, _STREAMS * _FEWEST_STEPS, 0.3, "steps of sequences") // _STREAMS
        streams = [self._stream(number, length) for number in range(_STREAMS)]
        before = self._comparer.counts()
        with progress.step(f"Validating {loaded.subject.title}: {INTERLEAVED}"):
            check = self._together(streams)
            formed = None
            should_batch = (
                before and loaded.wire.max_batch_size > 1 and loaded.wire.config.HasField("sequence_batching")
            )
            for _ in range(_TRIES_TO_FORM_A_BATCH if should_batch and check.status != "failed" else 0):
                if formed := self._comparer.batches_since(before):
                    break
                crowd = self._together([self._stream(number, 4) for number in range(_CROWD)], stagger=False)
                if crowd.status == "failed":
                    return crowd
            at_once = min(_STREAMS, loaded.open_sequences)
            detail = "; ".join(filter(None, [f"{_STREAMS} streams of {length} steps, {at_once} at once", formed]))
            if check.status != "passed":
                return check
            if should_batch and not formed:
                return _doubted(check, "Every reply was right, but Triton's statistics show no batch of several steps.")
            if not any(map(self._reset_would_show, streams[:2])):
                return _doubted(
                    check, "On these samples the answers hardly depend on the state, so a reset would pass."
                )
        return check.updated(detail=f"{detail}; {check.detail}")

    def _sequences(self) -> Iterator[list[Sample]]:
        loaded = self._loaded
        samples: Iterator[Sample] = (
            self._oracle.with_expected_outputs()
            if loaded.subject.expected
            else ((sample, None) for sample in loaded.request_inputs.batches(1, GENERATED_SAMPLES))
        )
        for _, group in groupby(marked(samples, loaded.request_inputs.dataset), lambda step: step[1].id):
            while sequence := [sample for sample, _ in islice(group, None if loaded.subject.expected else _LONGEST)]:
                yield sequence

    def _expected(self, samples: Sequence[Sample], steps: Sequence[Step]) -> list[Feed]:
        return [
            user_answer or self._oracle.answer(*step) for (_, user_answer), step in zip(samples, steps, strict=False)
        ]

    def _simulations(self, steps: Sequence[Step]) -> list[Simulate]:
        """Return a simulation of each step. The first call runs them all, since each needs the state before it."""
        return simulated_together(lambda: [self._oracle.simulate(*step) for step in steps], len(steps))

    def _replies(self, steps: Sequence[Step], expected: Sequence[Feed]) -> list[Feed]:
        return list(map(self._comparer.reply, play(self._loaded, steps), expected))

    def failure_at(self, sample: int) -> Failure:
        """Read the sequence at fault and send it again, since the sequences are not held."""
        for samples in self._sequences():
            if sample < len(samples):
                break
            sample -= len(samples)
        steps = _steps(samples[: sample + 1])
        expected = self._expected(samples, steps)
        return _failure(steps, sample, self._replies(steps, expected)[sample], expected[sample])

    def _stream(self, number: int, length: int) -> list[Step]:
        # After a short chunk, more of the state is left to see.
        feeds = self._loaded.request_inputs.in_order(
            number * (length // 3 + 1), length, "min" if number % 4 == 1 else "opt"
        )
        sequence_id = new_sequence_id()
        cut = length * (number + 1) // (_STREAMS + 2) if number % 4 > 1 else 0
        if not 0 < cut < length:
            return one_sequence(feeds, sequence_id)
        return one_sequence(feeds[:cut], sequence_id, ends=number % 4 == 2) + one_sequence(feeds[cut:], sequence_id)

    def _together(self, streams: Sequence[list[Step]], *, stagger: bool = True) -> Check:
        """Check the streams interleaved. No more are open at once than the model has slots, since others would wait."""
        steps: list[Step] = []
        expected: list[Feed] = []
        found: list[Feed] = []
        slots = self._loaded.open_sequences
        for first in range(0, len(streams), slots):
            group = streams[first : first + slots]
            mixed = interleave(group, delay=1 if stagger else 0)
            try:
                answers = {stream[0].mark.id: iter([self._oracle.answer(*step) for step in stream]) for stream in group}
                expected += [next(answers[step.mark.id]) for step in mixed]
                found += self._replies(mixed, expected[len(steps) :])
            except RequestFailed as error:
                return self._comparer.refused(INTERLEAVED, error, _failure(mixed, len(mixed) - 1, {}, {}))
            steps += mixed
        judge = self._comparer.new_judge()
        for step, reply, answer, simulate in zip(steps, found, expected, self._simulations(steps), strict=True):
            judge.add(step.feed, reply, answer, simulate)
        return self._comparer.result(INTERLEAVED, judge, lambda n: _failure(steps, n, found[n], expected[n]))

    def _reset_would_show(self, stream: Sequence[Step]) -> bool:
        """Would the judge fail a server that forgot the state after each request?"""
        subject = self._loaded.subject
        if not (subject.reference and subject.sequencing and subject.sequencing.states):
            return True
        judge = self._comparer.new_judge()
        for (feed, mark), simulate in zip(stream, self._simulations(stream), strict=True):
            judge.add(feed, self._oracle.answer(feed), self._oracle.answer(feed, mark), simulate)
        return not worst_score(judge.scores()).passed


def _steps(samples: Sequence[Sample]) -> list[Step]:
    return one_sequence([sample.feed for sample, _ in samples], new_sequence_id())


def _doubted(check: Check, detail: str) -> Check:
    return check.updated(status="inconclusive", detail=detail)


def _failure(steps: Sequence[Step], index: int, found: Feed, expected: Feed) -> Failure:
    """Return the failure of one step, with the requests that came before it or were in flight beside it."""
    end = next(indexes.stop for indexes in rounds(steps) if index in indexes)
    others = [*steps[:index], *steps[index + 1 : end]]
    marks = [*(step.mark for step in others), steps[index].mark]
    return Failure(steps[index].feed, found, expected, [step.feed for step in others], marks=marks)
