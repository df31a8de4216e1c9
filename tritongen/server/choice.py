"""Which server to use for a repository, which of its models that server can run, and starting it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tritongen import containers, pbtxt, progress
from tritongen.errors import BadInput, Unavailable
from tritongen.findings import Finding
from tritongen.records.model import Toolchain
from tritongen.repository.listing import StoredModel
from tritongen.server.binary import binary_server
from tritongen.server.embedded import BACKEND_FILES, Runtimes, embedded_server
from tritongen.server.endpoint import Endpoint
from tritongen.server.launch import Launch
from tritongen.server.remote import remote_server
from tritongen.targets.arch import config_key
from tritongen.targets.gpus import local_gpus
from tritongen.targets.releases import DEFAULT_RELEASE, numbers, oldest_loading, release


@dataclass(frozen=True)
class ServerOptions:
    server: str | None = None
    triton: str | None = None
    image: str | None = None
    headers: Sequence[str] = ()
    ca_cert: Path | None = None
    load: bool = False
    """May models be loaded on a server given by URL?"""
    builder_python: str | None = None
    host: str = "127.0.0.1"
    http_port: int | None = None
    grpc_port: int | None = None
    shares_memory: bool = False
    onnxruntime: str | None = None
    """The version for the embedded server. Default: tritongen's own."""


def choose_server(options: ServerOptions, models: Sequence[StoredModel]) -> str:
    """Docker where it has a GPU and a stock image can load the plans; otherwise embedded."""
    if options.server:
        word = options.server.lower()
        if word in ("embedded", "docker") or "://" in word:
            return word if "://" not in word else options.server
        if not shutil.which(options.server):
            message = f"'{options.server}' is not a server kind, a URL or a program."
            remedy = "Give embedded, docker, the path of tritonserver, or a URL such as grpc://HOST:8001."
            raise (Unavailable if os.sep in word else BadInput)("server-missing", "--server", message, remedy)
        return options.server
    if options.image or any(model.record and model.record.image for model in models):
        return "docker"
    toolchains = [_toolchain(model) for model in models]
    needs_ours = any(t and (t.library == "tensorrt_rtx" or not t.image) for t in toolchains)
    return (
        "docker"
        if not needs_ours and local_gpus() and not containers.is_remote() and containers.is_reachable()
        else "embedded"
    )


def obstacle(server: str, model: StoredModel) -> str | None:
    """Why this host cannot serve the model, if that is known beforehand."""
    if "://" in server:
        return None
    if server == "docker" and containers.is_remote():
        return "the Docker host is another machine, and validating there takes `run --tools-image`"
    if server == "embedded" and model.backend not in (*BACKEND_FILES, "python", "ensemble", "unknown"):
        return f"the embedded server has no {model.backend} backend"
    tensors = [*model.config.input, *model.config.output]
    if server == "embedded" and any(tensor.data_type == pbtxt.schema.TYPE_BF16 for tensor in tensors):
        return "the embedded server cannot carry BF16 inputs or outputs"
    if model.needs_gpu and not local_gpus():
        return "this machine has no GPU"
    for member in model.members:
        if not member.members and (reason := obstacle(server, member)):
            return f"for its step {member.name}, {reason}"
    if model.record and model.record.plans and not any(g.gpus for g in model.config.instance_group):
        missing = [gpu for gpu in local_gpus() if config_key(gpu.arch) not in model.config.cc_model_filenames]
        if missing:
            return f"it has no plan for this machine's {missing[0].name} ({missing[0].arch})"
    return None


def server_groups(server: str, models: Sequence[StoredModel]) -> list[list[StoredModel]]:
    """The embedded server holds one TensorRT, so models built by different ones get a server each."""
    groups: dict[Toolchain | None, list[StoredModel]] = {}
    for model in models:
        groups.setdefault(_toolchain(model) if server == "embedded" else None, []).append(model)
    if len(groups) > 1 and None in groups:
        plain = groups.pop(None)
        next(iter(groups.values())).extend(plain)
    return list(groups.values())


@contextmanager
def start(server: str, repository: Path, models: Sequence[StoredModel], options: ServerOptions) -> Iterator[Endpoint]:
    records = [record for model in models for record in model.records]
    plans = [plan for record in records for plan in record.plans]
    launch = Launch(repository, records, options.host, options.http_port, options.grpc_port, options.shares_memory)
    if "://" in server:
        context = remote_server(server, options.headers, options.ca_cert, options.load)
    elif server == "docker":
        from tritongen.server.container import docker_server

        context = docker_server(launch, options.image or _image(models, options.triton))
    elif server == "embedded":
        packages = tuple(sorted({package for record in records for package in record.requirements}))
        runtimes = Runtimes(
            options.onnxruntime, plans[0].toolchain if plans else None, options.builder_python, packages
        )
        context = embedded_server(launch, runtimes, any(model.needs_gpu for model in models))
    else:
        context = binary_server([server], launch)
    with ExitStack() as stack:
        with progress.step("Reaching Triton" if "://" in server else f"Starting Triton ({server})"):
            endpoint = stack.enter_context(context)
        yield endpoint


def other_release(
    endpoint: Endpoint, options: ServerOptions, models: Sequence[StoredModel], is_asked: bool
) -> list[Finding]:
    """Says so if the server is not the release that is meant. With `is_asked`, running it was the command's point."""
    name, info = options.triton or _built_for(models), endpoint.info
    if name is None:
        return []
    meant = release(name)
    if info.kind != "embedded" and (
        info.detail == meant.image or numbers(info.version)[:2] == numbers(meant.server or "")[:2]
    ):
        return []
    message = f"Triton {name} did not run: this was the {info.kind} server, version {info.version} ({info.detail})."
    remedy = f"For the release itself, use --server docker with {meant.image}."
    return [
        Finding(
            "release-not-run" if is_asked else "other-release",
            "warning" if is_asked else "info",
            "Triton",
            message,
            remedy,
        )
    ]


def _built_for(models: Sequence[StoredModel]) -> str | None:
    return next((model.record.triton for model in models if model.record and model.record.triton), None)


def _toolchain(model: StoredModel) -> Toolchain | None:
    return next((plan.toolchain for record in model.records for plan in record.plans), None)


def _image(models: Sequence[StoredModel], triton: str | None) -> str:
    """That of the release asked for, or the one that it was built for, or one new enough for its ONNX files."""
    built_for = _built_for(models)
    if triton and built_for and triton != built_for:
        return release(triton).image
    records = [model.record for model in models if model.record]
    named = [r.image for r in records] + [plan.toolchain.image for r in records for plan in r.plans]
    needed = (oldest_loading(record.interface.ir_version, record.interface.opset) for record in records)
    newest = max([DEFAULT_RELEASE, *(each.name for each in needed if each)])
    return next(filter(None, named), None) or release(triton or built_for or newest).image
