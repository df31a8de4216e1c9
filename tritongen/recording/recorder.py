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


def answers_to(live: LoadedModel, requests: Sequence[Feed]) -> list[Responses]:
    """Send the requests of one conversation."""
    return list(send_in_rounds(live, one_sequence(requests, new_sequence_id())))


class Recorder:
    def __init__(self, writer: RecordingWriter) -> None:
        self._writer = writer
        self._steps: dict[tuple[str, int], LoadedModel] = {}

    @property
    def recorded(self) -> list[RecordedModel]:
        return list(self._writer.models.values())

    def record(self, live: LoadedModel) -> None:
        """Record one version. An ensemble's steps are recorded too, on the tensors that it passes them."""
        self._writer.server, self._steps = live.endpoint.info, {}
        origin = "real" if live.traffic.dataset else "generated"
        samples, total = 0, live.traffic.count(GENERATED_SAMPLES)
        with progress.step(f"Recording {live.subject.title}", "samples") as update:
            for requests in _requests_of(live):
                is_answered = self._add(live, requests, origin)
                if is_answered and (samples < _SAMPLES_FOR_STEPS or not requests.is_sample):
                    self._add_steps(live, requests, origin)
                if requests.is_sample:
                    samples += sum(rows_of(live, feed) for feed in requests.feeds)
                    update(samples, total)
        self._writer.amend(live.subject.name, live.version, sample_origin=origin)
        if live.subject.stored.makes_calls:  # By now it is known which models it calls, and in which precision.
            self._writer.amend(live.subject.name, live.version, arithmetic=live.arithmetic_so_far())
        for step in list(self._steps.values()):
            if step.subject.stored.traits.serves == "code" and step.subject.data:
                self.record(step)

    def record_generated(self, live: LoadedModel) -> None:
        """Record a few single rows, which are generated even if the model has samples. Its steps are not recorded."""
        self._writer.server = live.endpoint.info
        feeds = [live.wire.request(feed) for feed in live.traffic.generated().in_order(0, REPEATED_REQUESTS, "opt")]
        self._add_few(live, feeds)
        if not self._writer.models and any(array.dtype == object for array in feeds[0].values()):
            # A config does not say whether its strings are texts or image files, and this model refuses texts.
            self._add_few(live, [with_image_files(feed, seed) for seed, feed in enumerate(feeds)])
        if live.subject.stored.makes_calls:
            self._writer.amend(live.subject.name, live.version, arithmetic=live.arithmetic_so_far())

    def _add_few(self, live: LoadedModel, feeds: Sequence[Feed]) -> None:
        size = 0
        for count, part in enumerate([feeds] if live.open_sequences else [[feed] for feed in feeds], 1):
            for exchange in self._add(live, _Requests(part, is_sample=True), "generated") or ():
                size += sum(array.nbytes for feed in (exchange.request, *exchange.responses) for array in feed.values())
            if count > 1 and size > _ENOUGH_BYTES:  # It takes two answers to show that they depend on the request.
                break

    def note_failure(self, live: LoadedModel) -> None:
        self._writer.amend(live.subject.name, live.version, has_failed=True)

    def _add(self, live: LoadedModel, requests: _Requests, origin: str) -> Conversation | None:
        """Return None if the server refuses a request. Validation judges that; here there is no answer to keep."""
        known = self._writer.models.get((live.subject.name, live.version))
        is_repeated = known is None or known.requests < REPEATED_REQUESTS or known.differs_from_itself
        try:
            first = answers_to(live, requests.feeds)
            second = answers_to(live, requests.feeds) if is_repeated else [None] * len(first)
        except RequestFailed:
            return None
        parts = zip(requests.feeds, first, second, strict=True)
        conversation = [Exchange(feed, one, other, requests.is_sample) for feed, one, other in parts]
        self._writer.add(known or _described(live, origin), conversation)
        return conversation

    def _add_steps(self, ensemble: LoadedModel, requests: _Requests, origin: str) -> None:
        tensors, waiting = [dict(feed) for feed in requests.feeds], list(ensemble.wire.config.ensemble_scheduling.step)
        while ready := [step for step in waiting if all(own.keys() >= set(step.input_map.values()) for own in tensors)]:
            step = waiting.pop(waiting.index(ready[0]))
            live = self._step(ensemble, step.model_name, step.model_version)
            if live is None:
                continue
            feeds = [{name: own[shared] for name, shared in step.input_map.items()} for own in tensors]
            # Any other step has samples of its own, by which its loss is estimated.
            is_sample = requests.is_sample and live.subject.stored.traits.serves == "code" and not live.subject.data
            exchanges: list[Exchange] = []
            for part in [feeds] if live.open_sequences else [[feed] for feed in feeds]:
                exchanges += self._add(live, _Requests(part, is_sample), origin) or ()
                self._add_steps(live, _Requests(part, requests.is_sample), origin)
            for own, exchange in zip(tensors, exchanges, strict=False) if len(exchanges) == len(tensors) else ():
                outputs = exchange.responses[0] if exchange.responses else {}
                own |= {shared: outputs[name] for name, shared in step.output_map.items() if name in outputs}

    def _step(self, ensemble: LoadedModel, name: str, version: int) -> LoadedModel | None:
        if (name, version) not in self._steps and (subject := ensemble.subject.step(name, version)):
            self._steps[name, version] = attach(ensemble.endpoint, subject, ensemble.connections, None)
        return self._steps.get((name, version))


def rows_of(live: LoadedModel, request: Feed) -> int:
    return len(next(iter(request.values()))) if live.wire.max_batch_size and request else 1


def _described(live: LoadedModel, origin: str) -> RecordedModel:
    return RecordedModel.model_validate(
        {
            "name": live.subject.name,
            "version": live.version,
            "file": "unwritten",
            "digest": UNKNOWN_DIGEST,
            "interface": live.wire.interface,
            "arithmetic": live.arithmetic,
            "requests": 0,
            "sample_origin": origin,
            "takes_sequences": bool(live.open_sequences),
        }
    )


def _requests_of(live: LoadedModel) -> Iterator[_Requests]:
    traffic = live.traffic
    if live.open_sequences:
        steps = marked(traffic.batches(1, GENERATED_SAMPLES), traffic.dataset)
        for _, sequence in groupby(steps, lambda step: step[1].id):
            while feeds := [live.wire.request(sample.feed) for sample, _ in islice(sequence, _LONGEST_SEQUENCE)]:
                yield _Requests(feeds, is_sample=True)
        return
    for feed, _ in traffic.batches(traffic.usual_rows, GENERATED_SAMPLES):
        yield _Requests([live.wire.request(feed)], is_sample=True)
    for feed in _other_sizes(live):
        yield _Requests([live.wire.request(feed)], is_sample=False)


def _other_sizes(live: LoadedModel) -> Iterator[Feed]:
    traffic = live.traffic
    yield from (traffic.single(30 + seed) for seed in range(CONCURRENT_REQUESTS))
    for profile in range(len(traffic.profiles)):
        axes, most_rows = dynamic_axes(traffic, profile), traffic.most_rows(profile)
        for rows in {1, most_rows}:
            yield from (traffic.at_end(rows, end, profile, 17) for end in ("min", "max"))
        usual = traffic.shapes(min(2, most_rows), "opt", profile)
        for axis in axes:
            for size in axis.sizes:
                # The last candidate is the one that a model with sizes that depend on each other is likeliest to take.
                *_, (near, shapes) = candidates(axis, size, axes, usual)
                yield traffic.at(shapes, 40 + near)
