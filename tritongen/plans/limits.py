"""Refuses the builder options and the models that a given TensorRT cannot build."""

from tritongen.errors import TargetRefuses
from tritongen.plans import trtexec
from tritongen.plans.toolchains import BuildEnvironment
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision
from tritongen.records.interface import Interface
from tritongen.spec.schema import Builder
from tritongen.targets.tensorrt import Feature, supports

_NEEDS_8_6 = "Leave it out, or target --triton 23.04 or later."


def check_options(
    name: str, environment: BuildEnvironment, builder: Builder, interface: Interface, precision: Precision
) -> None:
    toolchain = environment.toolchain
    has_bf16_tensors = any(tensor.datatype == "BF16" for tensor in interface.inputs + interface.outputs)
    is_trtexec = toolchain.builder == "trtexec"
    uses_dla = builder.dla_core is not None
    settled = [flag for flag in builder.flags if flag.lstrip("-").partition("=")[0] in trtexec.SETTLED_BY_OPTIONS]
    settled += [flag for flag in builder.flags if flag in ("FP16", "BF16", "INT8", "FP8", "VERSION_COMPATIBLE")]
    foreign = [flag for flag in builder.flags if flag.startswith("-") != is_trtexec]
    for refused, what, remedy in [
        (not supports(toolchain, Feature.SUPPORTED), "tritongen", "Use TensorRT 8.5 or later."),
        (settled, f"the extra flags {settled}, which would make its record untrue", "Use the spec's own keys."),
        (foreign, f"the extra flags {foreign}", "trtexec takes --flags; the API takes BuilderFlag names."),
        (
            builder.hardware_compatibility and not supports(toolchain, Feature.HARDWARE_COMPATIBILITY),
            "hardware_compatibility",
            "List the architectures in `arch`.",
        ),
        (
            builder.version_compatible and not supports(toolchain, Feature.VERSION_COMPATIBILITY),
            "version_compatible",
            _NEEDS_8_6,
        ),
        (
            builder.optimization_level is not None and not supports(toolchain, Feature.OPTIMIZATION_LEVELS),
            "optimization_level",
            _NEEDS_8_6,
        ),
        (
            has_bf16_tensors and not supports(toolchain, Feature.BF16_TENSORS),
            "BF16 inputs or outputs that its Triton could serve",
            "Target --triton 24.06 or later, or export them in FP32.",
        ),
        (
            interface.shape_tensors and not supports(toolchain, Feature.SHAPE_TENSORS),
            f"inputs whose values are sizes, as those of {', '.join(map(repr, interface.shape_tensors))} are",
            "Use --backend tensorrt or onnxruntime, or make them constants at export.",
        ),
        (
            interface.shape_tensors and len(interface.profiles) > 1,
            "several profiles beside a shape tensor, which Triton's backend does not serve safely",
            "Make one variant for each profile.",
        ),
        (uses_dla and not Feature.DLA.is_in_any_version(toolchain.library), "DLA", "Use --backend tensorrt."),
        (
            builder.timing_cache and not supports(toolchain, Feature.TIMING_CACHE),
            "a timing cache, since it times nothing when building",
            "Leave it out.",
        ),
        (
            uses_dla and not PRECISIONS[precision].runs_on_dla,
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
            f"Make one variant for each profile, or {environment.way_to_the_api}.",
        ),
    ]:
        if refused:
            message = f"{toolchain.library} {toolchain.version} cannot build with {what}."
            raise TargetRefuses("builder-option-unsupported", name, message, remedy)
