"""The request for a conversion, and the report that it leaves in its folder. Importing this does not import ONNX."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tritongen.data.samples import Samples
from tritongen.findings import Finding
from tritongen.graph.source import Source
from tritongen.precision.calibration_cache import is_calibration_cache
from tritongen.records.base import Precision, RecordModel
from tritongen.records.checks import Quantization
from tritongen.records.interface import Interface
from tritongen.records.model import Toolchain
from tritongen.records.results import Conversion
from tritongen.spec.matrix import Simulates, Variant
from tritongen.targets.tensorrt import Feature, is_strongly_typed, supports

if TYPE_CHECKING:
    from tritongen.precision.converter import Form

REPORT, CONSTRAINTS = "conversion.json", "constraints.json"


class Report(RecordModel):
    conversion: Conversion
    findings: tuple[Finding, ...] = ()
    repair: Quantization | None = None
    """The repair that was applied, if any: its calibration method, and only the nodes that it added to `keep`."""


@dataclass(frozen=True)
class ConversionRequest:
    variant: Variant
    source: Source
    interface: Interface
    precision: Precision
    toolchain: Toolchain | None
    """The TensorRT that will build the graph, or None for ONNX Runtime."""
    simulates: Simulates = "all"

    @property
    def calibration(self) -> Samples | None:
        settings = self.variant.settings
        if settings.calibration and not self.calibration_cache:
            return Samples(settings.calibration, settings.preprocess)
        return None

    @property
    def calibration_cache(self) -> Path | None:
        path = self.variant.settings.calibration
        return path if path and is_calibration_cache(path) else None

    @property
    def is_implicit(self) -> bool:
        return self.precision == "int8" and bool(
            self.calibration_cache or self.variant.settings.quantization.mode == "implicit"
        )

    def target_has(self, feature: Feature) -> bool:
        """Return whether the target has a TensorRT feature. ONNX Runtime has none of TensorRT's limits."""
        return self.toolchain is None or supports(self.toolchain, feature)

    @property
    def keeps_scales_apart(self) -> bool:
        return not self.target_has(Feature.MATRIX_SCALES_BY_CHANNEL)

    @property
    def quantizes_convolutions(self) -> bool:
        """Whether convolutions may be quantized. Where TensorRT has none in INT8, a single one fails the build."""
        return self.precision != "int8" or self.target_has(Feature.INT8_CONVOLUTIONS)

    @property
    def favours_sparse_kernels(self) -> bool:
        return self.precision == "int8" and self.toolchain is not None and self.variant.settings.builder.sparsity

    @property
    def form(self) -> "Form":
        if self.toolchain is None:
            return "runtime"
        uses_dla = self.variant.settings.builder.dla_core is not None
        is_typed = is_strongly_typed(self.toolchain, has_calibration_cache=self.is_implicit, uses_dla=uses_dla)
        return "typed" if is_typed else "flagged"
