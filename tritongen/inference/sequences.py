"""Sends the requests of sequences, several sequences at once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tritongen.data.arrays import Feed
from tritongen.inference.loaded import LoadedModel
from tritongen.records.sequencing import Mark
from tritongen.server.client import RequestFailed


class Step(NamedTuple):
    feed: Feed
    mark: Mark


def one_sequence(feeds: Sequence[Feed], sequence_id: int, *, ends: bool = True) -> list[Step]:
    last = len(feeds) - 1
    return [Step(feed, Mark(sequence_id, index == 0, ends and index == last)) for index, feed in enumerate(feeds)]


def rounds(steps: Sequence[Step]) -> Iterator[range]:
    """The steps that can be in flight together: a round lasts until a sequence comes up again."""
    first, ids = 0, set[int]()
    for index, step in enumerate(steps):
        if step.mark.id in ids:
            yield range(first, index)
            first, ids = index, set()
        ids.add(step.mark.id)
    yield range(first, len(steps))


def play(live: LoadedModel, steps: Sequence[Step], protocol: str | None = None) -> list[Feed]:
    """Nothing slow happens between the requests, since Triton drops a sequence that is idle for long."""
    client, name, version = live.clients[protocol] if protocol else live.client, live.subject.name, live.subject.version
    replies, latest = list[Feed](), dict[int, Step]()
    try:
        for turn in ([steps[index] for index in indexes] for indexes in rounds(steps)):
            latest |= {step.mark.id: step for step in turn}
            requests, marks = [live.wire.request(step.feed) for step in turn], [step.mark for step in turn]
            if len(turn) == 1:
                replies.append(client.infer(name, version, requests[0], marks[0]))
            else:
                replies += client.infer_at_once(name, version, requests, marks)
    finally:
        for feed, mark in (step for step in latest.values() if not step.mark.end):
            with suppress(RequestFailed):  # An open sequence would keep its slot.
                live.infer(feed, protocol, Mark(mark.id, start=False, end=True))
    return replies
