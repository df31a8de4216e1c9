"""What each precision is, and what it needs. Code asks this table instead of comparing names."""

from dataclasses import dataclass
from typing import Literal

PrecisionName = Literal["fp32", "fp16", "bf16", "int8", "fp8"]


@dataclass(frozen=True)
class ErrorTraits:
    """How large an error validation accepts."""

    factor: float
    """The served error may be this many times that of the simulation. FP16 kernels may also sum in FP16."""
    rounding: float
    """The share of its own size by which storing an answer moves it."""
    assumed_error: float
    """The error to assume, as a share of each value, where no model can be simulated."""
    simulation_scale: float = 1
    """Scales the simulated error. FP32 is simulated as FP16, and has 13 more bits, less 6 that long sums can cost."""


@dataclass(frozen=True)
class FusedAttention:
    """NVIDIA's published conditions for a fused attention kernel."""

    head_sizes: range | tuple[int, ...] = range(16, 257, 8)
    shortest_sequence: int = 0
    longest_sequence: int | None = None


@dataclass(frozen=True)
class PrecisionTraits:
    onnx_type: str
    """The name of its element type in ONNX's `TensorProto`."""
    error: ErrorTraits
    largest: float
    """The largest magnitude that it holds."""
    smallest: float = 0
    """A tensor whose values all stay below this loses too many digits, and is kept in FP32."""
    exact_integers: int = 0
    """Every integer up to this one is exact."""
    is_quantized: bool = False
    """Is it written as Q/DQ nodes, with scales from calibration? Otherwise it is written as casts."""
    least_opset: int = 1
    """The opset that a graph needs for it. Q/DQ with a scale for each channel came with 13."""
    least_capability: tuple[int, int] = (0, 0)
    """The compute capability of the oldest GPU that has it."""
    least_tensorrt: tuple[int, ...] = ()
    """The oldest classic TensorRT that builds it. Every TensorRT-RTX does."""
    runs_on_dla: bool = False
    is_emulated_by_onnxruntime: bool = False
    """Does ONNX Runtime only emulate it, with the right answers but no gain in speed?"""
    breaks_onnxruntime_fusions: bool = False
    """Does ONNX Runtime load a graph in this precision only with basic optimizations?"""
    fused_attention: FusedAttention = FusedAttention()

    @property
    def is_integer(self) -> bool:
        return "INT" in self.onnx_type


PRECISIONS: dict[PrecisionName, PrecisionTraits] = {
    "fp32": PrecisionTraits(
        "FLOAT",
        ErrorTraits(factor=4, rounding=2e-6, assumed_error=2e-5, simulation_scale=2.0**-7),
        largest=3.4e38,
    ),
    "fp16": PrecisionTraits(
        "FLOAT16",
        ErrorTraits(factor=8, rounding=2.5e-4, assumed_error=3e-3),
        largest=65504,
        smallest=1e-4,
        exact_integers=2048,
        least_opset=7,
        runs_on_dla=True,
    ),
    "bf16": PrecisionTraits(
        "BFLOAT16",
        ErrorTraits(factor=4, rounding=2e-3, assumed_error=2.5e-2),
        largest=3.39e38,
        exact_integers=256,
        least_opset=13,
        least_capability=(8, 0),
        least_tensorrt=(10,),
        is_emulated_by_onnxruntime=True,
    ),
    "int8": PrecisionTraits(
        "INT8",
        ErrorTraits(factor=3, rounding=2.5e-4, assumed_error=0.08),
        largest=127,
        is_quantized=True,
        least_opset=13,
        runs_on_dla=True,
        fused_attention=FusedAttention(head_sizes=(16, 32, 64), longest_sequence=512),
    ),
    "fp8": PrecisionTraits(
        "FLOAT8E4M3FN",
        ErrorTraits(factor=3, rounding=2.5e-4, assumed_error=0.08),
        largest=448,
        is_quantized=True,
        least_opset=19,
        least_capability=(8, 9),
        least_tensorrt=(10,),
        is_emulated_by_onnxruntime=True,
        breaks_onnxruntime_fusions=True,
        fused_attention=FusedAttention(head_sizes=range(32, 257, 16), shortest_sequence=32),
    ),
}
"""The precisions, from the smallest error to the largest."""

FASTEST_FIRST: tuple[PrecisionName, ...] = ("int8", "fp8", "fp16", "bf16", "fp32")
"""The order in which `precision: auto` expects them to be fast. Reports list them in the opposite order."""


def is_quantized(precision: str | None) -> bool:
    return any(name == precision and traits.is_quantized for name, traits in PRECISIONS.items())


def half_precision_of(precision: PrecisionName) -> PrecisionName:
    """Return the 16-bit type that a conversion computes in. FP16 serves between Q/DQ pairs, and to simulate FP32."""
    if precision == "fp32" or is_quantized(precision):
        return "fp16"
    return precision
