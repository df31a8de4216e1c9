"""Triton in a Docker container."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tritongen import containers
from tritongen.processes import describe_exit
from tritongen.records.results import ServerInfo
from tritongen.server.binary import choose_ports
from tritongen.server.endpoint import Endpoint
from tritongen.server.image_packages import with_packages
from tritongen.server.launch import Launch
from tritongen.server.logs import cause_of_death
from tritongen.server.stores import CREDENTIAL_VARIABLES
from tritongen.targets.gpus import local_gpus
from tritongen.targets.jetson import JETSON_ARCHS

_PORTS = (8000, 8001, 8002)


@contextmanager
def docker_server(launch: Launch, image: str) -> Iterator[Endpoint]:
    client, gpus = containers.connect(), local_gpus()
    containers.ensure_image(client, image)
    choose_ports(launch)
    wanted = (launch.http_port, launch.grpc_port, None)
    settings = {
        "environment": {name: os.environ[name] for name in CREDENTIAL_VARIABLES if launch.store and name in os.environ},
        "ports": {f"{inner}/tcp": (launch.host, outer) for inner, outer in zip(_PORTS, wanted, strict=True)},
    }
    if gpus:
        is_jetson = any(gpu.arch in JETSON_ARCHS for gpu in gpus)
        settings = containers.with_gpus(settings, [gpu.uuid for gpu in gpus], is_jetson=is_jetson)
    with containers.created_on(
        client,
        with_packages(image, launch.records),
        ["tritonserver", *launch.arguments("/models", "0.0.0.0", *_PORTS)],
        launch.repository,
        "/models",
        shared_memory=launch.shared_memory,
        **settings,
    ) as container:

        def ending() -> str | None:
            how = containers.ending(container)
            if how is None:
                return None
            status = container.attrs["State"]["ExitCode"]
            # The container's init process exits with 128 plus the signal that killed Triton.
            if status - 128 in set(signal.Signals) and not container.attrs["State"]["OOMKilled"]:
                how = describe_exit(128 - status)
            return f"{how}: {cause_of_death(container.logs().decode(errors='replace'))}"

        container.start()
        container.reload()
        # A container that has already ended has no ports, and `wait` says why before it uses one.
        published = [(container.ports.get(f"{port}/tcp") or [{"HostPort": 0}])[0]["HostPort"] for port in _PORTS]
        http, grpc, metrics = (f"{launch.reached_at}:{port}" for port in published)
        info = ServerInfo(kind="docker", version=launch.wait(http, ending), detail=image)
        yield Endpoint(info, grpc, http, metrics, gpus=gpus, ending=ending)
