"""One thread that keeps a load on a server. `serve_parent` runs it in a child process."""

import math
import pickle
import random
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritongen.benchmarking.load.connection import Address, Done, readable
from tritongen.benchmarking.load.grpc_calls import GrpcCalls
from tritongen.benchmarking.load.grpc_pool import GrpcPool
from tritongen.benchmarking.load.http_calls import HttpCalls
from tritongen.benchmarking.load.sequences import OpenSequences, SequenceForm

_MOST_IN_FLIGHT = 4096
_KEPT_REPLIES, _KEPT_BYTES = 16, 8 << 20


@dataclass(frozen=True)
class Load:
    address: Address
    requests: Sequence[bytes]
    concurrency: int = 0
    """Requests kept in flight: a closed loop."""
    rate: float = 0
    """Requests a second, sent whether or not the server keeps up: an open loop."""
    poisson: bool = False
    phase: float = 0
    """Where in each interval this process sends, so that several do not send together."""
    patience: float = 120
    """The seconds without any reply after which the server counts as hung."""
    sequences: SequenceForm | None = None
    grpc_connections: int = 1
    """The most connections that each process opens."""


@dataclass
class Window:
    """What happened during one stretch of a load."""

    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    """The seconds of each request that succeeded, counted from when it was due to be sent."""
    errors: int = 0
    busy: float = 0
    """The share of the time that the generator was not waiting for the server."""
    replies: list[tuple[int, bytes, Mapping[bytes, bytes]]] = field(default_factory=list)
    """A sample of the replies, each with its request's index."""


def _connect(load: Load, done: Done) -> GrpcCalls | GrpcPool | HttpCalls:
    if load.address.protocol != "grpc":
        return HttpCalls(load.address, done)
    count = min(load.grpc_connections, load.concurrency or load.grpc_connections)
    return GrpcPool(load.address, done, count) if count > 1 else GrpcCalls(load.address, done)


class Driver:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._random = random.Random(load.phase)
        self._calls = _connect(load, self._done)
        self._window = Window()
        self._sent = self._in_flight = self._kept_bytes = 0
        self._stride = 1
        """One reply in this many is kept, to be checked."""
        self._next_send_at = math.inf
        self._last_reply_at = self._window_start = 0.0
        self._is_sending = False
        self._sequences = OpenSequences(load.sequences, load.requests) if load.sequences else None

    def advance(self, seconds: float) -> Window:
        """Run the load for `seconds`. Requests stay in flight from one call to the next, so the load has no gaps."""
        now = time.perf_counter()
        if not self._is_sending:
            self._is_sending = True
            self._last_reply_at = self._window_start = now
            self._next_send_at = now + self._load.phase / self._load.rate if self._load.rate else math.inf
            for _ in range(self._load.concurrency):
                self._send(now)
        return self._run(now + seconds)

    def drain(self) -> Window:
        """Stop sending, and wait for the outstanding replies: the slowest are among them."""
        self._is_sending = False
        self._next_send_at = math.inf
        self._end_sequences()
        return self._run(math.inf)

    def close(self) -> None:
        for connection in self._calls.connections:
            connection.socket.close()

    def _run(self, end: float) -> Window:
        window, calls, load = self._window, self._calls, self._load
        waited = 0.0
        while (now := time.perf_counter()) < end and (self._is_sending or self._in_flight):
            while self._next_send_at <= now and self._in_flight < _MOST_IN_FLIGHT:
                self._send(self._next_send_at)
                self._next_send_at += self._random.expovariate(load.rate) if load.poisson else 1 / load.rate
            blocked = []
            for connection in calls.connections:
                if connection.outgoing:
                    connection.flush()
                    if connection.outgoing:
                        blocked.append(connection)
            wake = min(end, now + 1, self._next_send_at if self._in_flight < _MOST_IN_FLIGHT else end)
            idle_since = time.perf_counter()
            ready = readable(calls.connections, blocked, max(0, wake - idle_since))
            waited += time.perf_counter() - idle_since
            for connection in ready:
                calls.receive(connection)
            if not self._in_flight:
                self._last_reply_at = now
            elif now - self._last_reply_at > load.patience:
                raise TimeoutError(f"no reply for {load.patience:g} s")
        for connection in calls.connections:
            connection.flush()
        window.seconds = now - self._window_start
        self._window_start = now
        window.busy = 1 - waited / window.seconds if window.seconds else 0
        # The stride is odd, so that the replies that are kept answer different requests.
        self._stride = len(window.latencies) // _KEPT_REPLIES | 1
        self._window = Window()
        self._kept_bytes = 0
        return window

    def _send(self, due: float) -> None:
        if self._sequences:
            request, index, sequence_id = self._sequences.next_request()
        else:
            index = self._sent % len(self._load.requests)
            request, sequence_id = self._load.requests[index], b""
        self._sent += 1
        self._in_flight += 1
        self._calls.send(request, (index, due, sequence_id))

    def _end_sequences(self) -> None:
        """End the idle sequences. These requests cut their sequences short, so they are neither timed nor checked."""
        if self._sequences:
            for request in self._sequences.endings():
                self._in_flight += 1
                self._calls.send(request, None)

    def _done(self, token: Any, succeeded: bool, body: bytes, headers: Mapping[bytes, bytes]) -> None:
        window, now = self._window, time.perf_counter()
        self._last_reply_at = now
        self._in_flight -= 1
        if token is None:
            return
        index, due, sequence_id = token
        if self._sequences:
            self._sequences.answered(index, sequence_id)
        if succeeded:
            window.latencies.append(now - due)
            if (
                not len(window.latencies) % self._stride
                and self._kept_bytes < _KEPT_BYTES
                and len(window.replies) < 2 * _KEPT_REPLIES
            ):
                window.replies.append((index, body, headers))
                self._kept_bytes += len(body)
        else:
            window.errors += 1
        if self._is_sending and self._load.concurrency:
            self._send(now)
        elif not self._is_sending:
            self._end_sequences()


def serve_parent() -> None:
    """Read a `Load` from stdin, then seconds to run or None to drain. Answer each with a `Window` or an error."""
    driver = Driver(pickle.load(sys.stdin.buffer))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        seconds = pickle.load(sys.stdin.buffer)
        try:
            answer: object = driver.drain() if seconds is None else driver.advance(seconds)
        except OSError as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
