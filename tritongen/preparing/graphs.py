"""Converts a variant's graph to its precision, judges it and caches it. A cache hit imports no ONNX."""

import dataclasses
import json
from pathlib import Path

from tritongen import progress
from tritongen.data.samples import Samples
from tritongen.errors import NeedsCalibration, TargetRefuses
from tritongen.files.digests import code_digest, digest_of, file_digest, path_digest
from tritongen.files.verified import verified_folder
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.plans.requests import PreparedGraph
from tritongen.precision.calibration_cache import CACHE_FILE
from tritongen.precisions import is_quantized
from tritongen.preparing.conversion_request import CONSTRAINTS, REPORT, ConversionRequest, Report
from tritongen.records.base import Precision
from tritongen.records.results import Conversion
from tritongen.spec.matrix import Variant
from tritongen.targets.releases import numbers
from tritongen.targets.tensorrt import Feature, builds_precision, supports


def prepare_graph(request: ConversionRequest) -> PreparedGraph:
    precision, source_precision, name = request.precision, request.interface.precision, request.variant.name
    if precision in ("fp32", source_precision):
        if request.toolchain and is_quantized(source_precision):
            from tritongen.precision.existing import check_quantized

            check_quantized(request.source, name)
        return PreparedGraph(request.source, source_precision, frozenset({source_precision} - {"fp32"}))
    _check(request)
    key = digest_of(
        [request.source.digest, precision, request.form, conversion_recipe(request.variant), _judged_by(request)]
    )

    def fill(folder: Path) -> None:
        from tritongen.preparing.converting import convert

        with progress.step(f"Converting {name} to {precision}"):
            (folder / REPORT).write_text(convert(request, folder).model_dump_json())

    folder = verified_folder("conversions", key, fill)
    report = Report.model_validate_json((folder / REPORT).read_bytes())
    findings = tuple(dataclasses.replace(finding, subject=name) for finding in report.findings)
    conversion = report.conversion.updated(model=name)
    return dataclasses.replace(graph_in(folder, request, conversion), findings=findings, repair=report.repair)


def graph_in(folder: Path, request: ConversionRequest, conversion: Conversion) -> PreparedGraph:
    """Return the converted graph that was saved in `folder`."""
    precision = request.precision
    external = tuple(path.name for path in folder.glob("*.data"))
    digest = digest_of([file_digest(folder / name) for name in (MODEL_FILE, *external)])
    types: set[Precision] = {precision, "fp16"} if is_quantized(precision) else {precision}
    return PreparedGraph(
        Source(request.source.location, folder / MODEL_FILE, external, digest),
        precision,
        frozenset(types),
        conversion,
        folder / CACHE_FILE if request.is_implicit else None,
        constraints=json.loads((folder / CONSTRAINTS).read_bytes()),
    )


def conversion_recipe(variant: Variant) -> object:
    """Return the settings that decide what a converted graph holds."""
    settings = variant.settings
    calibration = Samples(settings.calibration, settings.preprocess).digest if settings.calibration else None
    return [settings.quantization.model_dump(), calibration]


def _judged_by(request: ConversionRequest) -> object:
    """Return the rest of a conversion's cache key: all that the graph is judged on and by."""
    settings = request.variant.settings
    budgets = json.loads(settings.model_dump_json(include={"tolerance", "metrics", "max_drop", "output_kinds"}))
    labels = settings.labels if isinstance(settings.labels, Path) else None
    files = [path_digest(path) for path in (settings.targets, labels) if path and path.exists()]
    data = Samples(settings.data, settings.preprocess).digest if settings.data else None
    tensorrt = request.toolchain.version if request.toolchain and request.is_implicit else None
    return [
        budgets,
        request.simulates,
        files,
        data,
        tensorrt,
        request.quantizes_convolutions,
        request.keeps_scales_apart,
        request.favours_sparse_kernels,
        repr(request.interface.profiles),
        *([repr(request.interface.sequencing)] if request.interface.sequencing else []),
        [rule.model_dump() for rule in request.interface.values.values() if rule.preprocess],
        code_digest("precision", "accuracy", "preparing", "graph", "data"),
    ]


def _check(request: ConversionRequest) -> None:
    precision, toolchain = request.precision, request.toolchain
    source_precision = request.interface.precision
    major = numbers(toolchain.version)[0] if toolchain else 0
    give_samples = "Give a few hundred real samples with --calibration FILE.npz"
    for refused, code, message, remedy in [
        (
            source_precision != "fp32",
            "precision-unsupported",
            f"The graph already computes in {source_precision}.",
            f"Convert to {precision} from its FP32 export.",
        ),
        (
            request.toolchain is not None and not builds_precision(request.toolchain, precision),
            "precision-unsupported",
            f"TensorRT {major} has no {precision}.",
            "Target --triton 24.05 or later, or use fp16 or int8.",
        ),
        (
            request.is_implicit and not (toolchain and supports(toolchain, Feature.CALIBRATION_CACHE)),
            "calibration-unsupported",
            "Only TensorRT 8 and 10 take a calibration cache; TensorRT 11, RTX and ONNX Runtime need Q/DQ in "
            "the graph.",
            f"{give_samples}, and leave `mode: implicit` out.",
        ),
        (
            request.is_implicit and bool(request.interface.shape_tensors),
            "calibration-unsupported",
            "Implicit INT8 cannot be calibrated for a model with inputs whose values are sizes.",
            f"{give_samples}, and leave `mode: implicit` out.",
        ),
        (
            request.is_implicit and bool(request.interface.client_types),
            "calibration-unsupported",
            "Implicit INT8 has no scales for the tensors that `tensor_types` adds to the graph.",
            f"{give_samples}, and leave `mode: implicit` out.",
        ),
    ]:
        if refused:
            raise TargetRefuses(code, request.variant.name, message, remedy)
    if request.is_implicit and not request.variant.settings.calibration:
        raise NeedsCalibration(
            "calibration-needed", request.variant.name, "Implicit INT8 needs scales.", f"{give_samples}, or a cache."
        )
    if is_quantized(precision) and not request.calibration and not request.is_implicit:
        message = f"{precision.upper()} needs scales, and the graph has no Q/DQ. "
        message += "Made-up ones would build, and answer wrongly."
        raise NeedsCalibration("calibration-needed", request.variant.name, message, f"{give_samples}.")
