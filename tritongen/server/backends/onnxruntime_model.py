"""Serves `platform: "onnxruntime_onnx"` on the CPU, and refuses the configs that the native backend refuses."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils
from batching import BatchingModel, model_dims  # type: ignore[import-not-found]

_TYPES = {"float": "FP32", "float16": "FP16", "double": "FP64", "bfloat16": "BF16"}
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_DEFAULT_BATCH_SIZE = 4


def _open(path: str, config: dict[str, Any]) -> Any:
    options, parameters = onnxruntime.SessionOptions(), config.get("parameters", {})
    level = _LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level"), "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    options.intra_op_num_threads = int(parameters.get("intra_op_thread_count", {}).get("string_value", 0))
    # Each instance is a process of its own, so spinning threads would take the cores from the others.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    path = os.path.join(path, "model.onnx") if os.path.isdir(path.encode()) else path
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _described(arguments: list[Any]) -> dict[str, tuple[str, list[int]]]:
    described = {}
    for argument in arguments:
        if not argument.type.startswith("tensor("):
            raise pb_utils.TritonModelException(f"Unsupported ONNX Type '{argument.type}' for I/O '{argument.name}'")
        kind = argument.type[len("tensor(") : -1]
        shape = [size if isinstance(size, int) else -1 for size in argument.shape]
        described[argument.name] = "TYPE_" + _TYPES.get(kind, kind.upper()), shape
    return described


class TritonPythonModel(BatchingModel):  # type: ignore[misc]
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        fields = config.as_dict()
        if fields["input"] and fields["output"]:
            return config
        path = os.path.join(pb_utils.get_model_dir(), fields["default_model_filename"] or "model.onnx")
        session = _open(path, fields)
        tensors = {"input": _described(session.get_inputs()), "output": _described(session.get_outputs())}
        if all(shape[:1] == [-1] for tensor in tensors.values() for _, shape in tensor.values()):
            fields["max_batch_size"] = fields["max_batch_size"] or _DEFAULT_BATCH_SIZE
            if fields["max_batch_size"] > 1 and not {"dynamic_batching", "sequence_batching"} & set(fields):
                config.set_dynamic_batching()
        elif fields["max_batch_size"]:
            raise pb_utils.TritonModelException("model does not support batching while max_batch_size is not 0")
        batching = fields["max_batch_size"] > 0
        for role in (role for role in tensors if not fields[role]):
            for name, (data_type, shape) in tensors[role].items():
                entry = {"name": name, "data_type": data_type, "dims": shape[batching:] or [1]}
                fields[role].append({**entry, "reshape": {"shape": []}} if batching and len(shape) == 1 else entry)
        return config

    def load(self) -> None:
        self.session = _open(self.model_file("model.onnx"), self.config)
        required = _described(self.session.get_inputs())
        inputs = {**required, **_described(self.session.get_overridable_initializers())}
        outputs = _described(self.session.get_outputs())
        expected = sum(not tensor.get("optional") for tensor in self.config["input"])
        expected += len(self.config.get("batch_input", []))
        sequence = self.config.get("sequence_batching", {})
        expected += len(sequence.get("control_input", [])) + len(sequence.get("state", []))
        if expected != len(required):
            self._refuse(f"configuration expects {expected} inputs, model provides {len(required)}")
        for role, provided in (("input", inputs), ("output", outputs)):
            for tensor in self.config[role]:
                self._check(role, tensor, provided)
        self.scalars = {name for name, (_, shape) in inputs.items() if not shape}

    def _check(self, role: str, tensor: dict[str, Any], provided: dict[str, tuple[str, list[int]]]) -> None:
        name = tensor["name"]
        if name not in provided:
            self._refuse(f"unexpected inference {role} '{name}', allowed {role}s are: {', '.join(provided)}")
        if tensor.get("optional") and self.batching:
            self._refuse(f"optional input '{name}' is not supported for models that support batching")
        data_type, shape = provided[name]
        if tensor["data_type"] != data_type:
            self._refuse(f"configuration expects {tensor['data_type']} for {role} '{name}', model provides {data_type}")
        dims = model_dims(tensor, self.batching and bool(shape))
        if tensor.get("allow_ragged_batch"):
            fits = shape == [-1]
        elif not shape:
            fits = set(dims) <= {1}
        else:
            free = role == "input"
            fits = len(dims) == len(shape) and all(a == b or (free and a == -1) for a, b in zip(shape, dims))
        if not fits:
            self._refuse(f"tensor '{name}': the model expects shape {shape} but the configuration specifies {dims}")

    def _refuse(self, reason: str) -> None:
        raise pb_utils.TritonModelException(f"unable to load model '{self.name}', {reason}")

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        feed = {}
        for name, arrays in parts.items():
            array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            if array.dtype == object:
                array = np.array([item.decode() for item in array.flat], object).reshape(array.shape)
            feed[name] = array.reshape(()) if name in self.scalars else array
        answers = self.session.run(self.outputs, feed)
        return {name: array if array.ndim else array.reshape(1) for name, array in zip(self.outputs, answers)}
