"""gRPC calls of one request each, any number at once, over one HTTP/2 connection (RFC 9113) with HPACK (RFC 7541).

The constants are plain integers, and not enums, because they are read for every frame.
"""

import struct
from collections import deque
from collections.abc import Mapping

from tritongen.benchmarking.load.connection import Address, Connection, Done

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_CONNECTION = 0
"""The stream id of the frames that concern the whole connection."""

# A frame's header is its length and type, which share a word; its flags; and its stream.
_FRAME_HEADER = struct.Struct(">IBI")
_FRAME_HEADER_SIZE = _FRAME_HEADER.size
_TYPE_BITS, _TYPE_MASK = 8, 0xFF

# Frame types.
_DATA = 0x0
_HEADERS = 0x1
_RST_STREAM = 0x3
_SETTINGS = 0x4
_PING = 0x6
_GOAWAY = 0x7
_WINDOW_UPDATE = 0x8

# Flags.
_END_STREAM = 0x1
_ACK = 0x1
_END_HEADERS = 0x4
_PADDED = 0x8

# Settings, and their limits.
_SETTING = struct.Struct(">HI")
_MAX_CONCURRENT_STREAMS = 0x3
_INITIAL_WINDOW_SIZE = 0x4
_MAX_FRAME_SIZE = 0x5
_DEFAULT_WINDOW, _LARGEST_WINDOW = 2**16 - 1, 2**31 - 1
_DEFAULT_FRAME, _LARGEST_FRAME = 2**14, 2**24 - 1
_STREAMS_BEFORE_SETTINGS = 100
"""The least that RFC 9113 advises a server to allow. It holds until the server's settings arrive."""
_UNLIMITED_STREAMS = 2**31 - 1

_INCREMENT = struct.Struct(">I")
_REPLENISH_AFTER = _LARGEST_WINDOW // 4
_GOAWAY_TEXT_OFFSET = 8
"""The last stream's id and an error code come before the text."""

# HPACK.
_INDEXED = 0x80
_LITERAL_TO_INDEX = b"\x40"
_LITERAL_NOT_TO_INDEX = b"\x00"
_STATIC_TABLE_ENTRIES = 61
_TABLE_ENTRY_OVERHEAD = 32
_TABLE_BYTES_TO_USE = 4000
"""A server's dynamic table starts with room for 4,096."""
_TABLE_ENTRIES_TO_USE = 30
"""Few enough that every index fits in one byte."""
_SEVEN_BITS, _MORE_BYTES = 0x7F, 0x80

# A gRPC message follows a byte that says whether it is compressed, and its length in four bytes.
_UNCOMPRESSED = b"\x00"
_MESSAGE_LENGTH = slice(1, 5)
_MESSAGE_PREFIX_SIZE = 5
_ERROR_FIELD = b"\x0a"
"""The tag of `error_message`, which is the first field of a streamed response that has one."""


def framed(message: bytes) -> bytes:
    return _UNCOMPRESSED + len(message).to_bytes(4, "big") + message


def messages_in(body: bytes) -> list[bytes]:
    messages, start = [], 0
    while start < len(body):
        size = int.from_bytes(body[start : start + _MESSAGE_PREFIX_SIZE][_MESSAGE_LENGTH], "big")
        start += _MESSAGE_PREFIX_SIZE + size
        messages.append(body[start - size : start])
    return messages


class GrpcCalls:
    def __init__(self, address: Address, done: Done) -> None:
        self._connection = Connection(address)
        self.connections = [self._connection]
        self._done = done
        self._is_streaming = address.is_streaming
        self._headers, self._later_headers = _header_blocks(address)
        self._next_stream = 1  # A client's streams have odd ids.
        self._connection_window = self._initial_window = _DEFAULT_WINDOW
        self._max_frame = _DEFAULT_FRAME
        self._max_streams = _STREAMS_BEFORE_SETTINGS
        self._has_settings = False
        self._unacknowledged_bytes = 0
        self._open: dict[int, tuple[object, list[bytes]]] = {}
        """For each open stream, its token and the parts of its reply so far."""
        self._unsent: dict[int, tuple[memoryview, int]] = {}
        """For each stream that waits on flow control, the rest of its request and its window."""
        self._queued: deque[tuple[bytes, object]] = deque()
        """Requests that wait for a free stream."""
        self._connection.outgoing.append(_PREFACE)
        settings = _SETTING.pack(_INITIAL_WINDOW_SIZE, _LARGEST_WINDOW) + _SETTING.pack(_MAX_FRAME_SIZE, _LARGEST_FRAME)
        self._queue_frame(_SETTINGS, 0, _CONNECTION, settings)
        self._queue_frame(_WINDOW_UPDATE, 0, _CONNECTION, _INCREMENT.pack(_LARGEST_WINDOW - _DEFAULT_WINDOW))

    @property
    def in_flight(self) -> int:
        return len(self._open) + len(self._queued)

    def send(self, body: bytes, token: object) -> None:
        if len(self._open) >= self._max_streams:
            self._queued.append((body, token))
            return
        stream = self._next_stream
        self._next_stream += 2
        self._open[stream] = token, []
        self._queue_frame(_HEADERS, _END_HEADERS, stream, self._headers)
        self._headers = self._later_headers
        if not self._unsent and len(body) <= min(self._connection_window, self._initial_window, self._max_frame):
            self._connection_window -= len(body)
            self._queue_frame(_DATA, _END_STREAM, stream, body)
        else:
            self._unsent[stream] = memoryview(body), self._initial_window
            self._send_more()

    def receive(self, connection: Connection) -> None:
        connection.fill()
        data, start = connection.incoming, 0
        while len(data) - start >= _FRAME_HEADER_SIZE:
            length_and_type, flags, stream = _FRAME_HEADER.unpack_from(data, start)
            end = start + _FRAME_HEADER_SIZE + (length_and_type >> _TYPE_BITS)
            if end > len(data):
                break
            kind = length_and_type & _TYPE_MASK
            payload = bytes(data[start + _FRAME_HEADER_SIZE : end])
            start = end
            if kind == _DATA:
                self._unacknowledged_bytes += len(payload)
                if stream in self._open:
                    self._open[stream][1].append(_unpadded(payload) if flags & _PADDED else payload)
                if flags & _END_STREAM:
                    self._finish(stream, has_trailers=False)
            elif kind == _HEADERS:
                if flags & _END_STREAM:
                    self._finish(stream, has_trailers=True)
            elif kind == _RST_STREAM:
                self._finish(stream, has_trailers=False)
            else:
                self._control(kind, flags, stream, payload)
        del data[:start]
        if self._unacknowledged_bytes > _REPLENISH_AFTER:
            self._queue_frame(_WINDOW_UPDATE, 0, _CONNECTION, _INCREMENT.pack(self._unacknowledged_bytes))
            self._unacknowledged_bytes = 0

    def _finish(self, stream: int, *, has_trailers: bool) -> None:
        """Report a stream's reply. A failed unary call has no message, so the trailers need not be decoded."""
        if stream in self._open:
            token, parts = self._open.pop(stream)
            self._unsent.pop(stream, None)
            body = b"".join(parts)
            if self._queued:
                self.send(*self._queued.popleft())
            if self._is_streaming:
                is_answered = not any(message.startswith(_ERROR_FIELD) for message in messages_in(body))
            else:
                is_answered = len(body) == _MESSAGE_PREFIX_SIZE + int.from_bytes(body[_MESSAGE_LENGTH], "big")
            self._done(token, has_trailers and is_answered, body, {})

    def _control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _GOAWAY:
            reason = payload[_GOAWAY_TEXT_OFFSET:].decode(errors="replace")
            raise ConnectionResetError(f"the server ended the connection: {reason}")
        if kind == _PING and not flags & _ACK:
            self._queue_frame(_PING, _ACK, _CONNECTION, payload)
        elif kind == _WINDOW_UPDATE and stream == _CONNECTION:
            self._connection_window += int.from_bytes(payload, "big")
        elif kind == _WINDOW_UPDATE and stream in self._unsent:
            rest, window = self._unsent[stream]
            self._unsent[stream] = rest, window + int.from_bytes(payload, "big")
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply_settings(dict(_SETTING.iter_unpack(payload)))
        self._send_more()

    def _apply_settings(self, settings: Mapping[int, int]) -> None:
        """Apply the server's settings. A setting that the frame leaves out keeps its value."""
        change = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window) - self._initial_window
        self._initial_window += change
        self._unsent = {stream: (rest, window + change) for stream, (rest, window) in self._unsent.items()}
        self._max_frame = settings.get(_MAX_FRAME_SIZE, self._max_frame)
        max_streams = self._max_streams if self._has_settings else _UNLIMITED_STREAMS
        self._max_streams = settings.get(_MAX_CONCURRENT_STREAMS, max_streams)
        self._has_settings = True
        self._queue_frame(_SETTINGS, _ACK, _CONNECTION, b"")
        while self._queued and len(self._open) < self._max_streams:
            self.send(*self._queued.popleft())

    def _send_more(self) -> None:
        """Send as much of the waiting requests as the flow control windows allow."""
        for stream, (rest, window) in list(self._unsent.items()):
            while (size := min(len(rest), window, self._connection_window, self._max_frame)) > 0:
                self._queue_frame(_DATA, _END_STREAM if size == len(rest) else 0, stream, rest[:size])
                rest, window = rest[size:], window - size
                self._connection_window -= size
            if rest:
                self._unsent[stream] = rest, window
            else:
                del self._unsent[stream]

    def _queue_frame(self, kind: int, flags: int, stream: int, payload: bytes | memoryview) -> None:
        self._connection.outgoing += (_FRAME_HEADER.pack(len(payload) << _TYPE_BITS | kind, flags, stream), payload)


def _unpadded(payload: bytes) -> bytes:
    """Remove a frame's padding. The first byte gives the length of the padding at the end."""
    return payload[1 : len(payload) - payload[0]]


def _header_blocks(address: Address) -> tuple[bytes, bytes]:
    """Return the headers of the first request, and of the later ones.

    If the headers fit, the first request puts them in the server's table, and the later ones only point at them.
    """
    fields = {":method": "POST", ":scheme": "https" if address.tls else "http", ":path": address.path}
    fields |= {":authority": f"{address.host}:{address.port}", "content-type": "application/grpc", "te": "trailers"}
    pairs = [_string(name) + _string(value) for name, value in {**fields, **address.headers}.items()]
    table_bytes = sum(len(pair) + _TABLE_ENTRY_OVERHEAD for pair in pairs)
    if len(pairs) >= _TABLE_ENTRIES_TO_USE or table_bytes >= _TABLE_BYTES_TO_USE:
        spelled_out = b"".join(_LITERAL_NOT_TO_INDEX + pair for pair in pairs)
        return spelled_out, spelled_out
    # The entry that was added last has the lowest index.
    indexes = (_STATIC_TABLE_ENTRIES + place for place in range(len(pairs), 0, -1))
    return b"".join(_LITERAL_TO_INDEX + pair for pair in pairs), bytes(_INDEXED | index for index in indexes)


def _string(text: str) -> bytes:
    """Encode an HPACK string literal. A length too large for seven bits goes on in more bytes, seven bits to each."""
    raw = text.encode()
    if len(raw) < _SEVEN_BITS:
        return bytes([len(raw)]) + raw
    length, rest = [_SEVEN_BITS], len(raw) - _SEVEN_BITS
    while rest > _SEVEN_BITS:
        length.append(rest & _SEVEN_BITS | _MORE_BYTES)
        rest >>= 7
    return bytes([*length, rest]) + raw
