"""Has a server load a model under test, with all that the model needs, and says what is known of that run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from tritongen import pbtxt, progress
from tritongen.errors import BadInput, Failed, Unavailable
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.request_inputs import RequestInputs
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.records.model import OnnxRecord
from tritongen.records.results import Evidence
from tritongen.repository.agents import checksum_faults
from tritongen.repository.fingerprint import model_digest, weights_digest
from tritongen.repository.listing import StoredModel
from tritongen.repository.sequence_batching import has_text_ids
from tritongen.server import reloading
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.targets.backends import backend

E = TypeVar("E", bound=Evidence)


def known_evidence(subject: ModelUnderTest) -> Evidence:
    """Return the evidence that is known without a server."""
    record = subject.stored.record
    if record is None:
        return Evidence(model=subject.name, backend=subject.stored.backend, version=subject.stored.chosen_version)
    is_converted = isinstance(record, OnnxRecord) and record.is_converted
    plans = subject.stored.plans
    return Evidence(
        model=record.name,
        source_model=record.model,
        version=subject.stored.version,
        backend=record.backend,
        precision=record.listed_precision,
        triton=record.triton,
        simulated=is_converted and backend(record.backend).serves == "onnx",
        tensorrt=plans[0].toolchain.version if plans else None,
    )


def load(client: Client, name: str, version: str, config: str | None = None) -> float | None:
    """Load a model, and return the seconds that it took. None on a server that tritongen may not change."""
    seconds = None
    if client.endpoint.may_load:
        try:
            with progress.step(f"Loading {name}"):
                seconds = client.load(name, config and reloading.marked(config))
        except RequestFailed as error:
            message = f"Triton cannot load it: {error.finding.message}"
            raise Failed("load-failed", name, message, "`tritongen lint` may show the line at fault.") from error
    if not client.is_ready(name, version):
        which = f"Version {version}" if version else "It"
        remedy = "Check its version_policy." if seconds else "Load it there, or pass --load to let tritongen do so."
        raise Failed("model-not-ready", name, f"{which} is not ready on the server.", remedy)
    return seconds


def load_with_callees(client: Client, model: StoredModel, version: str = "", config: str | None = None) -> float | None:
    """Load a model and those that it may call. Return the seconds that it took, or None if it was loaded already."""
    endpoint = client.endpoint
    if endpoint.info.kind == "embedded":
        for part in (model, *model.members):
            if faults := checksum_faults(part.folder, part.config):
                remedy = "Restore the file, or correct `model_repository_agents` in the config."
                raise Failed("load-failed", model.name, f"Triton would not load {part.name}. {faults[0]}", remedy)
    if model.makes_calls and endpoint.may_load:
        for name in endpoint.callees:
            if name != model.name and not client.is_ready(name):
                # One that cannot be loaded matters only if it is called, and that call then fails.
                with progress.step(f"Loading {name}, which {model.name} may call"), suppress(RequestFailed):
                    client.load(name)
    was_loaded = bool(endpoint.callees) and client.is_ready(model.name)
    seconds = load(client, model.name, version, config)
    return None if was_loaded else seconds


def prevent_updates(client: Client, stored: StoredModel) -> None:
    """Reload the models that an update in place would harm, on someone else's server.

    That server may hold the model, or a step of it, from before its config file was last written.
    Unloading it would fail other clients' requests. So it is loaded anew with the config that it has, after which a
    load from its folder cannot be an update in place.
    """
    for model in [stored, *stored.members]:
        if client.is_ready(model.name) and reloading.dies_of_updates(served := client.config(model.name)):
            load(client, model.name, "", json.dumps(pbtxt.to_mapping(served)))


@contextmanager
def bring_up(
    endpoint: Endpoint, subject: ModelUnderTest, config: str | None = None, *, unload: bool = True
) -> Iterator[LoadedModel]:
    """Keep a model loaded during the block. `config` is JSON that replaces the model's own config."""
    with ExitStack() as stack:
        clients = {protocol: stack.enter_context(Client(endpoint, protocol)) for protocol in endpoint.protocols}
        client = next(iter(clients.values()))
        loads_others_files = endpoint.info.kind == "url" and endpoint.may_load and not config
        if loads_others_files:
            prevent_updates(client, subject.stored)
        loaded = attach(endpoint, subject, clients, load_with_callees(client, subject.stored, subject.version, config))
        if loads_others_files and reloading.lags_behind(loaded.wire.config, subject.stored.config):
            message = "%s keeps the config that it had on the server. Unload it there to have config.pbtxt read again."
            progress.log.warning(message, subject.name)
        if config:  # The repository's config is not the one that runs.
            loaded = replace(loaded, evidence=loaded.evidence.updated(artifact_digest=None, model_digest=None))
        yield loaded
        may_unload = unload and endpoint.info.kind != "url" and not endpoint.callees
        if may_unload and len(list(subject.stored.folder.parent.iterdir())) > 1:
            with suppress(Failed):  # So that the next model has the memory to itself.
                client.unload(subject.name)


def attach(
    endpoint: Endpoint, subject: ModelUnderTest, clients: dict[str, Client], load_seconds: float | None
) -> LoadedModel:
    """Return the `LoadedModel` of a model that the server has loaded already."""
    wire = WireFormat.of(next(iter(clients.values())).config(subject.name, subject.version), subject.stored.record)
    request_inputs = RequestInputs(subject, wire)
    if configs := subject.sequence_configs(wire.config):
        names = [subject.name, *(step.name for step in subject.stored.steps)]
        for client in clients.values():
            client.sequence_id_types |= dict.fromkeys(names, str if any(map(has_text_ids, configs)) else int)
    if wire.is_decoupled:
        if "grpc" not in clients:
            message = "It is decoupled, and only gRPC's streaming API reaches such a model."
            raise Unavailable("nothing-ran", subject.name, message, "Give the server's grpc:// URL.")
        clients["grpc"].decoupled.add(subject.name)
    known: dict[str, object] = {"server": endpoint.info, "load_seconds": load_seconds}
    with suppress(BadInput):  # Whatever needs the samples meets the same error.
        known |= {
            "samples_digest": request_inputs.digest,
            "sample_origin": "real" if request_inputs.dataset else "generated",
        }
    evidence = known_evidence(subject).updated(**known | _placement(endpoint, subject, wire))
    if endpoint.info.kind == "url" and wire.config.backend not in ("", evidence.backend):
        evidence = evidence.updated(backend=wire.config.backend, simulated=False)
    counts = None
    with suppress(RequestFailed):  # A server may keep no statistics.
        counts = next(iter(clients.values())).request_counts() if subject.stored.makes_calls else None
    return LoadedModel(subject, endpoint, clients, wire, request_inputs, bound_to_files(evidence, subject), counts)


def bound_to_files(evidence: E, subject: ModelUnderTest) -> E:
    """Add the digests of the model's files to the evidence.

    None are added for a URL, whose files are unknown, nor for an unrecorded version, which is not compared with its own
    source.
    """
    stored, is_remote = subject.stored, evidence.server is not None and evidence.server.kind == "url"
    if is_remote or (stored.record and not stored.is_recorded):
        return evidence
    return evidence.updated(
        artifact_digest=subject.artifact_digest(evidence.arch),
        model_digest=model_digest(stored, evidence.arch),
        weights_digest=weights_digest(stored, evidence.arch),
        spec_digest=stored.record.spec_digest if stored.record else None,
    )


def _placement(endpoint: Endpoint, subject: ModelUnderTest, wire: WireFormat) -> dict[str, object]:
    """Return where the model runs, by the served config, so that a CPU run is never called a GPU run."""
    groups = [group for group in wire.config.instance_group if group.kind == group.KIND_GPU]
    if wire.config.HasField("ensemble_scheduling") and subject.stored.has_plans:
        return {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch} if endpoint.gpus else {"device": "gpu"}
    if not groups or (endpoint.info.kind == "embedded" and not subject.stored.has_plans):
        return {"device": "cpu"}
    if not endpoint.gpus:
        return {"device": "gpu"}
    gpus = [endpoint.gpus[index] for group in groups for index in group.gpus] or endpoint.gpus
    plans = subject.stored.plans
    precision = next((plan.precision for plan in plans if plan.arch == gpus[0].arch), known_evidence(subject).precision)
    return {
        "device": " + ".join(dict.fromkeys(gpu.name for gpu in gpus)),
        "arch": gpus[0].arch,
        "precision": precision,
    }
