"""Stands in for one version of trtexec: `trtexec.py VERSION ARGUMENT...`. Its plans answer only with STANDIN_WRONG.

It rejects what that version rejects, and also what the real one only warns about and then gets wrong.
trtexec_flags.json lists the flags that samples/common/sampleOptions.cpp reads at each tag of NVIDIA/TensorRT.
"""

import json
import os
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace as Names

import onnxruntime

version, *arguments = sys.argv[1:]
major, minor, patch, build = map(int, version.split("."))
number = major * (1000 if major < 10 else 10000) + minor * 100 + patch
banner = f"TensorRT.trtexec [TensorRT v{number}]" + (f" [b{build}]" if major >= 10 else "")


def fail(*lines):
    for line in lines:
        print(f"[01/01/2026-00:00:00] [E] {line}")
    print(f"&&&& FAILED {banner}")
    sys.exit(1)


def matches(pattern, name):
    start, star, end = pattern.partition("*")
    return name.startswith(start) and name.endswith(end) if star and major >= 10 else pattern == name


def check_shapes(text, inputs):
    given = []
    for item in text.split(","):
        name, _, sizes = item.rpartition(":")
        if item.count("'") not in (0, 2) or not name or not sizes.replace("x", "").isdecimal():
            fail(f"Invalid shape {item}")
        if major >= 10 and not any(matches(name, tensor.name) for tensor in inputs):
            fail(f'Cannot find input tensor with name "{name}" in the network inputs!')
        given.append(name)
    return given


def export_outputs():
    """In the layout of `exportJSONOutput`, with the six digits of a C++ stream."""
    import numpy as np
    import wrong_plans

    if major >= 11 and "includeDataTransfers" not in flags:
        fail("The inputs would not reach the GPU")
    graph = json.loads(Path(flags["loadEngine"]).read_bytes()[28:])["graph"]
    files, shapes = (dict(item.rsplit(":", 1) for item in flags[key].split(",")) for key in ("loadInputs", "shapes"))
    kinds = {"tensor(float)": "f4", "tensor(float16)": "f2"}
    feed = {
        one.name: np.fromfile(files[one.name], kinds[one.type]).reshape(list(map(int, shapes[one.name].split("x"))))
        for one in wrong_plans.session(graph).get_inputs()
    }
    entries = [
        f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, array.shape))}"\n'
        f'  , "values" : [ {", ".join(f"{value:g}" for value in array.flat)} ]\n  }}\n'
        for name, array in wrong_plans.answers(graph, feed).items()
    ]
    Path(flags["exportOutput"]).write_text(f"[\n  {', '.join(entries)}]\n")


def as_declared(content):
    """In place of a session, for a graph with a plugin."""
    import onnx

    graph = onnx.load_from_string(content).graph
    inputs, outputs = (
        [Names(name=v.name, shape=[dim.dim_value or None for dim in v.type.tensor_type.shape.dim]) for v in values]
        for values in (graph.input, graph.output)
    )
    return Names(get_inputs=lambda: inputs, get_outputs=lambda: outputs)


print(f"&&&& RUNNING {banner} # trtexec")
if arguments == ["--help"]:
    sys.exit(0)
known = json.loads(Path(__file__).with_name("trtexec_flags.json").read_text())[f"{major}.{minor}.{patch}"].split()
pairs = [argument.removeprefix("--").partition("=")[::2] for argument in arguments]
flags = dict(pairs)
for flag in flags.keys() - known:
    fail(f"Unknown option: --{flag}")
if not flags.get("memPoolSize", "workspace:1").partition(":")[2].isdecimal():
    fail("The pool size has a unit, which versions read differently")
if "stronglyTyped" in flags and {"fp16", "int8", "bf16"} & flags.keys():
    fail("--stronglyTyped turns precision flags off")
if [name for name, _ in pairs].count("minShapes") > max(1, [name for name, _ in pairs].count("profile")):
    fail("Multiple --minShapes/--optShapes/--maxShapes without --profile are not allowed.")
if flags.get("hardwareCompatibilityLevel") == "sameComputeCapability" and (major, minor) < (10, 9):
    fail("Unknown hardwareCompatibilityLevel")
for flag in ("calib", "staticPlugins", "plugins"):
    if flag in flags and not Path(flags[flag]).is_file():
        fail(f"--{flag} names no file")
if "exportOutput" in flags:
    export_outputs()
    print(f"&&&& PASSED {banner}")
    sys.exit(0)
if "loadEngine" in flags:
    assert Path(flags["loadEngine"]).read_bytes()[1:4] == b"trt"
    layer = {"Name": "mm", "LayerType": "gemm", "Inputs": [{"Format/Datatype": "Half"}]}
    Path(flags["exportLayerInfo"]).write_text(json.dumps({"Layers": [layer]}))
    if "exportProfile" in flags:
        Path(flags["exportProfile"]).write_text(json.dumps([{"count": 9}, {"name": "mm", "averageMs": 0.25}]))
    if "separateProfileRun" in flags and "size:" in flags.get("shapes", ""):
        fail("Error[1]: [executionContext.cpp::syncShapeBindingsToDevice::1997] Cuda Runtime (context is destroyed)")
    if "separateProfileRun" in flags or "exportProfile" not in flags or major >= 11:
        print("[01/01/2026-00:00:00] [I] GPU Compute Time: min = 0.1 ms, max = 0.3 ms, mean = 0.2 ms, median = 0.2 ms")
    print(f"&&&& PASSED {banner}")
    sys.exit(0)
content = Path(flags["onnx"]).read_bytes()
if "int8" in flags and "calib" not in flags and b"QuantizeLinear" not in content:
    fail("--int8 with no scales would use placeholder ranges")

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
try:
    session = onnxruntime.InferenceSession(flags["onnx"], options)
except Exception:
    if b"_TRT" not in content and not {"plugins", "staticPlugins"} & flags.keys():
        fail("[TRT] Plugin not found, are the plugin name, version, and namespace correct?")
    session = as_declared(content)
inputs = session.get_inputs()
dynamic = [tensor.name for tensor in inputs if not all(isinstance(size, int) for size in tensor.shape)]
for end in ("minShapes", "optShapes", "maxShapes") if dynamic else ():
    given = check_shapes(flags.get(end, ""), inputs)
    if not all(any(matches(pattern, name) for pattern in given) for name in dynamic):
        fail("A dynamic input has no shape, and would get a size of 1")
    if "calib" in flags and not all(any(matches(pattern, tensor.name) for pattern in given) for tensor in inputs):
        fail("Calibration profile for a tensor cannot be found!")

capability = os.environ.get("STANDIN_GPU") or os.environ["CUDA_VISIBLE_DEVICES"][-2:]
print(f"[01/01/2026-00:00:00] [I] Selected Device: GPU {capability}")
print(f"[01/01/2026-00:00:00] [I] Compute Capability: {capability[:-1]}.{capability[-1]}", flush=True)
fault = os.environ.get(f"STANDIN_FAULT_{capability}")
if fault == "parse":
    fail(
        '[TRT] ModelImporter.cpp:768: While parsing node number 0 [MatMul -> "y"]:',
        "[TRT] ModelImporter.cpp:769: --- Begin node ---",
        '[TRT] ModelImporter.cpp:770: input: "x"',
        "[TRT] ModelImporter.cpp:771: --- End node ---",
        "[TRT] ModelImporter.cpp:773: ERROR: ModelImporter.cpp:162 In function parseGraph:\n"
        "[8] No importer registered for op",
        "Failed to parse onnx file",
    )
elif fault == "driver":
    print("Cuda failure: CUDA driver version is insufficient for CUDA runtime version")
    sys.exit(1)
elif fault == "default":
    print("[W] Dynamic dimensions required for input: x, but no shapes were provided. Automatically overriding shape")
elif fault == "crash":
    os.abort()
elif fault == "hang":
    time.sleep(600)
elif fault == "meet":  # Ends only if the other GPU's build runs at the same time.
    Path(f"../{capability}.here").touch()
    while len(list(Path("..").glob("*.here"))) < 2:
        time.sleep(0.02)

held = {"arguments": arguments, "uid": os.getuid(), "network": os.listdir("/sys/class/net")}
if "STANDIN_WRONG" in os.environ:
    import wrong_plans

    held["graph"] = wrong_plans.compiled(flags["onnx"], int(flags.get("builderOptimizationLevel", 3)))
body = json.dumps(held).encode()
header = struct.pack("<4sIQQ4B", b"ftrt" if major >= 10 else b"ptrt", 0, 1, 28 + len(body), major, minor, patch, build)
Path(flags["saveEngine"]).write_bytes(header + body)
names = [tensor.name for tensor in inputs if content.count(tensor.name.encode()) > 1]
names += [tensor.name for tensor in session.get_outputs()]
tensors = {"Bindings": names} if major < 11 else {"I/O Tensors": [{"Name": name} for name in names]}
layers = [{"Name": "mm", "Inputs": [{"Name": "x", "Dimensions": [1, 4]}]}] if fault == "static" else []
Path(flags["exportLayerInfo"]).write_text(json.dumps({"Layers": layers, **tensors}))
if "timingCacheFile" in flags:
    with open(flags["timingCacheFile"], "a") as timings:
        timings.write("timed\n")
print(f"&&&& PASSED {banner}")
