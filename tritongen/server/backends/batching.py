"""What Triton's native backends do around a runtime: choose the file, join a batch, split the answers."""

from __future__ import annotations

import json
import os
from typing import Any, NoReturn

import triton_python_backend_utils as pb_utils
from config_fields import unimplemented  # type: ignore[import-not-found]
from declared_tensors import declared_inputs, declared_outputs, states_of  # type: ignore[import-not-found]
from implicit_state import States, state_faults  # type: ignore[import-not-found]
from ragged import batch_input, scatter  # type: ignore[import-not-found]


class BatchingModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.config = json.loads(args["model_config"])
        self.name = args["model_name"]
        self.batching = self.config["max_batch_size"] > 0
        self.device = int(args["model_instance_device_id"])
        self.group = args["model_instance_name"].rpartition("_")[0]
        self.kind = args["model_instance_kind"]
        self.folder = os.path.join(args["model_repository"], args["model_version"])
        self.promised = {"input": declared_inputs(self.config), "output": declared_outputs(self.config)}
        self.inputs = [promise.name for promise in self.promised["input"]]
        self.outputs = list(dict.fromkeys(promise.name for promise in self.promised["output"]))
        self.answered = [tensor["name"] for tensor in self.config["output"]]
        self.ragged = [promise.name for promise in self.promised["input"] if promise.field == "allow_ragged_batch"]
        self.batch_inputs = [promise for promise in self.promised["input"] if promise.field == "batch_input"]
        self._check_config()
        sources = {entry["target_name"][0]: entry["source_input"][0] for entry in self.config.get("batch_output", ())}
        self.scattered = {
            promise.name: (promise.shape, sources[promise.name])
            for promise in self.promised["output"]
            if promise.field == "batch_output"
        }
        self.states = States(self.config) if states_of(self.config) else None
        self.load()

    def _check_config(self) -> None:
        for field in unimplemented(self.config):
            self.refuse_unimplemented(f"`{field}`")
        for fault in state_faults(self.config):
            self.refuse(fault)
        if any(len(entry["target_name"]) != 1 for entry in self.config.get("batch_output", ())):
            self.refuse_unimplemented("a `batch_output` without exactly one target_name")
        for name in self.inputs:
            if self.inputs.count(name) > 1:
                self.refuse(f"the input '{name}' is named twice among the inputs, controls, states and batch inputs")

    def load(self) -> None:
        raise NotImplementedError

    def refuse(self, reason: str) -> NoReturn:
        raise pb_utils.TritonModelException(f"unable to load model '{self.name}', {reason}")

    def refuse_unimplemented(self, what: str) -> NoReturn:
        self.refuse(f"tritongen's backend does not implement {what}; use a Triton with the native backend")

    def read(self, tensor: Any) -> Any:
        return tensor.as_numpy()

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        """Run the model, and return its outputs.

        Each input is a list of arrays, to be joined along their first axis.
        """
        raise NotImplementedError

    def model_file(self, default: str, capability: str | None = None) -> str:
        """Return the path of the exact match in cc_model_filenames, or else of the default file.

        As in Triton, neither the nearest architecture nor a second file is tried.
        """
        name = self.config["cc_model_filenames"].get(capability) or self.config["default_model_filename"] or default
        path = os.path.join(self.folder, name)
        if not os.path.exists(path.encode()):  # The stub's file system encoding is ASCII.
            raise pb_utils.TritonModelException(f"unable to find '{path}' for model instance '{self.name}'")
        return path

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            parts = self._parts(requests)
            shares = self._shares(self.run(self._for_the_model(parts)), parts, len(requests))
            return [self._respond(request, share) for request, share in zip(requests, shares)]
        except Exception as error:
            return [_failure(str(error)) for _ in requests]
        finally:
            if self.states:
                self.states.release(requests)

    def _parts(self, requests: list[Any]) -> dict[str, list[Any]]:
        parts: dict[str, list[Any]] = {}
        states: list[Any] = self.states.before(requests) if self.states else [{}] * len(requests)
        for request, state in zip(requests, states):
            for tensor in request.inputs():
                name = tensor.name()
                parts.setdefault(name, []).append(state[name] if name in state else self.read(tensor))
        return parts

    def _for_the_model(self, parts: dict[str, list[Any]]) -> dict[str, list[Any]]:
        added = {name: [part.ravel() for part in parts[name]] for name in self.ragged}
        for promise in self.batch_inputs:
            shapes = [part.shape for part in parts[promise.entry["source_input"][0]]]
            added[promise.name] = [batch_input(promise.entry, shapes)]
        return {**parts, **added}

    def _shares(self, outputs: dict[str, Any], parts: dict[str, list[Any]], count: int) -> list[Any]:
        """Return each request's outputs, or its error. As in the native backends, extra rows are dropped."""
        pieces = {
            name: scatter(name, outputs.pop(name), dims, [part.shape for part in parts[source]])
            for name, (dims, source) in self.scattered.items()
        }
        shares, end = [], 0
        for index in range(count):
            share: Any = outputs
            if self.batching:
                start, end = end, end + len(parts[self.inputs[0]][index])
                share = _rows(outputs, start, end)
            if pieces and isinstance(share, dict):
                share = {**share, **{name: scattered[index] for name, scattered in pieces.items()}}
            shares.append(share)
        return shares

    def _respond(self, request: Any, share: dict[str, Any] | str) -> Any:
        if isinstance(share, str):
            return _failure(share)
        if self.states:
            self.states.update(request, share)
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, share[name]) for name in self.answered])


def _rows(outputs: dict[str, Any], start: int, end: int) -> dict[str, Any] | str:
    for name, array in outputs.items():
        if len(array) < end:
            return f"failed to split the output tensor '{name}': it has {len(array)} of {end} rows"
    return {name: array[start:end] for name, array in outputs.items()}


def _failure(message: str) -> Any:
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message))


def add_batcher(config: Any) -> None:
    """Turn dynamic batching on if the config names no scheduler, as the native backends' autocomplete does."""
    fields = config.as_dict()
    if fields["max_batch_size"] > 1 and not {"dynamic_batching", "sequence_batching"} & set(fields):
        config.set_dynamic_batching()
