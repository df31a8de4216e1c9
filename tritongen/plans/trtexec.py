"""Makes the `trtexec` commands. They are made here, and not in the worker, so that a dry run can show them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tritongen.targets.tensorrt import Feature

_HARDWARE = {"ampere_plus": "ampere+", "same_compute_capability": "sameComputeCapability"}
_UNWRITABLE = re.compile(r"[,']")

SETTLED_BY_OPTIONS = {
    *("onnx", "saveEngine", "loadEngine", "exportLayerInfo", "profilingVerbosity", "device", "profile"),
    *("minShapes", "optShapes", "maxShapes", "shapes", "inputIOFormats", "outputIOFormats"),
    *("fp16", "bf16", "int8", "fp8", "int4", "best", "calib", "stronglyTyped"),
    *("memPoolSize", "workspace", "sparsity", "versionCompatible", "hardwareCompatibilityLevel"),
}
"""These may not be given as extra flags, because the plan would then differ from its record and its config."""


def command(program: str, version: str, request: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    options = request["options"]
    build_only = "--skipInference" if Feature.TRTEXEC_RENAMED_FLAGS.is_in(version) else "--buildOnly"
    flags = ["--onnx=model/model.onnx", "--saveEngine=model.plan", build_only, "--verbose"]
    flags += ["--profilingVerbosity=detailed", "--exportLayerInfo=layers.json"]
    profiles = [profile for profile in request["profiles"] if profile]
    for index, profile in enumerate(profiles):
        if len(profiles) > 1:
            flags.append(f"--profile={index}")
        for end in ("min", "opt", "max"):  # All three, since trtexec fills in a missing one with only a warning.
            shapes = (f"{spelling(name, inputs, version)}:{_dims(sizes[end])}" for name, sizes in profile.items())
            flags.append(f"--{end}Shapes={','.join(shapes)}")
    if request["strongly_typed"] and Feature.TRTEXEC_TYPING_FLAG.is_in(version):
        flags.append("--stronglyTyped")
    flags += [f"--{flag.lower()}" for flag in request["precision_flags"]]
    if request["calibration"]:
        flags.append(f"--calib={request['calibration']}")
    flags += _constraint_flags(request)
    if "workspace_mb" in options:
        # A bare number is MiB in every version; 10.x would read "1024MiB" as 1024 bytes.
        flags.append(f"--memPoolSize=workspace:{options['workspace_mb']}")
    if "optimization_level" in options:
        flags.append(f"--builderOptimizationLevel={options['optimization_level']}")
    if not options.get("tf32", True):
        flags.append("--noTF32")
    if options.get("sparsity"):
        flags.append("--sparsity=enable")
    if request["timing_cache"]:
        flags.append("--timingCacheFile=timing.cache")
    if options.get("version_compatible"):
        flags.append("--versionCompatible")
    if "hardware_compatibility" in options:
        flags.append(f"--hardwareCompatibilityLevel={_HARDWARE[options['hardware_compatibility']]}")
    if "dla_core" in options:
        flags += [f"--useDLACore={options['dla_core']}", "--allowGPUFallback"]
    if (sources := options.get("disabled_tactic_sources")) and Feature.LIBRARY_TACTICS.is_in(version):
        flags.append(f"--tacticSources={','.join(f'-{source.upper()}' for source in sources)}")
    return [program, *flags, *_plugin_flags(version, request), *options.get("flags", ())]


def profile_commands(
    program: str, version: str, request: Mapping[str, Any], *, has_shape_tensors: bool
) -> list[list[str]]:
    """Return the commands that time the plan and its layers, in separate runs, since timing layers slows it down."""
    shapes = request["shapes"]
    flags = [
        "--loadEngine=model.plan",
        "--exportLayerInfo=layers.json",
        "--profilingVerbosity=detailed",
        "--duration=1",
    ]
    if sizes := [f"{spelling(name, list(shapes), version)}:{_dims(shape)}" for name, shape in shapes.items()]:
        flags.append(f"--shapes={','.join(sizes)}")
    whole = [program, *flags, *_load_flags(version, request)]
    by_layer = [*whole, "--exportProfile=profile.json"]
    if not Feature.TRTEXEC_PROFILE_RUN_FLAG.is_in(version):
        return [by_layer]
    # With shape tensors, the second run of one trtexec 8.5 fails with "context is destroyed".
    return [whole, by_layer] if has_shape_tensors else [[*by_layer, "--separateProfileRun"]]


def answer_command(program: str, version: str, request: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Return the command that runs the plan once, on inputs from files. A shape tensor's values go in its shape."""
    names = list(run["inputs"])
    inputs = {spelling(name, names, version) or name: tensor for name, tensor in run["inputs"].items()}
    shapes = [f"{name}:{_dims(tensor.get('values', tensor['shape']))}" for name, tensor in inputs.items()]
    files = [f"{name}:{tensor['file']}" for name, tensor in inputs.items()]
    flags = ["--loadEngine=model.plan", "--exportOutput=outputs.json", "--warmUp=0", "--duration=0", "--iterations=1"]
    if inputs:
        flags += [f"--shapes={','.join(shapes)}", f"--loadInputs={','.join(files)}"]
    if Feature.TRTEXEC_TRANSFERS_FLAG.is_in(version):
        flags.append("--includeDataTransfers")
    if run["profile"]:
        flags.append(f"--useProfile={run['profile']}")
    return [program, *flags, *_load_flags(version, request)]


def _dims(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _load_flags(version: str, request: Mapping[str, Any]) -> list[str]:
    """Return the flags that loading a plan needs, given the options that it was built with."""
    options = request["options"]
    flags = ["--versionCompatible"] if options.get("version_compatible") else []
    if "dla_core" in options:
        flags.append(f"--useDLACore={options['dla_core']}")
    return [*flags, *_plugin_flags(version, request)]


def _constraint_flags(request: Mapping[str, Any]) -> list[str]:
    constraints = {
        "--layerPrecisions": dict.fromkeys(request["fp32_layers"], "fp32"),
        "--layerOutputTypes": {name: "+".join(types) for name, types in request.get("output_types", {}).items()},
    }
    flags = [
        f"{flag}={','.join(pairs)}"
        for flag, layers in constraints.items()
        if (pairs := [f"{name}:{types}" for name, types in layers.items() if not _UNWRITABLE.search(name)])
    ]
    return ["--precisionConstraints=obey", *flags] if flags else []


def _plugin_flags(version: str, request: Mapping[str, Any]) -> list[str]:
    flag = "--staticPlugins" if Feature.TRTEXEC_RENAMED_FLAGS.is_in(version) else "--plugins"
    return [f"{flag}=./{name}" for name in request["plugins"]]


def spelling(name: str, inputs: Sequence[str], version: str) -> str | None:
    """Return how a shape flag can name this input, or None if it cannot.

    No quoting lets a comma or a single quote through. From 10.0, a `*` may stand for that part of the name.
    """
    if not _UNWRITABLE.search(name):
        return name
    start, *_, end = _UNWRITABLE.split(name)
    matching = [other for other in inputs if other.startswith(start) and other.endswith(end)]
    is_unique = matching == [name] and "*" not in start + end
    return f"{start}*{end}" if is_unique and Feature.TRTEXEC_WILDCARDS.is_in(version) else None


def renames(dynamic: Sequence[str], inputs: Sequence[str], version: str) -> dict[str, str]:
    """Return new names for the inputs that need a shape and that no flag can name."""
    renamed: dict[str, str] = {}
    for name in dynamic:
        if spelling(name, inputs, version) is not None:
            continue
        plain = _UNWRITABLE.sub("_", name)
        while plain in inputs or plain in renamed.values():
            plain += "_"
        renamed[name] = plain
    return renamed
