"""Makes one conversion, holds it to the budget in ONNX Runtime, and if it misses, looks for the repair."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.accuracy import repair
from tritongen.accuracy.baseline import outputs_for
from tritongen.accuracy.frozen import cached_answers
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.metrics import Tally
from tritongen.accuracy.simulation import Answer, Judgement, judge
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled, batched
from tritongen.data.generate import generate
from tritongen.data.labels import read_class_names
from tritongen.data.samples import Samples
from tritongen.data.sequences import marked
from tritongen.drafting.conversion_request import CONSTRAINTS, ConversionRequest, Report
from tritongen.errors import BadInput
from tritongen.findings import Finding, listed
from tritongen.graph.reference import Reference
from tritongen.graph.session import RunError
from tritongen.graph.stepping import Stepper, whole_dataset
from tritongen.precision.calibration_cache import CACHE_FILE, cache_text, read_cache
from tritongen.precision.constraints import constraints, unconstrained
from tritongen.precision.converter import Converted, Converter, Form
from tritongen.precision.fp32_nodes import OVERFLOW
from tritongen.precision.reasons import KEPT, UNCONSTRAINED, explained
from tritongen.precision.simulation import Recipe
from tritongen.precision.workbench import EditableGraph
from tritongen.records.checks import Quantization
from tritongen.records.interface import Values
from tritongen.records.results import Conversion
from tritongen.repository.contents import labels_by_output
from tritongen.verdict.outcome import Outcome

_GENERATED = 32
_JUDGED = 1024
"""The most samples that a conversion is judged on. Validation later uses all of them."""
_SEARCH_BYTES = 128 << 20
Evaluate = Callable[[Iterable[str], list[tuple[Labelled, Feed]]], Judgement]
"""Judges the graph with these nodes in higher precision, on these samples and their right answers."""


class _Stream:
    """Samples that can be read again, without being held."""

    def __init__(self, start: Callable[[], Iterator[Feed]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Feed]:
        return self._start()


@dataclass(frozen=True)
class Repair:
    """What a search for nodes to keep in higher precision came to."""

    found: str
    next_step: str
    """A sentence without its full stop."""
    has_nodes: bool = False
    confirmed: tuple[str, ...] = ()
    """The nodes, if keeping them also met the budget on samples that the search did not use."""

    def remedy(self, *, offers_flag: bool = False) -> str:
        return f"{self.next_step}, or pass --repair." if offers_flag and self.has_nodes else f"{self.next_step}."


class JudgedConverter:
    """Converts one graph, and judges the result against the source model."""

    def __init__(self, request: ConversionRequest, scratch: Path) -> None:
        self.request, self.name, self.settings = request, request.variant.name, request.variant.settings
        interface, settings = request.interface, self.settings
        self.reference = Reference(request.source)
        read = partial(whole_dataset, inputs=interface.inputs, sequencing=interface.sequencing, run=self.reference.run)
        calibration = read(request.calibration) if request.calibration else None
        self.data = (
            read(Samples(settings.data, settings.preprocess), targets=settings.targets)
            if settings.data
            else calibration
        )
        source = calibration or self.data
        samples = _Stream(lambda: iter(source) if source else (sample.feed for sample in self._generated()))
        others = self.data if calibration and settings.data and settings.data != settings.calibration else None
        if not self.data:
            self._vary_switches()
        self.converter = Converter(
            EditableGraph.open(request.source, scratch, self.name),
            request.precision,
            settings.quantization,
            samples,
            request.form,
            every_sample=_Stream(lambda: chain(samples, others or ())),
            judged=_Stream(lambda: (batch.feed for batch, _ in self.cases())),
            convolutions=request.quantizes_convolutions,
            scales_apart=request.keeps_scales_apart,
            sparse=request.favours_sparse_kernels,
        )

    def cases(self, part: slice = slice(_JUDGED)) -> Iterator[tuple[Labelled, Feed]]:
        samples = islice(self.data.labelled() if self.data else self._generated(), part.start, part.stop, part.step)
        interface = self.request.interface
        # The batches are those of validation, which so finds their answers stored.
        rows = interface.max_batch_size
        if rows and len(interface.profiles) > 1:
            rows = min(rows, *(sizes.max[0] for sizes in interface.profiles[0].values()))
        with cached_answers(self.reference) as reference:
            for batch in batched(samples, rows):
                try:
                    yield batch, reference.run(batch.feed)
                except RunError as error:
                    message = f"The model rejects a sample: {error}"
                    raise BadInput("data-mismatch", self.name, message, "Check the samples.") from error

    def judge(
        self, answer: Answer, cases: Iterable[tuple[Labelled, Feed]], simulate: Answer | None = None
    ) -> Judgement:
        interface, settings = self.request.interface, self.settings
        paths = labels_by_output(self.name, interface, settings.labels)
        class_names = {output: read_class_names(path) for output, path in paths.items()}
        names, tally = [tensor.name for tensor in interface.outputs], None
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
        converted = self.converter.convert(list(keep), self._simulated_form).bench
        try:
            yield converted.session().run
        finally:
            converted.discard()

    def simulate(self, keep: Iterable[str], cases: Iterable[tuple[Labelled, Feed]]) -> Judgement:
        with self.simulation(keep) as answer:
            return self.judge(answer, cases)

    def store_simulation(self, keep: Sequence[str]) -> None:
        """Leave the simulated graph where validation looks for it, unless this TensorRT needs a special one."""
        request, converter, settings = self.request, self.converter, self.settings
        if request.keeps_scales_apart or request.favours_sparse_kernels or not request.quantizes_convolutions:
            return
        samples = request.calibration
        if settings.data and not (samples and converter.is_quantized):
            samples = Samples(settings.data, settings.preprocess)
        quantization = converter.settings.model_copy(update={"keep": (*converter.settings.keep, *keep)})
        digest = samples.digest if samples else None
        recipe = Recipe(request.source, request.precision, quantization, digest, self._simulated_form)
        recipe.stored(lambda _: converter.convert(keep, self._simulated_form).bench)

    @property
    def _simulated_form(self) -> Form:
        return "runtime" if self.request.form == "runtime" and self.converter.is_quantized else "simulated"

    def repair(self, evaluate: Evaluate, arch: str | None = None) -> Repair:
        """Searches on one half of the samples, and confirms on the other. `arch` is that of the plans, if any."""
        where = f"on {arch} plans" if arch else "in ONNX Runtime"
        searched, unseen = (_held(self.cases(slice(first, _JUDGED, 2))) for first in (0, 1))
        if not unseen:
            return Repair("There are too few samples to search for a repair.", "Give more with --data")
        with progress.step(f"Searching {where} for nodes of {self.name} to keep in higher precision"):
            for _ in range(2):  # The samples that miss the budget may be in either half.
                if not evaluate((), searched).trial.passed:
                    break
                searched, unseen = unseen, searched
            nodes = repair.search(self.converter.candidates, lambda keep: evaluate(keep, searched).trial)
            confirmation = evaluate(nodes, unseen) if nodes else None
        if nodes == []:
            found = "Each half of the samples meets the budget by itself, so the search cannot tell what helps."
            return Repair(found, "Give more samples with --data, or use a higher precision")
        if not nodes or not confirmation or set(nodes) == set(self.converter.candidates):
            found = f"No set of up to {repair.MAX_NODES} nodes repairs it: the loss is spread over the model."
            return Repair(found, "Try more calibration samples, or a higher precision")
        count, trial = confirmation.check.samples, confirmation.trial
        verdict = "meets" if trial.passed else "meets the budget on the samples searched, but misses"
        found = (
            f"Keeping {', '.join(nodes)} in higher precision {verdict} the budget on {count} samples that the "
            f"search did not use: {trial.detail}."
        )
        if arch:
            line = f"arch_keep: {{{arch}: {json.dumps([*self.settings.arch_keep.get(arch, ()), *nodes])}}}"
        else:
            line = f"quantization: {{keep: {json.dumps([*self.settings.quantization.keep, *nodes])}}}"
        owner = f"version {self.settings.version}" if self.request.variant.versions else "the model"
        next_step = f"Add `{line}` to {owner} in the spec"
        return Repair(found, next_step, has_nodes=True, confirmed=tuple(nodes) if trial.passed else ())

    def _vary_switches(self) -> None:
        """Probing gives a switch, such as `use_cache_branch`, one value. Both branches are converted if both run."""
        for tensor in self.request.interface.client_inputs:
            if tensor.datatype != "BOOL" or tensor.shape not in ((), (1,)):
                continue
            before = self.request
            values = before.interface.values | {tensor.name: Values(kind="integers", low=0, high=1)}
            self.request = replace(before, interface=before.interface.model_copy(update={"values": values}))
            try:
                for sample in self._generated():
                    self.reference.run(sample.feed)
            except RunError:
                self.request = before

    def _generated(self) -> Iterator[Labelled]:
        interface = self.request.interface
        shapes = {
            name: (1, *s.opt[1:]) if interface.max_batch_size else s.opt for name, s in interface.profiles[0].items()
        }
        feeds = (generate(interface.client_inputs, interface.values, shapes, seed) for seed in range(_GENERATED))
        samples = (Labelled(feed, [None]) for feed in feeds)
        if interface.sequencing:
            return Stepper(self.reference.run, interface.inputs, interface.sequencing).completed(marked(samples))
        return samples


def convert(request: ConversionRequest, folder: Path) -> Report:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        judged = JudgedConverter(request, Path(scratch))
        keep: list[str] = []
        findings: list[Finding] = []
        judgement = None
        if request.is_implicit:
            (folder / CACHE_FILE).write_text(_calibration_cache(judged), encoding="utf-8")
        elif request.interface.deterministic:
            judgement = judged.simulate(keep, judged.cases())
        # A budget that is likely missed, but not surely, is only reported, unless a repair is welcome.
        wants_repair = judged.settings.quantization.repair and judgement and not judgement.trial.passed
        if judgement and (judgement.status == "failed" or wants_repair):
            keep, judgement, finding = _by_clipping(judged, judgement) or _by_keeping_nodes(judged, judgement)
            findings.append(finding)
        elif judgement and not judgement.trial.passed:
            remedy = "Give more samples with --data, or pass --repair."
            findings.append(_refusal(judgement, _missed(judged, judgement), remedy))
        repair = None
        if keep or judged.converter.settings.method != judged.settings.quantization.method:
            repair = Quantization(method=judged.converter.settings.method, keep=tuple(keep))
        if judgement and judgement.status != "failed":
            judged.store_simulation(keep)
        converted = judged.converter.convert(keep)
        given = save(converted, request, folder)
        figures = {"simulated": judgement.check, "metrics": judgement.metrics} if judgement else {}
        fp32 = converted.summary.fp32
        free = unconstrained(converted.bench, fp32, given) if request.form == "flagged" else []
        reasons = fp32 | {name: fp32[name] + UNCONSTRAINED for name in free}
        summary = converted.summary.model_copy(update=figures | {"fp32": reasons, "is_repaired": repair is not None})
        return Report(conversion=summary, findings=(*_notes(judged, summary), *findings), repair=repair)


def save(converted: Converted, request: ConversionRequest, folder: Path) -> dict[str, Any]:
    """Returns the constraints that it saved beside the graph."""
    converted.bench.save(folder, external=bool(request.source.external))
    needed = constraints(converted.bench, converted.summary.fp32) if request.form == "flagged" else {}
    (folder / CONSTRAINTS).write_text(json.dumps(needed), encoding="utf-8")
    return needed


Repaired = tuple[list[str], Judgement, Finding]
"""The nodes to keep in higher precision, how the graph then does, and what to tell the user."""


def _missed(judged: JudgedConverter, first: Judgement) -> str:
    misses = "misses" if first.status == "failed" else "probably misses"
    return f"In {judged.request.precision} it {misses} its accuracy budget (simulated): {first.trial.detail}."


def _by_clipping(judged: JudgedConverter, first: Judgement) -> Repaired | None:
    """It is tried before a search for nodes, since it takes two trials and costs no speed. None if it does not help."""
    settings, converter = judged.settings.quantization, judged.converter
    if judged.request.precision != "int8" or settings.method != "max":
        return None
    for method in ("entropy", "percentile"):
        with progress.step(f"Trying ranges by {method} for {judged.name}"):
            converter.recalibrate(method)
            again = judged.simulate((), judged.cases())
        if again.trial.passed:
            break
    message = f"{_missed(judged, first)} With ranges by {method}, it meets the budget: {again.trial.detail}."
    next_step = f"Add `quantization: {{method: {method}}}` to the model in the spec"
    if again.trial.passed and settings.repair:
        return [], again, Finding("accuracy-repaired", "warning", "", message, f"{next_step}.")
    converter.recalibrate("max")
    refusal = _refusal(first, message, f"{next_step}, or pass --repair.")
    return ([], first, refusal) if again.trial.passed else None


def _by_keeping_nodes(judged: JudgedConverter, first: Judgement) -> Repaired:
    search = judged.repair(judged.simulate)
    message = f"{_missed(judged, first)} {search.found}"
    if (
        search.confirmed
        and judged.settings.quantization.repair
        and (again := judged.simulate(search.confirmed, judged.cases())).trial.passed
    ):
        return list(search.confirmed), again, Finding("accuracy-repaired", "warning", "", message, search.remedy())
    return [], first, _refusal(first, message, search.remedy(offers_flag=not judged.settings.quantization.repair))


def _refusal(judgement: Judgement, message: str, remedy: str) -> Finding:
    code = "accuracy-budget-missed" if judgement.status == "failed" else "accuracy-inconclusive"
    return Outcome(judgement.status, "", message, code, remedy).findings()[0]


def _notes(judged: JudgedConverter, summary: Conversion) -> Iterator[Finding]:
    request = judged.request
    if not summary.nodes and not request.is_implicit:
        yield _nothing_converted(summary)
    yield from _left_in_higher_precision(judged, summary)
    if judged.data is None:
        message = "Ranges were measured on generated inputs; real ones may be larger."
        yield Finding("ranges-generated", "warning", "", message, "Give real samples with --data or --calibration.")
    elif not judged.settings.data and request.precision in ("int8", "fp8"):
        message = "Accuracy is judged on the calibration samples, which flatters it."
        yield Finding("judged-on-calibration", "warning", "", message, "Give other samples with --data.")
    if request.form == "runtime" and request.precision == "bf16":
        message = "ONNX Runtime has no BF16 kernels, so the served graph rounds to BF16 but computes in FP32."
        yield Finding("bf16-emulated", "warning", "", message, "It shows the accuracy of a BF16 plan, not its speed.")


def _nothing_converted(summary: Conversion) -> Finding:
    reasons = summary.unquantized if summary.precision in ("int8", "fp8") else summary.fp32
    message = f"No node would compute in {summary.precision}, so the result would not be what was asked for. "
    message += explained(reasons) or "The model has no FP32 tensors to convert."
    remedy = "Use a higher precision, or shorten `keep`." if KEPT in reasons.values() else "Use --precision fp32."
    return Finding("precision-unsupported", "error", "", message, remedy)


def _left_in_higher_precision(judged: JudgedConverter, summary: Conversion) -> Iterator[Finding]:
    request, converter = judged.request, judged.converter
    if overflowing := [name for name, reason in summary.fp32.items() if reason == OVERFLOW]:
        message = f"These nodes would overflow in half precision, and stay in FP32: {listed(overflowing)}."
        yield Finding("kept-in-fp32", "warning", "", message)
    if at_risk := [name for name, reason in summary.fp32.items() if reason == OVERFLOW + UNCONSTRAINED]:
        message = (
            "These nodes would overflow in half precision, and TensorRT cannot be told to keep them in FP32, since "
            f"they give indices, sizes or booleans: {listed(at_risk)}. The simulation ran them in FP32."
        )
        yield Finding("precision-unconstrained", "warning", "", message, "Validate the plan on its GPU, with --data.")
    if converter.obstacles and summary.nodes:
        yield Finding("kept-in-fp32", "warning", "", f"These nodes stay in FP32. {explained(converter.obstacles)}")
    if converter.unreached:
        message = (
            f"The samples do not reach {listed(converter.unreached, 3)}. What is there stays in FP32, and its answers "
            "were not checked."
        )
        options = "both --calibration and --data" if request.calibration and judged.settings.data else "the samples"
        yield Finding("body-unreached", "warning", "", message, f"If clients use it, put inputs that do in {options}.")
    if converter.out_of_reach and summary.nodes:
        message = f"These layers are not in {request.precision}. {explained(converter.out_of_reach)}"
        yield Finding("layers-unquantized", "warning", "", message)
    if not request.quantizes_convolutions and any(node.op_type == "Conv" for node in converter.bench.nodes()):
        share = summary.quantized_share
        message = "This TensorRT-RTX has no INT8 convolutions, so they run in FP16"
        message += "." if share is None else f"; {share:.0%} of the multiplications are in INT8."
        yield Finding("convolutions-unquantized", "warning", "", message, "Use TensorRT-RTX 1.7 or later.")


def _calibration_cache(judged: JudgedConverter) -> str:
    request = judged.request
    assert request.toolchain
    if request.given_cache is None:
        return cache_text(judged.converter.scales(), "EntropyCalibration2", request.toolchain.version)
    algorithm, scales = read_cache(request.given_cache)
    graph = judged.converter.bench.graph
    read = {node.input[0] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    if len(read & scales.keys()) * 2 < max(len(read), 1):
        message = f"Expected scales for tensors such as {sorted(read)[:3]}, found {list(scales)[:3]}."
        raise BadInput(
            "calibration-invalid", request.given_cache, message, "It is for another model. Calibrate this one."
        )
    return cache_text(scales, algorithm, request.toolchain.version)


def _held(cases: Iterable[tuple[Labelled, Feed]]) -> list[tuple[Labelled, Feed]]:
    held, size = [], 0
    for batch, expected in cases:
        held.append((batch, expected))
        if (size := size + sum(array.nbytes for array in [*batch.feed.values(), *expected.values()])) > _SEARCH_BYTES:
            break
    return held
