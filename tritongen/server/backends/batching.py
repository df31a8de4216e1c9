"""What Triton's native backends do around a runtime: choose the file, join a batch, split the answers."""

from __future__ import annotations

import json
import os
from typing import Any, NoReturn

import triton_python_backend_utils as pb_utils


class BatchingModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.config = json.loads(args["model_config"])
        self.name = args["model_name"]
        self.batching = self.config["max_batch_size"] > 0
        self.device = int(args["model_instance_device_id"])
        self.group = args["model_instance_name"].rpartition("_")[0]
        self.kind = args["model_instance_kind"]
        self.inputs = [tensor["name"] for tensor in self.config["input"]]
        self.outputs = [tensor["name"] for tensor in self.config["output"]]
        self.folder = os.path.join(args["model_repository"], args["model_version"])
        for field in _unimplemented(self.config):
            self.refuse_unimplemented(f"`{field}`")
        self.load()

    def load(self) -> None:
        raise NotImplementedError

    def refuse(self, reason: str) -> NoReturn:
        raise pb_utils.TritonModelException(f"unable to load model '{self.name}', {reason}")

    def refuse_unimplemented(self, what: str) -> NoReturn:
        self.refuse(f"tritongen's backend does not implement {what}; use a Triton with the native backend")

    def read(self, tensor: Any) -> Any:
        return tensor.as_numpy()

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        """From each input's arrays, one for each request, to each output for all of them."""
        raise NotImplementedError

    def model_file(self, default: str, capability: str | None = None) -> str:
        """An exact match in cc_model_filenames, else the default; nothing nearest, and no second try."""
        name = self.config["cc_model_filenames"].get(capability) or self.config["default_model_filename"] or default
        path = os.path.join(self.folder, name)
        if not os.path.exists(path.encode()):  # The stub's file system encoding is ASCII.
            raise pb_utils.TritonModelException(f"unable to find '{path}' for model instance '{self.name}'")
        return path

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            parts: dict[str, list[Any]] = {}
            for request in requests:
                for tensor in request.inputs():
                    parts.setdefault(tensor.name(), []).append(self.read(tensor))
            outputs = self.run(parts)
            if not self.batching:
                return [_response(outputs, slice(None))]
            responses, start = [], 0
            for part in parts[self.inputs[0]]:
                responses.append(_share(outputs, slice(start, start + len(part))))
                start += len(part)
            return responses
        except Exception as error:
            return [_failure(str(error)) for _ in requests]


def _unimplemented(config: dict[str, Any]) -> list[str]:
    """The fields in use that the native backends act on, and that would give wrong answers if they were ignored."""
    sequences = config.get("sequence_batching", {})
    used = {
        "state": sequences.get("state"),
        "control_input": sequences.get("control_input"),
        "batch_input": config.get("batch_input"),
        "batch_output": config.get("batch_output"),
        "allow_ragged_batch": any(tensor.get("allow_ragged_batch") for tensor in config["input"]),
        "decoupled": config.get("model_transaction_policy", {}).get("decoupled"),
    }
    return [field for field, value in used.items() if value]


def _share(outputs: dict[str, Any], rows: slice) -> Any:
    """One request's rows. As in the native backends, too few rows are an error, and extra ones are dropped."""
    for name, array in outputs.items():
        if len(array) < rows.stop:
            return _failure(f"failed to split the output tensor '{name}': it has {len(array)} of {rows.stop} rows")
    return _response(outputs, rows)


def _failure(message: str) -> Any:
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message))


def _response(outputs: dict[str, Any], rows: slice) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array[rows]) for name, array in outputs.items()])


def add_batcher(config: Any) -> None:
    """While they complete a config, the native backends turn dynamic batching on if it names no scheduler."""
    fields = config.as_dict()
    if fields["max_batch_size"] > 1 and not {"dynamic_batching", "sequence_batching"} & set(fields):
        config.set_dynamic_batching()


def model_dims(tensor: dict[str, Any], batching: bool) -> list[int]:
    """The shape that a config entry promises the model."""
    dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return [-1] * batching + [int(size) for size in dims]
