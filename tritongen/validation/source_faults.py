"""Adds the faults that probing found in a model's graph to its validation.

No comparison can show these faults: the source model has them too, and the checks keep to the sizes at which it runs.
"""

from collections.abc import Iterator
from dataclasses import replace

from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.records.interface import Interface, SizeLimit
from tritongen.records.results import Check, Validation
from tritongen.repository.config import config_tensors
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import worst


def with_source_faults(loaded: LoadedModel, validation: Validation) -> tuple[Validation, list[Finding]]:
    subject, interface, record = loaded.subject, loaded.subject.interface, loaded.subject.stored.record
    if interface is None:
        return validation, []
    limits = [limit for limit in interface.size_limits if _is_offered(loaded, limit)]
    checks, findings = [], []
    for name, detail, remedy in _doubts(interface, limits):
        checks.append(Check(name=name, status="inconclusive", detail=detail))
        message = f"Check '{name}': {detail}"
        findings += Outcome("inconclusive", subject.title, message, "validation-inconclusive", remedy).findings()
    if record is None or record.is_taken_over:  # Otherwise the build has named them.
        findings += [replace(limit.finding, subject=subject.title) for limit in limits if limit.only_size is None]
    status = worst([validation.status, *(check.status for check in checks)])
    return validation.updated(checks=(*validation.checks, *checks), status=status), findings


def _doubts(interface: Interface, limits: list[SizeLimit]) -> Iterator[tuple[str, str, str]]:
    """Yield each check's name, its detail and its remedy."""
    if interface.training_mode:
        yield "inference mode", interface.training_mode.message, interface.training_mode.remedy
    if single := [limit for limit in limits if limit.only_size is not None]:
        detail = " ".join(["The config offers sizes that fail.", *(limit.finding.message for limit in single)])
        remedy = (
            "Export the model again so that it takes other sizes. Or serve only the size that runs: "
            "write it into the config's `dims`, or build with that size in --shape."
        )
        yield "other sizes", detail, remedy


def _is_offered(loaded: LoadedModel, limit: SizeLimit) -> bool:
    """Does the config leave one of these axes open? The rows of Triton's own batches have other checks."""
    shapes = {tensor.name: tensor.shape for tensor in config_tensors(loaded.wire.config, "input")}
    for name, axis in limit.places:
        shape = shapes.get(loaded.wire.renamed.get(name, name), ())
        is_batch = axis == 0 and loaded.wire.max_batch_size > 0
        if shape[axis : axis + 1] == (-1,) and not is_batch:
            return True
    return False
