"""What the reference's first answers show about a model's outputs: their kinds, and how much they vary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tritongen.accuracy.answers import Answer, find_padding_mask
from tritongen.accuracy.detection_layout import Layout, find_layout
from tritongen.accuracy.detections import DetectorStats
from tritongen.accuracy.inferring import Survey, meaning_of
from tritongen.accuracy.losses import is_ranked
from tritongen.accuracy.meaning import Meaning
from tritongen.accuracy.spans import SpanChanges, find_span_layouts
from tritongen.accuracy.tensors import TensorStats
from tritongen.data.arrays import Array, Feed, is_float
from tritongen.errors import BadInput, suggest
from tritongen.graph.reference import scores_key
from tritongen.records.checks import OutputKind
from tritongen.spec.schema import Checks, check_output_kinds


@dataclass(frozen=True)
class Outputs:
    """What is known about a model's outputs before any sample has run."""

    names: Sequence[str]
    by_row: bool
    """Does axis 0 of every output count the request's samples?"""
    kinds: Mapping[str, OutputKind] = field(default_factory=dict)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    with_classes: Sequence[str] = ()
    """The outputs that a task metric scores as classes."""
    is_generated: bool = False
    """Are the samples generated, and not the user's?"""
    carried: Sequence[str] = ()
    """States and caches. They only feed the next step, so no client takes a decision on them."""


def outputs_for(
    names: Sequence[str],
    by_row: bool,
    checks: Checks,
    class_names: Mapping[str, Sequence[str]],
    *,
    is_generated: bool,
    carried: Sequence[str] = (),
) -> Outputs:
    check_output_kinds(names, checks)
    scored = [metric.output for metric in checks.metrics if metric.output and metric.kind in ("top_k", "macro_f1")]
    return Outputs(names, by_row, checks.output_kinds, class_names, scored, is_generated, carried)


class ReferenceStats:
    def __init__(self, outputs: Outputs, answers: Sequence[tuple[Feed, Feed]]) -> None:
        """Survey the outputs. `answers` pairs requests with the reference's outputs."""
        self._outputs = outputs
        names = [name for name in outputs.names if all(name in expected for _, expected in answers)]
        self.detections: DetectorStats | None = None
        self.meanings: dict[str, Meaning] = {}
        self.tensors: dict[str, TensorStats] = {}
        self._has_rows = {name: outputs.by_row or _has_rows(name, answers) for name in names}
        layouts = find_span_layouts([expected for _, expected in answers], names)
        self.spans = {layout: SpanChanges() for layout in layouts}
        """The outputs that point into a text, with what the first simulations changed in them."""
        for spans in self.spans:
            self.meanings |= dict.fromkeys(spans.outputs, Meaning("classes", "it points at pieces of the text"))
        names = [name for name in names if name not in self.meanings]
        if layout := find_layout(answers, names, outputs.kinds, outputs.by_row):
            self._survey_detections(layout, answers)
        for name in names:
            if name not in self.meanings:
                self._survey(name, answers)
        self.without_estimate = {*outputs.carried, *self._ranked_values(answers[0][1])} - outputs.kinds.keys()
        """The outputs on which no client takes a decision of its own."""

    def in_rows(self, name: str, array: Array) -> Array:
        """Return the array with the rows on axis 0, and at least one more axis."""
        array = array if self._has_rows[name] and array.ndim else array[None]
        return array if array.ndim > 1 else array[:, None]

    def answer(self, name: str, feed: Feed, expected: Feed) -> Answer:
        values, scores = self.in_rows(name, expected[name]), expected.get(scores_key(name))
        scores = None if scores is None else _as_logits(scores).reshape(*values.shape, scores.shape[-1])
        mask = feed.get(self.meanings[name].mask or "") if name in self.meanings else None
        if mask is None or mask.shape != values.shape[:2]:
            return Answer(values, None, scores)
        return Answer(values, mask.reshape(*mask.shape, *[1] * (values.ndim - 2)) != 0, scores)

    def _survey(self, name: str, exchanges: Sequence[tuple[Feed, Feed]]) -> None:
        """Infer one output's meaning from the reference's answers, and learn its statistics."""
        outputs, stated = self._outputs, self._outputs.kinds.get(name)
        answers = [self.answer(name, feed, expected) for feed, expected in exchanges]
        first, class_names = answers[0], outputs.class_names.get(name, ())
        mask = self._mask(name, [feed for feed, _ in exchanges], answers)
        self.meanings[name] = Meaning("values", "", mask=mask)
        answers = [self.answer(name, feed, expected) for feed, expected in exchanges]
        filled = [answer for answer in answers if answer.values.size and answer.values.ndim == first.values.ndim]
        # An output that is always empty is surveyed as a single 0, so that later answers can still be judged.
        filled = filled or [Answer(np.zeros((1,) * first.values.ndim, first.values.dtype))]
        is_decision = first.scores is not None and is_float(first.values)
        survey = Survey(name, [a.values.astype(np.int64) if is_decision else a.values for a in filled])
        meaning = meaning_of(survey, stated, bool(class_names) or name in outputs.with_classes)
        if name in outputs.carried and not stated:
            meaning = Meaning("values", "it only feeds the next step")
        self.meanings[name] = replace(meaning, mask=mask, names=class_names)
        self.tensors[name] = TensorStats(self.meanings[name], filled, survey.shape, outputs.is_generated)

    def _mask(self, name: str, feeds: Sequence[Feed], answers: Sequence[Answer]) -> str | None:
        stated = self._outputs.kinds.get(name)
        if stated is None or stated.mask is None:
            return find_padding_mask(feeds, [a.values if a.scores is None else a.scores for a in answers])
        if stated.mask and stated.mask not in feeds[0]:
            message = f"`output_kinds` gives it the mask '{stated.mask}', which is not an input."
            raise BadInput("spec-invalid", name, message, suggest(stated.mask, feeds[0]))
        return stated.mask or None

    def _ranked_values(self, expected: Feed) -> list[str]:
        """Return the outputs that only go with a list of the best classes: their scores and their names."""
        answers = {name: self.answer(name, {}, expected) for name in self.tensors}
        lists = [answer.values.shape for answer in answers.values() if is_ranked(answer)]
        return [name for name, answer in answers.items() if answer.scores is None and answer.values.shape in lists]

    def _survey_detections(self, layout: Layout, answers: Sequence[tuple[Feed, Feed]]) -> None:
        tables = [table for _, expected in answers for table in layout.tables(expected)]
        stated = self._outputs.kinds.get(layout.name)
        self.detections = DetectorStats(layout, tables, stated.threshold if stated else None)
        for name in layout.outputs:
            reason = layout.reason if name == layout.name else f"it goes with '{layout.name}'"
            self.meanings[name] = Meaning("detections", reason)


def _as_logits(scores: Array) -> Array:
    if scores.size and scores.shape[-1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=0.01):
        return np.asarray(np.log(np.maximum(scores, 1e-30)))
    return scores


def _has_rows(name: str, answers: Sequence[tuple[Feed, Feed]]) -> bool:
    """Does the output have a row for each input row? It may, even in a model that Triton does not batch."""
    return all(
        expected[name].ndim > 1
        and expected[name].shape[:1] in {(1,), *(a.shape[:1] for a in feed.values() if a.ndim > 1)}
        for feed, expected in answers
    )
