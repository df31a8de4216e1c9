"""Checks a half-precision graph that a CPU serves. The CPU computes it in FP32, and so hides what would overflow."""

from dataclasses import replace

from tritongen import progress
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.metrics import describe_metric
from tritongen.errors import BadInput
from tritongen.files.digests import path_digest
from tritongen.graph.reference import Reference
from tritongen.graph.session import RunError
from tritongen.graph.source import open_source
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.request_inputs import GENERATED_SAMPLES
from tritongen.records.results import Check
from tritongen.repository.store import altered_files
from tritongen.validation.oracle import Oracle

ROUNDED = "as a GPU rounds"


def check_real_rounding(loaded: LoadedModel, oracle: Oracle) -> Check | None:
    """Run every sample through the served graph with real FP16 rounding. None where that is not needed."""
    subject, stored = loaded.subject, loaded.subject.stored
    is_hidden = loaded.evidence.device == "cpu" and stored.traits.serves == "onnx" and loaded.precision == "fp16"
    if not (is_hidden and loaded.is_repeatable and subject.reference) or _was_ranged_by_its_build(loaded):
        return None
    from tritongen.precision.simulation import with_real_rounding  # ONNX's converters are slow to import.

    judge = Judge(loaded.outputs, replace(loaded.limits, is_simulation=True))
    with progress.step(f"Validating {subject.title}: {ROUNDED}"):
        try:
            graph = Reference(with_real_rounding(open_source(str(stored.onnx_file)), subject.name), basic=True)
            rounded = subject.stepped(graph.run)
            for feed, _ in loaded.request_inputs.batches(loaded.request_inputs.usual_rows, GENERATED_SAMPLES):
                has_client_types = stored.onnx_record and stored.onnx_record.interface.client_types
                sent = loaded.wire.request(feed) if has_client_types else feed
                judge.add(feed, rounded(sent, None), oracle.answer(feed))
        except (BadInput, RunError) as error:
            return Check(name=ROUNDED, status="inconclusive", detail=f"It cannot be computed here: {error}")
    worst = worst_score(judge.scores())
    missed = [describe_metric(estimate) for estimate in judge.estimates() if estimate.status == "failed"]
    if worst.passed and not missed:
        return Check(name=ROUNDED, status="passed", detail=describe(worst), samples=judge.samples)
    detail = f"The CPU computes FP16 in FP32. With real FP16, {missed[0] if worst.passed else describe(worst)}"
    return Check(name=ROUNDED, status="failed", detail=detail, samples=judge.samples)


def _was_ranged_by_its_build(loaded: LoadedModel) -> bool:
    """Did the conversion that made this very file measure its ranges on these samples?"""
    subject, record = loaded.subject, loaded.subject.stored.onnx_record
    if not (record and record.quantization and loaded.evidence.simulated):
        return False
    if altered_files(subject.stored.folder, record):
        return False
    return subject.data is None or bool(record.data and record.data.digest == path_digest(subject.data.file))
