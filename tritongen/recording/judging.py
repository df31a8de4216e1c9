"""Judges a model's new answers against its recorded ones, with the judge that validation uses."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from tritongen.accuracy.answers import shifted
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.reference_stats import Outputs, outputs_for
from tritongen.data.arrays import Array, Feed, is_identical, shapes_of
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.recording.exchanges import Conversation, Exchange, Responses
from tritongen.recording.limits import ReplayLimits
from tritongen.recording.randomness import EnergyDistance
from tritongen.records.recording import RecordedModel
from tritongen.records.results import MetricResult, OutputScore


class ReplayJudge:
    def __init__(self, loaded: LoadedModel, recorded: RecordedModel, replay_limits: ReplayLimits) -> None:
        self._loaded = loaded
        self._replay_limits = replay_limits
        self._outputs = _outputs(loaded, recorded)
        self._new = Judge(self._outputs, replay_limits.limits)
        self._noise = Judge(self._outputs, replace(replay_limits.limits, is_simulation=True))
        """Judges the model's second answers against its first, by the budget alone."""
        self._distances = {name: EnergyDistance() for name in self._outputs.names}
        self._other_responses: str | None = None
        self.is_identical = True

    @property
    def samples(self) -> int:
        return self._new.samples

    def add(self, conversation: Conversation, found: Sequence[Responses], again: Sequence[Responses] = ()) -> None:
        """Judge the new responses to one conversation.

        `again` holds a second set of responses, for a model that differs from itself.
        """
        old = [self._reply(exchange.responses) for exchange in conversation]
        simulations = self._replay_limits.simulations([exchange.request for exchange in conversation], old)
        for index, exchange in enumerate(conversation):
            expected, simulate = old[index], simulations[index]
            new = self._loaded.wire.reply(self._reply(found[index]), expected)
            self.is_identical &= is_identical(new, expected)
            self._note_responses(exchange, found[index])
            if again:
                first, second = self._add_noise(exchange, expected, new, self._reply(again[index]))
                simulate = partial(shifted, expected, first, second) if shapes_of(first) == shapes_of(second) else None
            self._new.add(exchange.request, new, expected, simulate)

    def random_outputs(self) -> set[str]:
        """Return the outputs that differ from themselves by more than the budget."""
        if not self._noise.samples:
            return set()
        unsteady = {score.output for score in self._noise.scores() if score.fault}
        return unsteady | {
            estimate.output or "" for estimate in self._noise.estimates() if estimate.drop > (estimate.max_drop or 0)
        }

    def scores(self) -> Iterator[OutputScore]:
        random = self.random_outputs()
        for score in self._new.scores():
            if score.output in random:
                differs = self._distances[score.output].is_surely_positive
                detail = "its answers are random, and their distribution has changed" if differs else "random"
                score = OutputScore(output=score.output, passed=not differs, detail=detail)
            elif score.passed and self._other_responses and not random:
                score = score.updated(passed=False, detail=self._other_responses)
            yield score

    def estimates(self) -> tuple[MetricResult, ...]:
        random = self.random_outputs()
        return tuple(estimate for estimate in self._new.estimates() if estimate.output not in random)

    def _add_noise(self, exchange: Exchange, old: Feed, new: Feed, new_again: Feed) -> tuple[Feed, Feed]:
        """Measure the model's own noise, and return two answers of one side to the same request.

        A trace has only one answer, so there the new side gives both.
        """
        if exchange.repeated is None:
            self._noise.add(exchange.request, new_again, new)
            return new, new_again
        old_again = self._reply(exchange.repeated)
        self._noise.add(exchange.request, old_again, old)
        for name in old.keys() & old_again.keys() & new.keys() & new_again.keys():
            self._distances[name].add((old[name], old_again[name]), (new[name], new_again[name]))
        return old, old_again

    def _note_responses(self, exchange: Exchange, found: Responses) -> None:
        """Note if a decoupled model divides its values between responses in a new way.

        The values themselves are judged end to end, which would not show that.
        """
        if self._loaded.wire.is_decoupled and not self._other_responses:
            if len(found) != len(exchange.responses):
                self._other_responses = f"it comes in {len(found)} responses, and came in {len(exchange.responses)}"
            elif list(map(_sizes, found)) != list(map(_sizes, exchange.responses)):
                self._other_responses = "it is divided between the responses in another way"

    def _reply(self, responses: Responses) -> Feed:
        reply = self._loaded.wire.joined(responses) if responses or self._loaded.wire.is_decoupled else {}
        return {name: _widened(reply[name]) for name in self._outputs.names if name in reply}


def _widened(array: Array) -> Array:
    """Convert INT32 to INT64, since TensorRT 8 gives INT32 where TensorRT 10 gives INT64."""
    return array.astype(np.int64) if array.dtype == np.int32 else array


def _sizes(response: Feed) -> dict[str, int]:
    return {name: array.size for name, array in response.items()}


def _outputs(loaded: LoadedModel, recorded: RecordedModel) -> Outputs:
    subject = loaded.subject
    carried: tuple[str, ...] = ()
    with suppress(BadInput):
        carried = tuple(subject.interface.carried_outputs) if subject.interface else ()
    names = [tensor.name for tensor in loaded.wire.interface.outputs]
    by_row = loaded.wire.max_batch_size > 0
    is_generated = recorded.sample_origin == "generated"
    outputs = outputs_for(
        names, by_row, subject.settings, subject.class_names, is_generated=is_generated, carried=carried
    )
    return replace(outputs, names=[tensor.name for tensor in recorded.interface.outputs])
