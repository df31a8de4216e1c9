"""How far a model's new answers may be from its recorded ones: by its own noise, or by what its precision explains."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from tritongen.accuracy.answers import Simulate, shifted, simulated_together
from tritongen.accuracy.limits import TRAITS, Arithmetic, coarsest
from tritongen.data.arrays import Feed
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import one_sequence
from tritongen.inference.simulation import limits_of
from tritongen.server.client import RequestFailed, new_sequence_id
from tritongen.validation.oracle import Oracle


class ReplayLimits:
    """The limits of a replay, and the source model's and the simulation's answers that they rest on."""

    def __init__(self, loaded: LoadedModel, recorded: Arithmetic, *, is_noisy: bool) -> None:
        self._loaded = loaded
        arithmetic = coarsest(loaded.arithmetic, recorded)
        self.limits = limits_of(loaded.step_simulations, arithmetic, loaded.subject.settings)
        # The simulation is of the precision that it has now, which says nothing about a coarser one that it had.
        self._simulates = not is_noisy and arithmetic in ("tf32", loaded.arithmetic)
        if is_noisy:
            least_error = max(self.limits.least_error, TRAITS[arithmetic].assumed_error)
            self.limits = replace(self.limits, precision=coarsest(arithmetic, "tf32"), least_error=least_error)

    @property
    def has_whole_source(self) -> bool:
        """Can source models compute the whole answer? Not in an ensemble with a step that only the server can run."""
        oracle = self._oracle
        return oracle is not None and not (oracle.pipeline and oracle.pipeline.steps_without_source)

    def simulations(self, requests: Sequence[Feed], recorded: Sequence[Feed]) -> list[Simulate | None]:
        """Return, for each request of a conversation, its recorded answer with a right conversion's error."""
        if not (self._simulates and self._oracle):
            return [None] * len(requests)

        def simulate_all() -> list[Feed | None]:
            answers = zip(recorded, self.source_answers(requests), self._through_oracle(requests, True), strict=True)
            return [shifted(old, right, moved) if right and moved else None for old, right, moved in answers]

        return list(simulated_together(simulate_all, len(requests)))

    def source_answers(self, requests: Sequence[Feed]) -> list[Feed | None]:
        """Return the source model's answer to each request, or None for each if it is missing or rejects one."""
        return self._through_oracle(requests, is_simulated=False)

    def _through_oracle(self, requests: Sequence[Feed], is_simulated: bool) -> list[Feed | None]:
        loaded, oracle = self._loaded, self._oracle
        if oracle:
            reference = loaded.subject.reference
            inputs = loaded.subject.sent_inputs(reference.inputs) if reference else None
            feeds = [
                loaded.wire.for_source(request, inputs) if inputs else loaded.wire.inner(request)
                for request in requests
            ]
            steps = one_sequence(feeds, new_sequence_id())
            ask = oracle.simulate if is_simulated else oracle.answer
            with suppress(BadInput, RequestFailed):
                return [ask(feed, mark if loaded.open_sequences else None) for feed, mark in steps]
        return [None] * len(requests)

    @cached_property
    def _oracle(self) -> Oracle | None:
        """The oracle, or None unless a source model stands behind the model or one of its steps."""
        with suppress(BadInput):
            oracle = Oracle(self._loaded)
            if self._loaded.subject.source or (oracle.pipeline and oracle.pipeline.has_sources):
                return oracle
        return None
