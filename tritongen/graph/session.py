"""ONNX Runtime on the CPU: the reference that everything else is compared with."""

import ctypes
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tritongen import interrupts
from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.datatypes import DATATYPES
from tritongen.graph.load_errors import Unloadable
from tritongen.graph.onnx_file import load_model
from tritongen.graph.plugins import replace_plugins
from tritongen.parallel import usable_cores
from tritongen.records.interface import Tensor

_TYPES = {f"tensor({kind.onnxruntime})": name for name, kind in DATATYPES.items()}


class RunError(Exception):
    """The model rejected these inputs."""

    def __init__(self, text: str) -> None:
        node = re.search(r"while running (\w+) node\. Name:'(.*?)' Status Message: (.*)", text, re.DOTALL)
        self.node = f"{node[1]} node '{node[2]}'" if node else None
        super().__init__(f"{self.node}: {_plain(node[3])}" if node else _plain(text))


class Session:
    def __init__(
        self, model: Path, subject: str, *, basic: bool = False, as_listed: bool = False, threads: int | None = None
    ) -> None:
        """Load a model. With `basic`, nothing is fused: fused Q/DQ kernels round differently on different CPUs.

        With `as_listed`, the nodes run in the order of the file. Several threads may run one session at once.
        """
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # By itself it would count the host's cores, also in a container that has few of them.
        options.intra_op_num_threads = threads or usable_cores()
        # Idle threads would spin, and take the cores from a server that is being measured.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        if as_listed:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        if basic:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        try:
            self._session = _load(model, options)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            message = f"ONNX Runtime {onnxruntime.__version__} cannot load it: {_plain(str(error))}"
            raise Unloadable(subject, message, str(error)) from error
        self._stoppable = stoppable = onnxruntime.RunOptions()
        interrupts.also(lambda: setattr(stoppable, "terminate", True))
        self.inputs = tuple(map(_tensor, self._session.get_inputs()))
        self.outputs = tuple(map(_tensor, self._session.get_outputs()))

    def run(self, feed: Feed) -> Feed:
        names, options = [tensor.name for tensor in self.outputs], self._stoppable
        try:
            if all(tensor.datatype != "BF16" for tensor in self.inputs + self.outputs):
                return dict(zip(names, self._session.run(names, feed, options), strict=True))
            values = self._session.run_with_ort_values(names, {n: _ort_value(a) for n, a in feed.items()}, options)
            return {t.name: _array(t, value) for t, value in zip(self.outputs, values, strict=True)}
        except Exception as error:
            raise RunError(str(error)) from error


def _load(path: Path, options: Any) -> Any:
    """Create a session. A TensorRT plugin runs as standard operators, if it has a replacement."""
    load = partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    try:
        return load(str(path))
    except Exception:
        if not replace_plugins(model := load_model(path)):
            raise
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return load(model.SerializeToString())


def _tensor(argument: Any) -> Tensor:
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in argument.shape)
    return Tensor(name=argument.name, datatype=_TYPES.get(argument.type, argument.type), shape=shape)


def _ort_value(array: Array) -> Any:
    """ONNX Runtime converts no bfloat16 to or from NumPy, so it travels as raw memory."""
    if array.dtype != numpy_type("BF16"):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = np.ascontiguousarray(array).view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, DATATYPES["BF16"].onnx)


def _array(tensor: Tensor, value: Any) -> Array:
    if tensor.datatype != "BF16":
        return np.asarray(value.numpy())
    raw = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return np.frombuffer(raw, numpy_type("BF16")).reshape(value.shape())


def _plain(text: str) -> str:
    """Return an error's text without the status prefix and the C++ locations and signatures."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", text)
    text = re.sub(r"\S*\.(?:cc|h):\d+ .{0,300}?::<lambda\(.*?\)> ", "", text)
    text = re.sub(r"\S*\.(?:cc|h):\d+ (?:[^()]{0,200}\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )", "", text)
    return " ".join(text.split())[:400].rstrip(".") + "."
