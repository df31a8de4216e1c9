"""Converts a graph, judges the result in ONNX Runtime, and searches for nodes to keep in higher precision."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tritongen import progress
from tritongen.accuracy import repair
from tritongen.accuracy.frozen import cached_answers
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.metrics import Tally
from tritongen.accuracy.reference_stats import outputs_for
from tritongen.accuracy.simulation import Answer, Judgement, judge
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Dataset, Labelled, batched
from tritongen.data.generate import generate
from tritongen.data.label_choice import scored_outputs
from tritongen.data.labels import read_class_names
from tritongen.data.samples import Samples
from tritongen.data.sequences import marked
from tritongen.errors import BadInput
from tritongen.files.digests import digest_of
from tritongen.graph.reference import Reference
from tritongen.graph.session import RunError
from tritongen.graph.stepping import Stepper, whole_dataset
from tritongen.parallel import in_order
from tritongen.precision.converter import Converter, Form
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.simulation import Recipe
from tritongen.preparing.conversion_request import ConversionRequest
from tritongen.records.interface import Values
from tritongen.repository.contents import labels_by_output

_GENERATED_SAMPLES = 32
JUDGED_SAMPLES = 1024
"""The most samples that a conversion is judged on. Validation later uses all of them."""
_FIRST_SAMPLES = 64
_SEARCH_BYTES = 128 << 20
Evaluate = Callable[[Iterable[str], list[tuple[Labelled, Feed]]], Judgement]
"""A function that judges the graph with some nodes in higher precision, on samples and their reference answers."""


class _Stream:
    """An iterable of samples that is read anew each time, so that they are not held in memory."""

    def __init__(self, start: Callable[[], Iterator[Feed]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Feed]:
        return self._start()


@dataclass(frozen=True)
class Repair:
    """The result of a search for nodes to keep in higher precision."""

    message: str
    next_step: str
    """The advice, as a sentence without its full stop."""
    has_nodes: bool = False
    confirmed: tuple[str, ...] = ()
    """The nodes, if keeping them also met the budget on samples that the search did not use."""

    def remedy(self, *, offers_flag: bool = False) -> str:
        return f"{self.next_step}, or pass --repair." if offers_flag and self.has_nodes else f"{self.next_step}."


class JudgedConverter:
    """Converts one graph, and judges the result against the source model."""

    def __init__(self, request: ConversionRequest, scratch: Path) -> None:
        self.request = request
        self.name = request.variant.name
        self.settings = request.variant.settings
        interface, settings = request.interface, self.settings
        self.reference = Reference(request.source)
        read = partial(whole_dataset, inputs=interface.inputs, sequencing=interface.sequencing, run=self.reference.run)
        calibration = read(request.calibration) if request.calibration else None
        outputs = scored_outputs(interface.client_outputs, settings.metrics)
        self.data = (
            read(Samples(settings.data, settings.preprocess), targets=settings.targets, outputs=outputs)
            if settings.data
            else calibration
        )
        source = calibration or self.data
        samples = _Stream(lambda: iter(source) if source else (sample.feed for sample in self._generated()))
        others = self.data if calibration and settings.data and settings.data != settings.calibration else None
        if not self.data:
            self._vary_switches()
        counts = [dataset.count for dataset in (source, others) if isinstance(dataset, Dataset)]
        title = f"Measuring the ranges of {self.name}"
        total = sum(filter(None, counts)) if all(counts) else None
        self.converter = Converter(
            EditableGraph.open(request.source, scratch, self.name),
            request.precision,
            settings.quantization,
            samples,
            request.form,
            every_sample=_Stream(lambda: _with_progress(chain(samples, others or ()), title, total)),
            digest=self._digest,
            judged=_Stream(lambda: (batch.feed for batch, _ in self.cases())),
            convolutions=request.quantizes_convolutions,
            scales_apart=request.keeps_scales_apart,
            sparse=request.favours_sparse_kernels,
        )

    @property
    def _digest(self) -> str | None:
        """Return the digest of the source model and all the samples, or None for generated samples."""
        request, settings = self.request, self.settings
        data = Samples(settings.data, settings.preprocess) if settings.data else None
        digests = [samples.digest for samples in (request.calibration, data) if samples]
        return digest_of([request.source.digest, digests, repr(request.interface.sequencing)]) if digests else None

    def cases(self, part: slice = slice(JUDGED_SAMPLES)) -> Iterator[tuple[Labelled, Feed]]:
        """Yield batches of samples, each with the source model's answer."""
        samples = islice(self.data.labelled() if self.data else self._generated(), part.start, part.stop, part.step)
        # Validation makes the same batches, and so finds their answers in the cache.
        batches = batched(samples, self.request.interface.usual_rows)
        with cached_answers(self.reference) as reference:
            try:
                yield from in_order(lambda batch: (batch, reference.run(batch.feed)), batches)
            except RunError as error:
                message = f"The model rejects a sample: {error}"
                raise BadInput("data-mismatch", self.name, message, "Check the samples.") from error

    def first_cases(self) -> Iterator[tuple[Labelled, Feed]]:
        """Return enough whole batches to show a conversion that is plainly wrong."""
        rows = max(self.request.interface.usual_rows, 1)
        return self.cases(slice(math.ceil(_FIRST_SAMPLES / rows) * rows))

    def judge(
        self, answer: Answer, cases: Iterable[tuple[Labelled, Feed]], simulate: Answer | None = None
    ) -> Judgement:
        interface, settings = self.request.interface, self.settings
        paths = labels_by_output(self.name, interface, settings.labels)
        class_names = {output: read_class_names(path) for output, path in paths.items()}
        names = [tensor.name for tensor in interface.outputs]
        tally = None
        if self.data and (settings.data or not any(metric.needs_labels for metric in settings.metrics)):
            # Labels that do not fit the source model are not the conversion's fault. Validation reports them.
            tally = Tally.of(self.name, settings, class_names, self.data.targets, fails_near_chance=False)
        outputs = outputs_for(
            names,
            interface.max_batch_size > 0,
            settings,
            class_names,
            is_generated=not self.data,
            carried=interface.carried_outputs,
        )
        return judge(answer, cases, outputs, limits_for(self.request.precision, settings), tally, simulate)

    @contextmanager
    def simulation(self, keep: Iterable[str]) -> Iterator[Answer]:
        converted = self.converter.convert(list(keep), self._simulated_form).graph
        try:
            yield converted.session().run
        finally:
            converted.discard()

    def simulate(self, keep: Iterable[str], cases: Iterable[tuple[Labelled, Feed]]) -> Judgement:
        with self.simulation(keep) as answer:
            answers: list[Feed] = []

            def simulated_cases() -> Iterator[tuple[Labelled, Feed]]:
                for case, simulated in in_order(lambda case: (case, answer(case[0].feed)), cases):
                    answers.append(simulated)
                    yield case

            return self.judge(lambda _: answers.pop(), simulated_cases())

    def store_simulation(self, keep: Sequence[str]) -> None:
        """Leave the simulated graph where validation looks for it, unless this TensorRT needs a special one."""
        request, converter, settings = self.request, self.converter, self.settings
        if request.keeps_scales_apart or request.favours_sparse_kernels or not request.quantizes_convolutions:
            return
        samples = request.calibration
        if settings.data and not (samples and converter.is_quantized):
            samples = Samples(settings.data, settings.preprocess)
        quantization = converter.settings.updated(keep=(*converter.settings.keep, *keep))
        digest = samples.digest if samples else None
        recipe = Recipe(request.source, request.precision, quantization, digest, self._simulated_form)
        recipe.stored(lambda _: converter.convert(keep, self._simulated_form).graph)

    @property
    def _simulated_form(self) -> Form:
        return "runtime" if self.request.form == "runtime" and self.converter.is_quantized else "simulated"

    def repair(self, evaluate: Evaluate, arch: str | None = None) -> Repair:
        """Search on one half of the samples, and confirm on the other. `arch` is that of the plans, if any."""
        where = f"on {arch} plans" if arch else "in ONNX Runtime"
        searched, held_out = (_within_memory_limit(self.cases(slice(first, JUDGED_SAMPLES, 2))) for first in (0, 1))
        if not held_out:
            return Repair("There are too few samples to search for a repair.", "Give more with --data")
        with progress.step(f"Searching {where} for nodes of {self.name} to keep in higher precision"):
            for _ in range(2):  # The samples that miss the budget may be in either half.
                if not evaluate((), searched).trial.passed:
                    break
                searched, held_out = held_out, searched
            nodes = repair.search(self.converter.candidates, lambda keep: evaluate(keep, searched).trial)
            confirmation = evaluate(nodes, held_out) if nodes else None
        if nodes == []:
            outcome = "Each half of the samples meets the budget by itself, so the search cannot tell what helps."
            return Repair(outcome, "Give more samples with --data, or use a higher precision")
        if not nodes or not confirmation or set(nodes) == set(self.converter.candidates):
            outcome = f"No set of up to {repair.MAX_NODES} nodes repairs it: the loss is spread over the model."
            return Repair(outcome, "Try more calibration samples, or a higher precision")
        count, trial = confirmation.check.samples, confirmation.trial
        verdict = "meets" if trial.passed else "meets the budget on the samples searched, but misses"
        outcome = (
            f"Keeping {', '.join(nodes)} in higher precision {verdict} the budget on {count} samples that the "
            f"search did not use: {trial.detail}."
        )
        if arch:
            line = f"arch_keep: {{{arch}: {json.dumps([*self.settings.arch_keep.get(arch, ()), *nodes])}}}"
        else:
            line = f"quantization: {{keep: {json.dumps([*self.settings.quantization.keep, *nodes])}}}"
        owner = f"version {self.settings.version}" if self.request.variant.versions else "the model"
        next_step = f"Add `{line}` to {owner} in the spec"
        return Repair(outcome, next_step, has_nodes=True, confirmed=tuple(nodes) if trial.passed else ())

    def _vary_switches(self) -> None:
        """Give a switch, such as `use_cache_branch`, both values if both run, so that both branches are converted."""
        for tensor in self.request.interface.client_inputs:
            if tensor.datatype != "BOOL" or tensor.shape not in ((), (1,)):
                continue
            before = self.request
            values = before.interface.values | {tensor.name: Values(kind="integers", low=0, high=1)}
            self.request = replace(before, interface=before.interface.updated(values=values))
            try:
                for sample in self._generated():
                    self.reference.run(sample.feed)
            except RunError:
                self.request = before

    def _generated(self) -> Iterator[Labelled]:
        interface = self.request.interface
        shapes = {
            name: (1, *sizes.opt[1:]) if interface.max_batch_size else sizes.opt
            for name, sizes in interface.profiles[0].items()
        }
        feeds = (
            generate(interface.client_inputs, interface.values, shapes, seed) for seed in range(_GENERATED_SAMPLES)
        )
        samples = (Labelled(feed, [None]) for feed in feeds)
        if interface.sequencing:
            return Stepper(self.reference.run, interface.inputs, interface.sequencing).completed(marked(samples))
        return samples


def _with_progress(feeds: Iterable[Feed], title: str, total: int | None) -> Iterator[Feed]:
    with progress.step(title, "samples") as update:
        for done, feed in enumerate(feeds):
            update(done, total)
            yield feed


def _within_memory_limit(cases: Iterable[tuple[Labelled, Feed]]) -> list[tuple[Labelled, Feed]]:
    held, size = [], 0
    for batch, expected in cases:
        held.append((batch, expected))
        if (size := size + sum(array.nbytes for array in [*batch.feed.values(), *expected.values()])) > _SEARCH_BYTES:
            break
    return held
