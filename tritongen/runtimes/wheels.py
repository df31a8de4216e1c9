"""Which ONNX Runtime tritongen has, and which Pythons the other versions can be installed on."""

import importlib.metadata

from tritongen.targets.releases import numbers

# From each version on, the Pythons that have both its wheel on PyPI and a NumPy 1.x wheel. The best comes first.
_PYTHONS_SINCE = {
    (): ("3.10", "3.9", "3.8"),
    (1, 15): ("3.11", "3.10", "3.9", "3.8"),
    (1, 17): ("3.12", "3.11", "3.10", "3.9", "3.8"),
    (1, 20): ("3.12", "3.11", "3.10"),
    (1, 24): ("3.12", "3.11"),
}
NUMPY_1 = "numpy<2"
"""Triton's Python stub needs it, and so does ONNX Runtime before 1.19."""


def pythons_with_wheel(onnxruntime: str) -> tuple[str, ...]:
    return _PYTHONS_SINCE[max(first for first in _PYTHONS_SINCE if first <= numbers(onnxruntime))]


def own_onnxruntime() -> str:
    try:
        return importlib.metadata.version("onnxruntime")
    except importlib.metadata.PackageNotFoundError:  # It has another name, such as onnxruntime-gpu.
        import onnxruntime

        return str(onnxruntime.__version__)
