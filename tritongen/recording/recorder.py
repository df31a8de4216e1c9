"""Sends a model its samples, and requests of every size that validation tries, and records the answers."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from tritongen import progress
from tritongen.data.arrays import Feed
from tritongen.data.generate import with_image_files
from tritongen.data.sequences import marked
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach
from tritongen.inference.request_inputs import GENERATED_SAMPLES
from tritongen.inference.sequences import one_sequence, send_in_rounds
from tritongen.recording.exchanges import Conversation, Exchange, Responses
from tritongen.recording.folder import UNKNOWN_DIGEST, RecordingWriter
from tritongen.records.recording import RecordedModel
from tritongen.server.client import RequestFailed, new_sequence_id
from tritongen.validation.checks import CONCURRENT_REQUESTS
from tritongen.validation.sizes import candidates, dynamic_axes

REPEATED_REQUESTS = 8
"""A model gets its first requests twice. Once it has differed from itself, it gets all of them twice."""
_LONGEST_SEQUENCE = 1000
_ENOUGH_BYTES = 1 << 20
_SAMPLES_FOR_STEPS = 1024
"""An ensemble's steps are recorded on its first samples. Their tensors can be far larger than the ensemble's own."""


class _Requests(NamedTuple):
    """The steps of one sequence, or one request, in the form in which they travel."""

    feeds: Sequence[Feed]
    is_sample: bool


def answers_to(loaded: LoadedModel, requests: Sequence[Feed]) -> list[Responses]:
    """Send the requests of one conversation."""
    return list(send_in_rounds(loaded, one_sequence(requests, new_sequence_id())))


class Recorder:
    def __init__(self, writer: RecordingWriter) -> None:
        self._writer = writer
        self._steps: dict[tuple[str, int], LoadedModel] = {}

    @property
    def recorded(self) -> list[RecordedModel]:
        return list(self._writer.models.values())

    def record(self, loaded: LoadedModel) -> None:
        """Record one version. An ensemble's steps are recorded too, on the tensors that it passes them."""
        self._writer.server = loaded.endpoint.info
        self._steps = {}
        origin = "real" if loaded.request_inputs.dataset else "generated"
        samples = 0
        total = loaded.request_inputs.count(GENERATED_SAMPLES)
        with progress.step(f"Recording {loaded.subject.title}", "samples") as update:
            for requests in _requests_of(loaded):
                is_answered = self._add(loaded, requests, origin)
                if is_answered and (samples < _SAMPLES_FOR_STEPS or not requests.is_sample):
                    self._add_steps(loaded, requests, origin)
                if requests.is_sample:
                    samples += sum(rows_of(loaded, feed) for feed in requests.feeds)
                    update(samples, total)
        self._writer.amend(loaded.subject.name, loaded.version, sample_origin=origin)
        if loaded.subject.stored.makes_calls:  # By now it is known which models it calls, and in which precision.
            self._writer.amend(loaded.subject.name, loaded.version, arithmetic=loaded.arithmetic_so_far())
        for step in list(self._steps.values()):
            if step.subject.stored.traits.serves == "code" and step.subject.data:
                self.record(step)

    def record_generated(self, loaded: LoadedModel) -> None:
        """Record a few single rows, which are generated even if the model has samples. Its steps are not recorded."""
        self._writer.server = loaded.endpoint.info
        feeds = [
            loaded.wire.request(feed)
            for feed in loaded.request_inputs.generated().in_order(0, REPEATED_REQUESTS, "opt")
        ]
        self._add_few(loaded, feeds)
        if not self._writer.models and any(array.dtype == object for array in feeds[0].values()):
            # A config does not say whether its strings are texts or image files, and this model refuses texts.
            self._add_few(loaded, [with_image_files(feed, seed) for seed, feed in enumerate(feeds)])
        if loaded.subject.stored.makes_calls:
            self._writer.amend(loaded.subject.name, loaded.version, arithmetic=loaded.arithmetic_so_far())

    def _add_few(self, loaded: LoadedModel, feeds: Sequence[Feed]) -> None:
        size = 0
        for count, part in enumerate(_as_conversations(loaded, feeds), 1):
            for exchange in self._add(loaded, _Requests(part, is_sample=True), "generated") or ():
                size += sum(array.nbytes for feed in (exchange.request, *exchange.responses) for array in feed.values())
            if count > 1 and size > _ENOUGH_BYTES:  # It takes two answers to show that they depend on the request.
                break

    def note_failure(self, loaded: LoadedModel) -> None:
        self._writer.amend(loaded.subject.name, loaded.version, has_failed=True)

    def _add(self, loaded: LoadedModel, requests: _Requests, origin: str) -> Conversation | None:
        """Send and record one conversation. Return None if the server refuses a request, which validation judges."""
        known = self._writer.models.get((loaded.subject.name, loaded.version))
        is_repeated = known is None or known.requests < REPEATED_REQUESTS or known.differs_from_itself
        try:
            first = answers_to(loaded, requests.feeds)
            second = answers_to(loaded, requests.feeds) if is_repeated else [None] * len(first)
        except RequestFailed:
            return None
        parts = zip(requests.feeds, first, second, strict=True)
        conversation = [Exchange(feed, responses, repeated, requests.is_sample) for feed, responses, repeated in parts]
        self._writer.add(known or _described(loaded, origin), conversation)
        return conversation

    def _add_steps(self, ensemble: LoadedModel, requests: _Requests, origin: str) -> None:
        """Run an ensemble's steps one by one, and record each on the tensors that the ensemble passes it."""
        tensors = [dict(feed) for feed in requests.feeds]
        waiting = list(ensemble.wire.config.ensemble_scheduling.step)
        while ready := [
            step for step in waiting if all(available.keys() >= set(step.input_map.values()) for available in tensors)
        ]:
            step = waiting.pop(waiting.index(ready[0]))
            loaded = self._step(ensemble, step.model_name, step.model_version)
            if loaded is None:
                continue
            feeds = [
                {name: available[ensemble_name] for name, ensemble_name in step.input_map.items()}
                for available in tensors
            ]
            # Any other step has samples of its own, by which its loss is estimated.
            is_sample = requests.is_sample and loaded.subject.stored.traits.serves == "code" and not loaded.subject.data
            exchanges: list[Exchange] = []
            for part in _as_conversations(loaded, feeds):
                exchanges += self._add(loaded, _Requests(part, is_sample), origin) or ()
                self._add_steps(loaded, _Requests(part, requests.is_sample), origin)
            if len(exchanges) != len(tensors):
                continue
            for available, exchange in zip(tensors, exchanges, strict=True):
                outputs = exchange.responses[0] if exchange.responses else {}
                available |= {
                    ensemble_name: outputs[name] for name, ensemble_name in step.output_map.items() if name in outputs
                }

    def _step(self, ensemble: LoadedModel, name: str, version: int) -> LoadedModel | None:
        if (name, version) not in self._steps and (subject := ensemble.subject.step(name, version)):
            self._steps[name, version] = attach(ensemble.endpoint, subject, ensemble.connections, None)
        return self._steps.get((name, version))


def _as_conversations(loaded: LoadedModel, feeds: Sequence[Feed]) -> list[Sequence[Feed]]:
    """Return the feeds as one sequence, or each by itself if the model takes no sequences."""
    return [feeds] if loaded.open_sequences else [[feed] for feed in feeds]


def rows_of(loaded: LoadedModel, request: Feed) -> int:
    return len(next(iter(request.values()))) if loaded.wire.max_batch_size and request else 1


def _described(loaded: LoadedModel, origin: str) -> RecordedModel:
    return RecordedModel.model_validate(
        {
            "name": loaded.subject.name,
            "version": loaded.version,
            "file": "unwritten",
            "digest": UNKNOWN_DIGEST,
            "interface": loaded.wire.interface,
            "arithmetic": loaded.arithmetic,
            "requests": 0,
            "sample_origin": origin,
            "takes_sequences": bool(loaded.open_sequences),
        }
    )


def _requests_of(loaded: LoadedModel) -> Iterator[_Requests]:
    request_inputs = loaded.request_inputs
    if loaded.open_sequences:
        steps = marked(request_inputs.batches(1, GENERATED_SAMPLES), request_inputs.dataset)
        for _, sequence in groupby(steps, lambda step: step[1].id):
            while feeds := [loaded.wire.request(sample.feed) for sample, _ in islice(sequence, _LONGEST_SEQUENCE)]:
                yield _Requests(feeds, is_sample=True)
        return
    for feed, _ in request_inputs.batches(request_inputs.usual_rows, GENERATED_SAMPLES):
        yield _Requests([loaded.wire.request(feed)], is_sample=True)
    for feed in _other_sizes(loaded):
        yield _Requests([loaded.wire.request(feed)], is_sample=False)


def _other_sizes(loaded: LoadedModel) -> Iterator[Feed]:
    request_inputs = loaded.request_inputs
    yield from (request_inputs.single(30 + seed) for seed in range(CONCURRENT_REQUESTS))
    for profile in range(len(request_inputs.profiles)):
        axes, most_rows = dynamic_axes(request_inputs, profile), request_inputs.most_rows(profile)
        for rows in {1, most_rows}:
            yield from (request_inputs.at_end(rows, end, profile, 17) for end in ("min", "max"))
        usual = request_inputs.shapes(min(2, most_rows), "opt", profile)
        for axis in axes:
            for size in axis.sizes:
                # The last candidate is the one that a model with sizes that depend on each other is likeliest to take.
                *_, (near, shapes) = candidates(axis, size, axes, usual)
                yield request_inputs.at(shapes, 40 + near)
