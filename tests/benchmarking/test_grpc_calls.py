"""The load generator's HTTP/2 client against the h2 library, which raises on any breach of the protocol.

Both ends run in the test's thread, over a loopback socket, so a test decides exactly what the server does and when.
"""

import random
import select
import socket
from collections import defaultdict
from contextlib import ExitStack

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings

from tritongen.benchmarking.load import grpc_calls
from tritongen.benchmarking.load.connection import Address
from tritongen.benchmarking.load.grpc_calls import GrpcCalls, framed

PATH = "/inference.GRPCInferenceService/ModelInfer"
REPLY_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]
DEFAULT_WINDOW = 65535


class Peers:
    """A client, and an h2 server that it is connected to."""

    def __init__(self, stack, headers, settings):
        self.replies, self.events, self.bodies, self.unsent = {}, [], defaultdict(bytes), b""
        self.opens_windows = True
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            self.client = GrpcCalls(Address("grpc", "127.0.0.1", self.port, PATH, headers), self._done)
            self.socket = stack.enter_context(listener.accept()[0])
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (self.link,) = self.client.connections
        stack.callback(self.link.socket.close)
        self.server = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self.server.local_settings = Settings(client=False, initial_values=settings)
        self.server.max_inbound_frame_size = self.server.local_settings.max_frame_size
        self.server.initiate_connection()

    def _done(self, token, succeeded, body, headers):
        assert token not in self.replies
        self.replies[token] = succeeded, body

    def exchange(self):
        """Moves bytes both ways, until neither side has more to say."""
        while True:
            self.link.flush()
            self.unsent += self.server.data_to_send()
            waiting = [self.socket] if self.unsent else []
            readable, writable, _ = select.select([self.socket, self.link], waiting, [], 0.02)
            if writable:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
            if self.socket in readable:
                self._serve(self.socket.recv(1 << 20))
            if self.link in readable:
                self.client.receive(self.link)
            if not (readable or writable or self.unsent or self.link.outgoing):
                return

    def _serve(self, data):
        assert data, "the client closed the connection"
        for event in self.server.receive_data(data):
            self.events.append(event)
            if isinstance(event, events.DataReceived):
                self.bodies[event.stream_id] += event.data
                if self.opens_windows:
                    self.server.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def call(self, token, message=b"request"):
        """Sends a request, and returns its stream."""
        self.client.send(framed(message), token)
        self.exchange()
        return self.seen(events.RequestReceived)[-1].stream_id

    def reply(self, stream, body, frame_size=16384, padding=None):
        self.server.send_headers(stream, REPLY_HEADERS)
        for start in range(0, len(body), frame_size):
            self.server.send_data(stream, body[start : start + frame_size], pad_length=padding)
        self.server.send_headers(stream, [("grpc-status", "0")], end_stream=True)


@pytest.fixture
def connect():
    def connected(headers=None, **settings):
        peers = Peers(stack, headers or {}, {SettingCodes[name.upper()]: value for name, value in settings.items()})
        peers.exchange()
        return peers

    with ExitStack() as stack:
        yield connected


def noise(size):
    return random.Random(size).randbytes(size)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {f"x-{size}": "v" * size for size in (126, 127, 128, 254, 255, 256, 2000)},
        {"authorization": "t" * 5000},
        {f"x-{index}": "v" for index in range(70)},
    ],
    ids=["none", "lengths-at-the-edges", "too-large-for-the-table", "too-many-for-the-table"],
)
def test_every_request_carries_the_headers(connect, extra):
    peers = connect(extra)
    assert [peers.call(token) for token in "abc"] == [1, 3, 5]
    expected = {":method": "POST", ":scheme": "http", ":path": PATH, ":authority": f"127.0.0.1:{peers.port}"}
    expected |= {"content-type": "application/grpc", "te": "trailers", **extra}
    assert [dict(event.headers) for event in peers.seen(events.RequestReceived)] == [expected] * 3
    assert list(peers.bodies.values()) == [b"\0\0\0\0\7request"] * 3


def test_replies_find_their_requests_in_any_order(connect):
    peers = connect()
    streams = {token: peers.call(token) for token in (b"a", b"b", b"")}
    for token, stream in reversed(streams.items()):
        peers.reply(stream, framed(token))
    peers.exchange()
    assert peers.replies == {token: (True, framed(token)) for token in streams}


@pytest.mark.parametrize("frame_size", [16384, 1 << 20])
def test_large_messages_travel_whole_both_ways(connect, frame_size):
    peers, messages = connect(max_frame_size=frame_size), [noise(2_000_000), noise(300_001), b"small"]
    for token, message in enumerate(messages):
        peers.client.send(framed(message), token)
    peers.exchange()
    assert [peers.bodies[stream] for stream in (1, 3, 5)] == [framed(message) for message in messages]
    assert len(peers.seen(events.StreamEnded)) == 3
    assert max(len(event.data) for event in peers.seen(events.DataReceived)) == min(frame_size, DEFAULT_WINDOW)
    for stream, body in peers.bodies.items():
        peers.reply(stream, body, frame_size)
    peers.exchange()
    assert peers.replies == {token: (True, framed(message)) for token, message in enumerate(messages)}


def test_a_request_waits_for_its_streams_window(connect):
    peers = connect(initial_window_size=100)
    peers.opens_windows = False
    stream = peers.call("a", noise(995))
    assert len(peers.bodies[stream]) == 100
    peers.server.increment_flow_control_window(50, stream)
    peers.exchange()
    assert len(peers.bodies[stream]) == 150
    # A smaller initial window leaves the stream in debt, which the next increment has to pay first.
    peers.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 60})
    peers.server.increment_flow_control_window(50, stream)
    peers.exchange()
    assert len(peers.bodies[stream]) == 160
    peers.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 900})
    peers.exchange()
    assert peers.bodies[stream] == framed(noise(995))


def test_requests_share_the_connections_window(connect):
    peers = connect()
    peers.opens_windows = False
    for token in range(8):
        peers.client.send(framed(noise(9995)), token)
    peers.exchange()
    assert sum(map(len, peers.bodies.values())) == DEFAULT_WINDOW
    peers.server.increment_flow_control_window(80_000 - DEFAULT_WINDOW)
    peers.exchange()
    assert list(peers.bodies.values()) == [framed(noise(9995))] * 8


def test_the_client_gives_back_the_window_that_replies_use(connect, monkeypatch):
    monkeypatch.setattr(grpc_calls, "_REPLENISH_AFTER", 1000)
    peers = connect()
    assert peers.server.outbound_flow_control_window == 2**31 - 1
    peers.reply(peers.call("a"), framed(noise(2000)), padding=10)
    peers.exchange()
    assert peers.server.outbound_flow_control_window == 2**31 - 1


@pytest.mark.parametrize("limit", [2, 100])
def test_calls_past_the_stream_limit_wait_even_after_other_settings(connect, limit):
    peers = connect(max_concurrent_streams=limit)
    peers.server.update_settings({SettingCodes.MAX_FRAME_SIZE: 20_000})
    peers.exchange()
    for token in range(limit + 2):
        peers.client.send(framed(b"request"), token)
    peers.exchange()
    assert len(peers.bodies) == limit
    peers.reply(1, framed(b"reply"))
    peers.exchange()
    assert len(peers.bodies) == limit + 1


def test_a_server_that_sets_no_stream_limit_gets_every_call(connect):
    peers = connect()
    for token in range(300):
        peers.client.send(framed(b"request"), token)
    peers.exchange()
    assert len(peers.bodies) == 300


def test_a_padded_reply_that_arrives_byte_by_byte(connect):
    peers = connect()
    peers.reply(peers.call("a"), framed(b"a whole reply"), frame_size=4, padding=3)
    for byte in peers.server.data_to_send():
        assert peers.replies == {}
        peers.socket.send(bytes([byte]))
        assert select.select([peers.link], [], [], 10)[0]
        peers.client.receive(peers.link)
    assert peers.replies == {"a": (True, framed(b"a whole reply"))}


def trailers_only(peers, stream):
    peers.server.send_headers(stream, [*REPLY_HEADERS, ("grpc-status", "5")], end_stream=True)


def error_in_trailers(peers, stream):
    peers.server.send_headers(stream, REPLY_HEADERS)
    peers.server.send_headers(stream, [("grpc-status", "13"), ("grpc-message", "x" * 40_000)], end_stream=True)


def no_trailers(peers, stream):
    peers.server.send_headers(stream, REPLY_HEADERS)
    peers.server.send_data(stream, framed(b"reply"), end_stream=True)


def cut_short(peers, stream):
    peers.reply(stream, framed(b"reply")[:-1])


def reset(peers, stream):
    peers.server.send_headers(stream, REPLY_HEADERS)
    peers.server.send_data(stream, framed(b"reply"))
    peers.server.reset_stream(stream)


@pytest.mark.parametrize("fail", [trailers_only, error_in_trailers, no_trailers, cut_short, reset])
def test_a_failed_call_costs_no_other(connect, fail):
    peers = connect()
    bad, good = peers.call("bad"), peers.call("good")
    fail(peers, bad)
    peers.reply(good, framed(b"reply"))
    peers.exchange()
    assert {token: succeeded for token, (succeeded, _) in peers.replies.items()} == {"bad": False, "good": True}


def test_a_reset_ends_the_upload_too(connect):
    peers = connect(initial_window_size=100)
    peers.opens_windows = False
    peers.server.reset_stream(peers.call("a", noise(1000)))
    peers.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 5000})
    peers.exchange()
    assert peers.replies == {"a": (False, b"")}
    assert peers.server.inbound_flow_control_window == DEFAULT_WINDOW - 100


def test_settings_and_pings_are_acknowledged(connect):
    peers = connect()
    peers.server.ping(b"12345678")
    peers.exchange()
    assert [event.ping_data for event in peers.seen(events.PingAckReceived)] == [b"12345678"]
    assert len(peers.seen(events.SettingsAcknowledged)) == 1


def test_goaway_is_an_error_with_the_servers_reason(connect):
    peers = connect()
    peers.call("a")
    peers.server.close_connection(additional_data=b"too_many_pings")
    with pytest.raises(ConnectionResetError, match=r"ended the connection: too_many_pings$"):
        peers.exchange()


def test_a_closed_socket_is_an_error(connect):
    peers = connect()
    peers.call("a")
    peers.socket.close()
    assert select.select([peers.link], [], [], 10)[0]
    with pytest.raises(ConnectionResetError, match="closed the connection"):
        peers.client.receive(peers.link)
