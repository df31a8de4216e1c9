"""Stand-ins for what cannot be installed without NVIDIA's own index: classic TensorRT, trtexec and the driver."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BINDINGS = {
    "8": "tensorrt-bindings==8.6.1",
    "10": "tensorrt-cu12-bindings==10.11.0.33",
    "11": "tensorrt-cu13-bindings==11.1.0.106",
}


def trtexec_script(version, python=sys.executable, home=HERE):
    return f'#!/bin/sh\nexec {python} {home}/trtexec.py {version} "$@"\n'


def compile_library(path, source):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"], input=source.encode(), check=True)
    return path


def driver(folder):
    """A libcuda with a T4 and an L4, whose UUIDs end in their compute capability. Their memory is the host's."""
    source = """
    #include <stdlib.h>
    #include <string.h>
    static int is_l4(int i) { char *v = getenv("CUDA_VISIBLE_DEVICES"); return v ? !!strstr(v, "89") : i; }
    int cuInit(int flags) { return 0; }
    int cuDeviceGetCount(int *n) { *n = getenv("CUDA_VISIBLE_DEVICES") ? 1 : 2; return 0; }
    int cuDeviceGetName(char *s, int n, int i) { strcpy(s, is_l4(i) ? "NVIDIA L4" : "Tesla T4"); return 0; }
    int cuDeviceGetUuid(char *u, int i) { memset(u, 0, 16); u[15] = is_l4(i) ? 0x89 : 0x75; return 0; }
    int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
    int cuCtxSetCurrent(void *context) { return 0; }
    int cuCtxSynchronize(void) { return 0; }
    int cuStreamCreate(void **stream, unsigned flags) { *stream = malloc(1); return 0; }
    int cuStreamSynchronize(void *stream) { return 0; }
    int cuMemAlloc_v2(void **address, size_t size) { return !(*address = malloc(size)); }
    int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
    int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
    int cuDeviceComputeCapability(int *a, int *b, int i) { *a = 7 + is_l4(i); *b = 5 + 4 * is_l4(i); return 0; }
    """
    return compile_library(folder / "libcuda.so.1", source).parent
