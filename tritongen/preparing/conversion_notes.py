"""Findings about a conversion: what stayed in higher precision, and what the samples did not show."""

from collections.abc import Iterator

from tritongen.findings import Finding, listed
from tritongen.precision.fp32_nodes import OVERFLOW
from tritongen.precision.reasons import KEPT, UNCONSTRAINED, explained
from tritongen.precisions import is_quantized
from tritongen.preparing.judged_converter import JudgedConverter
from tritongen.records.results import Conversion


def notes_on(judged: JudgedConverter, summary: Conversion) -> Iterator[Finding]:
    request = judged.request
    if not summary.nodes and not request.is_implicit:
        yield _nothing_converted(summary)
    yield from _left_in_higher_precision(judged, summary)
    if judged.data is None:
        message = "Ranges were measured on generated inputs; real ones may be larger."
        yield Finding("ranges-generated", "warning", "", message, "Give real samples with --data or --calibration.")
    elif not judged.settings.data and is_quantized(request.precision):
        message = "Accuracy is judged on the calibration samples, which flatters it."
        yield Finding("judged-on-calibration", "warning", "", message, "Give other samples with --data.")
    if request.form == "runtime" and request.precision == "bf16":
        message = "ONNX Runtime has no BF16 kernels, so the served graph rounds to BF16 but computes in FP32."
        yield Finding("bf16-emulated", "warning", "", message, "It shows the accuracy of a BF16 plan, not its speed.")


def _nothing_converted(summary: Conversion) -> Finding:
    reasons = summary.unquantized if is_quantized(summary.precision) else summary.fp32
    message = f"No node would compute in {summary.precision}, so the result would not be what was asked for. "
    message += explained(reasons) or "The model has no FP32 tensors to convert."
    remedy = "Use a higher precision, or shorten `keep`." if KEPT in reasons.values() else "Use --precision fp32."
    return Finding("precision-unsupported", "error", "", message, remedy)


def _left_in_higher_precision(judged: JudgedConverter, summary: Conversion) -> Iterator[Finding]:
    request, converter = judged.request, judged.converter
    if overflowing := [name for name, reason in summary.fp32.items() if reason == OVERFLOW]:
        message = f"These nodes would overflow in half precision, and stay in FP32: {listed(overflowing)}."
        yield Finding("kept-in-fp32", "warning", "", message)
    if at_risk := [name for name, reason in summary.fp32.items() if reason == OVERFLOW + UNCONSTRAINED]:
        message = (
            "These nodes would overflow in half precision, and TensorRT cannot be told to keep them in FP32, since "
            f"they give indices, sizes or booleans: {listed(at_risk)}. The simulation ran them in FP32."
        )
        yield Finding("precision-unconstrained", "warning", "", message, "Validate the plan on its GPU, with --data.")
    if converter.obstacles and summary.nodes:
        yield Finding("kept-in-fp32", "warning", "", f"These nodes stay in FP32. {explained(converter.obstacles)}")
    if converter.unreached:
        message = (
            f"The samples do not reach {listed(converter.unreached, 3)}. What is there stays in FP32, and its answers "
            "were not checked."
        )
        options = "both --calibration and --data" if request.calibration and judged.settings.data else "the samples"
        yield Finding("body-unreached", "warning", "", message, f"If clients use it, put inputs that do in {options}.")
    if converter.out_of_reach and summary.nodes:
        message = f"These layers are not in {request.precision}. {explained(converter.out_of_reach)}"
        yield Finding("layers-unquantized", "warning", "", message)
    if not request.quantizes_convolutions and any(node.op_type == "Conv" for node in converter.graph.nodes()):
        share = summary.quantized_share
        message = "This TensorRT-RTX has no INT8 convolutions, so they run in FP16"
        message += "." if share is None else f"; {share:.0%} of the multiplications are in INT8."
        yield Finding("convolutions-unquantized", "warning", "", message, "Use TensorRT-RTX 1.7 or later.")
