"""TensorRT-RTX compiles kernels when a plan loads, and faster ones for each shape that it meets. This keeps them."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from typing import Any


class Kernels:
    def __init__(self, trt: Any, engine: Any, plan: bytes, capability: str) -> None:
        self._trt, self._engine = trt, engine
        self._saved_for: set[Any] = set()
        self._owner = engine.create_runtime_config()
        self._cache = self._owner.create_runtime_cache()
        name = f"{hashlib.sha256(plan).hexdigest()[:32]}-{capability}-{trt.__version__}"
        folder = os.environ.get("TRITONGEN_KERNELS")
        self._path = folder and os.path.join(folder, name)
        if self._path:
            with suppress(OSError), open(self._path, "rb") as file:
                self._cache.deserialize(file.read())  # It refuses what another GPU or driver compiled.

    def settings(self, *, waits: bool, graphs: bool) -> Any:
        """Return the runtime config of a context.

        If it `waits`, it compiles a new shape's kernels before it answers. Otherwise it answers with general kernels
        meanwhile.
        """
        settings, strategies = self._engine.create_runtime_config(), self._trt.DynamicShapesKernelSpecializationStrategy
        settings.set_runtime_cache(self._cache)
        settings.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if waits else strategies.LAZY
        if graphs:  # Only RTX knows when it has swapped a kernel, and must capture again.
            settings.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return settings

    def save_for(self, shapes: Any) -> None:
        """Save the cache once for these shapes, after a run that was slow enough to have compiled kernels.

        A server that is killed never reaches its last save.
        """
        if shapes not in self._saved_for:
            self._saved_for.add(shapes)
            self.save()

    def save(self) -> None:
        if self._path:
            with suppress(OSError):
                with open(f"{self._path}.{os.getpid()}", "wb") as file:
                    file.write(self._cache.serialize())
                os.replace(file.name, self._path)
