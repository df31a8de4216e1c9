"""Converts a graph, checks its accuracy budget in ONNX Runtime, and looks for a repair if it misses."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.accuracy.simulation import Judgement
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.precision.calibration_cache import CACHE_FILE, cache_text, read_cache
from tritongen.precision.constraints import constraints, unconstrained
from tritongen.precision.converter import Converted
from tritongen.precision.reasons import UNCONSTRAINED
from tritongen.precision.values import name_of
from tritongen.preparing.conversion_notes import notes_on
from tritongen.preparing.conversion_request import CONSTRAINTS, ConversionRequest, Report
from tritongen.preparing.judged_converter import JudgedConverter
from tritongen.records.checks import Quantization
from tritongen.verdict.outcome import Outcome


def convert(request: ConversionRequest, folder: Path) -> Report:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        judged = JudgedConverter(request, Path(scratch))
        keep: list[str] = []
        findings: list[Finding] = []
        judgement = None
        if request.is_implicit:
            (folder / CACHE_FILE).write_text(_calibration_cache(judged), encoding="utf-8")
        elif request.interface.deterministic:
            judgement = _simulated(judged)
        # A budget that is likely missed, but not surely, is only reported, unless a repair is welcome.
        wants_repair = judged.settings.quantization.repair and judgement and not judgement.trial.passed
        if judgement and (judgement.status == "failed" or wants_repair):
            keep, judgement, finding = _by_clipping(judged, judgement) or _by_keeping_nodes(judged, judgement)
            findings.append(finding)
        elif judgement and not judgement.trial.passed:
            remedy = "Give more samples with --data, or pass --repair."
            findings.append(_refusal(judgement, _missed(judged, judgement), remedy))
        repair = None
        if keep or judged.converter.settings.method != judged.settings.quantization.method:
            repair = Quantization(method=judged.converter.settings.method, keep=tuple(keep))
        if (
            not request.is_implicit
            and request.interface.deterministic
            and (not judgement or judgement.status != "failed")
        ):
            judged.store_simulation(keep)
        converted = judged.converter.convert(keep)
        saved_constraints = save(converted, request, folder)
        fp32 = converted.summary.fp32
        free = unconstrained(converted.graph, fp32, saved_constraints) if request.form == "flagged" else []
        reasons = fp32 | {name: fp32[name] + UNCONSTRAINED for name in free}
        summary = converted.summary.updated(fp32=reasons, is_repaired=repair is not None)
        if judgement:
            summary = summary.updated(simulated=judgement.check, metrics=judgement.metrics)
        return Report(conversion=summary, findings=(*notes_on(judged, summary), *findings), repair=repair)


def _simulated(judged: JudgedConverter) -> Judgement | None:
    """Simulate the conversion on as many samples as the request asks for.

    A repair is always decided on all the samples, so that `build` and `run` make the same graph.
    """
    simulates = judged.request.simulates
    if simulates == "none":
        return None
    with progress.step(f"Simulating {judged.name} in {judged.request.precision}"):
        if simulates == "first" and not judged.settings.quantization.repair:
            first = judged.simulate((), judged.first_cases())
            if first.trial.passed:
                return replace(first, metrics=())  # The real plan gives those, on all the samples.
        return judged.simulate((), judged.cases())


def save(converted: Converted, request: ConversionRequest, folder: Path) -> dict[str, Any]:
    """Save the graph and its precision constraints in `folder`, and return the constraints."""
    converted.graph.save(folder, external=bool(request.source.external))
    needed = constraints(converted.graph, converted.summary.fp32) if request.form == "flagged" else {}
    (folder / CONSTRAINTS).write_text(json.dumps(needed), encoding="utf-8")
    return needed


Repaired = tuple[list[str], Judgement, Finding]
"""The nodes to keep in higher precision, the judgement of the resulting graph, and the finding for the user."""


def _missed(judged: JudgedConverter, first: Judgement) -> str:
    misses = "misses" if first.status == "failed" else "probably misses"
    return f"In {judged.request.precision} it {misses} its accuracy budget (simulated): {first.trial.detail}."


def _by_clipping(judged: JudgedConverter, first: Judgement) -> Repaired | None:
    """Try the calibration methods that clip outliers, and return None if neither helps.

    This comes before a search for nodes, since it takes two trials and costs no speed.
    """
    settings, converter = judged.settings.quantization, judged.converter
    if judged.request.precision != "int8" or settings.method != "max":
        return None
    for method in ("entropy", "percentile"):
        with progress.step(f"Trying ranges by {method} for {judged.name}"):
            converter.recalibrate(method)
            retried = judged.simulate((), judged.cases())
        if retried.trial.passed:
            break
    message = f"{_missed(judged, first)} With ranges by {method}, it meets the budget: {retried.trial.detail}."
    next_step = f"Add `quantization: {{method: {method}}}` to the model in the spec"
    if retried.trial.passed and settings.repair:
        return [], retried, Finding("accuracy-repaired", "warning", "", message, f"{next_step}.")
    converter.recalibrate("max")
    refusal = _refusal(first, message, f"{next_step}, or pass --repair.")
    return ([], first, refusal) if retried.trial.passed else None


def _by_keeping_nodes(judged: JudgedConverter, first: Judgement) -> Repaired:
    search = judged.repair(judged.simulate)
    message = f"{_missed(judged, first)} {search.message}"
    if search.confirmed and judged.settings.quantization.repair:
        retried = judged.simulate(search.confirmed, judged.cases())
        if retried.trial.passed:
            finding = Finding("accuracy-repaired", "warning", "", message, search.remedy())
            return list(search.confirmed), retried, finding
    return [], first, _refusal(first, message, search.remedy(offers_flag=not judged.settings.quantization.repair))


def _refusal(judgement: Judgement, message: str, remedy: str) -> Finding:
    code = "accuracy-budget-missed" if judgement.status == "failed" else "accuracy-inconclusive"
    return Outcome(judgement.status, "", message, code, remedy).findings()[0]


def _calibration_cache(judged: JudgedConverter) -> str:
    request = judged.request
    assert request.toolchain
    if request.calibration_cache is None:
        return cache_text(judged.converter.scales(), "EntropyCalibration2", request.toolchain.version)
    algorithm, scales = read_cache(request.calibration_cache)
    nodes = judged.converter.graph.main
    activations = {name_of(node.inputs[0]) for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")}
    if len(activations & scales.keys()) * 2 < max(len(activations), 1):
        message = f"Expected scales for tensors such as {sorted(activations)[:3]}, found {list(scales)[:3]}."
        raise BadInput(
            "calibration-invalid", request.calibration_cache, message, "It is for another model. Calibrate this one."
        )
    return cache_text(scales, algorithm, request.toolchain.version)
