"""Assigns the requests of a load to sequences. Each sequence has one request in flight, and an id of its own."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

_FIRST_ID, _IDS = 10**9, 10**9
"""All these ids have ten digits and five bytes as a varint, so one can replace another in a serialized request."""
STAND_IN_ID = 1_987_654_321


@dataclass(frozen=True)
class SequenceForm:
    """How a load's requests form sequences: one whole sequence after another, all with `STAND_IN_ID`."""

    length: int
    is_varint: bool

    def encoded(self, sequence_id: int) -> bytes:
        if not self.is_varint:
            return str(sequence_id).encode()
        # A varint has seven bits in each byte. The eighth bit says that another byte follows.
        *leading, last = (sequence_id >> shift & 0x7F for shift in range(0, 35, 7))
        return bytes([*(bits | 0x80 for bits in leading), last])


class OpenSequences:
    def __init__(self, form: SequenceForm, requests: Sequence[bytes]) -> None:
        self._form, self._requests, self._stand_in = form, requests, form.encoded(STAND_IN_ID)
        self._started = random.SystemRandom().randrange(_IDS)
        self._idle: deque[tuple[int, bytes]] = deque()
        """For each sequence that waits to go on, the index of its next request, and its id."""

    def next_request(self) -> tuple[bytes, int, bytes]:
        """Return the next request of an idle sequence or of a new one, with its index and the sequence's id."""
        if not self._idle:
            self._started += 1
            first = self._started * self._form.length % len(self._requests)
            self._idle.append((first, self._form.encoded(_FIRST_ID + self._started % _IDS)))
        index, sequence_id = self._idle.popleft()
        return self._request(index, sequence_id), index, sequence_id

    def answered(self, index: int, sequence_id: bytes) -> None:
        if (index + 1) % self._form.length:
            self._idle.append((index + 1, sequence_id))

    def endings(self) -> list[bytes]:
        """Return a last request for each idle sequence, which frees its slot on the server."""
        idle, self._idle = self._idle, deque()
        return [self._request(self._form.length - 1, sequence_id) for _, sequence_id in idle]

    def _request(self, index: int, sequence_id: bytes) -> bytes:
        return self._requests[index].replace(self._stand_in, sequence_id, 1)  # The id comes before the tensors.
