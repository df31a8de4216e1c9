"""The report's tables about a destination."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from tritongen.records.releases import Proof, Release
from tritongen.records.results import Results
from tritongen.reports.blocks import Block, ReportTable, Row, StatusText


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
    headers = ["Release", "When", "Action", "Versions", "Steps", "Evidence", "Overridden"]
    for live in results.live:
        if len(live.history) > 1 or any(release.overrides for release in live.history):
            yield ReportTable(f"History of {live.model}", headers, [_history_row(release) for release in live.history])


def against_live(results: Results) -> Iterator[Block]:
    for compared in results.against_live:
        rows = [
            (difference.aspect, StatusText(difference.status), difference.detail) for difference in compared.differences
        ]
        title = compared.model if compared.version is None else f"{compared.model} version {compared.version}"
        against = f"{title}, against the live version {compared.live_version}"
        yield ReportTable(against, ["What", "Status", "Detail"], rows)
        losses = [(lost.name, f"{lost.live:.2f}", f"{lost.candidate:.2f}", lost.samples) for lost in compared.classes]
        yield ReportTable(f"The classes of {title} that lost recall", ["Class", "Live", "Candidate", "Samples"], losses)


def _listed(versions: Sequence[int]) -> str:
    return ", ".join(map(str, versions))


def _time(when: datetime | None) -> str:
    return f"{when:%Y-%m-%d %H:%M %Z}" if when else ""


def _history_row(release: Release) -> Row:
    return (
        release.number,
        _time(release.time),
        release.action,
        _listed(release.versions),
        ", ".join(f"{name} {version}" for name, version in release.step_versions.items()),
        _evidence(release.evidence),
        " ".join(release.overrides),
    )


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
