"""Sends a check's requests, and turns the judge's scores of the replies into its result."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.reference_stats import ReferenceStats
from tritongen.data.arrays import Feed
from tritongen.inference.loaded import LoadedModel
from tritongen.records.base import Status
from tritongen.records.results import Check, OutputScore
from tritongen.repository.config import config_tensors
from tritongen.server.client import RequestFailed
from tritongen.validation.failures import Failure, save_failure
from tritongen.validation.oracle import Oracle
from tritongen.validation.ranking import name_served_classes

Case = tuple[Feed, Feed]
"""A request, and the reference's answer to it."""


class Comparer:
    def __init__(self, loaded: LoadedModel, oracle: Oracle) -> None:
        self._loaded = loaded
        self._oracle = oracle
        self.gap = oracle.gap
        self.stats: ReferenceStats | None = None
        """What the first check learnt about the outputs."""
        self._has_saved = False

    def new_judge(self) -> Judge:
        return Judge(self._loaded.outputs, self._loaded.limits, self.stats)

    def reply(self, raw: Feed, expected: Feed) -> Feed:
        """Return the reply in the reference's shapes.

        A random model's dynamic axes may differ from run to run, so they are cut to fit, in `expected` too.
        """
        found = self._loaded.wire.reply(raw, expected)
        name_served_classes(self._loaded.subject, found, expected)
        if self._loaded.is_repeatable:
            return found
        for tensor in config_tensors(self._loaded.wire.config, "output"):
            served, reference = found.get(tensor.name), expected.get(tensor.name)
            if served is not None and reference is not None and served.ndim == reference.ndim == len(tensor.shape):
                sizes = zip(tensor.shape, served.shape, reference.shape, strict=True)
                shared = tuple(slice(min(a, b) if size < 0 else None) for size, a, b in sizes)
                found[tensor.name], expected[tensor.name] = served[shared], reference[shared]
        return found

    def in_turn(self, name: str, cases: Sequence[Case], protocol: str | None = None) -> Check:
        """Send the requests one after another, and return the check of their replies."""
        if not cases:
            return Check(name=name, status="not run", detail="There was no request to send.")
        judge = self.new_judge()
        sent: list[tuple[int, Failure]] = []
        for index, (feed, expected) in enumerate(cases):
            failure = Failure(feed, {}, expected, [earlier for earlier, _ in cases[:index]])
            try:
                found = self.reply(self._loaded.infer(feed, protocol), expected)
            except RequestFailed as error:
                return self.refused(name, error, failure)
            sent.append((judge.samples, replace(failure, found=found)))
            judge.add(feed, found, expected, partial(self._oracle.simulate, feed))
        return self.result(name, judge, lambda sample: next(case for first, case in sent[::-1] if first <= sample))

    def result(self, name: str, judge: Judge, failure_at: Callable[[int], Failure]) -> Check:
        """Turn the judge's scores into a check. `failure_at` gives the request that holds a sample, to save it."""
        scores = judge.scores()
        worst = worst_score(scores)
        status: Status = "passed" if worst.passed else "failed"
        detail = describe(worst)
        if not self._loaded.is_repeatable:
            worst = next((score for score in scores if score.fault), worst)
            random = "The model's answers are random, so only their shapes were checked."
            status, detail = ("failed", describe(worst)) if worst.fault else ("inconclusive", random)
        elif self.gap and worst.passed:
            status, detail = "inconclusive", self.gap
        elif not (worst.passed or worst.fault) and self._loaded.is_upset_by_generated_inputs:
            status, detail = "inconclusive", f"On generated inputs, {detail}"
        command = self._saved(name, worst, lambda: failure_at(worst.sample or 0)) if status == "failed" else None
        return Check(name=name, status=status, detail=detail, samples=judge.samples, outputs=scores, replay=command)

    def refused(self, name: str, error: RequestFailed, failure: Failure) -> Check:
        detail = f"The request failed: {error.finding.message}"
        return Check(name=name, status="failed", detail=detail, replay=self._saved(name, None, lambda: failure))

    def counts(self) -> tuple[int, int] | None:
        """Return how many inferences and how many executions Triton has counted for the model so far."""
        with suppress(RequestFailed):
            counts = self._loaded.client.statistics(self._loaded.subject.name, self._loaded.subject.version)
            return int(counts.get("inference_count", 0)), int(counts.get("execution_count", 0))
        return None

    def batches_since(self, before: tuple[int, int] | None) -> str | None:
        """Describe the batches that Triton has formed since `before`, or return None if it has formed none."""
        after = self.counts()
        if before and after and (runs := after[1] - before[1]) and after[0] - before[0] > runs:
            return f"{after[0] - before[0]} requests ran as {runs} batches"
        return None

    def _saved(self, name: str, score: OutputScore | None, failure: Callable[[], Failure]) -> str | None:
        """Save the failure, and return the command that replays it.

        Only the first failure is saved, since the later ones mostly repeat it.
        """
        if self._has_saved:
            return None
        self._has_saved = True
        return save_failure(self._loaded, name, score, failure())
