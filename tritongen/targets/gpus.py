"""The GPUs of this machine, as CUDA programs started from here will see them."""

import ctypes
import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

from tritongen.targets.arch import arch_of

# The driver API honours CUDA_VISIBLE_DEVICES and works on Jetson; NVML does neither. It runs in a child so
# that tritongen itself never initialises CUDA. It names a device as `visible_gpu` in the worker does.
_QUERY = """
import ctypes as c, json, uuid
cuda, count, found = c.CDLL("libcuda.so.1"), c.c_int(), []
if cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(c.byref(count)) == 0:
    for index in range(count.value):
        name, major, minor = c.create_string_buffer(256), c.c_int(), c.c_int()
        whole, own = c.create_string_buffer(16), c.create_string_buffer(16)
        cuda.cuDeviceGetName(name, 256, index)
        cuda.cuDeviceGetUuid(whole, index)
        getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(own, index)
        kind = "MIG" if own.raw != whole.raw or b" MIG " in name.value else "GPU"
        cuda.cuDeviceComputeCapability(c.byref(major), c.byref(minor), index)
        found.append([name.value.decode(), f"{kind}-{uuid.UUID(bytes=own.raw)}", major.value, minor.value])
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    """The id that CUDA_VISIBLE_DEVICES, Docker and NVML take. It starts with `GPU-`, or for a MIG instance `MIG-`."""
    arch: str


@cache
def local_gpus() -> tuple[Gpu, ...]:
    try:
        ctypes.CDLL("libcuda.so.1")
        answer = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _QUERY], capture_output=True, check=True, timeout=120
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(Gpu(name, uuid, arch_of(*cc)) for name, uuid, *cc in json.loads(answer.stdout))


def driver_version() -> str | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None
