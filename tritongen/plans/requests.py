"""What the worker is asked to do, and the builder options that a given TensorRT cannot honour."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput
from tritongen.files.text import require_file
from tritongen.findings import Finding
from tritongen.graph.source import Source
from tritongen.plans import trtexec
from tritongen.plans.toolchains import BuildEnvironment
from tritongen.records.base import Precision
from tritongen.records.interface import Interface
from tritongen.records.model import Toolchain
from tritongen.records.results import Conversion
from tritongen.spec.schema import Builder
from tritongen.targets.tensorrt import Feature, is_strongly_typed, supports

_NOT_PART_OF_THE_PLAN = {"kind", "python", "trtexec", "timeout", "timing_cache", "plugins"}


@dataclass(frozen=True)
class PreparedGraph:
    """A graph in the precision that was asked for, ready to be served or built into plans."""

    model: Source
    precision: Precision
    types: frozenset[Precision]
    """The precisions below FP32 that the graph has tensors in."""
    conversion: Conversion | None = None
    """None if the source already had that precision."""
    calibration: Path | None = None
    """A calibration cache, for INT8 without Q/DQ."""
    findings: tuple[Finding, ...] = ()

    @property
    def fp32_layers(self) -> tuple[str, ...]:
        return tuple(self.conversion.fp32) if self.conversion else ()

    @property
    def is_usable(self) -> bool:
        """False if the conversion failed, as by missing its accuracy budget."""
        return all(finding.severity != "error" for finding in self.findings)


def plan_options(builder: Builder) -> dict[str, Any]:
    """The builder options that shape the plan and differ from their defaults."""
    return builder.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_PART_OF_THE_PLAN)


def plugin_files(builder: Builder) -> dict[str, Path]:
    for path in builder.plugins:
        require_file(path, "a TensorRT plugin library")
    return {f"plugin.{index}.{path.name}": path for index, path in enumerate(builder.plugins)}


def make_request(
    environment: BuildEnvironment,
    builder: Builder,
    graph: PreparedGraph,
    interface: Interface,
    renamed: Mapping[str, str],
) -> dict[str, Any]:
    toolchain = environment.toolchain
    by_flags = not is_strongly_typed(
        toolchain, has_calibration_cache=graph.calibration is not None, uses_dla=builder.dla_core is not None
    )
    dynamic = {tensor.name for tensor in interface.inputs if -1 in tensor.shape}
    request = {
        "action": "build",
        "builder": toolchain.builder,
        "library": toolchain.library,
        "profiles": [
            {renamed.get(name, name): sizes.model_dump() for name, sizes in profile.items() if name in dynamic}
            for profile in interface.profiles
        ],
        "strongly_typed": not by_flags,
        "precision_flags": sorted(kind.upper() for kind in graph.types) if by_flags else [],
        "fp32_layers": list(graph.fp32_layers) if by_flags else [],
        "calibration": "calibration.cache" if graph.calibration else None,
        "plugins": list(plugin_files(builder)),
        "timing_cache": builder.timing_cache is not None,
        "options": plan_options(builder),
    }
    if toolchain.builder == "trtexec":
        names = [renamed.get(tensor.name, tensor.name) for tensor in interface.inputs]
        request["command"] = trtexec.command(environment.program, toolchain.version, request, names)
    return request


def check_options(
    name: str, toolchain: Toolchain, builder: Builder, interface: Interface, precision: Precision
) -> None:
    is_trtexec, uses_dla = toolchain.builder == "trtexec", builder.dla_core is not None
    settled = [flag for flag in builder.flags if flag.lstrip("-").partition("=")[0] in trtexec.SETTLED_BY_OPTIONS]
    settled += [flag for flag in builder.flags if flag in ("FP16", "BF16", "INT8", "FP8", "VERSION_COMPATIBLE")]
    foreign = [flag for flag in builder.flags if flag.startswith("-") != is_trtexec]
    for refused, what, remedy in [
        (settled, f"the extra flags {settled}, which would make its record untrue", "Use the spec's own keys."),
        (foreign, f"the extra flags {foreign}", "trtexec takes --flags; the API takes BuilderFlag names."),
        (
            builder.hardware_compatibility and not supports(toolchain, Feature.HARDWARE_COMPATIBILITY),
            "hardware_compatibility",
            "List the architectures in `arch`.",
        ),
        (uses_dla and not Feature.DLA.is_in_any_version(toolchain.library), "DLA", "Use --backend tensorrt."),
        (
            builder.timing_cache and not supports(toolchain, Feature.TIMING_CACHE),
            "a timing cache, since it times nothing when building",
            "Leave it out.",
        ),
        (
            uses_dla and precision not in ("fp16", "int8"),
            f"DLA in {precision}",
            "Use fp16 or int8.",
        ),
        (uses_dla and not supports(toolchain, Feature.DLA), "DLA", "Target a release with TensorRT 10."),
        (
            builder.hardware_compatibility == "same_compute_capability"
            and not supports(toolchain, Feature.SAME_COMPUTE_CAPABILITY),
            "same_compute_capability",
            "Target --triton 25.03 or later.",
        ),
        (
            len(interface.profiles) > 1 and is_trtexec and not supports(toolchain, Feature.TRTEXEC_PROFILES),
            "several profiles through trtexec",
            "Use `builder: {kind: api}`, or one variant for each profile.",
        ),
    ]:
        if refused:
            message = f"{toolchain.library} {toolchain.version} cannot build with {what}."
            raise BadInput("builder-option-unsupported", name, message, remedy)


def bound_datatype(datatype: str, toolchain: Toolchain) -> str:
    """What TensorRT makes of an ONNX input or output."""
    return {"FP64": "FP32", "INT64": "INT64" if supports(toolchain, Feature.INT64) else "INT32"}.get(datatype, datatype)
