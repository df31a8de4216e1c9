"""The `trtexec` command for a request. It is made here, not in the worker, so that a dry run can show it."""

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
        flags += [f"--profile={index}"] if len(profiles) > 1 else []
        for end in ("min", "opt", "max"):  # All three, since trtexec fills in a missing one with only a warning.
            shapes = (f"{spelling(n, inputs, version)}:{'x'.join(map(str, s[end]))}" for n, s in profile.items())
            flags.append(f"--{end}Shapes={','.join(shapes)}")
    flags += ["--stronglyTyped"] if request["strongly_typed"] and Feature.TRTEXEC_TYPING_FLAG.is_in(version) else []
    flags += [f"--{flag.lower()}" for flag in request["precision_flags"]]
    flags += [f"--calib={request['calibration']}"] if request["calibration"] else []
    flags += _constraint_flags(request)
    # A bare number is MiB in every version; 10.x would read "1024MiB" as 1024 bytes.
    flags += [f"--memPoolSize=workspace:{options['workspace_mb']}"] if "workspace_mb" in options else []
    if "optimization_level" in options:
        flags.append(f"--builderOptimizationLevel={options['optimization_level']}")
    flags += [] if options.get("tf32", True) else ["--noTF32"]
    flags += ["--sparsity=enable"] if options.get("sparsity") else []
    flags += ["--timingCacheFile=timing.cache"] if request["timing_cache"] else []
    flags += ["--versionCompatible"] if options.get("version_compatible") else []
    if "hardware_compatibility" in options:
        flags.append(f"--hardwareCompatibilityLevel={_HARDWARE[options['hardware_compatibility']]}")
    flags += [f"--useDLACore={options['dla_core']}", "--allowGPUFallback"] if "dla_core" in options else []
    if (sources := options.get("disabled_tactic_sources")) and Feature.LIBRARY_TACTICS.is_in(version):
        flags.append(f"--tacticSources={','.join(f'-{source.upper()}' for source in sources)}")
    return [program, *flags, *_plugin_flags(version, request), *options.get("flags", ())]


def profile_commands(
    program: str, version: str, request: Mapping[str, Any], *, has_shape_tensors: bool
) -> list[list[str]]:
    """They time the whole plan and its layers in separate runs, since timing the layers slows it down."""
    options, shapes = request["options"], request["shapes"]
    flags = [
        "--loadEngine=model.plan",
        "--exportLayerInfo=layers.json",
        "--profilingVerbosity=detailed",
        "--duration=1",
    ]
    sizes = [f"{spelling(name, list(shapes), version)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    flags += [f"--shapes={','.join(sizes)}"] if sizes else []
    flags += ["--versionCompatible"] if options.get("version_compatible") else []
    flags += [f"--useDLACore={options['dla_core']}"] if "dla_core" in options else []
    whole = [program, *flags, *_plugin_flags(version, request)]
    by_layer = [*whole, "--exportProfile=profile.json"]
    if not Feature.TRTEXEC_PROFILE_RUN_FLAG.is_in(version):
        return [by_layer]
    # With shape tensors, the second run of one trtexec 8.5 fails with "context is destroyed".
    return [whole, by_layer] if has_shape_tensors else [[*by_layer, "--separateProfileRun"]]


def answer_command(program: str, version: str, request: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Runs the plan once, on inputs from files. The shape of a shape tensor stands for its values."""
    options, names = request["options"], list(run["inputs"])
    inputs = {spelling(name, names, version) or name: given for name, given in run["inputs"].items()}
    shapes = [f"{name}:{'x'.join(map(str, given.get('values', given['shape'])))}" for name, given in inputs.items()]
    files = [f"{name}:{given['file']}" for name, given in inputs.items()]
    flags = ["--loadEngine=model.plan", "--exportOutput=outputs.json", "--warmUp=0", "--duration=0", "--iterations=1"]
    flags += [f"--shapes={','.join(shapes)}", f"--loadInputs={','.join(files)}"] if inputs else []
    flags += ["--includeDataTransfers"] if Feature.TRTEXEC_TRANSFERS_FLAG.is_in(version) else []
    flags += [f"--useProfile={run['profile']}"] if run["profile"] else []
    flags += ["--versionCompatible"] if options.get("version_compatible") else []
    flags += [f"--useDLACore={options['dla_core']}"] if "dla_core" in options else []
    return [program, *flags, *_plugin_flags(version, request)]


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
    """How a shape flag can name this input, if it can at all.

    No quoting lets a comma or a single quote through. From 10.0, a `*` may stand for that part of the name.
    """
    if not _UNWRITABLE.search(name):
        return name
    start, *_, end = _UNWRITABLE.split(name)
    matching = [other for other in inputs if other.startswith(start) and other.endswith(end)]
    is_unique = matching == [name] and "*" not in start + end
    return f"{start}*{end}" if is_unique and Feature.TRTEXEC_WILDCARDS.is_in(version) else None


def renames(dynamic: Sequence[str], inputs: Sequence[str], version: str) -> dict[str, str]:
    """New names for the inputs that need a shape and cannot be named."""
    renamed: dict[str, str] = {}
    for name in (name for name in dynamic if spelling(name, inputs, version) is None):
        plain = _UNWRITABLE.sub("_", name)
        while plain in inputs or plain in renamed.values():
            plain += "_"
        renamed[name] = plain
    return renamed
