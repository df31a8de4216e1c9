"""Checks a hand-written config's batching, with the same trial that decides it for a generated config.

No other check can be relied on for this: the source model mixes the rows of one request just as the server does.
"""

from tritongen.findings import Finding
from tritongen.graph.interfaces import ProbeRequest
from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import Check, Validation
from tritongen.repository.probing import probe_as_configured
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import worst

_NAME = "batching"


def with_batching_check(loaded: LoadedModel, validation: Validation) -> tuple[Validation, list[Finding]]:
    """Add the batching check. It reads the served config, which Triton may have completed with batching."""
    subject, size = loaded.subject, loaded.wire.max_batch_size
    record, source, interface = subject.stored.record, subject.source, subject.interface
    if not (record and record.is_taken_over and source and interface and size > 1):
        return validation, []
    if interface.max_batch_size < size:
        request = ProbeRequest(
            subject.name, subject.given_settings.stated_profiles, data=subject.data, sequencing=subject.sequencing
        )
        interface = probe_as_configured(source, request, loaded.wire.config)
    if interface.max_batch_size >= size:
        check = Check(name=_NAME, status="passed", detail=f"In the source model, {interface.batching}.")
        return validation.updated(checks=(*validation.checks, check)), []
    cause, is_wrong = interface.batching_fault, interface.batches_wrongly
    reason = interface.batching if cause else "the model could not be tried in such batches"
    detail = f"Triton batches up to {size} rows, but {reason}."
    check = Check(name=_NAME, status="failed" if is_wrong else "inconclusive", detail=detail)
    remedy = f"Set max_batch_size to {interface.max_batch_size} under `config`, with `dims` to match."
    outcome = Outcome(
        check.status,
        subject.title,
        f"Check '{_NAME}': {detail}",
        "validation-failed" if is_wrong else "validation-inconclusive",
        f"{cause.remedy} Or: {remedy}" if cause and cause.remedy else remedy,
    )
    status = worst([validation.status, check.status])
    return validation.updated(checks=(*validation.checks, check), status=status), outcome.findings()
