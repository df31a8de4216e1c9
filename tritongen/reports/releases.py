"""The report's tables about a destination."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from tritongen.records.releases import Proof, Release
from tritongen.records.results import Results
from tritongen.reports.blocks import Block, ReportTable, StatusText


def live_models(results: Results) -> Iterator[Block]:
    rows = [
        (
            live.model,
            _listed(live.versions) or "none",
            _time(live.since),
            _evidence(live.evidence),
            _listed(live.stored_versions),
        )
        for live in results.live
    ]
    yield ReportTable("", ["Model", "Versions", "Since", "Evidence", "Stored"], rows)
    for live in (live for live in results.live if len(live.history) > 1 or any(r.overrides for r in live.history)):
        rows_of_history = [
            (
                r.number,
                _time(r.time),
                r.action,
                _listed(r.versions),
                _steps(r),
                _evidence(r.evidence),
                " ".join(r.overrides),
            )
            for r in live.history
        ]
        headers = ["Release", "When", "Action", "Versions", "Steps", "Evidence", "Overridden"]
        yield ReportTable(f"History of {live.model}", headers, rows_of_history)


def against_live(results: Results) -> Iterator[Block]:
    for found in results.against_live:
        rows = [(d.aspect, StatusText(d.status), d.detail) for d in found.differences]
        title = found.model if found.version is None else f"{found.model} version {found.version}"
        yield ReportTable(f"{title}, against the live version {found.live_version}", ["What", "Status", "Detail"], rows)
        losses = [(lost.name, f"{lost.live:.2f}", f"{lost.candidate:.2f}", lost.samples) for lost in found.classes]
        yield ReportTable(f"The classes of {title} that lost recall", ["Class", "Live", "Candidate", "Samples"], losses)


def _listed(versions: Sequence[int]) -> str:
    return ", ".join(map(str, versions))


def _time(when: datetime | None) -> str:
    return f"{when:%Y-%m-%d %H:%M %Z}" if when else ""


def _steps(release: Release) -> str:
    return ", ".join(f"{name} {version}" for name, version in release.step_versions.items())


def _evidence(proofs: Sequence[Proof]) -> str:
    texts = []
    for proof in proofs:
        text = f"{proof.status} on {proof.device}"
        samples = f"{proof.sample_origin} samples" if proof.sample_origin else "samples"
        if score := next(iter(proof.scores.items()), None):
            text += f", {score[0]} {score[1]:.4f} on {proof.samples} {samples}"
        elif proof.sample_origin:
            text += f", on {samples}"
        texts.append(text if proof.is_default else f"an older version {text}")
    return "; ".join(dict.fromkeys(texts)) or "none recorded"
