"""What a served model's answers are compared with: its source model, its steps, or the user's expected outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

from tritongen.accuracy.answers import shifted
from tritongen.accuracy.frozen import cached_answers
from tritongen.data.arrays import Feed, join, take
from tritongen.data.dataset import Dataset, Labelled, batched
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.session import RunError
from tritongen.inference.loaded import LoadedModel
from tritongen.records.sequencing import Mark
from tritongen.repository.config import config_tensors
from tritongen.validation.pipeline import Pipeline
from tritongen.validation.ranking import with_near_ties

_EXPECTED = "expected:"


class Oracle:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        subject = loaded.subject
        is_ensemble = loaded.wire.config.HasField("ensemble_scheduling") and subject.source is None
        # After a decoupled step, the later ones run once for each of its responses.
        is_stepped = is_ensemble and not loaded.wire.is_decoupled
        self.pipeline = Pipeline(subject, loaded.client, loaded.evidence.arch) if is_stepped else None
        self._reference_answer = subject.reference_answer if subject.reference else None

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Within the block, the source model answers only what it has not answered in an earlier run."""
        loaded, before = self._loaded, self._reference_answer
        if not (loaded.subject.reference and loaded.is_repeatable):
            yield
            return
        with cached_answers(loaded.subject.reference) as cached:
            self._reference_answer = before if loaded.subject.sequencing else loaded.subject.stepped(cached.run)
            try:
                yield
            finally:
                self._reference_answer = before

    def simulate(self, feed: Feed, mark: Mark | None = None) -> Feed | None:
        """Return what a right conversion answers, or None if there is no model to convert."""
        loaded = self._loaded
        return self.pipeline.simulate(loaded.wire, feed, mark) if self.pipeline else loaded.simulation.run(feed, mark)

    def simulate_around(self, feed: Feed, answer: Feed) -> Feed | None:
        """Return the user's expected `answer` with the error of a right conversion added."""
        if self.pipeline is None:
            return self._loaded.simulated_around(feed, answer)
        simulated = self.simulate(feed)
        return None if simulated is None else shifted(answer, self.answer(feed), simulated)

    @property
    def gap(self) -> str | None:
        """Why a wrong answer could go unnoticed, if it could."""
        subject = self._loaded.subject
        if subject.is_held_to_answers:
            return None
        if self.pipeline:
            steps = [step.name for step in self.pipeline.steps_without_source if not step.is_held_to_answers]
            steps += self.pipeline.absent_steps
            return f"Its step {', '.join(steps)} is compared only with itself." if steps else None
        if subject.source is None:
            return "It answers, and agrees with itself, but there is no reference."
        if self.crossed_state:
            return f"{self.crossed_state.message} The reference is stepped with the same pairs."
        return "The reference is the converted model itself." if subject.is_its_own_reference else None

    @property
    def crossed_state(self) -> Finding | None:
        interface = self._loaded.subject.interface
        return interface.crossed_state if interface else None

    @property
    def knows_only_the_samples(self) -> bool:
        """Is any request but the user's own samples compared only with what the same code answers?"""
        subject = self._loaded.subject
        if self.pipeline:
            steps = self.pipeline.steps_without_source
            return subject.is_held_to_answers and any(not step.is_held_to_answers for step in steps)
        return subject.is_held_to_answers and subject.source is None

    def answer(self, feed: Feed, mark: Mark | None = None) -> Feed:
        """Return the right answer to a request: from the steps, the source model, or else the server row by row."""
        loaded = self._loaded
        try:
            if self.pipeline:
                return self.pipeline.run(loaded.wire, feed, mark)
            if self._reference_answer:
                return self._reference_answer(feed, mark)
        except RunError as error:
            message = f"The source model rejects a sample: {error}"
            raise BadInput("data-mismatch", loaded.subject.name, message, "Check the samples.") from error
        if mark:
            return loaded.infer(feed, mark=mark)
        # All that can be asked is that the server gives each row the answer that it gives that row alone.
        rows = len(next(iter(feed.values()))) if loaded.wire.max_batch_size else 0
        alone = [loaded.infer(take(feed, row, row + 1)) for row in range(rows)]
        is_even = len({tuple(array.shape for array in answer.values()) for answer in alone}) == 1
        return join(alone) if is_even else loaded.infer(feed)

    def with_expected_outputs(self) -> Iterator[tuple[Labelled, Feed]]:
        """Yield the user's samples in batches, each with the outputs that the user expects of it."""
        for feed, labels in batched(self._samples_with_outputs(), self._loaded.request_inputs.usual_rows):
            outputs = {
                name.removeprefix(_EXPECTED): feed.pop(name) for name in list(feed) if name.startswith(_EXPECTED)
            }
            yield Labelled(feed, labels), with_near_ties(self._loaded.subject, outputs, partial(self.answer, feed))

    def _samples_with_outputs(self) -> Iterator[Labelled]:
        loaded = self._loaded
        expected, dataset = loaded.subject.expected, loaded.request_inputs.dataset
        assert expected
        if dataset is None:
            message = "Expected outputs belong to samples, and there are none."
            raise BadInput("option-invalid", "--expected", message, "Give the samples with --data.")
        tensors = config_tensors(loaded.wire.config, "output")
        if loaded.wire.is_decoupled:
            tensors = tuple(tensor.updated(shape=(-1, -1)) for tensor in tensors)
        answers = Dataset(expected, tensors)
        for count, (sample, outputs) in enumerate(zip_longest(dataset.labelled(), answers)):
            if sample is None or outputs is None:
                message = f"After {count} samples, the {'samples' if sample is None else 'expected outputs'} run out."
                raise BadInput("data-mismatch", expected.path, message, "Give one set of outputs for each sample.")
            yield Labelled(sample.feed | {_EXPECTED + name: array for name, array in outputs.items()}, sample.labels)
