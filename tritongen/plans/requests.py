"""Makes the request that tells the worker how to build a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritongen.files.text import require_file
from tritongen.findings import Finding
from tritongen.graph.source import Source
from tritongen.plans import trtexec
from tritongen.plans.toolchains import BuildEnvironment
from tritongen.records.base import Precision
from tritongen.records.checks import Quantization
from tritongen.records.interface import Interface, Profile, ShapeRange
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
    constraints: Mapping[str, Any] = field(default_factory=dict)
    """The keys of a request that keep nodes in FP32, for a build that takes its precision from flags."""
    repair: Quantization | None = None
    """The repair that was applied, if any: its calibration method, and only the nodes that it added to `keep`."""

    @property
    def is_usable(self) -> bool:
        """False if the conversion failed, as by missing its accuracy budget."""
        return all(finding.severity != "error" for finding in self.findings)


def plan_options(builder: Builder) -> dict[str, Any]:
    """Return the builder options that shape the plan and differ from their defaults."""
    return builder.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_PART_OF_THE_PLAN)


def plugin_files(builder: Builder) -> dict[str, Path]:
    for path in builder.plugins:
        require_file(path, "a TensorRT plugin library")
    return {f"plugin.{index}.{path.name}": path for index, path in enumerate(builder.plugins)}


def builder_profiles(interface: Interface, *, is_calibrated: bool) -> list[Profile]:
    """Return the ranges that TensorRT needs: the shapes of dynamic inputs, and the values of shape tensors.

    trtexec copies the first profile for calibration, and that copy must name the static inputs too.
    """
    dynamic = interface.dynamic_inputs
    scalar = ShapeRange(min=(1,), opt=(1,), max=(1,))
    named = [tensor.name for tensor in interface.inputs] if dynamic and is_calibrated else dynamic
    values = {name: sizes for name, sizes in interface.shape_tensors.items() if sizes}
    return [
        {name: profile[name] if profile[name].opt else scalar for name in named} | values
        for profile in interface.profiles
    ]


def make_request(
    environment: BuildEnvironment,
    builder: Builder,
    graph: PreparedGraph,
    interface: Interface,
    renamed: Mapping[str, str],
) -> dict[str, Any]:
    toolchain = environment.toolchain
    is_unconverted = graph.conversion is None and graph.precision != interface.precision
    by_flags = is_unconverted or not is_strongly_typed(
        toolchain, has_calibration_cache=graph.calibration is not None, uses_dla=builder.dla_core is not None
    )
    request = {
        "action": "build",
        "builder": toolchain.builder,
        "library": toolchain.library,
        "profiles": [
            {renamed.get(name, name): sizes.model_dump() for name, sizes in profile.items()}
            for profile in builder_profiles(interface, is_calibrated=graph.calibration is not None)
        ],
        "shape_tensors": [renamed.get(name, name) for name in interface.shape_tensors],
        "strongly_typed": not by_flags,
        "precision_flags": sorted(kind.upper() for kind in graph.types) if by_flags else [],
        "fp32_layers": [],
        **(graph.constraints if by_flags else {}),
        "calibration": "calibration.cache" if graph.calibration else None,
        "plugins": list(plugin_files(builder)),
        "timing_cache": builder.timing_cache is not None,
        "options": plan_options(builder),
    }
    if toolchain.builder == "trtexec":
        names = [renamed.get(tensor.name, tensor.name) for tensor in interface.inputs]
        request["command"] = trtexec.command(environment.program, toolchain.version, request, names)
    return request


def bound_datatype(datatype: str, toolchain: Toolchain, *, is_input: bool) -> str:
    """Return the type that TensorRT gives an ONNX input or output."""
    if datatype == "INT64" and not supports(toolchain, Feature.INT64):
        return "INT32"
    is_trtexec_input = is_input and toolchain.builder == "trtexec"
    if datatype == "INT8" and is_trtexec_input and not supports(toolchain, Feature.TRTEXEC_INT8_INPUTS):
        return "FP32"
    return "FP32" if datatype == "FP64" else datatype
