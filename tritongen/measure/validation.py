"""The checks that a served model gives the source model's answers: at any size, in any order, under load."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from tritongen import progress
from tritongen.data.arrays import Feed, join, shapes_of, take
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.session import RunError
from tritongen.measure.frozen import FrozenReference
from tritongen.measure.live import Live
from tritongen.measure.metrics import Batch, describe_metric
from tritongen.measure.pipeline import Pipeline
from tritongen.measure.scoring import DEFAULT_LIMITS, Scorer, describe, limits_for
from tritongen.measure.simulation import new_tally
from tritongen.measure.traffic import End
from tritongen.records.base import Status
from tritongen.records.interface import shape_text
from tritongen.records.results import Check, Validation
from tritongen.repository.config import config_tensors
from tritongen.server.client import RequestFailed

CONCURRENT_REQUESTS = 16
_ROUNDS_TO_FORM_A_BATCH = 12
_SECOND_PROTOCOL_BATCHES = 2


def validate_model(live: Live) -> tuple[Validation, list[Finding]]:
    runner = _Checks(live)
    checks, metrics = runner.run(), runner.tally.results() if runner.tally else ()
    statuses = {check.status for check in checks} | {metric.status for metric in metrics}
    status: Status = "failed" if "failed" in statuses else "inconclusive" if "inconclusive" in statuses else "passed"
    findings = [
        Finding(
            "validation-failed" if check.status == "failed" else "validation-inconclusive",
            "error" if check.status == "failed" else "warning",
            live.subject.name,
            f"Check '{check.name}': {check.detail}",
            _remedy(live, check),
        )
        # The first says it; the others are in the record.
        for check in [check for check in checks if check.status == status != "passed"][:1]
    ]
    for metric in metrics:
        message = f"{describe_metric(metric)}{', simulated' if live.evidence.simulated else ''}."
        if metric.status == "failed":
            remedy = "Use a higher precision here, or let `run --repair` search for nodes to keep in one."
            findings.append(Finding("accuracy-budget-missed", "error", live.subject.name, message, remedy))
        elif metric.status == "inconclusive":
            remedy = "The interval reaches past the budget; more samples would narrow it."
            findings.append(Finding("accuracy-inconclusive", "warning", live.subject.name, message, remedy))
    more = {
        "checks": tuple(checks),
        "metrics": metrics,
        "reference_digest": runner.reference_digest,
        "interface": live.wire.interface,
    }
    return Validation(**dict(live.evidence) | more, status=status), findings


def _remedy(live: Live, check: Check) -> str:
    if check.status == "inconclusive":
        return "Give the source model with --reference." if live.subject.source is None else ""
    if check.name == "concurrent":
        return "Answers change when requests are batched together. Set max_batch_size to 0, or mend the model."
    if live.evidence.precision not in ("fp32", None):
        return "Use a higher precision, or, if this much is acceptable, set `tolerance` in the spec."
    return "The server does not run the model that was built. Build again, and check what it has loaded."


class _Checks:
    def __init__(self, live: Live) -> None:
        self.live, self.traffic, self.rows = live, live.traffic, live.wire.max_batch_size
        interface, evidence = live.subject.interface, live.evidence
        source = interface.precision if interface else "fp32"
        on_gpu = evidence.device != "cpu"
        is_ensemble = live.wire.config.HasField("ensemble_scheduling") and live.subject.source is None
        self.pipeline = Pipeline(live.subject, live.client) if is_ensemble else None
        served = [
            evidence.precision or "fp32",
            *(record.precision for record in live.subject.stored.records if is_ensemble),
        ]
        self.limits = limits_for(
            max(served, key=list(DEFAULT_LIMITS).index), source, on_gpu, live.subject.settings.tolerance
        )
        self.has_reference = any(each.source for each in (self.pipeline.members if self.pipeline else [live.subject]))
        subject, dataset = live.subject, self.traffic.dataset
        is_scored = dataset and self.has_reference and (interface is None or interface.deterministic)
        self.tally = new_tally(subject.name, subject.settings, dataset.targets) if dataset and is_scored else None
        self.reference_digest: str | None = None
        self.repeatable = interface is None or interface.deterministic

    def run(self) -> list[Check]:
        checks = []
        for protocol in ("grpc", "http"):
            if protocol not in self.live.clients:
                checks.append(Check(name=protocol, status="not run", detail="The URL is for the other protocol."))
                continue
            if protocol == self.live.client.protocol:
                checks.append(self._judge(protocol, self._every_sample))
                continue
            feeds = (batch.feed for batch in islice(self.traffic.batches(), _SECOND_PROTOCOL_BATCHES))
            checks.append(self._compare(protocol, feeds, protocol))
        several = len(self.traffic.profiles) > 1
        for index, profile in enumerate(self.traffic.profiles):
            largest = min(self.rows, *(sizes.max[0] for sizes in profile.values())) if self.rows else 1
            checks.append(self._extreme(f"smallest shape{f' of profile {index}' * several}", 1, "min", index))
            checks.append(self._extreme(f"largest shape{f' of profile {index}' * several}", largest, "max", index))
        if self.rows > 1:
            large = self.traffic.usual_rows
            feeds = (self.traffic.make(rows, seed) for seed, rows in enumerate([large, 1, large], 20))
            checks.append(self._compare("large, small, large", feeds))
        return [*checks, self._concurrent()]

    def _every_sample(self, scorer: Scorer) -> int:
        subject, count = self.live.subject, 0
        folder = (
            subject.results / "reference" / subject.source.digest[:16]
            if self.tally and subject.results and subject.source
            else None
        )
        reference = FrozenReference(self._expected, folder)
        for feed, labels in self.traffic.batches():
            expected = reference.run(feed)
            found = self.live.wire.reply(self.live.infer(feed), expected)
            scorer.add(found, expected, feed)
            count += len(labels)
            if self.tally and all(
                name in expected and array.ndim == expected[name].ndim for name, array in found.items()
            ):
                self.tally.add(Batch(feed, found, {name: expected[name] for name in expected if name in found}, labels))
        self.reference_digest = reference.digest
        return count

    def _extreme(self, name: str, rows: int, end: End, profile: int) -> Check:
        feed = self.traffic.make(rows, 17, end, profile)
        shapes = ", ".join(dict.fromkeys(map(shape_text, shapes_of(feed).values())))
        try:
            check = self._compare(name, [feed])
        except BadInput as error:
            return Check(name=name, status="not run", detail=f"At {shapes}: {error.finding.message}")
        return check.model_copy(update={"detail": f"{shapes}; {check.detail}"})

    def _compare(self, name: str, feeds: Iterable[Feed], protocol: str | None = None) -> Check:
        def exchange(scorer: Scorer) -> int:
            count = 0
            for feed in feeds:
                expected = self._expected(feed)
                scorer.add(self.live.wire.reply(self.live.infer(feed, protocol), expected), expected, feed)
                count += len(next(iter(feed.values()))) if self.rows else 1
            return count

        return self._judge(name, exchange)

    def _concurrent(self) -> Check:
        """Each reply is compared with the answer to its own request alone."""
        live, subject = self.live, self.live.subject
        should_batch = self.rows > 1 and live.wire.config.HasField("dynamic_batching")
        formed: list[tuple[int, int] | None] = [None]

        def exchange(scorer: Scorer) -> int:
            feeds = [self.traffic.make(1, 30 + seed) for seed in range(CONCURRENT_REQUESTS)]
            expected = [self._expected(feed) for feed in feeds]
            requests = [live.wire.request(feed) for feed in feeds]
            for round_ in range(1, _ROUNDS_TO_FORM_A_BATCH + 1):
                before = self._counts()
                replies = live.client.infer_at_once(subject.name, subject.version, requests * min(round_, 4))
                for index, reply in enumerate(replies):
                    wanted = expected[index % len(feeds)]
                    scorer.add(live.wire.reply(reply, wanted), wanted, feeds[index % len(feeds)])
                after = self._counts()
                if before and after and (runs := after[1] - before[1]) and after[0] - before[0] > runs:
                    formed[0] = after[0] - before[0], runs
                if formed[0] or not should_batch or not after:
                    break
            return len(feeds)

        check = self._judge("concurrent", exchange)
        if formed[0]:
            return check.model_copy(
                update={"detail": "{} requests ran as {} batches; ".format(*formed[0]) + check.detail}
            )
        if should_batch and check.status == "passed":
            detail = "Every reply was right, but Triton's statistics show no batch of several requests."
            return check.model_copy(update={"status": "inconclusive", "detail": detail})
        return check

    def _counts(self) -> tuple[int, int] | None:
        with suppress(RequestFailed):
            counts = self.live.client.statistics(self.live.subject.name, self.live.subject.version)
            return int(counts.get("inference_count", 0)), int(counts.get("execution_count", 0))
        return None

    def _expected(self, feed: Feed) -> Feed:
        subject = self.live.subject
        if (
            subject.reference is None and self.pipeline is None
        ):  # All that can be asked is that the server agrees with itself.
            rows = len(next(iter(feed.values())))
            return (
                join([self.live.infer(take(feed, n, n + 1)) for n in range(rows)])
                if self.rows
                else self.live.infer(feed)
            )
        try:
            if self.pipeline:
                return self.pipeline.run(self.live.wire, feed)
            assert subject.reference
            return subject.reference.run(feed)
        except RunError as error:
            message = f"The source model rejects a sample: {error}"
            raise BadInput("data-mismatch", subject.name, message, "Check the samples.") from error

    def _judge(self, name: str, exchange: Callable[[Scorer], int]) -> Check:
        config = self.live.wire.config
        outputs = [entry.name for entry in config.output]
        free = {} if self.repeatable else {each.name: each.shape for each in config_tensors(config, "output")}
        scorer = Scorer(self.limits, outputs, by_row=self.rows > 0, random_shapes=free)
        try:
            with progress.step(f"Validating {self.live.subject.name}: {name}"):
                samples = exchange(scorer)
        except RequestFailed as error:
            return Check(name=name, status="failed", detail=f"The request failed: {error.finding.message}")
        scores = scorer.scores()
        worst = max(scores, key=lambda score: (not score.passed, score.error or 0))
        status: Status = "passed" if worst.passed else "failed"
        detail = describe(worst)
        if not self.repeatable and not worst.fault:
            status, detail = "inconclusive", "The model's answers are random, so only their shapes were checked."
        elif not self.has_reference and worst.passed:
            status, detail = "inconclusive", "It answers, and agrees with itself, but there is no reference."
        return Check(name=name, status=status, detail=detail, samples=samples, outputs=scores)
