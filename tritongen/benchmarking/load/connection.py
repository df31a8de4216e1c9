"""A non-blocking socket, with or without TLS, and the bytes waiting on either side of it."""

import select
import socket
import ssl
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

Done = Callable[[object, bool, bytes, Mapping[bytes, bytes]], None]
"""Takes the request's token, whether it succeeded, the reply's body, and its headers."""


@dataclass(frozen=True)
class Address:
    protocol: str
    host: str
    port: int
    path: str
    headers: Mapping[str, str]
    tls: bool = False
    ca_cert: str | None = None
    is_streaming: bool = False
    """Is each request a gRPC stream of its own, with any number of responses?"""


class Connection:
    def __init__(self, address: Address) -> None:
        self.socket = socket.create_connection((address.host, address.port), timeout=10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            context = ssl.create_default_context(cafile=address.ca_cert)
            context.set_alpn_protocols(["h2" if address.protocol == "grpc" else "http/1.1"])
            self.socket = context.wrap_socket(self.socket, server_hostname=address.host)
        self.socket.setblocking(False)
        self.outgoing: deque[bytes | memoryview] = deque()
        self.incoming = bytearray()
        self._tls = address.tls
        self._scratch = memoryview(bytearray(1 << 18))

    def fileno(self) -> int:
        return self.socket.fileno()

    def flush(self) -> None:
        """Send as much of `outgoing` as the socket takes without blocking."""
        outgoing = self.outgoing
        try:
            while outgoing:
                sent = self.socket.send(outgoing[0]) if self._tls else self.socket.sendmsg(islice(outgoing, 256))
                while outgoing and sent >= len(outgoing[0]):
                    sent -= len(outgoing.popleft())
                if sent:
                    outgoing[0] = memoryview(outgoing[0])[sent:]
        except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
            pass

    def fill(self) -> None:
        """Append all the bytes that have arrived to `incoming`."""
        try:
            while True:
                count = self.socket.recv_into(self._scratch)
                if not count:
                    raise ConnectionResetError("the server closed the connection")
                self.incoming += self._scratch[:count]
                if count < len(self._scratch) and not self._tls:
                    return
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass


def readable(connections: Sequence[Connection], blocked: Sequence[Connection], seconds: float) -> list[Connection]:
    """Return the connections that have data. Wait until one has, or until one of `blocked` can be written to."""
    try:
        return select.select(connections, blocked, (), seconds)[0]
    except ValueError:  # select takes only descriptors below 1,024. poll takes any, but is coarser in time.
        poll = select.poll()
        for connection in connections:
            poll.register(connection, select.POLLIN | select.POLLOUT if connection in blocked else select.POLLIN)
        events = dict(poll.poll(int(seconds * 1000)))
        return [connection for connection in connections if events.get(connection.fileno(), 0) & ~select.POLLOUT]
