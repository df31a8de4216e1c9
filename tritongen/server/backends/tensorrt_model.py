"""Serves TensorRT plans, classic or RTX according to the folder that this file is installed in."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import time
from typing import Any

import triton_python_backend_utils as pb_utils
from batching import BatchingModel, model_dims  # type: ignore[import-not-found]
from cuda.bindings import driver
from cuda_memory import Buffer, call, open_device  # type: ignore[import-not-found]
from request_memory import Located, SharedPool, keep_freed_memory  # type: ignore[import-not-found]
from rtx_kernels import Kernels  # type: ignore[import-not-found]

# Last on the path, so that the server's own NumPy 1.x stays in front of the one beside TensorRT.
sys.path.extend(filter(None, os.environ.get("TRITONGEN_TENSORRT_PATH", "").split(os.pathsep)))
trt: Any = importlib.import_module(os.path.basename(os.path.dirname(__file__)))

_MOST_GRAPHS = 64
_COMPILING_S = 0.1
_TYPES = {"FLOAT": "TYPE_FP32", "HALF": "TYPE_FP16"}


class _Logger(trt.ILogger):  # type: ignore[misc]
    first_error = ""

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.first_error = self.first_error or message

    def failure(self, what: str) -> Exception:
        reason, self.first_error = self.first_error, ""
        return RuntimeError(f"{what}: {reason}")


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose shape depends on the data."""

    def __init__(self, buffer: Any) -> None:
        super().__init__()
        self.buffer = buffer
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: int, size: int, *_: Any) -> int:
        self.buffer.reserve(size)
        return int(self.buffer.device)

    reallocate_output_async = reallocate_output

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class _Profile:
    """One optimization profile, with an execution context of its own."""

    def __init__(self, model: TritonPythonModel, index: int) -> None:
        wants_graphs = model.config.get("optimization", {}).get("cuda", {}).get("graphs")
        self.graphs: dict[tuple[Any, ...], Any] | None = {} if wants_graphs else None
        if model.kernels:
            self.settings, self.graphs = model.kernels.settings(waits=model.warmups > 0, graphs=wants_graphs), None
            self.context = model.engine.create_execution_context(self.settings)
        else:
            self.context = model.engine.create_execution_context()
        if self.context is None:
            raise model.logger.failure("unable to create an execution context")
        if index:
            self.context.set_optimization_profile_async(index, int(model.stream))
        self.ranges = [[tuple(s) for s in model.engine.get_tensor_profile_shape(n, index)] for n in model.inputs]
        self.shapes: tuple[Any, ...] | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self.allocators: dict[str, _Allocator] = {}

    def launch(self, stream: Any) -> bool:
        graphs = None if self.allocators else self.graphs
        if graphs and graphs.get(self.shapes or ()):
            call(driver.cuGraphLaunch, graphs[self.shapes or ()], stream)
            return True
        launched = bool(self.context.execute_async_v3(int(stream)))
        # Captured only after a real run at these shapes, in which TensorRT does what a graph cannot hold.
        if launched and graphs is not None and self.shapes not in graphs and len(graphs) < _MOST_GRAPHS:
            call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            captured = self.context.execute_async_v3(int(stream))
            status, graph = driver.cuStreamEndCapture(stream)
            is_usable = captured and status == driver.CUresult.CUDA_SUCCESS
            graphs[self.shapes or ()] = call(driver.cuGraphInstantiate, graph, 0) if is_usable else None
        return launched

    def distance(self, shapes: tuple[Any, ...]) -> float:
        """From the opt shapes; infinite if the profile does not admit these."""
        total = 0.0
        for shape, (low, opt, high) in zip(shapes, self.ranges):
            if not all(a <= size <= b for a, size, b in zip(low, shape, high)):
                return float("inf")
            total += sum(abs(size - best) for size, best in zip(shape, opt))
        return total


class TritonPythonModel(BatchingModel):  # type: ignore[misc]
    profiles: list[_Profile]

    def load(self) -> None:
        if self.kind != "GPU":
            self._refuse("TensorRT backend supports only GPU device")
        self.cuda_context, capability = open_device(self.device)
        self.stream = call(driver.cuStreamCreate, 1)
        self.logger = _Logger()
        self.runtime = trt.Runtime(self.logger)
        self._apply_server_flags()
        path = self.model_file("model.plan", capability)
        with open(path.encode(), "rb") as file:
            plan = file.read()
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise self.logger.failure(f"unable to load plan file {path}")
        self._check_tensors()
        self.kernels = Kernels(trt, self.engine, plan, capability) if trt.__name__ == "tensorrt_rtx" else None
        del plan
        self.warmups = sum(max(sample.get("count", 1), 1) for sample in self.config.get("model_warmup", ()))
        self._open_profiles()
        limit = max(min(high[0] for _, _, high in profile.ranges) for profile in self.profiles)
        if self.config["max_batch_size"] > limit:
            self._refuse(f"configuration specified a larger max-batch, but the engine only supports {limit}")
        names = self.inputs + self.outputs
        self.buffers = {name: Buffer(trt.nptype(self.engine.get_tensor_dtype(name))) for name in names}
        # Where pinning is refused, the driver stages the copy instead.
        self.pool = SharedPool(lambda address, size: driver.cuMemHostRegister(address, size, 0))
        keep_freed_memory()

    def finalize(self) -> None:
        if self.kernels:
            self.profiles = []
            self.kernels.save()

    def _open_profiles(self) -> None:
        listed = [int(index) for group in self.config["instance_group"] for index in group.get("profile", [])]
        # Triton allows `profile` only with tensorrt_plan, so an RTX plan is served with all that it has.
        every = range(self.engine.num_optimization_profiles if self.kernels else 1)
        self.profiles = []  # Frees the old contexts first.
        self.profiles += [_Profile(self, index) for index in dict.fromkeys(listed) or every]
        if self.kernels:
            self.kernels.save()

    def _apply_server_flags(self) -> None:
        for flag in os.environ.get("TRITONGEN_TENSORRT_FLAGS", "").splitlines():
            setting, _, value = flag.partition(",")[2].partition("=")
            if setting == "version-compatible":
                self.runtime.engine_host_code_allowed = True
            for library in value.split(";") if setting == "plugins" else ():
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        if trt.__name__ == "tensorrt":
            trt.init_libnvinfer_plugins(self.logger, "")

    def _check_tensors(self) -> None:
        configured = {tensor["name"]: tensor for tensor in self.config["input"] + self.config["output"]}
        bound = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        for name in set(configured) ^ set(bound):
            self._refuse(f"tensor '{name}' must be in both the configuration and the engine")
        for name in bound:
            kind = self.engine.get_tensor_dtype(name).name
            if configured[name]["data_type"] != _TYPES.get(kind, "TYPE_" + kind):
                self._refuse(f"unexpected datatype {configured[name]['data_type']} for '{name}', which is {kind}")
            shape, dims = list(self.engine.get_tensor_shape(name)), model_dims(configured[name], self.batching)
            if len(shape) != len(dims) or any(a != b and -1 not in (a, b) for a, b in zip(shape, dims)):
                self._refuse(f"tensor '{name}': the engine has shape {shape}, the configuration {dims}")

    def _refuse(self, reason: str) -> None:
        raise pb_utils.TritonModelException(f"unable to load model '{self.name}', {reason}")

    def read(self, tensor: Any) -> Any:
        return Located(tensor)

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        call(driver.cuCtxSetCurrent, self.cuda_context)
        shapes = tuple((sum(map(len, parts[name])), *parts[name][0].shape[1:]) for name in self.inputs)
        started = time.monotonic()
        outputs = self._infer(parts, shapes)
        if self.kernels:
            if time.monotonic() - started > _COMPILING_S:
                self.kernels.save_for(shapes)
            self.warmups -= 1
            if self.warmups == 0:  # Triton's warm-up came first. Only it waits for the fastest kernels.
                self._open_profiles()
        return outputs

    def _infer(self, parts: dict[str, list[Any]], shapes: tuple[Any, ...]) -> dict[str, Any]:
        profile = next((profile for profile in self.profiles if profile.shapes == shapes), None) or self._bind(shapes)
        for name in self.inputs:
            for part in (part for part in parts[name] if part.is_cpu and part.address):
                self.pool.pin_around(part.address)
            self.buffers[name].upload(parts[name], self.stream)
        if not profile.launch(self.stream):
            raise self.logger.failure("failed to run the engine")
        if profile.allocators:
            call(driver.cuStreamSynchronize, self.stream)
        found = {**profile.output_shapes, **{name: allocator.shape for name, allocator in profile.allocators.items()}}
        outputs = {name: self.buffers[name].download(found[name], self.stream) for name in self.outputs}
        call(driver.cuStreamSynchronize, self.stream)
        return outputs

    def _bind(self, shapes: tuple[Any, ...]) -> _Profile:
        profile = min(self.profiles, key=lambda profile: profile.distance(shapes))
        if profile.distance(shapes) == float("inf"):
            raise ValueError(f"no optimization profile admits the shapes {dict(zip(self.inputs, shapes))}")
        context, profile.shapes = profile.context, None
        for name, shape in zip(self.inputs, shapes):
            if not context.set_input_shape(name, shape):
                raise self.logger.failure(f"invalid shape for input '{name}'")
        profile.output_shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        for name, shape in [*zip(self.inputs, shapes), *profile.output_shapes.items()]:
            buffer = self.buffers[name]
            if -1 in shape:
                context.set_output_allocator(name, profile.allocators.setdefault(name, _Allocator(buffer)))
                continue
            if buffer.reserve(buffer.size_of(shape)):
                for other in self.profiles:
                    other.shapes = None
                    other.graphs = other.graphs and {}  # They hold the old addresses.
            context.set_tensor_address(name, buffer.device)
        profile.shapes = shapes
        return profile
