"""`serve`: a Triton with the repository loaded, for as long as the caller wants it."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from tritongen.errors import BadInput, Unavailable
from tritongen.inference.loading import load_with_callees
from tritongen.inference.under_test import ModelUnderTest
from tritongen.options import Options, StrPath
from tritongen.progress import log
from tritongen.proving.tester import server_options_of
from tritongen.publishing.opening import read_repository
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.client import Client
from tritongen.server.endpoint import Endpoint
from tritongen.server.kinds import toolchain_of
from tritongen.server.launch import widest_sharing
from tritongen.server.stores import store_address
from tritongen.spec.options import ParsedOptions


@contextmanager
def serve(
    repository: StrPath,
    *,
    host: str = "127.0.0.1",
    http_port: int | None = None,
    grpc_port: int | None = None,
    poll: int | None = None,
    **options: Unpack[Options],
) -> Iterator[Endpoint]:
    """Yield the endpoint once every model that this host can run is ready. Ports not given are any free ones.

    With `poll`, Triton reads the folder or the object store itself, and looks for changes every so many seconds.
    """
    parsed = ParsedOptions.for_command("serve", options)
    name = options.get("name")
    if poll is not None:
        _check_poll(poll, parsed)
    opened = read_repository(repository)
    models = list_models(opened.folder, [name] if name else [])
    server_options = dataclasses.replace(
        server_options_of(parsed, parsed.repo_settings),
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        poll_seconds=poll,
        store=store_address(opened.place.shown) if poll and opened.place else None,
        shared_memory=widest_sharing(
            ModelUnderTest(model, parsed.settings).settings.bench.shared_memory for model in models
        ),
    )
    server = choose_server(server_options, models)
    obstacles = {model.name: reason for model in models if (reason := server.obstacle(model))}
    runnable = [model for model in models if model.name not in obstacles]
    if not runnable or (obstacles and (poll or options.get("strict"))):
        message = "; ".join(f"{name} cannot be served: {reason}" for name, reason in obstacles.items())
        raise Unavailable("nothing-ran", repository, f"{message}.", "Serve it on a machine that has that.")
    if len({toolchain_of(group) for group in server.groups(runnable)} - {None}) > 1:
        message = "Its plans were built by different TensorRT versions, and one server loads only one."
        raise BadInput("tensorrt-mismatch", repository, message, "Choose a model with --name.")
    for skipped, reason in obstacles.items():
        log.warning("%s is not served: %s.", skipped, reason)
    with server.start(opened.folder, runnable) as endpoint:
        with Client(endpoint) as client:
            for model in () if poll else runnable:  # A polling Triton answers only once it has loaded them all.
                load_with_callees(client, model)
        yield endpoint


def _check_poll(seconds: int, parsed: ParsedOptions) -> None:
    if seconds < 1 or seconds != int(seconds):
        raise BadInput("option-invalid", "--poll", "Triton polls in whole seconds.", "Give 1 or more.")
    if parsed.options.get("name"):
        raise BadInput("option-invalid", "--name", "A polling Triton loads every model.", "Leave it out, or --poll.")
    if parsed.repo_settings.server_kind == "url":
        message = "A server that is running cannot be told to poll."
        raise BadInput("option-invalid", "--poll", message, "Give --server embedded, docker or a tritonserver's path.")
