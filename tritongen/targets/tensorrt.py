"""What each version of TensorRT can do. Code asks this table instead of comparing version numbers."""

from enum import Enum, unique
from typing import NamedTuple

from tritongen.precisions import PRECISIONS, PrecisionName
from tritongen.records.model import Toolchain
from tritongen.targets.backends import TENSORRT, TENSORRT_RTX
from tritongen.targets.releases import numbers


class Versions(NamedTuple):
    first: tuple[int, ...] = ()
    end: tuple[int, ...] = (999,)
    """The first version that no longer has it."""


ALL, NONE = Versions(), Versions(end=())


@unique
class Feature(Enum):
    """A feature's description, the versions of classic TensorRT that have it, and those of TensorRT-RTX."""

    SUPPORTED = "tritongen builds with it", Versions((8, 5)), ALL
    STRONG_TYPING = "the graph's own types are binding", Versions((10,)), ALL
    INT64 = "INT64 inputs and outputs", Versions((10,)), ALL
    AXES_INPUTS = "the axes of every reduction as an input, as from opset 18", Versions((10,)), ALL
    BF16_TENSORS = "Triton serves BF16 inputs and outputs, from 24.06", Versions((10, 1)), ALL
    SHAPE_TENSORS = "Triton serves inputs whose values are sizes", ALL, NONE
    INT64_SHAPE_TENSORS = "Triton serves INT64 inputs whose values are sizes, from 24.07", Versions((10, 2)), NONE
    CALIBRATION_CACHE = "INT8 from a calibration cache", Versions(end=(11,)), NONE
    PRECISION_FLAGS = "a lower precision from a builder flag, for an FP32 graph", Versions(end=(11,)), NONE
    INT8_CONVOLUTIONS = "INT8 convolutions", ALL, Versions((1, 7))
    MATRIX_SCALES_BY_CHANNEL = "a scale for each channel of a matrix, without overflow", ALL, NONE
    DLA = "DLA", Versions(end=(11,)), NONE
    HARDWARE_COMPATIBILITY = "plans for several architectures", Versions((8, 6)), NONE
    VERSION_COMPATIBILITY = "plans for later versions", Versions((8, 6)), ALL
    OPTIMIZATION_LEVELS = "builder optimization levels", Versions((8, 6)), ALL
    LIBRARY_TACTICS = "kernels from cuBLAS and cuDNN", Versions(end=(11,)), NONE
    SAME_COMPUTE_CAPABILITY = "plans for every GPU of one architecture", Versions((10, 9)), NONE
    TIMING_CACHE = "a timing cache", ALL, NONE
    OFFLINE_BUILDS = "plans for a GPU that the builder does not have", NONE, ALL
    HOPPER = "sm90", ALL, Versions(end=(1, 7))
    TURING_FP32 = "FP32 matrix products on sm75", ALL, Versions(end=(1, 7))
    TRTEXEC = "building with trtexec", ALL, NONE
    TRTEXEC_RENAMED_FLAGS = "--skipInference and --staticPlugins, for --buildOnly and --plugins", Versions((8, 6)), NONE
    TRTEXEC_INT8_INPUTS = "trtexec leaves INT8 inputs as they are, instead of making them FP32", Versions((10, 1)), NONE
    TRTEXEC_PROFILES = "several profiles through trtexec", Versions((10,)), NONE
    TRTEXEC_WILDCARDS = "a * in the input names of trtexec's shapes", Versions((10,)), NONE
    TRTEXEC_TRANSFERS_FLAG = "trtexec copies inputs and outputs only with --includeDataTransfers", Versions((11,)), NONE
    TRTEXEC_TYPING_FLAG = "trtexec is weakly typed without --stronglyTyped", Versions(end=(11,)), NONE
    TRTEXEC_PROFILE_RUN_FLAG = "trtexec needs --separateProfileRun", Versions(end=(11,)), NONE

    def is_in(self, version: str, library: str = TENSORRT.name) -> bool:
        versions = self._versions(library)
        return versions.first <= numbers(version) < versions.end

    def is_in_any_version(self, library: str) -> bool:
        return self._versions(library) != NONE

    def _versions(self, library: str) -> Versions:
        _, classic, rtx = self.value
        return {TENSORRT.name: classic, TENSORRT_RTX.name: rtx}[library]


def supports(toolchain: Toolchain, feature: Feature) -> bool:
    return feature.is_in(toolchain.version, toolchain.library)


def builds_precision(toolchain: Toolchain, precision: PrecisionName) -> bool:
    return toolchain.library != TENSORRT.name or numbers(toolchain.version) >= PRECISIONS[precision].least_tensorrt


def is_strongly_typed(toolchain: Toolchain, *, has_calibration_cache: bool, uses_dla: bool) -> bool:
    """Return whether the graph's own types set the precision.

    Otherwise builder flags do, which a calibration cache and DLA need in every version.
    """
    return supports(toolchain, Feature.STRONG_TYPING) and not has_calibration_cache and not uses_dla
