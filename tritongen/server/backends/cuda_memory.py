"""CUDA's driver API with exceptions, and buffers that are allocated once and grow."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from cuda.bindings import driver


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def open_device(index: int) -> tuple[Any, str]:
    """Return the device's context, and its compute capability as cc_model_filenames writes it."""
    call(driver.cuInit, 0)
    device = call(driver.cuDeviceGet, index)
    context = call(driver.cuDevicePrimaryCtxRetain, device)
    call(driver.cuCtxSetCurrent, context)
    major, minor = (
        call(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, name), device)
        for name in ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR")
    )
    return context, f"{major}.{minor}"


class Buffer:
    """Device memory, and pinned host memory of the same size."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.device = self.host = self.capacity = 0

    def reserve(self, size: int) -> bool:
        """Make room for `size` bytes, and return whether the addresses changed."""
        if self.device and size <= self.capacity:
            return False
        if self.device:
            call(driver.cuMemFree, self.device)
            call(driver.cuMemFreeHost, self.host)
            self.device = 0
        self.capacity = max(size, 256)
        self.host = int(call(driver.cuMemAllocHost, self.capacity))
        self.device = int(call(driver.cuMemAlloc, self.capacity))
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * self.capacity).from_address(self.host))
        return True

    def size_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * int(self.dtype.itemsize)

    def upload(self, parts: list[Any], stream: Any) -> None:
        """Copy the parts to the device, end to end, from the host or from a GPU. An array must be contiguous."""
        offset = 0
        for part in parts:
            if size := self.size_of(part.shape):
                address = part.ctypes.data if isinstance(part, np.ndarray) else part.address
                call(driver.cuMemcpyAsync, self.device + offset, address, size, stream)
            offset += size

    def hold(self, array: Any) -> None:
        """Keep values in the pinned memory, for a tensor that TensorRT reads on the host."""
        self.reserve(array.nbytes)
        self._bytes[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)

    def download(self, shape: tuple[int, ...], stream: Any) -> Any:
        """Return a view of the pinned memory, valid once the stream is synchronised and until the next run."""
        size = self.size_of(shape)
        if size:
            call(driver.cuMemcpyDtoHAsync, self.host, self.device, size, stream)
        return self._bytes[:size].view(self.dtype).reshape(shape)
