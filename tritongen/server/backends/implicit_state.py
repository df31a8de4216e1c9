"""Carries each sequence's state from one request to the next.

A Python-based backend cannot write Triton's own state, so Triton sends the initial one with every request. That is
used at START, and later requests get what is kept here. All requests of a sequence reach the same instance.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from declared_tensors import states_of  # type: ignore[import-not-found]

_START, _END = 1, 2


def state_faults(config: dict[str, Any]) -> Iterator[str]:
    """Yield the uses of state that Triton gets wrong with the native backends.

    To serve those correctly here would let a broken deployment pass.
    """
    states = states_of(config)
    inputs = sorted((state["input_name"] for state in states), key=str.encode)
    for paired, state in zip(inputs, sorted(states, key=lambda state: state["output_name"].encode())):
        name, dims = state["input_name"], [int(size) for size in state["dims"]]
        shares_buffer = state.get("use_same_buffer_for_input_output")
        if paired != name and not shares_buffer:
            yield (
                f"Triton pairs states in the order of their sorted names, and would feed '{state['output_name']}' to "
                f"'{paired}' instead of '{name}'; check the pairs, or rename them so that both lists sort alike"
            )
        if shares_buffer and -1 in dims:
            yield f"Triton never updates the shape of the state '{name}', which has use_same_buffer_for_input_output"
        for initial in state.get("initial_state", ()):
            if any(size == -1 and int(first) != 1 for size, first in zip(dims, initial["dims"])):
                yield f"Triton starts each -1 of the state '{name}' at the size 1, but its initial_state has another"
    if states and config.get("model_warmup"):
        yield "Triton cannot run a model_warmup for a model with implicit state"


class States:
    def __init__(self, config: dict[str, Any]) -> None:
        scheduler = config["sequence_batching"]
        self.pairs = {state["input_name"]: state["output_name"] for state in states_of(config)}
        self.slots = scheduler.get("oldest", {}).get("max_candidate_sequences") or max(config["max_batch_size"], 1)
        self.idle_s = int(scheduler.get("max_sequence_idle_microseconds", 1e6)) / 1e6
        self.held: dict[Any, tuple[float, dict[str, Any]]] = {}
        """Each sequence's time of last use and its state, by correlation id. The least recent comes first."""

    def before(self, requests: list[Any]) -> list[dict[str, Any]]:
        """Return each request's state. The requests without an id are those that Triton puts into empty slots."""
        for request in requests:
            if request.flags() & _START:
                sent = (tensor for tensor in request.inputs() if tensor.name() in self.pairs)
                self._hold(request, {tensor.name(): tensor.as_numpy() for tensor in sent})
        states = {key: self._state_of(key) for key in (request.correlation_id() for request in requests) if key}
        first, *others = states.values()
        for name, array in first.items():
            if other_shapes := {state[name].shape for state in others} - {array.shape}:
                shape = next(iter(other_shapes))
                raise ValueError(
                    f"Triton batched sequences whose state '{name}' has the shapes {array.shape} and {shape}; "
                    "a state that changes its shape needs a max_batch_size of 0 or 1"
                )
        return [states.get(request.correlation_id()) or _blank(first) for request in requests]

    def _state_of(self, key: Any) -> dict[str, Any]:
        if key not in self.held:
            raise ValueError(f"the sequence {key} has no state; start it again")
        return self.held[key][1]

    def update(self, request: Any, outputs: dict[str, Any]) -> None:
        """Keep copies of a request's state outputs. They are views of the batch, which the next run may overwrite."""
        if request.correlation_id():
            self._hold(request, {name: outputs[output].copy() for name, output in self.pairs.items()})

    def _hold(self, request: Any, state: dict[str, Any]) -> None:
        self.held.pop(request.correlation_id(), None)
        self.held[request.correlation_id()] = time.monotonic(), state

    def release(self, requests: list[Any]) -> None:
        for request in requests:
            if request.flags() & _END:
                self.held.pop(request.correlation_id(), None)
        # Triton does not say when a sequence times out. Idle time alone does not prove it, since a request may still
        # be queued, but more sequences than slots do.
        while len(self.held) > self.slots:
            oldest = next(iter(self.held))
            if time.monotonic() - self.held[oldest][0] <= self.idle_s:
                break
            del self.held[oldest]


def _blank(state: dict[str, Any]) -> dict[str, Any]:
    return {name: np.full_like(array, b"" if array.dtype == object else 0) for name, array in state.items()}
