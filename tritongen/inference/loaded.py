"""A model under test, once a server has loaded it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tritongen.accuracy.answers import shifted
from tritongen.accuracy.judge import Judge, worst_score
from tritongen.accuracy.limits import Arithmetic, Limits, coarsest
from tritongen.accuracy.reference_stats import Outputs, outputs_for
from tritongen.data.arrays import Feed, is_identical
from tritongen.inference.request_inputs import RequestInputs
from tritongen.inference.simulation import Simulation, limits_of
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.records.base import Precision
from tritongen.records.results import Evidence
from tritongen.records.sequencing import Mark
from tritongen.repository.config import served_tensors
from tritongen.repository.listing import StoredModel
from tritongen.repository.sequence_batching import open_sequences
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.spec.schema import Settings

_MOST_CONFIG_MISMATCHES = 3


@dataclass(frozen=True)
class LoadedModel:
    subject: ModelUnderTest
    endpoint: Endpoint
    connections: dict[str, Client]
    """A client for each of the server's protocols."""
    wire: WireFormat
    request_inputs: RequestInputs
    evidence: Evidence
    counts_at_start: Counter[str] | None = None
    """Every model's request count from before this one's first request. Set only if this one calls others."""
    config_mismatches: dict[str, None] = field(default_factory=dict)
    """How the responses so far departed from the types and shapes in the config."""
    met_shapes: set[object] = field(default_factory=set)
    """The batches for which a backend that compiles while it serves has compiled its kernels."""

    @property
    def clients(self) -> dict[str, Client]:
        """The connections that reach this model. Only gRPC reaches a decoupled one."""
        return {"grpc": self.connections["grpc"]} if self.wire.is_decoupled else self.connections

    @property
    def version(self) -> int:
        return self.evidence.version or self.subject.stored.version

    @property
    def client(self) -> Client:
        return next(iter(self.clients.values()))

    @cached_property
    def is_repeatable(self) -> bool:
        """Does a request get the same answer each time? Where there is no graph to tell, the server is asked."""
        subject = self.subject
        interfaces = [subject.interface, *subject.stored.probed_interfaces]
        if not all(interface.deterministic for interface in interfaces if interface):
            return False
        has_graphs = all(map(_is_known, [subject.stored, *subject.stored.steps]))
        if has_graphs or subject.reference_location or subject.is_held_to_answers:
            return True
        feed = self.request_inputs.make(1, 0)
        try:
            first, *others = (self.infer(feed) for _ in range(3))
        except RequestFailed:  # The checks will meet the same refusal.
            return True
        judge = Judge(replace(self.outputs, names=list(first)), self.limits)
        for other in others:
            judge.add(feed, other, first)
        return all(is_identical(other, first) for other in others) or worst_score(judge.scores()).passed

    def called(self) -> tuple[str, ...]:
        """Return the models, other than its steps, that have had requests since it was loaded, if it makes calls."""
        stored = self.subject.stored
        if self.counts_at_start is None:
            names = stored.named_callees
        else:
            names = set(self.client.request_counts() - self.counts_at_start)
        return tuple(sorted(names - {stored.name, *(step.name for step in stored.steps)}))

    def callees(self) -> list[StoredModel]:
        """Return the models that this one has surely called.

        Someone else's server has other clients too, so there only the models that this one names count.
        """
        names = set(self.called())
        if self.endpoint.info.kind == "url":
            names &= self.subject.stored.named_callees
        return [model for model in self.subject.stored.siblings() if model.name in names] if names else []

    @cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.subject, self.evidence.arch)

    @cached_property
    def step_simulations(self) -> list[Simulation]:
        """The simulations of the model and of each of its members."""
        steps = (ModelUnderTest(member, Settings()) for member in self.subject.stored.members)
        return [self.simulation, *(Simulation(step, self.evidence.arch) for step in steps)]

    @property
    def precision(self) -> Precision:
        """The lowest precision that the model, or one of its steps, runs in here."""
        return coarsest(*(simulation.precision for simulation in self.step_simulations))

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return self.arithmetic_so_far()

    def arithmetic_so_far(self) -> Arithmetic:
        """Return the coarsest arithmetic that the answers pass through, counting the models called so far."""
        callees = self.callees()
        precisions: list[Arithmetic] = [self.precision]
        precisions += [Simulation(ModelUnderTest(model, Settings()), self.evidence.arch).precision for model in callees]
        if any(callee.needs_gpu for callee in callees) or self.evidence.device != "cpu":
            precisions.append("tf32")
        types = [interface.client_types for interface in self.subject.stored.probed_interfaces]
        if any(client_types and "FP16" in client_types.datatypes.values() for client_types in types):
            precisions.append("fp16")
        return coarsest(*precisions)

    @cached_property
    def limits(self) -> Limits:
        # Expected outputs come from another framework or device, which rounds as freely as a GPU does.
        arithmetic = coarsest(self.arithmetic, "tf32") if self.subject.expected else self.arithmetic
        return limits_of(self.step_simulations, arithmetic, self.subject.settings)

    @property
    def is_upset_by_generated_inputs(self) -> bool:
        """Were its scales chosen on unknown samples, whose ranges the generated inputs may well exceed?"""
        return self.request_inputs.dataset is None and self.limits.slack > 1

    @cached_property
    def outputs(self) -> Outputs:
        """The outputs to judge: those that the server lists, and those that were built, listed or not."""
        subject, record = self.subject, self.subject.stored.record
        built = [tensor.name for tensor in served_tensors(record)[1]] if record else []
        names = list(dict.fromkeys([*(entry.name for entry in self.wire.config.output), *built]))
        by_row, is_generated = self.wire.max_batch_size > 0, self.request_inputs.dataset is None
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
        return shifted(answer, self.subject.reference_answer(feed, None), simulated)

    def infer(self, feed: Feed, protocol: str | None = None, mark: Mark | None = None) -> Feed:
        return self.infer_at_once([feed], protocol, [mark] if mark else [])[0]

    def infer_at_once(
        self, feeds: Sequence[Feed], protocol: str | None = None, marks: Sequence[Mark] = ()
    ) -> list[Feed]:
        return list(map(self.wire.joined, self.send(list(map(self.wire.request, feeds)), protocol, marks)))

    def send(
        self,
        requests: Sequence[Feed],
        protocol: str | None = None,
        marks: Sequence[Mark] = (),
        output: str | None = None,
    ) -> list[list[Feed]]:
        """Send requests that have the form in which they travel, all at once, and return the responses to each."""
        client = self.clients[protocol] if protocol else self.client
        answers = client.responses(self.subject.name, self.subject.version, requests, marks, output)
        for responses in answers:
            for response in responses:
                if len(self.config_mismatches) < _MOST_CONFIG_MISMATCHES:
                    self.config_mismatches.update(dict.fromkeys(self.wire.config_mismatches(response)))
        return answers


def _is_known(model: StoredModel) -> bool:
    """Is there a graph, or code of tritongen's own, that says what it computes?"""
    return model.traits.serves in ("onnx", "steps") or bool(model.onnx_record or model.built_in_step)
