"""A subject once a server has loaded it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from tritongen import pbtxt, progress
from tritongen.accuracy.baseline import Outputs, outputs_for
from tritongen.accuracy.limits import Arithmetic, Limits, coarsest
from tritongen.data.arrays import Feed, is_float
from tritongen.errors import Failed
from tritongen.inference.simulation import Simulation, limits_of
from tritongen.inference.traffic import Traffic
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import Wire
from tritongen.records.base import Precision
from tritongen.records.results import Evidence
from tritongen.records.sequencing import Mark
from tritongen.repository.config import served_tensors
from tritongen.repository.fingerprint import model_digest, weights_digest
from tritongen.repository.sequence_batching import has_text_ids, open_sequences
from tritongen.server import reloading
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.spec.schema import Settings
from tritongen.targets.backends import backend

E = TypeVar("E", bound=Evidence)


@dataclass(frozen=True)
class LoadedModel:
    subject: ModelUnderTest
    endpoint: Endpoint
    clients: dict[str, Client]
    wire: Wire
    traffic: Traffic
    evidence: Evidence

    @property
    def client(self) -> Client:
        return next(iter(self.clients.values()))

    @property
    def is_repeatable(self) -> bool:
        interfaces = [self.subject.interface, *(record.interface for record in self.subject.stored.records)]
        return all(interface.deterministic for interface in interfaces if interface)

    @cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.subject, self.evidence.arch)

    @cached_property
    def step_simulations(self) -> list[Simulation]:
        """Its own, and that of each of its steps."""
        steps = (ModelUnderTest(member, Settings()) for member in self.subject.stored.members)
        return [self.simulation, *(Simulation(step, self.evidence.arch) for step in steps)]

    @property
    def precision(self) -> Precision:
        """The lowest that it, or one of its steps, runs in here."""
        return coarsest(*(simulation.precision for simulation in self.step_simulations))

    @cached_property
    def limits(self) -> Limits:
        subject = self.subject
        precisions: list[Arithmetic] = [self.precision]
        # Expected outputs come from another framework or device, which rounds as freely as a GPU does.
        if self.evidence.device != "cpu" or subject.expected is not None:
            precisions.append("tf32")
        types = [record.interface.client_types for record in subject.stored.records]
        if any(own and "FP16" in own.datatypes.values() for own in types):
            precisions.append("fp16")
        return limits_of(self.step_simulations, coarsest(*precisions), subject.settings)

    @property
    def is_upset_by_generated_inputs(self) -> bool:
        """Were its scales chosen on unknown samples, whose ranges the generated inputs may well exceed?"""
        return self.traffic.dataset is None and self.limits.slack > 1

    @cached_property
    def outputs(self) -> Outputs:
        """Those that the server lists, and those that were built, whether it lists them or not."""
        subject, record = self.subject, self.subject.stored.record
        built = [tensor.name for tensor in served_tensors(record)[1]] if record else []
        names = list(dict.fromkeys([*(entry.name for entry in self.wire.config.output), *built]))
        by_row, is_generated = self.wire.max_batch_size > 0, self.traffic.dataset is None
        carried = subject.interface.carried_outputs if subject.interface else ()
        return outputs_for(
            names, by_row, subject.settings, subject.class_names, is_generated=is_generated, carried=carried
        )

    @property
    def open_sequences(self) -> int:
        """How many sequences it keeps open at once; 0 if it takes none."""
        return min(map(open_sequences, self.subject.sequence_configs(self.wire.config)), default=0)

    def simulated_around(self, feed: Feed, answer: Feed) -> Feed | None:
        """Return `answer` with the simulation's error added, for an answer that is not the reference's."""
        simulated = self.simulation.run(feed)
        if simulated is None:
            return None
        reference = self.subject.reference_answer(feed, None)
        shifted = dict(answer)
        for name in answer.keys() & reference.keys():
            if is_float(answer[name]) and answer[name].size == reference[name].size == simulated[name].size:
                error = simulated[name].astype(np.float64) - reference[name]
                shifted[name] = answer[name] + np.nan_to_num(error).reshape(answer[name].shape)
            else:
                shifted[name] = simulated[name]
        return shifted

    def infer(self, feed: Feed, protocol: str | None = None, mark: Mark | None = None) -> Feed:
        client = self.clients[protocol] if protocol else self.client
        return client.infer(self.subject.name, self.subject.version, self.wire.request(feed), mark)


def known_evidence(subject: ModelUnderTest) -> Evidence:
    """What can be said without a server."""
    record = subject.stored.record
    if record is None:
        return Evidence(model=subject.name, backend=subject.stored.backend, version=subject.stored.chosen_version)
    return Evidence(
        model=record.name,
        source_model=record.model,
        version=subject.stored.version,
        backend=record.backend,
        precision=record.precision,
        triton=record.triton,
        simulated=backend(record.backend).serves == "onnx" and record.precision != record.interface.precision,
        tensorrt=record.plans[0].toolchain.version if record.plans else None,
    )


def load(client: Client, name: str, version: str, config: str | None = None) -> float | None:
    """The seconds that loading took; None on a server that is not ours to change."""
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


def _prevent_updates(client: Client, subject: ModelUnderTest) -> None:
    """Someone else's server may hold the model, or a step of it, from before its config file was last written.

    Unloading it would fail other clients' requests. So it is loaded anew with the config that it has, after which a
    load from its folder cannot be an update in place.
    """
    for model in [subject.stored, *subject.stored.members]:
        if client.is_ready(model.name) and reloading.dies_of_updates(served := client.config(model.name)):
            load(client, model.name, "", json.dumps(pbtxt.to_mapping(served)))


@contextmanager
def bring_up(
    endpoint: Endpoint, subject: ModelUnderTest, config: str | None = None, *, unload: bool = True
) -> Iterator[LoadedModel]:
    """`config` is JSON that stands in for the model's own."""
    with ExitStack() as stack:
        clients = {protocol: stack.enter_context(Client(endpoint, protocol)) for protocol in endpoint.protocols}
        client = next(iter(clients.values()))
        loads_others_files = endpoint.info.kind == "url" and endpoint.may_load and not config
        if loads_others_files:
            _prevent_updates(client, subject)
        live = attach(endpoint, subject, clients, load(client, subject.name, subject.version, config))
        if loads_others_files and reloading.lags_behind(live.wire.config, subject.stored.config):
            message = "%s keeps the config that it had on the server. Unload it there to have config.pbtxt read again."
            progress.log.warning(message, subject.name)
        if config:  # The repository's config is not the one that runs.
            live = replace(
                live, evidence=live.evidence.model_copy(update={"artifact_digest": None, "model_digest": None})
            )
        yield live
        if unload and endpoint.info.kind != "url" and len(list(subject.stored.folder.parent.iterdir())) > 1:
            with suppress(Failed):  # So that the next model has the memory to itself.
                client.unload(subject.name)


def attach(
    endpoint: Endpoint, subject: ModelUnderTest, clients: dict[str, Client], load_seconds: float | None
) -> LoadedModel:
    """For a model that the server has loaded."""
    wire = Wire.of(next(iter(clients.values())).config(subject.name, subject.version), subject.stored.record)
    traffic = Traffic(subject, wire)
    if configs := subject.sequence_configs(wire.config):
        names = [subject.name, *(member.name for member in subject.stored.members)]
        for client in clients.values():
            client.sequence_id_types |= dict.fromkeys(names, str if any(map(has_text_ids, configs)) else int)
    known = {
        "server": endpoint.info,
        "load_seconds": load_seconds,
        "samples_digest": traffic.digest,
        "sample_origin": "real" if traffic.dataset else "generated",
    }
    evidence = known_evidence(subject).model_copy(update=known | _placement(endpoint, subject, wire))
    if endpoint.info.kind == "url" and wire.config.backend not in ("", evidence.backend):
        evidence = evidence.model_copy(update={"backend": wire.config.backend, "simulated": False})
    return LoadedModel(subject, endpoint, clients, wire, traffic, bound_to_files(evidence, subject))


def bound_to_files(evidence: E, subject: ModelUnderTest) -> E:
    """Nothing is known of the files behind a URL, and an unrecorded version is not compared with its own source."""
    stored, is_remote = subject.stored, evidence.server is not None and evidence.server.kind == "url"
    if is_remote or (stored.record and not stored.is_recorded):
        return evidence
    digests = {
        "artifact_digest": subject.artifact_digest(evidence.arch),
        "model_digest": model_digest(stored, evidence.arch),
        "weights_digest": weights_digest(stored, evidence.arch),
    }
    return evidence.model_copy(update=digests)


def _placement(endpoint: Endpoint, subject: ModelUnderTest, wire: Wire) -> dict[str, object]:
    """Where it runs, by what the server made of the config: a CPU run is never called a GPU run."""
    groups = [group for group in wire.config.instance_group if group.kind == group.KIND_GPU]
    if wire.config.HasField("ensemble_scheduling") and subject.stored.has_plans:
        return {"device": endpoint.gpus[0].name, "arch": endpoint.gpus[0].arch} if endpoint.gpus else {"device": "gpu"}
    if not groups or (endpoint.info.kind == "embedded" and not subject.stored.has_plans):
        return {"device": "cpu"}
    if not endpoint.gpus:
        return {"device": "gpu"}
    gpus = [endpoint.gpus[index] for group in groups for index in group.gpus] or endpoint.gpus
    plans = subject.stored.record.plans if subject.stored.record else ()
    precision = next((plan.precision for plan in plans if plan.arch == gpus[0].arch), known_evidence(subject).precision)
    return {
        "device": " + ".join(dict.fromkeys(gpu.name for gpu in gpus)),
        "arch": gpus[0].arch,
        "precision": precision,
    }
