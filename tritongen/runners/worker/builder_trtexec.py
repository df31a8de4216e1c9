"""Runs the `trtexec` command in the request, and reads what it did from its log and its layer info."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path
from typing import Any, Iterable

_PLACES = ("trtexec", "/usr/src/tensorrt/bin/trtexec", "/opt/tensorrt/bin/trtexec")
_OUTPUT = re.compile(rb'"name" : "(.*)"\s*, "dimensions" : "(.*)"\s*, "values" : \[([^]]*)\]')
_PARSER_PLACE = re.compile(r"ERROR: \S+ In function \S+:$")


def probe(request: dict[str, Any]) -> dict[str, Any]:
    places = [request["program"]] if request.get("program") else _PLACES
    program = next(filter(None, map(shutil.which, places)), None)
    if program is None:
        return {"error": "trtexec was not found"}
    banner = subprocess.run([program, "--help"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    version = read_log(banner.decode(errors="replace").splitlines()).get("version")
    if version is None:
        return {"error": f"{program} does not say its version: {banner[-300:].decode(errors='replace')}"}
    return {"version": version, "file": program, "archs": [], "has_api": bool(importlib.util.find_spec("tensorrt"))}


def build(request: dict[str, Any]) -> dict[str, Any]:
    with subprocess.Popen(request["command"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        found = read_log(_echoed(process.stdout or ()))
    if process.returncode or not found.get("passed") or not Path("model.plan").exists():
        return {**found, "error": found.get("error") or f"trtexec ended with status {process.returncode}."}
    found.pop("error", None)  # A tactic that fails is logged as an error, and skipped.
    return {**found, **_bindings()}


profile = build
"""Profiling is the same as building; only the command in the request differs."""


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Write the values of each run's outputs into answers.zip, as text. With a NaN, the export is not valid JSON."""
    answers, exported = [], Path("outputs.json")
    with zipfile.ZipFile("answers.zip", "w") as archive:
        for number, run in enumerate(request["runs"]):
            exported.unlink(missing_ok=True)
            with subprocess.Popen(run["command"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
                found = read_log(_echoed(process.stdout or ()))
            if not found.get("passed") or not exported.exists():
                return {"error": found.get("error") or f"trtexec ended with status {process.returncode}."}
            outputs = {}
            for index, (name, sizes, values) in enumerate(_OUTPUT.findall(exported.read_bytes())):
                file, shape = f"{number}.{index}", [int(size) for size in re.findall(rb"-?\d+", sizes)]
                archive.writestr(file, values)
                outputs[name.decode()] = {"file": file, "shape": shape, "datatype": "TEXT"}
            if not outputs:
                return {"error": "The outputs that trtexec exported cannot be read."}
            answers.append(outputs)
    return {"answers": answers}


def read_log(lines: Iterable[str]) -> dict[str, Any]:
    """Return the version, the GPU, the first error, and the ONNX node that the parser stopped at."""
    found: dict[str, Any] = {}
    gpu: dict[str, str] = {}
    for line in lines:
        banner = re.search(r"&&&& (\w+) TensorRT.trtexec \[TensorRT v(\d+)\](?: \[b(\d+)\])?", line)
        device = re.search(r"\[I\] (Selected Device|Compute Capability): (.+)", line)
        node = re.search(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]', line)
        defaulted = re.search(r"Dynamic dimensions required for input: (.*), but no shapes were provided", line)
        if banner:
            number = int(banner[2])
            major, rest = divmod(number, 1000 if number < 10000 else 10000)
            found["version"] = f"{major}.{rest // 100}.{rest % 100}" + (f".{banner[3]}" if banner[3] else "")
            found["passed"] = banner[1] == "PASSED"
        elif device and device[1] == "Selected Device":
            gpu["name"] = device[2].strip()
        elif device:
            found["gpu"] = {**gpu, "arch": "sm" + device[2].strip().replace(".", "")}
        elif node:
            found.setdefault("node", f"{node[1]} node with output '{node[2]}'")
            found["in_dump"] = True
        elif defaulted:
            found.setdefault("defaulted", []).append(defaulted[1])
        elif "Cuda failure" in line and "[E] " not in line:  # trtexec's own CUDA calls report so, and end it.
            found["error"] = line[line.index("Cuda failure") :].strip()
        elif _PARSER_PLACE.search(found.get("error", "")):  # The parser's reason has a line of its own.
            found["error"] = re.sub(r"^\[\d+\] ", "", line).strip()
        elif "--- End node ---" in line:
            found["in_dump"] = False
        elif "[E] " in line and not found.get("in_dump"):
            found.setdefault("error", line.partition("[E] ")[2].replace("[TRT] ", "").strip())
    found.pop("in_dump", None)
    return found


def _echoed(output: Iterable[bytes]) -> Iterable[str]:
    for raw in output:
        line = raw.decode(errors="replace").rstrip("\n")
        print(line.encode("ascii", "backslashreplace").decode(), flush="[V]" not in line)
        yield line


def _bindings() -> dict[str, Any]:
    """Return the plan's tensors, or nothing if the layer info cannot be read.

    An odd name can cause that, since not every version escapes names.
    """
    try:
        return read_bindings(json.loads(Path("layers.json").read_text(encoding="utf-8"), strict=False))
    except (OSError, ValueError, KeyError):
        return {}


def read_bindings(info: dict[str, Any]) -> dict[str, Any]:
    """Return the names and the shapes of the plan's tensors. Before 11, only the layers that use one tell its shape."""
    tensors = info.get("I/O Tensors")
    names = [tensor["Name"] for tensor in tensors] if tensors else list(info["Bindings"])
    if not tensors:
        layers = [layer for layer in info["Layers"] if isinstance(layer, dict)]
        tensors = [tensor for layer in layers for end in ("Inputs", "Outputs") for tensor in layer.get(end, ())]
    shapes = {tensor["Name"]: tensor.get("Dimensions") for tensor in tensors if tensor.get("Name") in names}
    return {"bindings": names, "shapes": {name: shape for name, shape in shapes.items() if shape}}
