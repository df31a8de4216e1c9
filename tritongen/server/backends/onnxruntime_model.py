"""Serves `platform: "onnxruntime_onnx"` on the CPU, and refuses the configs that the native backend refuses."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from batching import BatchingModel, add_batcher  # type: ignore[import-not-found]
from declared_tensors import model_dims  # type: ignore[import-not-found]

_TYPES = {"float": "FP32", "float16": "FP16", "double": "FP64", "bfloat16": "BF16"}
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_DEFAULT_BATCH_SIZE = 4
_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def _number(config: dict[str, Any], key: str) -> int:
    """Return a parameter as a number. Like the native backend, read the leading digits and ignore the rest."""
    text = config.get("parameters", {}).get(key, {}).get("string_value", "0")
    digits = re.match(r"\s*[+-]?[0-9]+", text)
    if not digits:
        raise pb_utils.TritonModelException(f"failed to convert '{text}' to a number, for the parameter {key}")
    return int(digits[0])


def _switch(config: dict[str, Any], key: str) -> bool:
    text = config.get("parameters", {}).get(key, {}).get("string_value", "true")
    if text.lower() not in _SWITCHES:
        raise pb_utils.TritonModelException(f"failed to convert '{text}' to a boolean, for the parameter {key}")
    return _SWITCHES[text.lower()]


def _open(path: str, config: dict[str, Any]) -> Any:
    import onnxruntime  # Triton starts one more process to complete the config, which seldom needs it.

    options, mode = onnxruntime.SessionOptions(), _number(config, "execution_mode")
    if mode not in (0, 1):
        raise pb_utils.TritonModelException(f"the parameter execution_mode must be 0 or 1, but is {mode}")
    options.execution_mode = onnxruntime.ExecutionMode(mode)
    level = _LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level"), "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    options.intra_op_num_threads = max(_number(config, "intra_op_thread_count"), 0)
    options.inter_op_num_threads = max(_number(config, "inter_op_thread_count"), 0)
    options.enable_cpu_mem_arena = _switch(config, "enable_mem_arena")
    options.enable_mem_pattern = _switch(config, "enable_mem_pattern")
    for library in config.get("model_operations", {}).get("op_library_filename", ()):
        options.register_custom_ops_library(library)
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
        if (fields["input"] or fields.get("batch_input")) and fields["output"]:
            return config
        path = os.path.join(pb_utils.get_model_dir(), fields["default_model_filename"] or "model.onnx")
        session = _open(path, fields)
        tensors = {"input": _described(session.get_inputs()), "output": _described(session.get_outputs())}
        if all(shape[:1] == [-1] for tensor in tensors.values() for _, shape in tensor.values()):
            fields["max_batch_size"] = fields["max_batch_size"] or _DEFAULT_BATCH_SIZE
            add_batcher(config)
        elif fields["max_batch_size"]:
            raise pb_utils.TritonModelException("model does not support batching while max_batch_size is not 0")
        batching = fields["max_batch_size"] > 0
        for role in tensors:
            if not fields[role]:
                for name, (data_type, shape) in tensors[role].items():
                    entry = {"name": name, "data_type": data_type, "dims": shape[batching:] or [1]}
                    fields[role].append({**entry, "reshape": {"shape": []}} if batching and len(shape) == 1 else entry)
        return config

    def load(self) -> None:
        accelerators = self.config.get("optimization", {}).get("execution_accelerators", {})
        # `cuda` only tunes the GPU's kernels. The others are other runtimes, which may use another precision.
        on_gpu = [entry for entry in accelerators.get("gpu_execution_accelerator", ()) if entry["name"] != "cuda"]
        for accelerator in [*accelerators.get("cpu_execution_accelerator", ()), *on_gpu]:
            self.refuse_unimplemented(f"the Execution Accelerator '{accelerator['name']}'")
        self.session = _open(self.model_file("model.onnx"), self.config)
        required = _described(self.session.get_inputs())
        inputs = {**required, **_described(self.session.get_overridable_initializers())}
        outputs = _described(self.session.get_outputs())
        # The native backend counts a batch_input once, however many targets it has.
        expected = len(self.inputs) - len(self.batch_inputs) + len(self.config.get("batch_input", ()))
        expected -= sum(bool(tensor.get("optional")) for tensor in self.config["input"])
        if expected != len(required):
            self.refuse(f"configuration expects {expected} inputs, model provides {len(required)}")
        for role, provided in (("input", inputs), ("output", outputs)):
            for promise in self.promised[role]:
                self._check(role, promise, provided)
        self.scalars = {name for name, (_, shape) in inputs.items() if not shape}
        self.output_dims = {tensor["name"]: model_dims(tensor, False) or [1] for tensor in self.config["output"]}

    def _check(self, role: str, promise: Any, provided: dict[str, tuple[str, list[int]]]) -> None:
        """Refuse a declared tensor that does not fit the model.

        The native backend loads a state or a batch input that does not fit, and then fails every request.
        """
        name, field = promise.name, promise.field
        if name not in provided:
            origin = "" if field == role else f" (`{field}`)"
            self.refuse(f"unexpected inference {role} '{name}'{origin}, allowed {role}s are: {', '.join(provided)}")
        if promise.entry.get("optional") and (self.batching or field == "allow_ragged_batch"):
            self.refuse(f"optional input '{name}' is not supported for models that support batching, nor if ragged")
        data_type, shape = provided[name]
        if promise.data_type != data_type:
            self.refuse(f"configuration expects {promise.data_type} for {role} '{name}', model provides {data_type}")
        if field == "batch_output" and data_type == "TYPE_STRING":
            self.refuse_unimplemented(f"a `batch_output` of strings, as '{name}' is")
        if not self._fits(role, promise, shape):
            self.refuse(f"tensor '{name}': the model expects shape {shape} but `{field}` specifies {promise.shape}")

    def _fits(self, role: str, promise: Any, shape: list[int]) -> bool:
        dims, field = promise.shape, promise.field
        if field == "batch_output":
            return True
        if field == "allow_ragged_batch":
            return shape == [-1]
        if field == "control_input":
            return shape[self.batching :] == [1]
        if field == "state" and role == "output":  # Only a listed output has dims that a scalar could be given.
            return bool(shape) or promise.name in self.answered
        if not shape:
            return set(dims[self.batching :]) <= {1}
        if len(dims) != len(shape):
            return False
        if field == "batch_input":
            return all(a == b or -1 in (a, b) for a, b in zip(shape, dims))
        if field == "state":  # It starts with the size 1 for each -1.
            return all(a in (-1, abs(b)) for a, b in zip(shape, dims))
        return all(a == b or (role == "input" and a == -1) for a, b in zip(shape, dims))

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        feed = {}
        for name, arrays in parts.items():
            array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            if array.dtype == object:  # The native backend hands on C strings, which end at the first zero byte.
                # A state comes back as ONNX Runtime gave it, as text.
                texts = [item if isinstance(item, str) else item.partition(b"\0")[0].decode() for item in array.flat]
                array = np.array(texts, object).reshape(array.shape)
            feed[name] = array.reshape(-1)[:1].reshape(()) if name in self.scalars else array
        answers = dict(zip(self.outputs, self.session.run(self.outputs, feed)))
        return {name: array.reshape(array.shape or self.output_dims[name]) for name, array in answers.items()}
