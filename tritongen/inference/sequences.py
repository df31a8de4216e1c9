"""Sends the requests of sequences, several sequences at once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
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


def interleave(streams: Sequence[Sequence[Step]], delay: int) -> list[Step]:
    """Return the streams' steps in turn. Each stream starts `delay` turns after the one before it."""
    delayed = [[*[None] * (index * delay), *stream] for index, stream in enumerate(streams)]
    return [step for turn in zip_longest(*delayed) for step in turn if step]


def rounds(steps: Sequence[Step]) -> Iterator[range]:
    """Yield the ranges of steps that can be in flight together. A round lasts until a sequence comes up again."""
    first, ids = 0, set[int]()
    for index, step in enumerate(steps):
        if step.mark.id in ids:
            yield range(first, index)
            first, ids = index, set()
        ids.add(step.mark.id)
    yield range(first, len(steps))


def play(loaded: LoadedModel, steps: Sequence[Step], protocol: str | None = None) -> list[Feed]:
    requests = [Step(loaded.wire.request(step.feed), step.mark) for step in steps]
    return list(map(loaded.wire.joined, send_in_rounds(loaded, requests, protocol)))


def send_in_rounds(loaded: LoadedModel, steps: Sequence[Step], protocol: str | None = None) -> list[list[Feed]]:
    """Send requests that have the form in which they travel, and return the responses to each.

    Nothing slow happens between the requests, since Triton drops a sequence that is idle for long.
    """
    answers: list[list[Feed]] = []
    latest: dict[int, Step] = {}
    try:
        for indexes in rounds(steps):
            turn = [steps[index] for index in indexes]
            latest |= {step.mark.id: step for step in turn}
            answers += loaded.send([step.feed for step in turn], protocol, [step.mark for step in turn])
    finally:
        for request, mark in latest.values():
            if not mark.end:
                with suppress(RequestFailed):  # An open sequence would keep its slot.
                    loaded.send([request], protocol, [Mark(mark.id, start=False, end=True)])
    return answers
