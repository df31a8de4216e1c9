"""The right conversions of a model: tritongen's own, and ONNX Runtime's quantization."""

import json
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import tritongen
from tritongen.graph.source import open_source
from tritongen.precision.converter import Converter
from tritongen.precision.editable_graph import EditableGraph
from tritongen.records.checks import Quantization
from tritongen.records.model import MODEL_RECORD

NAME = "m"
SERVED = f"{NAME}/1/model.onnx"
_ANY_ERROR = {"tolerance": {"max_error": 1000, "max_changed": 1}, "max_drop": 1}
"""Lets every conversion be built, so that the verdict is left to validation."""


class Conversion(NamedTuple):
    precision: str
    method: str = "max"
    """One of tritongen's calibration methods, or one of `ONNX_RUNTIME`."""
    draw: int = 0
    """Draw 0 calibrates on all calibration samples, and any other on a seeded half."""
    has_samples: bool = True

    @property
    def title(self):
        words = [self.method if self.precision in ("int8", "fp8") else "plain"]
        words += [f"draw {self.draw}"] if self.draw else []
        return ", ".join(words if self.has_samples else [*words, "no samples"])


ONNX_RUNTIME = ("ort qdq per tensor", "ort qdq per channel", "ort qoperator", "ort dynamic")
_PLAIN = [Conversion(precision) for precision in ("fp32", "fp16", "int8", "fp8")]
_WITHOUT_SAMPLES = [Conversion(precision, has_samples=False) for precision in ("fp32", "fp16")]
_OTHERS = [
    Conversion("bf16"),
    Conversion("int8", "percentile"),
    Conversion("int8", "entropy"),
    *(Conversion("int8", method) for method in ONNX_RUNTIME),
]
_DRAWS = [
    *(Conversion("int8", method, draw) for method in ("max", "percentile", "entropy") for draw in (1, 2, 3)),
    *(Conversion("fp8", "max", draw) for draw in (1, 2, 3)),
]


def right_conversions(task, random):
    """All of them for a quick model. A slow one gets the plain ones and a seeded few of the others."""
    if not task.is_slow:
        return _PLAIN + _WITHOUT_SAMPLES + _OTHERS + _DRAWS
    others = [_OTHERS[index] for index in random.permutation(len(_OTHERS))[: task.faults_a_precision]]
    return _PLAIN + _WITHOUT_SAMPLES + others


def build(task, conversion, samples, folder):
    """Builds the conversion into the repository `folder`/repository. `samples` is the file of the task's samples."""
    calibration = _calibration(task, conversion.draw)
    entry = {"source": str(task.model), "backend": "onnxruntime", "shapes": task.shapes, **_ANY_ERROR}
    if conversion.has_samples:
        entry["data"] = str(samples)
    if conversion.method in ONNX_RUNTIME:
        _quantize_with_onnx_runtime(task, conversion.method, calibration, folder / "quantized.onnx")
        entry |= {"source": "quantized.onnx", "reference": str(task.model)}
    else:
        entry |= {"precision": conversion.precision, "quantization": {"method": conversion.method}}
        if conversion.has_samples and conversion.precision != "fp32":
            np.savez(folder / "calibration.npz", **calibration)
            entry["calibration"] = "calibration.npz"
    (folder / "tritongen.yaml").write_text(json.dumps({"models": {NAME: entry}}))
    results = tritongen.build(folder / "tritongen.yaml", folder / "repository")
    path = folder / "repository" / NAME / MODEL_RECORD
    if not path.exists():
        raise RuntimeError(f"{task.name} was not built as {conversion}: {results.findings}")
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in record.items() if key not in _ANY_ERROR}))


def converted(task, model, precision):
    """Converts a graph as `build` does for `Conversion(precision)`, without the time that judging it takes."""
    if precision == "fp32":
        return model
    with tempfile.TemporaryDirectory() as name:
        source, scratch = Path(name, "source.onnx"), Path(name, "scratch")
        onnx.save(model, source)
        scratch.mkdir()
        graph = EditableGraph.open(open_source(str(source)), scratch, NAME)
        converter = Converter(graph, precision, Quantization(), task.requests(task.calibration), "runtime")
        converter.convert().graph.save(Path(name), external=False)
        return onnx.load(Path(name, "model.onnx"))


def _calibration(task, draw):
    if not draw:
        return task.calibration
    rows = np.random.RandomState(draw).permutation(len(next(iter(task.calibration.values()))))[::2]
    return {name: array[rows] for name, array in task.calibration.items()}


def _quantize_with_onnx_runtime(task, method, calibration, path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        requests = iter(task.requests(calibration))

        def get_next(self):
            return next(self.requests, None)

    model = onnx.load(task.model)
    if model.opset_import[0].version < 13:  # A scale for each channel needs opset 13.
        model = onnx.version_converter.convert_version(model, 13)
    logging.disable(logging.WARNING)  # It advises preprocessing on every call.
    try:
        if method == "ort dynamic":
            has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)  # ConvInteger needs UINT8.
            weight_type = quantization.QuantType.QUInt8 if has_convolutions else quantization.QuantType.QInt8
            quantization.quantize_dynamic(model, path, weight_type=weight_type)
        else:
            options = {"per_channel": method == "ort qdq per channel"}
            if method == "ort qoperator":
                options["quant_format"] = quantization.QuantFormat.QOperator
                options["activation_type"] = quantization.QuantType.QUInt8
            # Quantizing every operator would also round a mask's huge penalty, and a detector's class numbers.
            layers = ["Conv", "Gemm", "MatMul"]
            quantization.quantize_static(model, path, Reader(), op_types_to_quantize=layers, **options)
    finally:
        logging.disable(logging.NOTSET)
