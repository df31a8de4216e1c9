"""What a release keeps of the records that proved it, for `status` and for the next candidate to be compared with."""

from collections.abc import Sequence
from typing import Any

from tritongen.records.releases import Proof
from tritongen.records.results import Measurement, Results
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import StoredModel

_AGAINST_THE_SOURCE = ("cosine", "agreement", "neighbours@")
"""These metrics score a model against its own source, so they say nothing about two models."""


def evidence_of(versions: Sequence[StoredModel], records: Sequence[Results]) -> dict[str, Any]:
    """The fields of a release. For each version and device, the newest record counts."""
    digests = {
        model_digest(version, arch, as_recorded=True): version
        for version in versions
        for arch in [*version.common_archs, None]
    }
    top = {digest for digest, version in digests.items() if version is versions[-1]}
    proofs, measurements, host = {}, dict[str | None, list[Measurement]](), ""
    for record in records:
        for found in (found for found in record.validations if found.model_digest in digests and found.checks):
            tasks = [m for m in found.metrics if not m.is_estimate and not m.name.startswith(_AGAINST_THE_SOURCE)]
            proofs[found.model_digest, found.device, found.samples_digest] = Proof(
                model=found.model,
                version=found.version,
                is_default=found.model_digest in top,
                status=found.status,
                device=found.device,
                server=found.server and f"{found.server.kind} {found.server.version}",
                time=record.created,
                host=record.host,
                model_digest=found.model_digest,
                samples_digest=found.samples_digest,
                sample_origin=found.sample_origin,
                samples=max((metric.samples for metric in found.metrics), default=0),
                scores={metric.name: metric.value for metric in tasks},
            )
        own = [taken for taken in record.measurements if taken.model_digest in top]
        measurements |= {taken.device: [other for other in own if other.device == taken.device] for taken in own}
        host = record.host if any(taken.device == "cpu" for taken in own) else host
    taken_last = tuple(taken for group in measurements.values() for taken in group)
    return {"evidence": tuple(proofs.values()), "measurements": taken_last, "measured_on": host}
