"""Scores a served model on labelled samples, against the scores with which it was published."""

import math
from collections.abc import Iterator, Sequence

from tritongen import progress
from tritongen.accuracy.metrics import Batch
from tritongen.comparison.changes import Thresholds
from tritongen.data.sequences import marked
from tritongen.inference.loaded import LoadedModel
from tritongen.records.base import Status
from tritongen.records.releases import Proof
from tritongen.records.results import MetricResult
from tritongen.validation.ranking import tally_for
from tritongen.verdict.rule import at_most

_Z_95 = 1.96


def against_publication(loaded: LoadedModel, proofs: Sequence[Proof]) -> Iterator[tuple[Status, str]]:
    """Give a verdict on each score of one proof: that on the same samples if there is one, and otherwise the newest."""
    digest = loaded.request_inputs.digest
    measured = _scores(loaded)
    proof = max(proofs, key=lambda stored: (stored.samples_digest == digest, stored.time))
    budget = Thresholds().max_drop
    for name, before in proof.scores.items():
        if (now := measured.get(name)) is None:
            yield "not run", f"{name} was {before:.4f} at publication, and needs labels or code that were not given."
            continue
        drop = before - now.value
        # A time budget may have left some samples out.
        is_same = proof.samples_digest == digest and proof.samples == now.samples
        margin = (
            0 if is_same else _Z_95 * math.sqrt(_variance(before, proof.samples) + _variance(now.value, now.samples))
        )
        samples = "the same" if is_same else f"{now.samples} other"
        detail = f"On {samples} samples, {name} is {now.value:.4f}, and was {before:.4f} at publication"
        chance = "" if is_same else f" Other samples alone can move it by {margin:.4f}."
        yield at_most((drop - margin, drop + margin), budget), f"{detail}; the allowed fall is {budget:g}.{chance}"


def _variance(score: float, samples: int) -> float:
    """Return the highest variance that a mean of values between 0 and 1 can have."""
    return max(score * (1 - score), 0) / max(samples, 1)


def _scores(loaded: LoadedModel) -> dict[str, MetricResult]:
    subject, request_inputs, dataset = loaded.subject, loaded.request_inputs, loaded.request_inputs.dataset
    assert dataset
    tally = tally_for(subject, dataset)
    with progress.step(f"Scoring {subject.name}"):
        batches = request_inputs.batches(request_inputs.usual_rows, 0)
        for (feed, labels), mark in marked(batches, dataset if loaded.open_sequences else None):
            answers = loaded.infer(feed, mark=mark)
            tally.add_reply(Batch(feed, answers, answers, labels), loaded.outputs.names)
    return {result.name: result for result in tally.results()}
