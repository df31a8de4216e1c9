"""A `tritonserver` process on this machine."""

import glob
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tritongen.errors import Failed, Unavailable
from tritongen.files.cache import cache_entry
from tritongen.processes import describe_exit, memory_mb, spawn
from tritongen.records.results import ServerInfo
from tritongen.server.endpoint import Endpoint
from tritongen.server.launch import Launch
from tritongen.server.logs import cause_of_death
from tritongen.targets.gpus import local_gpus

_STARTS = 3


@contextmanager
def binary_server(
    command: Sequence[str | Path], launch: Launch, env: Mapping[str, str] | None = None
) -> Iterator[Endpoint]:
    log = cache_entry("servers", f"{launch.server_id}.log")
    # A killed Python backend leaves its shared memory behind; the prefix makes it ours to remove.
    prefix = f"--backend-config=python,shm-region-prefix-name={launch.server_id}_"
    leftovers = [f"/dev/shm/{launch.server_id}_*", glob.escape(str(log))]
    for start in range(1, _STARTS + 1):
        ports = choose_ports(launch)
        arguments = launch.arguments(launch.repository.absolute(), launch.host, *ports)
        http, grpc, metrics = (f"{launch.reached_at}:{port}" for port in ports)
        with spawn([*command, *arguments, prefix], log, env=env, remove=leftovers) as process:

            def ending(process: "subprocess.Popen[bytes]" = process) -> str | None:
                if process.poll() is None:
                    return None
                return f"{describe_exit(process.returncode)}: {cause_of_death(log.read_text(errors='replace'))}"

            try:
                version = launch.wait(http, ending)
            except Failed as error:
                # Another program can take a port between its being chosen and its being bound.
                if start < _STARTS and any(sign in str(error) for sign in ("Socket", "already in use")):
                    continue
                raise
            info = ServerInfo(kind="binary", version=version, detail=str(command[0]))
            yield Endpoint(
                info, grpc, http, metrics, gpus=local_gpus(), ending=ending, memory_mb=partial(memory_mb, process.pid)
            )
            return


def choose_ports(launch: Launch) -> tuple[int, int, int]:
    """Return the ports for HTTP, gRPC and metrics: those asked for if they are free, and otherwise any."""
    with ExitStack() as stack:
        ports = []
        for option, port in (("--http-port", launch.http_port), ("--grpc-port", launch.grpc_port), ("", 0)):
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                holder.bind((launch.host, port or 0))
                holder.listen()
            except OSError as error:
                message = f"Port {port or 0} on {launch.host} cannot be used: {error.strerror}."
                remedy = f"Stop what holds it, or choose another with {option or '--host'}."
                raise Unavailable("port-taken", "Triton", message, remedy) from error
            ports.append(holder.getsockname()[1])
    return ports[0], ports[1], ports[2]
