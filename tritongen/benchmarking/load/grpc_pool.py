"""gRPC calls over several connections.

Triton reads each connection in one thread, which moves about 2 GB a second. With large tensors, one connection
would measure that thread, and not what the server gives to many clients.
"""

from tritongen.benchmarking.load.connection import Address, Connection, Done
from tritongen.benchmarking.load.grpc_calls import GrpcCalls


class GrpcPool:
    def __init__(self, address: Address, done: Done, count: int) -> None:
        pool = [GrpcCalls(address, done) for _ in range(count)]
        self._calls = {calls.connections[0]: calls for calls in pool}
        self.connections = list(self._calls)

    def send(self, body: bytes, token: object) -> None:
        min(self._calls.values(), key=lambda calls: calls.in_flight).send(body, token)

    def receive(self, connection: Connection) -> None:
        self._calls[connection].receive(connection)
