"""Decides how an ensemble's built-in steps affect its models: their samples, their sizes and their graphs.

This happens before the models are prepared. `step_models` writes the steps themselves, once the models are built.
"""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from tritongen import pbtxt
from tritongen.data.samples import Samples, TextPreprocess
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.probe_request import DEFAULT_BATCH_SIZE
from tritongen.graph.source import open_source
from tritongen.preparing.folds import Tensors, fold_steps
from tritongen.preparing.later_samples import with_later_samples
from tritongen.pretrained.description import SHIPPED
from tritongen.records.checks import Metric, Preprocess
from tritongen.records.interface import ShapeRange, Tensor
from tritongen.repository.config import config_tensors
from tritongen.spec.matrix import Variant, layered
from tritongen.spec.schema import Checks, Ensemble, Settings, Spec
from tritongen.spec.steps import WITH_CLASSES, Step
from tritongen.steps.folding import declared_tensors
from tritongen.steps.tokenizer_source import TokenizerSource, open_tokenizer
from tritongen.steps.wiring import MASK, joined_to, text_names, token_fields, tokenization_of

_DEFAULT_MULTIPLE = 16
_USUAL_TOKENS = 64
_SAMPLES_MEASURED = 1024


@dataclass(frozen=True)
class PlannedSteps:
    variants: Sequence[Variant]
    ensembles: Mapping[str, Ensemble]
    """The ensembles without the steps that were folded, and with every default filled in."""
    tokenizers: Mapping[str, TokenizerSource]
    """The tokenizers, by their `source`."""
    findings: Sequence[Finding]
    measuring: Settings
    """The settings that say how to measure an ensemble with built-in steps."""


def plan_steps(spec: Spec, variants: Sequence[Variant], overrides: Settings) -> PlannedSteps:
    planner = _Planner(spec, variants, overrides)
    ensembles = {
        name: planner.completed(name, declared) if declared.has_built_in_steps else declared
        for name, declared in spec.ensembles.items()
    }
    # A model that serves several ensembles is sized for the one with the longest texts.
    for declared in sorted(ensembles.values(), key=_most_tokens, reverse=True):
        planner.pass_on(declared)
    stateless = [variant.name for variant in variants if not variant.is_stateful]
    ensembles, foldings, findings = fold_steps(ensembles, stateless, planner.tensors_of)
    changed = []
    for variant in variants:
        settings = planner.settings_of(variant)
        folding = foldings.get(variant.name)
        changed.append(dataclasses.replace(variant, settings=settings, folding=folding))
    with_steps = [ensembles[name] for name, declared in spec.ensembles.items() if declared.has_built_in_steps]
    changed = with_later_samples(changed, with_steps)
    shared = layered(Settings, spec, overrides)
    bench = shared.bench.updated(baseline=None, min_speedup=None)  # Those compare a model's variants.
    measuring = Settings.model_construct(concurrency=shared.concurrency, bench=bench)
    return PlannedSteps(changed, ensembles, planner.tokenizers, [*planner.findings, *findings], measuring)


@dataclass(frozen=True)
class _Inflow:
    """What a model receives from the ensemble that it is a step of."""

    ensemble: Ensemble
    preprocess: Preprocess | None
    has_samples: bool
    """False if the model has an input that the step before it does not give."""


class _Planner:
    def __init__(self, spec: Spec, variants: Sequence[Variant], overrides: Settings) -> None:
        self._spec, self._overrides = spec, overrides
        self.variants = {variant.name: variant for variant in variants}
        self.tokenizers: dict[str, TokenizerSource] = {}
        self.findings: list[Finding] = []
        self._tensors: dict[str, Tensors] = {}
        self._inflows: dict[str, _Inflow] = {}

    def tensors_of(self, model: str) -> Tensors | None:
        """Return the model's inputs and outputs, or None if they are known only later."""
        if model in self._spec.python_models:
            config = pbtxt.from_mapping(self._spec.python_models[model].config)
            return config_tensors(config, "input"), config_tensors(config, "output")
        if (variant := self.variants.get(model)) and model not in self._tensors:
            self._tensors[model] = declared_tensors(open_source(variant.source, variant.sha256), model)
        return self._tensors.get(model)

    def completed(self, name: str, declared: Ensemble) -> Ensemble:
        """Return the ensemble with every default filled in."""
        steps = list(declared.steps[:1])
        for before, step in pairwise(declared.steps):
            tensors = self.tensors_of(step.model) if step.model and before.kind else None
            steps.append(joined_to(before, step, tensors[0]) if tensors else step)
        for index, step in enumerate(steps):
            if step.tokenize:
                steps[index] = self._with_lengths(name, step, steps[index + 1 :])
            elif step.kind in WITH_CLASSES and not step.labels:
                steps[index] = step.updated(labels=self._labels_for(steps, index))
            if step.entities is True:
                # If word pieces are not marked, only spaces separate words, and a word would include its punctuation.
                sources = [self.tokenizers[before.tokenize.source] for before in steps[:index] if before.tokenize]
                has_marks = sources and sources[-1].marks_word_pieces()
                steps[index] = steps[index].updated(entities="first" if has_marks else "simple")
        first = next((self.variants.get(step.model) for step in steps if step.model), None)
        model_settings = first.settings if first else Settings()
        update: dict[str, Any] = {"steps": tuple(steps)} | self._samples_for(declared, model_settings)
        if not steps[0].tokenize:
            if declared.preprocess and model_settings.preprocess not in (None, declared.preprocess):
                message = f"Its `preprocess` differs from that of its model {first and first.name}."
                raise BadInput("spec-invalid", name, message, "Give it once.")
            update["preprocess"] = declared.preprocess or model_settings.preprocess or self._spec.preprocess
        # The ensemble has its model's limits, so that the same answers get the same verdict.
        budget = next((metric.max_drop for metric in model_settings.metrics if metric.needs_labels), None)
        if model_settings.max_drop is None and budget is not None:
            model_settings = model_settings.updated(max_drop=budget)
        shared = layered(Checks, self._spec, model_settings, declared, self._overrides)
        update |= {key: getattr(shared, key) for key in ("tolerance", "max_drop", "time_budget")}
        if _gives_embeddings(steps) and not declared.metrics:
            update["metrics"] = (Metric(kind="cosine", output=steps[-1].gives("embedding")),)
        return declared.updated(**update)

    def _samples_for(self, declared: Ensemble, model: Settings) -> dict[str, Any]:
        """Choose the samples of the command line, the ensemble or its model: the first that the ensemble can take."""
        first = declared.steps[0]

        def fits(path: Path | None) -> bool:
            if path is None or first.kind is None:
                return path is not None and first.model in self.variants and not first.inputs
            return Samples(path).is_text if first.tokenize else path.is_dir()

        if fits(self._overrides.data):
            return {key: getattr(self._overrides, key) for key in ("data", "targets", "expected")}
        if declared.data is None and fits(model.data):
            return {"data": model.data, "targets": declared.targets or model.targets}
        others = [declared.calibration, *filter(fits, [model.calibration])]
        if declared.reference:
            takes_pairs = (first.tokenize and first.tokenize.pairs) or any(step.answer for step in declared.steps)
            if first.decode_image:
                others.append(SHIPPED["image"])
            else:
                others.append(SHIPPED["pairs" if takes_pairs else "text"])
        return {"data": declared.data or next(filter(None, others), None)}

    def _labels_for(self, steps: Sequence[Step], index: int) -> Path | None:
        """Return the labels of a neighbouring `softmax` or `top_k`, or else those of the model before the step."""
        start = max((number for number in range(index) if steps[number].model), default=0)
        for step in steps[start + 1 : index + 2]:
            if step.labels:
                return step.labels
        variant = self.variants.get(steps[start].model or "")
        labels = variant.settings.labels if variant else None
        if isinstance(labels, dict):
            read = steps[start + 1].inputs.get("input")
            return next((path for output, path in labels.items() if read in (None, steps[start].gives(output))), None)
        return labels

    def _readers(self, tokenize: Step, later: Sequence[Step]) -> list[tuple[str, Sequence[Tensor], dict[str, str]]]:
        """Return each model that reads from the tokenizer: its name, its inputs, and their token fields."""
        readers = []
        for step in later:
            if step.model and (tensors := self.tensors_of(step.model)):
                inputs = tensors[0]
                if fields := token_fields(tokenize, step, inputs):
                    readers.append((step.model, inputs, fields))
        return readers

    def _with_lengths(self, name: str, step: Step, later: Sequence[Step]) -> Step:
        """Return the `tokenize` step with its defaults filled in, from the later models and the tokenizer's files."""
        tokenize = step.tokenize
        assert tokenize
        if tokenize.source not in self.tokenizers:
            self.tokenizers[tokenize.source] = open_tokenizer(tokenize.source)
        readers = self._readers(step, later)
        source = self.tokenizers[tokenize.source]
        ranges = [lengths for model, inputs, fields in readers if (lengths := self._lengths(model, inputs, fields))]
        least = max((low for low, _ in ranges), default=1)
        most = min((high for _, high in ranges), default=None)
        if tokenize.max_length:
            max_length, origin = tokenize.max_length, "`max_length`"
        elif most:
            max_length, origin = most, "the model's shape"
        elif stated := source.stated_limit():
            max_length, origin = stated, "the tokenizer's configuration"
        else:
            message = f"Nothing says how many tokens the model of {source.shown} takes."
            raise BadInput("spec-invalid", name, message, "Write `tokenize: {source: ..., max_length: TOKENS}`.")
        if not least <= max_length <= (most or max_length):
            sizes = f"{least}" if least == most else f"from {least} to {most}"
            message = f"Its `max_length` is {max_length}, and the model's shapes take {sizes} tokens."
            raise BadInput("shape-invalid", name, message, "Leave `max_length` out, or change the shapes.")
        # Without a mask, a model takes padding for text.
        has_masks = all(MASK in fields.values() for _, _, fields in readers)
        multiple = tokenize.pad_to_multiple_of or max(least, _DEFAULT_MULTIPLE if has_masks else 1)
        truncate = tokenize.truncate
        if truncate is None:
            truncate = not any(after.reads_offsets for after in later)
        if not tokenize.max_length:
            effect = "Texts are cut to" if truncate else "A request is refused if a text has more than"
            message = f"{effect} {max_length} tokens, as {origin} says."
            self.findings.append(Finding("texts-cut", "info", name, message, "`max_length` sets another limit."))
        completed = tokenize.updated(
            max_length=max_length,
            pad_to_multiple_of=multiple,
            truncate=truncate,
            lowercase=source.asks_for_lowercase() if tokenize.lowercase is None else tokenize.lowercase,
            pairs=tokenize.pairs or any(after.answer for after in later),
        )
        return step.updated(tokenize=completed)

    def _lengths(self, model: str, inputs: Sequence[Tensor], fields: Mapping[str, str]) -> tuple[int, int] | None:
        """Return the fewest and the most tokens that the model takes, if its graph or the spec limits them."""
        for tensor in inputs:
            if tensor.name not in fields:
                continue
            if len(tensor.shape) != 2:
                message = f"Its input '{tensor.name}' has the shape {list(tensor.shape)}; a tokenizer gives two axes."
                raise BadInput("spec-invalid", model, message, "Export it with the shape [rows, tokens].")
            if tensor.shape[1] > 0:
                return tensor.shape[1], tensor.shape[1]
        profiles = self.variants[model].settings.stated_profiles if model in self.variants else ()
        ranges = [sizes for profile in profiles for name, sizes in profile.items() if name in fields]
        if not ranges:
            return None
        return min(sizes.min[-1] for sizes in ranges), max(sizes.max[-1] for sizes in ranges)

    def pass_on(self, declared: Ensemble) -> None:
        """Record what each model that reads the ensemble's first step receives from it."""
        first, *later = declared.steps
        if not declared.has_built_in_steps:
            return
        if first.model and not first.inputs:
            self._inflows.setdefault(first.model, _Inflow(declared, declared.preprocess, True))
        for index, step in enumerate(declared.steps):
            if not (tokenize := step.tokenize):
                continue
            source, texts = self.tokenizers[tokenize.source], tuple(map(step.reads, text_names(step)))
            for model, inputs, fields in self._readers(step, declared.steps[index + 1 :]):
                tokenization = tokenization_of(step, texts, fields)
                preprocess = TextPreprocess(tokenizer=source.path, tokenization=tokenization, location=source.shown)
                has_samples = index == 0 and len(fields) == len(inputs)
                self._inflows.setdefault(model, _Inflow(declared, preprocess, has_samples))
        if first.decode_image:
            for step in later:
                tensors = self.tensors_of(step.model or "")
                if tensors and [step.reads(tensor.name) for tensor in tensors[0]] == [first.gives("pixels")]:
                    self._inflows.setdefault(step.model or "", _Inflow(declared, declared.preprocess, True))

    def settings_of(self, variant: Variant) -> Settings:
        """Return the variant's settings, with what it inherits from its ensemble."""
        settings, inflow = variant.settings, self._inflows.get(variant.name)
        if inflow is None:
            return settings
        ensemble, preprocess = inflow.ensemble, inflow.preprocess
        update: dict[str, Any] = {"preprocess": preprocess or settings.preprocess}
        if inflow.has_samples:
            update |= _inherited_samples(variant, ensemble)
        is_last = [step.model for step in ensemble.steps if step.model][-1] == variant.name
        if is_last and not settings.labels:  # So that samples which name their classes can be scored.
            update["labels"] = next((step.labels for step in ensemble.steps if step.labels), None)
        has_classes = is_last and any(step.kind in WITH_CLASSES for step in ensemble.steps)
        if not has_classes and not settings.metrics and any(step.pool or step.normalize for step in ensemble.steps):
            update["metrics"] = (Metric(kind="cosine"),)  # Labels beside the texts are not classes of an embedding.
        if isinstance(preprocess, TextPreprocess) and not settings.stated_profiles:
            data = ensemble.data if inflow.has_samples else None
            update["shapes"] = _token_shapes(self._tensors[variant.name][0], settings, preprocess, data)
        return settings.updated(**update)


def _inherited_samples(variant: Variant, ensemble: Ensemble) -> dict[str, Any]:
    settings = variant.settings
    calibration = settings.calibration or ensemble.calibration
    if settings.data:
        return {"calibration": calibration or (settings.data if variant.needs_calibration else None)}
    if variant.needs_calibration and calibration in (None, ensemble.data):
        # With no `data`, it is judged on its calibration, and a warning says that this flatters it.
        return {"calibration": ensemble.data}
    return {"data": ensemble.data, "targets": ensemble.targets, "calibration": calibration}


def _token_shapes(
    inputs: Sequence[Tensor], settings: Settings, preprocess: TextPreprocess, data: Path | None
) -> dict[str, ShapeRange]:
    """Return ranges for every length that the tokenizer can give, with the samples' median as `opt`."""
    tokenization = preprocess.tokenization
    token_inputs = [tensor for tensor in inputs if tensor.name in tokenization.fields]
    usual = min(tokenization.max_length, max(tokenization.shortest, _USUAL_TOKENS))
    if data and tokenization.shortest < tokenization.max_length:
        from tritongen.data.dataset import Dataset

        samples = islice(Dataset(Samples(data, preprocess), token_inputs), _SAMPLES_MEASURED)
        usual = statistics.median_high(sample[token_inputs[0].name].shape[1] for sample in samples)
    rows = DEFAULT_BATCH_SIZE if settings.max_batch_size is None else max(settings.max_batch_size, 1)
    fixed_rows = token_inputs[0].shape[0]
    least, most = (fixed_rows, fixed_rows) if fixed_rows > 0 else (1, rows)
    sizes = ShapeRange(min=(least, tokenization.shortest), opt=(most, usual), max=(most, tokenization.max_length))
    return {tensor.name: sizes for tensor in token_inputs}


def _gives_embeddings(steps: Sequence[Step]) -> bool:
    return bool(steps[-1].pool or steps[-1].normalize)


def _most_tokens(declared: Ensemble) -> int:
    return max((step.tokenize.max_length or 0 for step in declared.steps if step.tokenize), default=0)
