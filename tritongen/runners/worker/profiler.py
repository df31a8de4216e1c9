"""Times a plan, whole and layer by layer, through TensorRT's Python API and the CUDA driver."""

from __future__ import annotations

import ctypes
import json
import random
import struct
import time
from pathlib import Path
from typing import Any

_ROUNDS, _ROUND_SECONDS, _PROFILED_RUNS = 7, 0.08, 30
_PACKING = {"FLOAT": "f", "HALF": "e", "INT32": "i", "INT64": "q"}


class _Cuda:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def buffer(self, size: int, pattern: bytes) -> int:
        address, size = ctypes.c_uint64(), max(size, 256)
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        if pattern:
            self.call("cuMemcpyHtoD_v2", address, pattern * (size // len(pattern) + 1), ctypes.c_size_t(size))
        return address.value


def _pattern(dtype: str) -> bytes:
    """Return the bytes to fill an input with.

    Floats are random, since zeros draw less power and run faster. Integers are 1, which is valid as an id and as a
    mask.
    """
    code, source = _PACKING.get(dtype), random.Random(0)
    if code in ("f", "e"):
        return struct.pack(f"4099{code}", *(source.gauss(0, 1) for _ in range(4099)))
    return struct.pack(code, 1) if code else b"\x01"


def time_engine(trt: Any, engine: Any, values: dict[str, list[int]]) -> dict[str, Any]:
    """Time the engine at the first profile's opt shapes, with these `values` for shape tensors.

    This writes profile.json, as trtexec does.
    """
    cuda, shapes = _Cuda(), {}
    if trt.__name__ == "tensorrt_rtx":  # Or it would swap kernels in while it is being timed.
        settings = engine.create_runtime_config()
        settings.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        context = engine.create_execution_context(settings)
    else:
        context = engine.create_execution_context()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    on_host = {}
    for name in names:
        if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
            continue
        if engine.is_shape_inference_io(name):
            kind = ctypes.c_int64 if engine.get_tensor_dtype(name).itemsize == 8 else ctypes.c_int32
            on_host[name] = (kind * len(values[name]))(*values[name])
            context.set_tensor_address(name, ctypes.addressof(on_host[name]))
        shapes[name] = list(engine.get_tensor_shape(name))
        if -1 in shapes[name]:
            shapes[name] = list(engine.get_tensor_profile_shape(name, 0)[1])
            context.set_input_shape(name, shapes[name])
    for name in names:
        if name in on_host:
            continue
        dtype, shape = engine.get_tensor_dtype(name), list(context.get_tensor_shape(name))
        size = dtype.itemsize
        for length in shape:
            size *= length
        size = context.get_max_output_size(name) if -1 in shape else int(size)
        context.set_tensor_address(name, cuda.buffer(size, _pattern(dtype.name) if name in shapes else b""))

    def milliseconds(runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            if not context.execute_async_v3(cuda.stream.value):
                raise RuntimeError("TensorRT could not run the plan")
        cuda.call("cuStreamSynchronize", cuda.stream)
        return (time.perf_counter() - started) * 1000 / runs

    milliseconds(3)
    runs = max(3, int(_ROUND_SECONDS * 1000 / milliseconds(3)))
    best = min(milliseconds(runs) for _ in range(_ROUNDS))
    rounds: list[list[tuple[str, float]]] = []

    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, name: str, ms: float) -> None:
            rounds[-1].append((name, ms))

    profiler = context.profiler = Profiler()
    for _ in range(_PROFILED_RUNS):
        rounds.append([])
        milliseconds(1)
    del profiler
    medians = [(same[0][0], sorted(ms for _, ms in same)[len(same) // 2]) for same in zip(*rounds)]
    entries = [{"name": name, "averageMs": ms} for name, ms in medians]
    Path("profile.json").write_text(json.dumps([{"count": len(rounds)}, *entries]))
    return {"ms": best, "shapes": shapes}
