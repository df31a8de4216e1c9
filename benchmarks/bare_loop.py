"""A TensorRT-RTX plan for 224 x 224 images, run with nothing around it."""

import ctypes
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver

from tritongen.server.backends.cuda_memory import Buffer, call, open_device

BATCH = 32
_LOGGER = trt.Logger(trt.Logger.ERROR)
_KINDS = {"mha": "attention", "conv": "convolutions", "fprop": "convolutions", "matmul": "matrices", "gemm": "matrices"}


class BareLoop:
    def __init__(self, plan):
        open_device(0)
        self.runtime, self.stream = trt.Runtime(_LOGGER), call(driver.cuStreamCreate, 1)
        self.engine = self.runtime.deserialize_cuda_engine(plan.read_bytes())
        self.settings = self.engine.create_runtime_config()
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        self.settings.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self.context = self.engine.create_execution_context(self.settings)
        self.image = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)
        self.context.set_input_shape("image", self.image.shape)
        self.buffers = {name: Buffer(np.float32) for name in ("image", "logits")}
        for name, buffer in self.buffers.items():
            buffer.reserve(self.image.nbytes)
            self.context.set_tensor_address(name, buffer.device)
        self.milliseconds(copies=True, runs=3)

    def milliseconds(self, copies=False, runs=30):
        """With `copies`, each batch goes through pinned memory to the GPU, and its answer comes back the same way."""
        open_device(0)  # In this thread too.
        started, image = time.perf_counter(), self.buffers["image"]
        for _ in range(runs):
            if copies:
                ctypes.memmove(image.host, self.image.ctypes.data, self.image.nbytes)
                image.upload([SimpleNamespace(address=image.host, shape=self.image.shape)], self.stream)
            assert self.context.execute_async_v3(int(self.stream))
            logits = self.buffers["logits"].download((BATCH, 1000), self.stream) if copies else None
            call(driver.cuStreamSynchronize, self.stream)
            if logits is not None:
                logits.copy()
        return (time.perf_counter() - started) * 1000 / runs

    def kernels(self):
        """Milliseconds in each kind of kernel. TensorRT-RTX hides their names, which CUDA's tracing shows."""
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
            self.milliseconds(runs=1)
        spent = Counter()
        for event in (event for event in trace.events() if event.device_type.name == "CUDA"):
            kind = next((kind for word, kind in _KINDS.items() if word in event.name.lower()), "other")
            spent[kind] += event.time_range.elapsed_us() / 1000
        return {kind: round(ms, 2) for kind, ms in spent.most_common()}
