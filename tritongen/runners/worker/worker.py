"""Runs one job: `python3 worker.py` reads request.json beside it, and writes response.json.

Where the container's entry point was replaced, `--enter` makes it start again behind NGC's, if the image has that.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import sys
import traceback
import uuid
from pathlib import Path
from typing import Any

NGC_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"
"""It sets up CUDA forward compatibility, prints a banner, and then runs its arguments."""


def visible_gpu(index: int = 0) -> dict[str, str] | None:
    """Ask the driver for a GPU's name, architecture and UUID. TensorRT builds for the GPU at index 0."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetName(name, 256, index):
        return None
    cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), index)
    # Only the second version of the call gives a MIG instance's own UUID. Its name is like "A100 MIG 1g.5gb".
    whole, own = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetUuid(whole, index)
    getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(own, index)
    kind = "MIG" if own.raw != whole.raw or b" MIG " in name.value else "GPU"
    return {
        "name": name.value.decode(),
        "arch": f"sm{major.value}{minor.value}",
        "uuid": f"{kind}-{uuid.UUID(bytes=own.raw)}",
    }


def describe_image() -> dict[str, Any]:
    """Return the versions in a Triton image, each None where it has no such part."""
    runtime = None
    for path in sorted(Path("/opt/tritonserver/backends/onnxruntime").glob("libonnxruntime.so*"))[:1]:
        entry = ctypes.CDLL(str(path)).OrtGetApiBase
        entry.restype = ctypes.POINTER(ctypes.CFUNCTYPE(ctypes.c_char_p) * 2)  # GetApi, then GetVersionString.
        runtime = entry().contents[1]().decode()
    tensorrt = importlib.import_module("builder_trtexec").probe({}).get("version")
    return {"server": os.environ.get("TRITON_SERVER_VERSION"), "tensorrt": tensorrt, "onnxruntime": runtime}


def respond(request: dict[str, Any]) -> dict[str, Any]:
    if request["action"] == "describe":
        return describe_image()
    if request["action"] == "packages":
        found = reversed(list(importlib.import_module("importlib.metadata").distributions()))  # The first one counts.
        return {"packages": {each.metadata["Name"]: each.version for each in found if each.metadata["Name"]}}
    if request["action"] == "gpus":
        return {"gpus": [gpu for gpu in map(visible_gpu, range(16)) if gpu]}
    if request["action"] == "commands":
        return dict(importlib.import_module("commands").run(request))
    builder = importlib.import_module(f"builder_{request['builder']}")
    gpu = visible_gpu() if request.get("needs_gpu") else None
    if gpu and gpu["arch"] != request["arch"]:
        return {"error": f"The job is for {request['arch']}, but its GPU is {gpu['name']} ({gpu['arch']})."}
    return {"gpu": gpu, **getattr(builder, request["action"])(request)}


def main() -> int:
    if "--enter" in sys.argv and os.access(NGC_ENTRYPOINT, os.X_OK):
        os.execv(NGC_ENTRYPOINT, [NGC_ENTRYPOINT, sys.executable, os.path.abspath(__file__)])
    os.chdir(Path(__file__).parent)
    try:
        response = respond(json.loads(Path("request.json").read_text(encoding="utf-8")))
    except Exception as error:
        traceback.print_exc()
        response = {"error": f"{type(error).__name__}: {error}"}
    Path("response.json").write_text(json.dumps({"schema": 1, **response}, indent=1))
    if response.get("error"):
        print(response["error"], file=sys.stderr)
    return 1 if response.get("error") else 0


if __name__ == "__main__":
    sys.exit(main())
