"""Runs one job: `python3 worker.py` reads request.json beside it, and writes response.json."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any


def visible_gpu() -> dict[str, str] | None:
    """The GPU that TensorRT will build for, from the driver itself."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetName(name, 256, 0):
        return None
    cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    return {"name": name.value.decode(), "arch": f"sm{major.value}{minor.value}"}


def respond(request: dict[str, Any]) -> dict[str, Any]:
    builder = importlib.import_module(f"builder_{request['builder']}")
    gpu = visible_gpu()
    if request["action"] == "probe":
        return {"gpu": gpu, **builder.probe(request)}
    if request["needs_gpu"] and (gpu is None or gpu["arch"] != request["arch"]):
        found = f"its GPU is {gpu['name']} ({gpu['arch']})" if gpu else "it sees no GPU"
        return {"error": f"The job is for {request['arch']}, but {found}."}
    started = time.monotonic()
    response = getattr(builder, request["action"])(request)
    return {"gpu": gpu if request["needs_gpu"] else None, "seconds": time.monotonic() - started, **response}


def main() -> int:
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
