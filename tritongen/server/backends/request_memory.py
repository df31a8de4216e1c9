"""A request's tensors where Triton left them, so that they reach the GPU with no copy of ours."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Located:
    """A request's tensor on a GPU, or in the memory that Triton shares with this process. `as_numpy` would copy it."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self.is_cpu = tuple(tensor.shape()), tensor.is_cpu()
        self._capsule = tensor.to_dlpack()  # The address is the first field of a DLTensor.
        self.address = ctypes.c_size_t.from_address(_capsule_pointer(self._capsule, b"dltensor")).value

    def __len__(self) -> int:
        return int(self.shape[0])

    def ravel(self) -> Located:
        flat = copy.copy(self)
        flat.shape = (math.prod(self.shape),)
        return flat


class SharedPool:
    """Pins each mapping of Triton's shared memory once. It maps the pool anew when it grows, and unmaps none."""

    def __init__(self, pin: Callable[[int, int], object]) -> None:
        self._pin = pin
        self._seen: list[range] = []

    def pin_around(self, address: int) -> None:
        if any(address in mapping for mapping in self._seen):
            return
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                mapping = range(*(int(end, 16) for end in line.split()[0].split(b"-")))
                if address in mapping:
                    self._seen.insert(0, mapping)
                    if b"/dev/shm/" in line:
                        self._pin(mapping.start, len(mapping))


def keep_freed_memory() -> None:
    """Make malloc keep freed memory.

    The stub copies each input to a new array. Were that returned to the system, every request would fault it in.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
