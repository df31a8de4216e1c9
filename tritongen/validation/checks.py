"""The checks of one served model. `CheckRunner.run` lists them, in the order in which they run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tritongen import progress
from tritongen.accuracy.frozen import FrozenReference
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.metrics import Batch, Tally, with_estimates
from tritongen.data.arrays import Feed, is_float, join, shapes_of, take
from tritongen.data.dataset import Labelled
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.request_inputs import GENERATED_SAMPLES, End
from tritongen.records.base import Shape
from tritongen.records.interface import shape_text
from tritongen.records.results import Check, MetricResult
from tritongen.repository.sequence_batching import instance_count
from tritongen.server.client import RequestFailed
from tritongen.validation.built_in import with_built_in_checks
from tritongen.validation.comparing import Case, Comparer
from tritongen.validation.declared_outputs import check_declared_outputs, check_outputs_alone, check_single_row
from tritongen.validation.decoding import DecodingChecks
from tritongen.validation.failures import Failure
from tritongen.validation.labels import check_labels
from tritongen.validation.oracle import Oracle
from tritongen.validation.overflow import check_real_rounding
from tritongen.validation.ranking import tally_for
from tritongen.validation.sequences import SequenceChecks
from tritongen.validation.sizes import Axis, add_padded_lengths, candidates, dynamic_axes, unreached_sizes
from tritongen.validation.time_budget import TimeBudget

CONCURRENT = "concurrent"
SIZES = "sizes in between"
CONCURRENT_REQUESTS = 16
_ROUNDS_TO_FORM_A_BATCH = 12
_KNOWN_ROWS = 16
_LARGER = 10


class CheckRunner:
    def __init__(self, loaded: LoadedModel, oracle: Oracle) -> None:
        self.loaded = loaded
        self.request_inputs = loaded.request_inputs
        self.rows = loaded.wire.max_batch_size
        self._oracle = oracle
        self._comparer = Comparer(loaded, oracle)
        self.time_budget = TimeBudget(loaded.subject.settings.time_budget)
        self._sequences = (
            SequenceChecks(loaded, oracle, self._comparer, self.time_budget) if loaded.open_sequences else None
        )
        self.axes = [dynamic_axes(self.request_inputs, profile) for profile in range(len(self.request_inputs.profiles))]
        add_padded_lengths(self.axes, loaded.subject.stored)
        subject, dataset = loaded.subject, self.request_inputs.dataset
        self._decoder = subject.interface.decoder if subject.interface and not self._sequences else None
        is_scored = loaded.is_repeatable and dataset
        self.tally = tally_for(subject, dataset) if dataset and is_scored else None
        self.reference_digest: str | None = None
        self.inputs_digest: str | None = None
        self._generated = GENERATED_SAMPLES
        self._estimates: tuple[MetricResult, ...] = ()
        self._sent: list[Mapping[str, Shape]] = []
        self._known: list[Case] = []
        """Single rows with their answers, from which a slow model's batches are put together."""

    @property
    def metrics(self) -> tuple[MetricResult, ...]:
        """What the conversion costs, by the labels or else by an estimate. Read it after every sample has been sent."""
        return with_estimates(self.tally, self._estimates, self.loaded.limits)

    def run(self) -> list[Check]:
        checks = [self.every_sample(), self._other_protocol()]
        checks.sort(key=lambda check: check.name)
        for profile in range(len(self.axes)):
            checks += self._corners(profile)
        if self.rows > 1 and not self.request_inputs.sends_single_rows:
            large = self.time_budget.affordable(
                self.request_inputs.usual_rows, 2, 0.03, "rows before and after a small batch"
            )
            cases = [self._case(rows, seed) for seed, rows in enumerate([large, 1, large], 20)]
            checks.append(self._compare("large, small, large", cases))
        count = self.time_budget.affordable(CONCURRENT_REQUESTS, 6, 0.1, "single requests")
        singles = [self._answered(self.request_inputs.single(30 + seed), 30 + seed) for seed in range(count)]
        # A race in a kernel can spoil one small request in four, and a single try would mostly miss that.
        checks.append(self._compare("one at a time", singles * (1 if self.time_budget.is_slow else 2)))
        concurrent = self._concurrent(singles)
        alone = self.loaded.wire.request(singles[0][0])
        if self._sequences:
            checks.append(self._sequences.interleaved())
        if self._decoder:
            checks += DecodingChecks(self.loaded, self._oracle, self._comparer, self._decoder).run()
        checks = with_built_in_checks(checks, self.loaded, self._oracle, self._comparer)
        others = [self._sizes_in_between(), check_labels(self.loaded), check_outputs_alone(self.loaded, alone)]
        single_row = None if self._sequences else check_single_row(self.loaded)
        others.append(single_row or check_declared_outputs(self.loaded))
        return [*checks, *filter(None, [*others, check_real_rounding(self.loaded, self._oracle)]), concurrent]

    def every_sample(self) -> Check:
        """Send every sample once. This check runs first, since the others use what it learns about the outputs."""
        subject, name = self.loaded.subject, self.loaded.client.protocol
        judge = self._comparer.new_judge()
        kept = subject.samples_folder if self.tally and not subject.expected and not self._sequences else None
        folder = kept / "reference" / subject.source.digest[:16] if kept and subject.source else None
        try:
            self._time_one_sample()
        except RequestFailed as error:
            return self._comparer.refused(name, error, Failure(self.request_inputs.make(1, 0), {}, {}))
        with FrozenReference(self._oracle.answer, folder) as reference:
            send = self._sequences.every_step if self._sequences else self._every_batch
            if refusal := send(name, judge, self.tally, reference):
                return refusal
        self.reference_digest = reference.outputs.hexdigest()
        self.inputs_digest = reference.inputs.hexdigest() if self.request_inputs.dataset else None
        if self.loaded.is_repeatable and not self._oracle.gap:
            self._estimates = judge.estimates()
        # Expected outputs lack what the reference adds to its answers, so the later checks learn from their own.
        self._comparer.stats = None if subject.expected and subject.reference else judge.stats
        if self._oracle.knows_only_the_samples:
            sent = self._sent or [shapes_of(feed) for feed in self.request_inputs.pool]
            self._comparer.gap = self._comparer.gap or unreached_sizes([a for axes in self.axes for a in axes], sent)
        failure_at = self._sequences.failure_at if self._sequences else self._failure_at
        return self._with_doubts(self._comparer.result(name, judge, failure_at))

    def _other_protocol(self) -> Check:
        """Send two requests over the protocol that `every_sample` does not use."""
        protocol = "http" if self.loaded.client.protocol == "grpc" else "grpc"
        if protocol in self.loaded.clients:
            rows = self.time_budget.affordable(self.request_inputs.usual_rows, 1, 0.03, f"rows over {protocol}")
            return self._compare(protocol, [self._case(rows, 10), self._case(1, 11)], protocol)
        reason = "The model is decoupled." if self.loaded.wire.is_decoupled else "The URL is for the other protocol."
        return Check(name=protocol, status="not run", detail=reason)

    def _corners(self, profile: int) -> list[Check]:
        """Check the smallest and the largest shape of a profile, each with one row and with a full batch."""
        suffix = f" of profile {profile}" if len(self.axes) > 1 else ""
        checks = [self._at_end(f"smallest shape{suffix}", 1, "min", profile)]
        rows = self.request_inputs.most_rows(profile)
        checks.append(self._at_end(f"largest shape{suffix}", rows, "max", profile))
        if rows > 1 and len(self.axes[profile]) > 1:
            checks.append(self._at_end(f"one row at the largest size{suffix}", 1, "max", profile))
            checks.append(self._at_end(f"full batch at the smallest size{suffix}", rows, "min", profile))
        return checks

    def _every_batch(self, name: str, judge: Judge, tally: Tally | None, reference: FrozenReference) -> Check | None:
        """Give the judge every reply. Return the failed check if the server refuses a request."""
        loaded, total = self.loaded, self.request_inputs.count(self._generated)
        last = Failure(self.request_inputs.make(1, 0), {}, {})
        try:
            with progress.step(f"Validating {loaded.subject.title}", "samples") as update:
                for (feed, labels), user_answer in self._batches():
                    if self.request_inputs.dataset and judge.samples and self.time_budget.has_spent(0.5):
                        self.time_budget.leave_out(f"the samples after the first {judge.samples}")
                        break
                    expected = reference.run(feed, user_answer)
                    last = Failure(feed, {}, expected)
                    found = self._comparer.reply(loaded.infer(feed), expected)
                    if user_answer:
                        simulate = partial(self._oracle.simulate_around, feed, user_answer)
                    else:
                        simulate = partial(self._oracle.simulate, feed)
                    judge.add(feed, found, expected, simulate)
                    self._remember(feed, expected)
                    self._sent.append(shapes_of(feed))
                    if tally:
                        tally.add_reply(Batch(feed, found, expected, labels), loaded.outputs.names)
                    update(judge.samples, total)
        except RequestFailed as error:
            return self._comparer.refused(name, error, last)
        return None

    def _varied_by_larger_inputs(self, end: End) -> set[str]:
        """Return the outputs that vary, and rightly, on larger inputs.

        Generated inputs may all be too small to change an answer.
        """
        if self.request_inputs.dataset:
            return set()
        cases = []
        for seed in range(self._generated // 2):
            feed = self.request_inputs.at_end(1, end, 0, seed)
            larger = {name: a * a.dtype.type(_LARGER) if is_float(a) else a for name, a in feed.items()}
            with suppress(BadInput, RequestFailed):
                cases.append((larger, self._oracle.answer(larger), self.loaded.infer(larger)))
        judge = Judge(self.loaded.outputs, self.loaded.limits)
        for feed, expected, reply in cases:
            judge.add(feed, self._comparer.reply(reply, expected), expected, partial(self._oracle.simulate, feed))
        return {score.output for score in judge.scores() if score.passed and not score.unproven}

    def _with_doubts(self, check: Check) -> Check:
        """Make a passed check inconclusive if an output never varied, or the time budget left samples out."""
        reference = self.loaded.subject.reference
        doubted = {score.output for score in check.outputs if score.unproven and check.status == "passed"}
        if reference:
            doubted -= reference.fixed_outputs
        if decoder := self._decoder:  # Only a first step gives these, and its own check judges them.
            doubted -= set(decoder.encoder_caches.values())
        for end in ("opt", "max"):
            if doubted:
                doubted -= self._varied_by_larger_inputs(end)
        doubts = [f"'{score.output}': {score.unproven}" for score in check.outputs if score.output in doubted]
        if self.time_budget.is_partial:
            doubts.append(f"The time budget left out {self.time_budget.left_out[-1]}")
        if check.status != "passed" or not doubts:
            return check
        return check.updated(status="inconclusive", detail=f"{doubts[0]}.")

    def _batches(self) -> Iterator[tuple[Labelled, Feed | None]]:
        if self.loaded.subject.expected:
            return self._oracle.with_expected_outputs()
        # A slow model gets single rows, so that the progress moves, and the time budget is kept.
        rows = 1 if self.time_budget.is_slow else self.request_inputs.usual_rows
        return ((batch, None) for batch in self.request_inputs.batches(rows, self._generated))

    def _failure_at(self, sample: int) -> Failure:
        """Read the sample at fault and send it again, since the samples are not held."""
        for batch, user_answer in self._batches():
            if (sample := sample - len(batch.labels)) < 0:
                expected = user_answer or self._oracle.answer(batch.feed)
                return Failure(batch.feed, self._comparer.reply(self.loaded.infer(batch.feed), expected), expected)
        raise BadInput(
            "data-invalid", self.loaded.subject.name, "The samples changed while they were read.", "Run again."
        )

    def _time_one_sample(self) -> None:
        if self.time_budget.seconds is None:
            return
        feed = self.request_inputs.make(1, 0)
        times = []
        # Each instance's first request is slow, and may wait for kernels to be compiled.
        for _ in range(1 + min(instance_count(self.loaded.wire.config), 4)):
            started = time.monotonic()
            self._oracle.answer(feed)
            self.loaded.infer(feed)
            times.append(time.monotonic() - started)
        self.time_budget.seconds_per_sample = min(times)
        if not self.request_inputs.dataset:
            self._generated = self.time_budget.affordable(GENERATED_SAMPLES, 8, 0.16, "generated samples")

    def _remember(self, feed: Feed, expected: Feed) -> None:
        """Keep a slow model's first rows with their answers, if the build proved that batching changes no answer."""
        subject = self.loaded.subject
        is_proven = subject.stored.record and subject.interface and subject.interface.max_batch_size
        if (
            not (is_proven and self.rows and self.time_budget.is_slow)
            or subject.expected
            or len(self._known) >= _KNOWN_ROWS
        ):
            return
        if not self._known or shapes_of(take(feed, 0, 1)) == shapes_of(self._known[0][0]):
            self._known.append((take(feed, 0, 1), take(expected, 0, 1)))

    def _case(self, rows: int, seed: int) -> Case:
        return self._answered(self.request_inputs.make(rows, seed), seed)

    def _answered(self, feed: Feed, seed: int) -> Case:
        """Return the request with its answer. For a slow model, known rows of the same shape replace the request's."""
        if len(self._known) > 1 and shapes_of(take(feed, 0, 1)) == shapes_of(self._known[0][0]):
            picked = [self._known[(seed + row) % len(self._known)] for row in range(len(next(iter(feed.values()))))]
            with suppress(ValueError):  # Their answers differ in size.
                return join([row for row, _ in picked]), join([answer for _, answer in picked])
        try:
            return feed, self._oracle.answer(feed)
        except RequestFailed:  # The server is its own reference, and the check will meet the same refusal.
            return feed, {}

    def _compare(self, name: str, cases: list[Case], protocol: str | None = None) -> Check:
        with progress.step(f"Validating {self.loaded.subject.title}: {name}"):
            return self._comparer.in_turn(name, cases, protocol)

    def _at_end(self, name: str, rows: int, end: End, profile: int) -> Check:
        feed = self.request_inputs.at_end(rows, end, profile, 17)
        interface = self.loaded.subject.interface
        ranged = [name for name, values in interface.shape_tensors.items() if values] if interface else []
        shapes = ", ".join(
            [_shapes_text(feed), *(f"{name} is {shape_text(tuple(feed[name].flat))}" for name in ranged)]
        )
        try:
            check = self._compare(name, [self._answered(feed, 17)])
        except BadInput as error:
            return Check(name=name, status="not run", detail=f"At {shapes}: {error.finding.message}")
        for axis in self.axes[profile]:
            if axis.is_batch:
                axis.tried.add(rows)
            else:
                axis.tried.add(axis.low if end == "min" else axis.high)
        return check.updated(detail=f"{shapes}; {check.detail}")

    def _sizes_in_between(self) -> Check | None:
        # Each axis gets its middle before any gets its quarters, so that a short budget is spent evenly.
        turns = [(turn, axis, size) for axes in self.axes for axis in axes for turn, size in enumerate(axis.sizes)]
        pending = [(axis, size) for _, axis, size in sorted(turns, key=lambda turn: turn[0]) if size not in axis.tried]
        checks: list[Check] = []
        with progress.step(f"Validating {self.loaded.subject.title}: {SIZES}", "sizes") as update:
            for done, (axis, size) in enumerate(pending):
                if self.time_budget.has_spent(1):
                    self.time_budget.leave_out(f"{len(pending) - done} of {len(pending)} {SIZES}")
                    detail = f"The time budget left out {self.time_budget.left_out[-1]}."
                    return Check(
                        name=SIZES, status="inconclusive", detail=detail, samples=sum(c.samples for c in checks)
                    )
                if check := self._at_size(axis, size):
                    checks.append(check)
                    if check.status == "failed":
                        return check
                update(done + 1, len(pending))
        if not checks and pending:
            return Check(name=SIZES, status="not run", detail="The source model takes none of them.")
        if not checks:
            return None
        worst = max(checks, key=lambda check: max(score.ratio or 0 for score in check.outputs))
        tried = "; ".join(f"{axis.name} at {len(axis.tried)} sizes" for axes in self.axes for axis in axes)
        detail = f"{tried}; worst at {worst.detail}" if worst.status == "passed" else worst.detail
        return worst.updated(detail=detail, samples=sum(check.samples for check in checks))

    def _at_size(self, axis: Axis, size: int) -> Check | None:
        axes = self.axes[axis.profile]
        # Two rows show a wrong stride between rows. The checks of the corners send full batches.
        rows = 1 if self.time_budget.is_slow else min(2, self.request_inputs.most_rows(axis.profile))
        for near, shapes in candidates(axis, size, axes, self.request_inputs.shapes(rows, "opt", axis.profile)):
            try:
                case = self._answered(self.request_inputs.at(shapes, 40 + near), near)
            except BadInput:
                axis.rejected.add(near)
                continue
            axis.tried.add(near)
            check = self._comparer.in_turn(SIZES, [case])
            return check.updated(detail=f"{_shapes_text(case[0])}; {check.detail}")
        return None

    def _concurrent(self, cases: list[Case]) -> Check:
        """Send the requests at once, and compare each reply with the answer to its own request alone."""
        loaded, subject = self.loaded, self.loaded.subject
        should_batch = self.rows > 1 and loaded.wire.config.HasField("dynamic_batching")
        count = len(cases)
        judge = self._comparer.new_judge()
        sent: list[Failure] = []
        formed = None
        with progress.step(f"Validating {subject.title}: {CONCURRENT}"):
            feeds = [feed for feed, _ in cases]
            together = [
                Failure(feed, {}, expected, feeds[:index] + feeds[index + 1 :], at_once=True)
                for index, (feed, expected) in enumerate(cases)
            ]
            for round_ in range(1, _ROUNDS_TO_FORM_A_BATCH + 1):
                before = self._comparer.counts()
                try:
                    replies = loaded.infer_at_once(feeds * min(round_, 4))
                except RequestFailed as error:
                    return self._comparer.refused(CONCURRENT, error, together[0])
                for reply, case in zip(replies, together * 4, strict=False):
                    sent.append(replace(case, found=self._comparer.reply(reply, case.expected)))
                    judge.add(case.feed, sent[-1].found, case.expected, partial(self._oracle.simulate, case.feed))
                formed = self._comparer.batches_since(before)
                if formed or not should_batch or not before or self.time_budget.has_spent(1):
                    break
        check = self._comparer.result(CONCURRENT, judge, sent.__getitem__).updated(samples=count)
        if formed:
            return check.updated(detail=f"{formed}; {check.detail}")
        if should_batch and check.status == "passed":
            detail = "Every reply was right, but Triton's statistics show no batch of several requests."
            return check.updated(status="inconclusive", detail=detail)
        return check


def _shapes_text(feed: Feed) -> str:
    return ", ".join(dict.fromkeys(map(shape_text, shapes_of(feed).values())))
