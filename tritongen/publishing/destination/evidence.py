"""What a release keeps of the records that proved it, for `status` and for the next candidate to be compared with."""

from collections.abc import Sequence
from typing import Any

from tritongen.records.releases import Proof
from tritongen.records.results import Measurement, Results
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import StoredModel

_AGAINST_THE_SOURCE = ("cosine", "agreement", "neighbours@")
"""These metrics score a model against its own source, so they say nothing about two models."""


def recorded_digests(version: StoredModel) -> list[str]:
    """Return the digests under which records can name this version: one for each architecture, and one for none."""
    return [model_digest(version, arch, as_recorded=True) for arch in [*version.common_archs, None]]


def evidence_of(versions: Sequence[StoredModel], records: Sequence[Results]) -> dict[str, Any]:
    """Return a release's evidence fields. For each version and device, the newest record counts."""
    digests = {digest: version for version in versions for digest in recorded_digests(version)}
    default_digests = {digest for digest, version in digests.items() if version is versions[-1]}
    proofs = {}
    measurements = dict[str | None, list[Measurement]]()
    host = ""
    for record in records:
        for validation in record.validations:
            if not (validation.model_digest in digests and validation.checks):
                continue
            tasks = [m for m in validation.metrics if not m.is_estimate and not m.name.startswith(_AGAINST_THE_SOURCE)]
            proofs[validation.model_digest, validation.device, validation.samples_digest] = Proof(
                model=validation.model,
                version=validation.version,
                is_default=validation.model_digest in default_digests,
                status=validation.status,
                device=validation.device,
                server=validation.server and f"{validation.server.kind} {validation.server.version}",
                time=record.created,
                host=record.host,
                model_digest=validation.model_digest,
                samples_digest=validation.samples_digest,
                sample_origin=validation.sample_origin,
                samples=max((metric.samples for metric in validation.metrics), default=0),
                scores={metric.name: metric.value for metric in tasks},
            )
        of_default = [measured for measured in record.measurements if measured.model_digest in default_digests]
        measurements |= {
            measured.device: [other for other in of_default if other.device == measured.device]
            for measured in of_default
        }
        host = record.host if any(measured.device == "cpu" for measured in of_default) else host
    newest = tuple(measured for group in measurements.values() for measured in group)
    return {"evidence": tuple(proofs.values()), "measurements": newest, "measured_on": host}
