"""What the servers that tritongen starts have in common: their flags, and waiting for them."""

import json
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

from tritongen.errors import ServerDown
from tritongen.records.model import ModelRecord
from tritongen.repository.server_flags import server_flags
from tritongen.server.stores import polling_flags

START_TIMEOUT_S = 300.0
ALLOW_SHARED_MEMORY = "--allow-client-shm=true"
"""From 2.68 (26.04), Triton refuses shared memory without this flag. Older servers refuse the flag."""


class SharedMemoryFlagRefused(ServerDown):
    """The server is older than the flag that allows shared memory."""


def widest_sharing(kinds: Iterable[str]) -> str:
    """Return the kind of shared memory to start a server for. One that is set up for a later kind serves all before."""
    return max(kinds, key=("none", "system", "cuda").index, default="none")


@dataclass(frozen=True)
class Launch:
    repository: Path
    records: Sequence[ModelRecord] = ()
    host: str = "127.0.0.1"
    http_port: int | None = None
    grpc_port: int | None = None
    shared_memory: str = "none"
    """What clients pass tensors through: none, system or cuda."""
    knows_shared_memory_flag: bool = True
    poll_seconds: int | None = None
    """The polling interval. If it is set, Triton loads every model by itself, and follows the repository."""
    store: str | None = None
    """The address of an object store that Triton reads in the place of `repository`, which is a copy of it."""
    server_id: str = field(default_factory=lambda: f"tritongen-{uuid.uuid4().hex[:12]}")

    def arguments(self, repository: object, host: str, http: int, grpc: int, metrics: int) -> list[str]:
        """Return the server's flags.

        Unless it polls, models are loaded by request, so that each has its own error and none stops another.
        """
        ports = {"http": http, "grpc": grpc, "metrics": metrics}
        return [
            f"--id={self.server_id}",
            f"--model-repository={self.store or repository}",
            *(polling_flags(self.poll_seconds) if self.poll_seconds else ["--model-control-mode=explicit"]),
            # Metrics listen on the HTTP address. Releases before 23.05 refuse a flag for their own.
            *(f"--{name}-address={host}" for name in ("http", "grpc")),
            *(f"--{name}-port={port}" for name, port in ports.items()),
            *([ALLOW_SHARED_MEMORY] if self.shared_memory != "none" and self.knows_shared_memory_flag else []),
            *server_flags(self.records, repository),
        ]

    @property
    def reached_at(self) -> str:
        return "127.0.0.1" if self.host == "0.0.0.0" else self.host

    def wait(self, http: str, ending: Callable[[], str | None]) -> str:
        """Wait until this server answers, and not another on its port. Return its version."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            if how := ending():
                kind = SharedMemoryFlagRefused if ALLOW_SHARED_MEMORY in how else ServerDown
                remedy = "Correct what Triton reports, and run again."
                raise kind("server-died", "Triton", f"While starting, it {how}", remedy)
            try:
                with direct.open(f"http://{http}/v2", timeout=2) as response:
                    metadata = json.load(response)
                if metadata["name"] == self.server_id:
                    return str(metadata["version"])
            except (OSError, ValueError, KeyError, HTTPException):
                pass
            time.sleep(0.03)
        message = f"It did not answer within {START_TIMEOUT_S:g} s."
        raise ServerDown("server-hung", "Triton", message, "Start it by hand to see where it stops.")
