"""Serves TensorRT plans, classic or RTX according to the folder that this file is installed in."""

from __future__ import annotations

import ctypes
import hashlib
import importlib
import os
import sys
import time
from contextlib import suppress
from typing import Any

from batching import BatchingModel, add_batcher  # type: ignore[import-not-found]
from cuda.bindings import driver
from cuda_memory import Buffer, call, open_device  # type: ignore[import-not-found]
from declared_tensors import model_dims  # type: ignore[import-not-found]
from engine_clock import EngineClock  # type: ignore[import-not-found]
from request_memory import Located, SharedPool, keep_freed_memory  # type: ignore[import-not-found]
from rtx_kernels import Kernels  # type: ignore[import-not-found]

# Last on the path, so that the server's own NumPy 1.x stays in front of the one beside TensorRT.
sys.path.extend(filter(None, os.environ.get("TRITONGEN_TENSORRT_PATH", "").split(os.pathsep)))
trt: Any = importlib.import_module(os.path.basename(os.path.dirname(__file__)))

_IS_RTX = trt.__name__ == "tensorrt_rtx"
_COMPILING_S = 0.1
_UNSCHEDULED_GRAPH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
# From TensorRT's name for a type to Triton's and NumPy's. The table in TensorRT 8.5 fails under NumPy 1.24 and later.
_TYPES = {
    "FLOAT": ("TYPE_FP32", "float32"),
    "HALF": ("TYPE_FP16", "float16"),
    **{name: (f"TYPE_{name}", name.lower()) for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")},
}


class _Logger(trt.ILogger):  # type: ignore[misc]
    first_error = ""

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.first_error = self.first_error or message

    def failure(self, what: str) -> Exception:
        reason, self.first_error = self.first_error, ""
        return RuntimeError(f"{what}: {reason}")


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """Allocates an output whose shape depends on the data."""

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
    """One optimization profile, with an execution context of its own.

    Wherever `shapes` and `ranges` speak of a shape tensor, they hold its values.
    """

    def __init__(self, model: TritonPythonModel, index: int) -> None:
        wants_graphs = model.config.get("optimization", {}).get("cuda", {}).get("graphs")
        if model.kernels:
            self.settings = model.kernels.settings(waits=model.warmups > 0, graphs=wants_graphs)
            self.context = model.engine.create_execution_context(self.settings)
        else:
            self.context = model.engine.create_execution_context()
        if self.context is None:
            raise model.logger.failure("unable to create an execution context")
        if index:
            self.context.set_optimization_profile_async(index, int(model.stream))
        self.engine, self.index = model.engine, index
        self.ranges = [model.range_of(name, index) for name in model.inputs]
        self.graph_shapes = _graph_shapes(model, self.ranges) if wants_graphs and not _IS_RTX else set()
        self.graphs: dict[Any, Any] = {}
        self.shapes: tuple[Any, ...] | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self.allocators: dict[str, _Allocator] = {}

    def launch(self, stream: Any) -> bool:
        if self.graphs.get(self.shapes):
            call(driver.cuGraphLaunch, self.graphs[self.shapes], stream)
            return True
        launched = bool(self.context.execute_async_v3(int(stream)))
        # Captured only after a real run at these shapes, in which TensorRT does what a graph cannot hold.
        if launched and self.shapes in self.graph_shapes and self.shapes not in self.graphs and not self.allocators:
            call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            captured = self.context.execute_async_v3(int(stream))
            status, graph = driver.cuStreamEndCapture(stream)
            is_usable = captured and status == driver.CUresult.CUDA_SUCCESS
            self.graphs[self.shapes] = call(driver.cuGraphInstantiate, graph, 0) if is_usable else None
        return launched

    def set_values(self, name: str, values: tuple[int, ...], address: int) -> bool:
        """Give the context a shape tensor. TensorRT 8 also takes it by binding, and only then checks its range."""
        by_binding = getattr(self.context, "set_shape_input", None)
        if by_binding and not by_binding(_binding(self.engine, name, self.index), list(values)):
            return False
        return bool(self.context.set_tensor_address(name, address))

    def distance(self, shapes: tuple[Any, ...]) -> float:
        """Return the distance from the opt shapes, which is infinite if the profile does not admit these shapes."""
        total = 0.0
        for shape, (low, opt, high) in zip(shapes, self.ranges):
            if not all(a <= size <= b for a, size, b in zip(low, shape, high)):
                return float("inf")
            total += sum(abs(size - best) for size, best in zip(shape, opt))
        return total


def _binding(old_engine: Any, name: str, profile: int) -> int:
    """Return a tensor's binding index. TensorRT 8 numbers the tensors anew for each profile."""
    per_profile = old_engine.num_bindings // old_engine.num_optimization_profiles
    return int(old_engine.get_binding_index(name) + profile * per_profile)


def _graph_shapes(model: TritonPythonModel, ranges: list[Any]) -> set[tuple[Any, ...]]:
    """Return the shapes at which the native backend replays a CUDA graph. Without batching it never finds a match."""
    config, largest = model.config, model.config["max_batch_size"]
    specs = config["optimization"]["cuda"].get("graph_spec", [])
    for spec in specs:
        if "graph_lower_bound" in spec:
            model.refuse_unimplemented("`graph_lower_bound`")
        if not min(largest, 1) <= spec["batch_size"] <= largest:
            model.refuse(f"graph spec expects 'batch_size' to be from {min(largest, 1)} to {largest}")
    if not largest:
        return set()
    if not specs:
        scheduler = config.get("dynamic_batching", config.get("sequence_batching", {}).get("oldest"))
        sizes = _UNSCHEDULED_GRAPH_SIZES if scheduler is None else scheduler.get("preferred_batch_size", ())
        specs = [{"batch_size": size} for size in (1, *sizes, largest)]
    found = set()
    for spec in specs:
        given = {name: tuple(map(int, shape["dim"])) for name, shape in spec.get("input", {}).items()}
        inner = given or {name: opt[1:] for name, (_, opt, _) in zip(model.inputs, ranges)}
        if set(model.inputs) <= set(inner):
            found.add(tuple((spec["batch_size"], *inner[name]) for name in model.inputs))
    return found


class TritonPythonModel(BatchingModel):  # type: ignore[misc]
    profiles: list[_Profile]

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        if not _IS_RTX:
            add_batcher(config)
        return config

    def load(self) -> None:
        if self.kind != "GPU":
            self.refuse("TensorRT backend supports only GPU device")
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
        self.shape_inputs: set[str] = set()
        self._check_tensors()
        self._check_profiles()
        self.kernels = Kernels(trt, self.engine, plan, capability) if _IS_RTX else None
        del plan
        self.warmups = sum(max(sample.get("count", 1), 1) for sample in self.config.get("model_warmup", ()))
        self._open_profiles()
        kinds = {name: self.engine.get_tensor_dtype(name).name for name in self.inputs + self.outputs}
        self.buffers = {name: Buffer(_TYPES[kind][1]) for name, kind in kinds.items()}
        # Where pinning is refused, the driver stages the copy instead.
        self.pool = SharedPool(lambda address, size: driver.cuMemHostRegister(address, size, 0))
        self.clock = None
        if times := os.environ.get("TRITONGEN_ENGINE_TIMES"):
            with suppress(RuntimeError, OSError):  # Triton's own compute time then stands.
                self.clock = EngineClock(
                    os.path.join(times, hashlib.sha256(self.name.encode()).hexdigest()), self.stream
                )
        keep_freed_memory()

    def finalize(self) -> None:
        if self.kernels:
            self.profiles = []
            self.kernels.save()

    def range_of(self, name: str, profile: int) -> list[tuple[int, ...]]:
        """Return an input's smallest, best and largest shape, or those values of a shape tensor."""
        if name not in self.shape_inputs:
            try:
                return [tuple(shape) for shape in self.engine.get_tensor_profile_shape(name, profile)]
            except ValueError:  # A version that keeps no range for a static input gives shapes of no rank.
                return [tuple(self.engine.get_tensor_shape(name))] * 3
        by_name, by_binding = (
            getattr(self.engine, method, None) for method in ("get_tensor_profile_values", "get_profile_shape_input")
        )
        # TensorRT 8 tells only the range of the first value. Its context refuses the others if they are outside.
        ends = by_binding(profile, _binding(self.engine, name, profile)) if by_binding else by_name(profile, name)  # type: ignore[misc]
        return [tuple(values) for values in ends] or [()] * 3

    def _profiles_of(self, groups: list[Any]) -> list[int]:
        """Return the groups' profiles in rising order, because in TensorRT 8 the first context takes profile 0."""
        listed = {int(index) for group in groups for index in group.get("profile", [])}
        # Triton allows `profile` only with tensorrt_plan, so an RTX plan is served with all that it has.
        return sorted(listed or range(self.engine.num_optimization_profiles if _IS_RTX else 1))

    def _own_profiles(self) -> list[int]:
        groups = self.config["instance_group"]
        return self._profiles_of([group for group in groups if group.get("name") == self.group] or groups)

    def _open_profiles(self) -> None:
        self.profiles = []  # Frees the old contexts first.
        self.profiles += [_Profile(self, index) for index in self._own_profiles()]
        if self.kernels:
            self.kernels.save()

    def _apply_server_flags(self) -> None:
        for flag in os.environ.get("TRITONGEN_TENSORRT_FLAGS", "").splitlines():
            setting, _, value = flag.partition(",")[2].partition("=")
            if setting == "version-compatible" and hasattr(self.runtime, "engine_host_code_allowed"):
                self.runtime.engine_host_code_allowed = True
            for library in value.split(";") if setting == "plugins" else ():
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        if not _IS_RTX:
            trt.init_libnvinfer_plugins(self.logger, "")

    def _check_tensors(self) -> None:
        bound = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        for role, listed in (("input", self.inputs), ("output", self.outputs)):
            provided = [name for name in bound if self.engine.get_tensor_mode(name).name == role.upper()]
            if not self.config[role]:
                self.refuse_unimplemented(f"completing the configuration's {role}s from the plan")
            for name in listed:
                if name not in provided:
                    self.refuse(f"unexpected inference {role} '{name}', allowed {role}s are: {', '.join(provided)}")
            for name in provided:
                if name not in listed:
                    self.refuse(f"expected configuration for {role} '{name}'")
            for promise in self.promised[role]:
                self._check_shape_tensor(role, promise)
                self._check_tensor(promise)

    def _check_shape_tensor(self, role: str, promise: Any) -> None:
        name, tensor = promise.name, promise.entry
        is_shape = bool(self.engine.is_shape_inference_io(name))
        if is_shape and promise.field != role:
            self.refuse_unimplemented(f"the shape tensor '{name}' with `{promise.field}`")
        # Triton allows the mark only with tensorrt_plan, so an RTX plan does without it.
        if is_shape != bool(tensor.get("is_shape_tensor")) and not _IS_RTX:
            self.refuse(f"'{name}' is incorrectly specified as {'an execution' if is_shape else 'a shape'} tensor")
        if not is_shape:
            return
        if role == "output" or self.batching:
            self.refuse_unimplemented(f"the shape tensor '{name}' as an output, or with a max_batch_size")
        if -1 in model_dims(tensor, False):
            self.refuse(f"tensor '{name}' is a shape tensor, whose dims must be fixed")
        self.shape_inputs.add(name)

    def _check_tensor(self, promise: Any) -> None:
        name, dims = promise.name, promise.shape
        kind = self.engine.get_tensor_dtype(name).name
        if promise.entry.get("optional"):
            self.refuse(f"'optional' is set for input '{name}', which the TensorRT backend does not support")
        if kind not in _TYPES:
            self.refuse_unimplemented(f"the type {kind} of '{name}'")
        if self.engine.get_tensor_format(name).name != "LINEAR":
            self.refuse_unimplemented(f"the non-linear format of '{name}'")
        if promise.data_type != _TYPES[kind][0]:
            self.refuse(f"unexpected datatype {promise.data_type} for '{name}', which is {_TYPES[kind][0]}")
        shape = list(self.engine.get_tensor_shape(name))
        if promise.field == "allow_ragged_batch" and not shape == model_dims(promise.entry, False)[:1] == [-1]:
            self.refuse(f"tensor '{name}': if ragged, its dims must start with -1, and its shape {shape} must be [-1]")
        if promise.field == "batch_output":
            return
        if len(shape) != len(dims) or any(a != b and -1 not in (a, b) for a, b in zip(shape, dims)):
            self.refuse(f"tensor '{name}': the engine has shape {shape}, the configuration {dims}")

    def _check_profiles(self) -> None:
        every, count = self._profiles_of(self.config["instance_group"]), self.engine.num_optimization_profiles
        for index in every:
            if not 0 <= index < count:
                self.refuse(f"configuration specified invalid profile {index}, and the engine has {count}")
        if self.batching:
            limit = max(min(self.range_of(name, index)[2][0] for name in self.inputs) for index in every)
            if self.config["max_batch_size"] > limit:
                self.refuse(f"configuration specified a larger batch, but the engine only supports max-batch {limit}")
        for promise in self.promised["input"]:
            if promise.name in self.shape_inputs:
                continue
            name, dims = promise.name, promise.shape
            for index in self._own_profiles():
                low, _, high = self.range_of(name, index)
                if any(size != -1 and not a <= size <= b for a, size, b in zip(low, dims, high)):
                    self.refuse(f"invalid shape for input '{name}': profile {index} takes {low} to {high}, not {dims}")

    def read(self, tensor: Any) -> Any:
        if tensor.name() not in self.shape_inputs:
            return Located(tensor)
        if not tensor.is_cpu():
            raise ValueError(f"the shape tensor '{tensor.name()}' must be in the host's memory")
        return tensor.as_numpy()

    def _joined_shape(self, name: str, parts: list[Any]) -> tuple[int, ...]:
        if name in self.shape_inputs:
            return tuple(parts[0].reshape(-1).tolist())
        return (sum(map(len, parts)), *parts[0].shape[1:])

    def run(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        call(driver.cuCtxSetCurrent, self.cuda_context)
        shapes = tuple(self._joined_shape(name, parts[name]) for name in self.inputs)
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
        for name in self.shape_inputs:
            self.buffers[name].hold(parts[name][0])
        profile = next((profile for profile in self.profiles if profile.shapes == shapes), None) or self._bind(shapes)
        for name in self.inputs:
            if name not in self.shape_inputs:
                for part in parts[name]:
                    if isinstance(part, Located) and part.is_cpu and part.address:
                        self.pool.pin_around(part.address)
                self.buffers[name].upload(parts[name], self.stream)
        if self.clock:
            self.clock.start()
        if not profile.launch(self.stream):
            raise self.logger.failure("failed to run the engine")
        if self.clock:
            self.clock.stop()
        if profile.allocators:
            call(driver.cuStreamSynchronize, self.stream)
        found = {**profile.output_shapes, **{name: allocator.shape for name, allocator in profile.allocators.items()}}
        outputs = {name: self.buffers[name].download(found[name], self.stream) for name in self.outputs}
        call(driver.cuStreamSynchronize, self.stream)
        if self.clock:
            self.clock.count(len(parts[self.inputs[0]]))
        return outputs

    def _choose(self, shapes: tuple[Any, ...]) -> _Profile:
        """Return the nearest profile that admits the shapes. Its context is left holding the shape tensors' values."""
        given = dict(zip(self.inputs, shapes))
        for profile in sorted(self.profiles, key=lambda profile: profile.distance(shapes)):
            if profile.distance(shapes) == float("inf"):
                break
            profile.shapes = None
            if all(profile.set_values(name, given[name], self.buffers[name].host) for name in self.shape_inputs):
                return profile
            self.logger.first_error = ""
        raise ValueError(f"no optimization profile admits the shapes {given}")

    def _bind(self, shapes: tuple[Any, ...]) -> _Profile:
        profile = self._choose(shapes)
        context = profile.context
        on_device = [(name, shape) for name, shape in zip(self.inputs, shapes) if name not in self.shape_inputs]
        for name, shape in on_device:
            if not context.set_input_shape(name, shape):
                raise self.logger.failure(f"invalid shape for input '{name}'")
        if self.shape_inputs and not hasattr(context, "set_shape_input"):
            context.infer_shapes()  # The values are new, though their address is not.
        profile.output_shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        for name, shape in [*on_device, *profile.output_shapes.items()]:
            buffer = self.buffers[name]
            if -1 in shape:
                context.set_output_allocator(name, profile.allocators.setdefault(name, _Allocator(buffer)))
                continue
            if buffer.reserve(buffer.size_of(shape)):
                for other in self.profiles:
                    other.shapes = None
                    other.graphs = {}  # They hold the old addresses.
            context.set_tensor_address(name, buffer.device)
        profile.shapes = shapes
        return profile
