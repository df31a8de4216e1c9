"""What Triton's native backends do around a runtime: choose the file, join a batch, split the answers."""

from __future__ import annotations

import json
import os
from typing import Any

import triton_python_backend_utils as pb_utils


class BatchingModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.config = json.loads(args["model_config"])
        self.name = args["model_name"]
        self.batching = self.config["max_batch_size"] > 0
        self.device = int(args["model_instance_device_id"])
        self.kind = args["model_instance_kind"]
        self.inputs = [tensor["name"] for tensor in self.config["input"]]
        self.outputs = [tensor["name"] for tensor in self.config["output"]]
        self.folder = os.path.join(args["model_repository"], args["model_version"])
        self.load()

    def load(self) -> None:
        raise NotImplementedError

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
            rows = [len(part) for part in parts[self.inputs[0]]]
            for name, array in outputs.items():
                if len(array) != sum(rows):
                    raise ValueError(f"output '{name}' has {len(array)} rows for a batch of {sum(rows)}")
            responses, start = [], 0
            for count in rows:
                responses.append(_response(outputs, slice(start, start + count)))
                start += count
            return responses
        except Exception as error:
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error))) for _ in requests]


def _response(outputs: dict[str, Any], rows: slice) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array[rows]) for name, array in outputs.items()])


def model_dims(tensor: dict[str, Any], batching: bool) -> list[int]:
    """The shape that a config entry promises the model."""
    dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return [-1] * batching + [int(size) for size in dims]
