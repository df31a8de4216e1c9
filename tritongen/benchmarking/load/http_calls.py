"""HTTP/1.1 requests over kept-alive connections, one at a time on each."""

from collections import deque

from tritongen.benchmarking.load.connection import Address, Connection, Done

_MOST_CONNECTIONS = 512


def request_bytes(address: Address, body: bytes, json_size: int | None) -> bytes:
    fields = {"Host": f"{address.host}:{address.port}", "Content-Length": len(body), **address.headers}
    if json_size is not None:
        fields["Inference-Header-Content-Length"] = json_size
    lines = [f"POST {address.path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode() + body


class HttpCalls:
    def __init__(self, address: Address, done: Done) -> None:
        self._address, self._done = address, done
        self.connections: list[Connection] = []
        self._idle: list[Connection] = []
        self._tokens: dict[Connection, object] = {}
        self._queued: deque[tuple[bytes, object]] = deque()

    def send(self, request: bytes, token: object) -> None:
        if not self._idle and len(self.connections) >= _MOST_CONNECTIONS:
            self._queued.append((request, token))
            return
        if not self._idle:
            self.connections.append(Connection(self._address))
        connection = self._idle.pop() if self._idle else self.connections[-1]
        self._tokens[connection] = token
        connection.outgoing.append(request)

    def receive(self, connection: Connection) -> None:
        try:
            connection.fill()
            is_closed = False
        except ConnectionResetError:  # A proxy may close a connection after any reply.
            is_closed = True
        reply = _parse_reply(connection.incoming) if connection in self._tokens else None
        if is_closed and connection in self._tokens and reply is None:
            raise ConnectionResetError("the server closed the connection")
        if is_closed or (reply and reply[2].get(b"connection") == b"close"):
            self.connections.remove(connection)
            self._idle = [idle for idle in self._idle if idle is not connection]
            connection.socket.close()
        elif reply:
            connection.incoming.clear()
            self._idle.append(connection)
        if reply:
            token = self._tokens.pop(connection)
            if self._queued:
                self.send(*self._queued.popleft())
            self._done(token, *reply)


def _parse_reply(data: bytearray) -> tuple[bool, bytes, dict[bytes, bytes]] | None:
    """Return whether a reply is a success, its body and its headers. None if part of it has yet to arrive."""
    end = data.find(b"\r\n\r\n")
    if end < 0:
        return None
    status, *lines = bytes(data[:end]).lower().split(b"\r\n")
    fields = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    start = end + 4
    succeeded = status[9:12] == b"200"
    if fields.get(b"transfer-encoding") != b"chunked":
        is_whole = len(data) - start >= int(fields.get(b"content-length", 0))
        return (succeeded, bytes(data[start:]), fields) if is_whole else None
    parts: list[bytearray] = []
    while (line_end := data.find(b"\r\n", start)) > 0:
        size = int(data[start:line_end].partition(b";")[0], 16)
        if len(data) < (start := line_end + size + 4):
            break
        if not size:
            return succeeded, b"".join(parts), fields
        parts.append(data[line_end + 2 : start - 2])
    return None
