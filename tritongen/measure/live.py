"""A subject once a server has loaded it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tritongen import progress
from tritongen.data.arrays import Feed
from tritongen.errors import Failed
from tritongen.measure.subject import Subject
from tritongen.measure.traffic import Traffic
from tritongen.measure.wire import Wire
from tritongen.records.results import Evidence
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint


@dataclass(frozen=True)
class Live:
    subject: Subject
    endpoint: Endpoint
    clients: dict[str, Client]
    wire: Wire
    traffic: Traffic
    evidence: Evidence

    @property
    def client(self) -> Client:
        return next(iter(self.clients.values()))

    def infer(self, feed: Feed, protocol: str | None = None) -> Feed:
        client = self.clients[protocol] if protocol else self.client
        return client.infer(self.subject.name, self.subject.version, self.wire.request(feed))


def known_evidence(subject: Subject) -> Evidence:
    """What can be said without a server."""
    record = subject.stored.record
    if record is None:
        return Evidence(model=subject.name, backend=subject.stored.backend)
    return Evidence(
        model=record.name,
        source_model=record.model,
        backend=record.backend,
        precision=record.precision,
        triton=record.triton,
        simulated=record.backend == "onnxruntime" and record.precision != record.interface.precision,
        tensorrt=record.plans[0].toolchain.version if record.plans else None,
    )


def load(client: Client, name: str, version: str, config: str | None = None) -> float | None:
    """The seconds that loading took; None on a server that is not ours to change."""
    seconds = None
    if client.endpoint.may_load:
        try:
            with progress.step(f"Loading {name}"):
                seconds = client.load(name, config)
        except RequestFailed as error:
            message = f"Triton cannot load it: {error.finding.message}"
            raise Failed("load-failed", name, message, "`tritongen lint` may show the line at fault.") from error
    if not client.is_ready(name, version):
        which = f"Version {version}" if version else "It"
        remedy = "Check its version_policy." if seconds else "Load it there, or pass --load to let tritongen do so."
        raise Failed("model-not-ready", name, f"{which} is not ready on the server.", remedy)
    return seconds


@contextmanager
def bring_up(endpoint: Endpoint, subject: Subject, config: str | None = None, *, unload: bool = True) -> Iterator[Live]:
    """`config` is JSON that stands in for the model's own."""
    with ExitStack() as stack:
        clients = {protocol: stack.enter_context(Client(endpoint, protocol)) for protocol in endpoint.protocols}
        client = next(iter(clients.values()))
        seconds = load(client, subject.name, subject.version, config)
        record = subject.stored.record
        wire = Wire(client.config(subject.name, subject.version), record.renamed if record else {})
        traffic = Traffic(subject, wire)
        evidence = known_evidence(subject).model_copy(
            update={"server": endpoint.info, "load_seconds": seconds, "samples_digest": traffic.digest}
            | _placement(endpoint, subject, wire)
        )
        if endpoint.info.kind == "url" and wire.config.backend not in ("", evidence.backend):
            evidence = evidence.model_copy(update={"backend": wire.config.backend, "simulated": False})
        yield Live(subject, endpoint, clients, wire, traffic, evidence)
        if unload and endpoint.info.kind != "url" and len(list(subject.stored.folder.parent.iterdir())) > 1:
            with suppress(Failed):  # So that the next model has the memory to itself.
                client.unload(subject.name)


def _placement(endpoint: Endpoint, subject: Subject, wire: Wire) -> dict[str, object]:
    """Where it runs, by what the server made of the config: a CPU run is never called a GPU run."""
    groups = [group for group in wire.config.instance_group if group.kind == group.KIND_GPU]
    is_remote = endpoint.gpus is None
    if wire.config.HasField("ensemble_scheduling") and subject.stored.has_plans:
        return {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch} if endpoint.gpus else {"device": "gpu"}
    if not groups or (endpoint.info.kind == "embedded" and not subject.stored.has_plans):
        return {"device": "cpu", "artifact_digest": None if is_remote else subject.artifact_digest(None)}
    if not endpoint.gpus:
        return {"device": "gpu"}
    gpus = [endpoint.gpus[index] for group in groups for index in group.gpus] or endpoint.gpus
    plans = subject.stored.record.plans if subject.stored.record else ()
    precision = next((plan.precision for plan in plans if plan.arch == gpus[0].arch), known_evidence(subject).precision)
    return {
        "device": " + ".join(dict.fromkeys(gpu.name for gpu in gpus)),
        "arch": gpus[0].arch,
        "artifact_digest": subject.artifact_digest(gpus[0].arch),
        "precision": precision,
    }
