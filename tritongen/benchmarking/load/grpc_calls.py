"""Unary gRPC calls, any number at once, over one HTTP/2 connection (RFC 9113)."""

import struct
from collections import deque

from tritongen.benchmarking.load.connection import Address, Connection, Done

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_LARGEST_WINDOW = 2**31 - 1
_FRAME = struct.Struct(">IBI")  # The length and the type share the first word.


def framed(message: bytes) -> bytes:
    return b"\0" + len(message).to_bytes(4, "big") + message


class GrpcCalls:
    def __init__(self, address: Address, done: Done) -> None:
        self._link, self._done = Connection(address), done
        self.connections = [self._link]
        fields = {":method": "POST", ":scheme": "https" if address.tls else "http", ":path": address.path}
        fields |= {":authority": f"{address.host}:{address.port}", "content-type": "application/grpc", "te": "trailers"}
        pairs = [_string(name) + _string(value) for name, value in {**fields, **address.headers}.items()]
        # The first request puts the headers in the server's table, if they fit, and the others point at them.
        is_small = len(pairs) < 30 and sum(len(pair) + 32 for pair in pairs) < 4000
        self._headers = b"".join((b"\x40" if is_small else b"\0") + pair for pair in pairs)
        self._later = bytes(0x80 | 61 + n for n in range(len(pairs), 0, -1)) if is_small else self._headers
        self._next, self._window, self._stream_window, self._frame, self._most, self._unacknowledged = (
            1,
            65535,
            65535,
            16384,
            100,
            0,
        )
        self._open: dict[int, tuple[object, list[bytes]]] = {}
        self._unsent: dict[int, tuple[memoryview, int]] = {}
        self._queued: deque[tuple[bytes, object]] = deque()
        self._link.outgoing.append(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._put(_SETTINGS, 0, 0, struct.pack(">HIHI", 4, _LARGEST_WINDOW, 5, 2**24 - 1))
        self._put(_WINDOW, 0, 0, (_LARGEST_WINDOW - 65535).to_bytes(4, "big"))

    def send(self, body: bytes, token: object) -> None:
        if len(self._open) >= self._most:
            self._queued.append((body, token))
            return
        stream, self._next = self._next, self._next + 2
        self._open[stream] = token, []
        self._put(_HEADERS, _END_HEADERS, stream, self._headers)
        self._headers = self._later
        if not self._unsent and len(body) <= min(self._window, self._stream_window, self._frame):
            self._window -= len(body)
            self._put(_DATA, _END_STREAM, stream, body)
        else:
            self._unsent[stream] = memoryview(body), self._stream_window
            self._send_more()

    def receive(self, link: Connection) -> None:
        link.fill()
        data, start = link.incoming, 0
        while len(data) - start >= 9:
            word, flags, stream = _FRAME.unpack_from(data, start)
            end = start + 9 + (word >> 8)
            if end > len(data):
                break
            kind, payload, start = word & 255, bytes(data[start + 9 : end]), end
            if kind == _DATA:
                self._unacknowledged += len(payload)
                if stream in self._open:
                    self._open[stream][1].append(payload[1 : len(payload) - payload[0]] if flags & 8 else payload)
            if kind == _RESET or (kind <= _HEADERS and flags & _END_STREAM):
                self._finish(stream, kind == _HEADERS)
            elif kind > _HEADERS:
                self._control(kind, flags, stream, payload)
        del data[:start]
        if self._unacknowledged > _LARGEST_WINDOW // 4:
            self._put(_WINDOW, 0, 0, self._unacknowledged.to_bytes(4, "big"))
            self._unacknowledged = 0

    def _finish(self, stream: int, has_trailers: bool) -> None:
        """A unary call that fails has a status but no message, so the trailers need not be decoded."""
        if stream in self._open:
            token, parts = self._open.pop(stream)
            self._unsent.pop(stream, None)
            body = b"".join(parts)
            if self._queued:
                self.send(*self._queued.popleft())
            self._done(token, has_trailers and len(body) == 5 + int.from_bytes(body[1:5], "big"), body, {})

    def _control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _GOAWAY:
            raise ConnectionResetError(f"the server ended the connection: {payload[8:].decode(errors='replace')}")
        if kind == _PING and not flags & _ACK:
            self._put(_PING, _ACK, 0, payload)
        elif kind == _WINDOW and stream == 0:
            self._window += int.from_bytes(payload, "big")
        elif kind == _WINDOW and stream in self._unsent:
            rest, window = self._unsent[stream]
            self._unsent[stream] = rest, window + int.from_bytes(payload, "big")
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            change = settings.get(4, self._stream_window) - self._stream_window
            self._stream_window += change
            self._unsent = {each: (rest, window + change) for each, (rest, window) in self._unsent.items()}
            self._frame, self._most = (
                settings.get(5, self._frame),
                settings.get(3, _LARGEST_WINDOW if self._most == 100 else self._most),
            )
            self._put(_SETTINGS, _ACK, 0, b"")
            while self._queued and len(self._open) < self._most:
                self.send(*self._queued.popleft())
        self._send_more()

    def _send_more(self) -> None:
        for stream, (rest, window) in list(self._unsent.items()):
            while (size := min(len(rest), window, self._window, self._frame)) > 0:
                self._put(_DATA, _END_STREAM if size == len(rest) else 0, stream, rest[:size])
                rest, window, self._window = rest[size:], window - size, self._window - size
            if rest:
                self._unsent[stream] = rest, window
            else:
                del self._unsent[stream]

    def _put(self, kind: int, flags: int, stream: int, payload: bytes | memoryview) -> None:
        self._link.outgoing += (_FRAME.pack(len(payload) << 8 | kind, flags, stream), payload)


def _string(text: str) -> bytes:
    """An HPACK string literal (RFC 7541)."""
    raw = text.encode()
    if len(raw) < 127:
        return bytes([len(raw)]) + raw
    length, rest = [127], len(raw) - 127
    while rest >= 128:
        length.append(rest % 128 + 128)
        rest //= 128
    return bytes([*length, rest]) + raw
