"""Which server to use for a repository."""

import os
import shutil
from collections.abc import Sequence

from tritongen import containers
from tritongen.errors import BadInput, Unavailable
from tritongen.repository.listing import StoredModel
from tritongen.server.endpoint import Endpoint
from tritongen.server.kinds import (
    BinaryServer,
    DockerServer,
    EmbeddedServer,
    RemoteServer,
    Server,
    ServerOptions,
    built_for,
    toolchain_of,
)
from tritongen.spec.servers import ServerName
from tritongen.targets.backends import backend
from tritongen.targets.gpus import local_gpus
from tritongen.targets.jetson import stock_image
from tritongen.targets.releases import numbers, release
from tritongen.verdict.outcome import Outcome

_KINDS: dict[str, type[Server]] = {
    "embedded": EmbeddedServer,
    "docker": DockerServer,
    "binary": BinaryServer,
    "url": RemoteServer,
}


def choose_server(options: ServerOptions, models: Sequence[StoredModel]) -> Server:
    name = options.server or _default(options, models)
    if name.kind == "binary" and not shutil.which(name.location):
        message = f"'{name.location}' is not a server kind, a URL or a program."
        remedy = "Give embedded, docker, the path of tritonserver, or a URL such as grpc://HOST:8001."
        raise (Unavailable if os.sep in name.location else BadInput)("server-missing", "--server", message, remedy)
    return _KINDS[name.kind](name, options)


def _default(options: ServerOptions, models: Sequence[StoredModel]) -> ServerName:
    """Choose Docker if it has a GPU and a stock image can load the plans, and otherwise the embedded server."""
    if options.image or any(model.record and model.record.image for model in models):
        return ServerName("docker")
    toolchains = filter(None, (toolchain_of([model]) for model in models))
    fits_image = all(toolchain.image and backend(toolchain.library).is_in_stock_images for toolchain in toolchains)
    has_docker = fits_image and local_gpus() and not containers.is_remote() and containers.is_reachable()
    return ServerName("docker" if has_docker else "embedded")


def other_release(endpoint: Endpoint, asked: str | None, models: Sequence[StoredModel]) -> Outcome | None:
    """Return "not run" if the server is not the Triton release that was `asked` for, or that the models name."""
    name = asked or built_for(models)
    info = endpoint.info
    if name is None:
        return None
    triton_release = release(name)
    is_that_release = (
        triton_release.is_image(info.detail) or numbers(info.version)[:2] == numbers(triton_release.server or "")[:2]
    )
    if is_that_release and info.kind != "embedded":
        return None
    message = f"Triton {name} did not run: this was the {info.kind} server, version {info.version} ({info.detail})."
    message = " ".join([message, *info.substitutions])
    image = stock_image(triton_release, [gpu.arch for gpu in local_gpus()])
    remedy = f"For the release itself, use --server docker with {image}."
    return Outcome("not run", "Triton", message, "release-not-run" if asked else "other-release", remedy)
