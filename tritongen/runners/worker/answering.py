"""Runs a plan on the inputs that came with the job, through TensorRT's Python API and the CUDA driver."""

from __future__ import annotations

import ctypes
import importlib
import math
from pathlib import Path
from typing import Any

_ITEM_SIZES = {"BOOL": 1, "INT8": 1, "UINT8": 1, "HALF": 2, "BF16": 2, "FLOAT": 4, "INT32": 4, "INT64": 8}


class Session:
    """One execution context for all runs, since in TensorRT 8 a profile belongs to a single context."""

    def __init__(self, trt: Any, engine: Any) -> None:
        self._trt, self._engine, self._profile = trt, engine, 0
        self._cuda = importlib.import_module("profiler")._Cuda()
        if trt.__name__ == "tensorrt_rtx":  # The kernels that a warmed-up server has.
            self._settings = engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._settings.dynamic_shapes_kernel_specialization_strategy = eager
            self._context = engine.create_execution_context(self._settings)
        else:
            self._context = engine.create_execution_context()
        if self._context is None:
            raise RuntimeError("TensorRT could not create an execution context")
        self._on_host: dict[str, Any] = {}
        self._allocators: dict[str, Any] = {}

    def run(self, inputs: dict[str, Any], profile: int) -> dict[str, tuple[list[int], bytes]]:
        """Run the plan once, and return the shape and the bytes of each output."""
        engine, context, cuda = self._engine, self._context, self._cuda
        if profile != self._profile:
            context.set_optimization_profile_async(profile, cuda.stream.value)
            self._profile = profile
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        outputs = [name for name in names if engine.get_tensor_mode(name) == self._trt.TensorIOMode.OUTPUT]
        for name in names:
            if name not in outputs:
                self._set_input(name, inputs[name]["shape"], Path(inputs[name]["file"]).read_bytes())
        addresses = {name: self._set_output(name) for name in outputs}
        cuda.call("cuCtxSynchronize")  # The stream does not wait for the copies of the inputs.
        if not context.execute_async_v3(cuda.stream.value):
            raise RuntimeError("TensorRT could not run the plan")
        cuda.call("cuStreamSynchronize", cuda.stream)
        return {name: self._read(name, address) for name, address in addresses.items()}

    def _size(self, name: str, shape: list[int]) -> int:
        return math.prod(shape) * _ITEM_SIZES[self._engine.get_tensor_dtype(name).name]

    def _set_input(self, name: str, shape: list[int], content: bytes) -> None:
        if len(content) != self._size(name, shape):
            raise RuntimeError(f"The plan takes '{name}' in another type than it was sent")
        if -1 in list(self._engine.get_tensor_shape(name)) and not self._context.set_input_shape(name, shape):
            raise RuntimeError(f"The plan does not take '{name}' in the shape {shape}")
        self._bind(name, len(content), content)

    def _set_output(self, name: str) -> int | None:
        """Allocate an output, and return its address, or None if its shape depends on the data."""
        shape = list(self._context.get_tensor_shape(name))
        if -1 not in shape and name not in self._allocators:
            return self._bind(name, self._size(name, shape), b"")
        self._allocators[name] = _allocator(self._trt, self._cuda)
        self._context.set_output_allocator(name, self._allocators[name])
        return None

    def _bind(self, name: str, size: int, content: bytes) -> int:
        if self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST:
            self._on_host[name] = ctypes.create_string_buffer(content, max(size, 8))
            address = ctypes.addressof(self._on_host[name])
        else:
            address = self._cuda.buffer(size, content)
        self._context.set_tensor_address(name, address)
        return address

    def _read(self, name: str, address: int | None) -> tuple[list[int], bytes]:
        if address is None:
            address, shape = self._allocators[name].address, self._allocators[name].shape
        else:
            shape = list(self._context.get_tensor_shape(name))
        size = self._size(name, shape)
        if name in self._on_host or not size:
            return shape, ctypes.string_at(address, size) if size else b""
        content = ctypes.create_string_buffer(size)
        self._cuda.call("cuMemcpyDtoH_v2", content, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return shape, content.raw


def _allocator(trt: Any, cuda: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, *_: Any) -> int:
            self.address = int(cuda.buffer(size, b""))
            return self.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = list(shape)

    allocator = Allocator()
    allocator.address = 0
    return allocator
