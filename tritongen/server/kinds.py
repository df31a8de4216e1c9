"""The four kinds of server, behind one interface: which models one can run, and starting it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tritongen import containers, pbtxt, progress
from tritongen.records.model import OnnxRecord, Toolchain, plans_of
from tritongen.repository.agents import CHECKSUM
from tritongen.repository.listing import StoredModel
from tritongen.server.binary import binary_server
from tritongen.server.embedded import embedded_server
from tritongen.server.endpoint import Endpoint
from tritongen.server.launch import Launch, SharedMemoryFlagRefused
from tritongen.server.needed_runtimes import releases_of, runtimes_for
from tritongen.server.remote import remote_server
from tritongen.server.without_agents import agents_of, without_agents
from tritongen.spec.servers import ServerName
from tritongen.targets.arch import config_key
from tritongen.targets.gpus import local_gpus
from tritongen.targets.jetson import require_stock_image
from tritongen.targets.releases import DEFAULT_RELEASE, oldest_loading, release


@dataclass(frozen=True)
class ServerOptions:
    server: ServerName | None = None
    triton: str | None = None
    image: str | None = None
    headers: Sequence[str] = ()
    ca_cert: Path | None = None
    load: bool = False
    """Whether models may be loaded on a server given by URL."""
    builder_python: str | None = None
    host: str = "127.0.0.1"
    http_port: int | None = None
    grpc_port: int | None = None
    shared_memory: str = "none"
    poll_seconds: int | None = None
    store: str | None = None
    """The address of an object store for Triton to read; see `Launch`."""
    onnxruntime: str | None = None
    """The version for the embedded server, where it is known better than from the release's row in the table."""


@dataclass(frozen=True)
class Server(ABC):
    """One kind of Triton server. The defaults are those of a server on this machine."""

    name: ServerName
    options: ServerOptions

    def obstacle(self, model: StoredModel) -> str | None:
        """Return why this server cannot serve the model, if that is known beforehand."""
        if model.needs_gpu and not local_gpus():
            return "this machine has no GPU"
        for member in model.members:
            if not member.members and (reason := self.obstacle(member)):
                role = "step" if any(step.name == member.name for step in model.steps) else "callee"
                return f"for its {role} {member.name}, {reason}"
        if model.plans and not any(group.gpus for group in model.config.instance_group):
            for gpu in local_gpus():
                if config_key(gpu.arch) not in model.config.cc_model_filenames:
                    return f"it has no plan for this machine's {gpu.name} ({gpu.arch})"
        return None

    def groups(self, models: Sequence[StoredModel]) -> list[list[StoredModel]]:
        """Split the models into groups that can each share one running server."""
        return [list(models)] if models else []

    @contextmanager
    def start(self, repository: Path, models: Sequence[StoredModel]) -> Iterator[Endpoint]:
        callees = self._possible_callees(models)
        models = [*models, *callees]
        options = self.options
        records = [record for model in models for record in model.records]
        launch = Launch(repository, records, options.host, options.http_port, options.grpc_port, options.shared_memory)
        launch = replace(launch, poll_seconds=options.poll_seconds, store=options.store)
        with ExitStack() as stack:
            with progress.step(self._starting):
                try:
                    endpoint = stack.enter_context(self._running(launch, models))
                except SharedMemoryFlagRefused:
                    # A server tells its version only once it runs, and an older one refuses the flag at once.
                    older = replace(launch, knows_shared_memory_flag=False)
                    endpoint = stack.enter_context(self._running(older, models))
            yield replace(endpoint, callees=tuple(model.name for model in callees))

    def _possible_callees(self, models: Sequence[StoredModel]) -> list[StoredModel]:
        """Return the models that can be served beside these, if one of these calls others. The callers come last."""
        caller = next((model for model in models if model.makes_calls), None)
        if caller is None:
            return []
        runnable = [other for other in caller.siblings() if not self.obstacle(other)]
        beside = [other for other in runnable if self._can_hold([*models, other])]
        return sorted([*beside, caller], key=lambda model: model.makes_calls)

    def _can_hold(self, models: Sequence[StoredModel]) -> bool:
        return True

    @property
    def _starting(self) -> str:
        return f"Starting Triton ({self.name.text})"

    @abstractmethod
    def _running(self, launch: Launch, models: Sequence[StoredModel]) -> AbstractContextManager[Endpoint]: ...


class EmbeddedServer(Server):
    def obstacle(self, model: StoredModel) -> str | None:
        if not model.traits.is_embedded:
            return f"the embedded server has no {model.backend} backend"
        for agent in agents_of(model):
            if agent != CHECKSUM or self.options.poll_seconds:  # A polled config cannot be replaced by a copy.
                return f"the embedded server has no repository agent '{agent}'"
        if model.traits.serves != "steps" and re.search(r"[\s'\"\\$&;|<>()`*?#]", model.name):
            return "the embedded server hands a model's name to a shell, and hangs on one like this"
        if any(tensor.data_type == pbtxt.schema.TYPE_BF16 for tensor in pbtxt.tensors(model.config)):
            return "the embedded server cannot carry BF16 inputs or outputs"
        return super().obstacle(model)

    @contextmanager
    def start(self, repository: Path, models: Sequence[StoredModel]) -> Iterator[Endpoint]:
        served = [*models, *self._possible_callees(models)]
        with without_agents(repository, served) as readable, super().start(readable, models) as endpoint:
            yield endpoint

    def groups(self, models: Sequence[StoredModel]) -> list[list[StoredModel]]:
        """Group the models by release and by TensorRT, since a server holds only one runtime of each kind."""
        by_release: dict[tuple[str, ...], list[StoredModel]] = {}
        for model in models:
            by_release.setdefault(releases_of([model], self.options.triton), []).append(model)
        return [group for alike in by_release.values() for group in self._by_toolchain(alike)]

    def _can_hold(self, models: Sequence[StoredModel]) -> bool:
        return len(self._by_toolchain(models)) == 1

    @staticmethod
    def _by_toolchain(models: Sequence[StoredModel]) -> list[list[StoredModel]]:
        groups: dict[Toolchain | None, list[StoredModel]] = {}
        for model in models:
            groups.setdefault(toolchain_of([model]), []).append(model)
        if len(groups) > 1 and None in groups:
            without_plans = groups.pop(None)
            next(iter(groups.values())).extend(without_plans)
        return list(groups.values())

    def _running(self, launch: Launch, models: Sequence[StoredModel]) -> AbstractContextManager[Endpoint]:
        options = self.options
        runtimes = replace(
            runtimes_for(models, options.triton, options.image, options.onnxruntime),
            tensorrt=toolchain_of(models),
            builder_python=options.builder_python,
        )
        return embedded_server(launch, runtimes, any(model.needs_gpu for model in models))


class DockerServer(Server):
    def obstacle(self, model: StoredModel) -> str | None:
        if containers.is_remote():
            return "the Docker host is another machine, and validating there takes `run --tools-image`"
        return super().obstacle(model)

    def _running(self, launch: Launch, models: Sequence[StoredModel]) -> AbstractContextManager[Endpoint]:
        from tritongen.server.container import docker_server

        return docker_server(launch, self.options.image or self._image(models))

    def _image(self, models: Sequence[StoredModel]) -> str:
        """Return the image of the Triton release asked for, or else the models' own, or else one new enough."""
        asked = self.options.triton
        target = built_for(models)
        archs = [gpu.arch for gpu in local_gpus()]
        if asked and target and asked != target:
            return require_stock_image(release(asked), archs)
        records = [model.record for model in models if model.record]
        named = [record.image for record in records]
        plans = [plan for model in models for record in model.records for plan in plans_of(record)]
        named += [plan.toolchain.image for plan in plans if plan.arch in archs or not archs]
        interfaces = [record.interface for record in records if isinstance(record, OnnxRecord)]
        needed = (oldest_loading(interface.ir_version, interface.opset) for interface in interfaces)
        newest = max([DEFAULT_RELEASE, *(oldest.name for oldest in needed if oldest)])
        return next(filter(None, named), None) or require_stock_image(release(asked or target or newest), archs)


class BinaryServer(Server):
    def _running(self, launch: Launch, models: Sequence[StoredModel]) -> AbstractContextManager[Endpoint]:
        return binary_server([self.name.location], launch)


class RemoteServer(Server):
    def obstacle(self, model: StoredModel) -> str | None:
        return None

    def _possible_callees(self, models: Sequence[StoredModel]) -> list[StoredModel]:
        """Return only the models that a caller names. On someone else's server, any others must be loaded already."""
        named = {name for model in models for name in model.named_callees}
        return [model for model in super()._possible_callees(models) if model.name in named]

    @property
    def _starting(self) -> str:
        return "Reaching Triton"

    def _running(self, launch: Launch, models: Sequence[StoredModel]) -> AbstractContextManager[Endpoint]:
        return remote_server(self.name.location, self.options.headers, self.options.ca_cert, self.options.load)


def toolchain_of(models: Sequence[StoredModel]) -> Toolchain | None:
    return next((plan.toolchain for model in models for record in model.records for plan in plans_of(record)), None)


def built_for(models: Sequence[StoredModel]) -> str | None:
    """Return the first Triton release that the models' records name."""
    return next((model.record.triton for model in models if model.record and model.record.triton), None)
