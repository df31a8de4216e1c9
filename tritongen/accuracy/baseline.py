"""What the reference's first answers show about a model's outputs: their kinds, and how much they vary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tritongen.accuracy.answers import padding_mask
from tritongen.accuracy.detection_layout import Layout, find_layout
from tritongen.accuracy.detections import Habits
from tritongen.accuracy.kinds import Survey, meaning_of
from tritongen.accuracy.meaning import Meaning
from tritongen.accuracy.tensors import Answer, ExactBaseline, FloatBaseline
from tritongen.data.arrays import Array, Feed, is_float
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
    """Those that a task metric scores as classes."""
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


class Baseline:
    def __init__(self, outputs: Outputs, answers: Sequence[tuple[Feed, Feed]]) -> None:
        """`answers` holds requests with the reference's outputs."""
        self._outputs = outputs
        names = [name for name in outputs.names if all(name in expected for _, expected in answers)]
        self.layout: Layout | None = find_layout(answers, names, outputs.kinds, outputs.by_row)
        self.meanings: dict[str, Meaning] = {}
        self.tensors: dict[str, FloatBaseline | ExactBaseline] = {}
        self.quantities: dict[str, FloatBaseline] = {}
        """For whole numbers that measure something, such as pixels. A lower precision may miss those by a little."""
        self._has_rows = {name: outputs.by_row or _has_rows(name, answers) for name in names}
        if self.layout:
            self._survey_detections(self.layout, answers)
        for name in (name for name in names if name not in self.meanings):
            self._survey(name, [self.answer(name, feed, expected) for feed, expected in answers])

    def in_rows(self, name: str, array: Array) -> Array:
        """With the rows on axis 0, and at least one more axis."""
        array = array if self._has_rows[name] and array.ndim else array[None]
        return array if array.ndim > 1 else array[:, None]

    def answer(self, name: str, feed: Feed, expected: Feed) -> Answer:
        values, scores = self.in_rows(name, expected[name]), expected.get(scores_key(name))
        scores = None if scores is None else scores.reshape(*values.shape, scores.shape[-1])
        return Answer(values, padding_mask(feed, values), scores)

    def _survey(self, name: str, answers: Sequence[Answer]) -> None:
        outputs, first = self._outputs, answers[0]
        is_exact = not is_float(first.values) or first.scores is not None
        filled = [answer for answer in answers if answer.values.size and answer.values.ndim == first.values.ndim]
        # An output that is always empty is surveyed as a single 0, so that later answers can still be judged.
        filled = filled or [Answer(np.zeros((1,) * first.values.ndim, first.values.dtype))]
        arrays = [a.values.astype(np.int64) if is_exact and is_float(a.values) else a.values for a in filled]
        survey, names = Survey(name, arrays), outputs.class_names.get(name, ())
        with np.errstate(over="ignore"):  # An infinite spread or length only rules a kind out.
            meaning = meaning_of(survey, outputs.kinds.get(name), names, bool(names) or name in outputs.with_classes)
        if name in outputs.carried and name not in outputs.kinds:
            meaning = Meaning("values", "it only feeds the next step")
        if first.scores is not None:
            meaning = replace(meaning, threshold=0.5 if first.scores.shape[-1] == 1 else None)
        self.meanings.setdefault(name, meaning)
        is_signal = meaning.kind == "values" and first.values.dtype in (np.uint8, np.int16)
        if is_exact and first.values.dtype.kind in "iu" and (is_signal or meaning.kind == "regression"):
            self.quantities[name] = FloatBaseline(meaning, filled, survey.shape, outputs.is_generated)
        self.tensors[name] = (
            ExactBaseline(meaning, filled)
            if is_exact
            else FloatBaseline(meaning, filled, survey.shape, outputs.is_generated)
        )

    def _survey_detections(self, layout: Layout, answers: Sequence[tuple[Feed, Feed]]) -> None:
        tables = [table for _, expected in answers for table in layout.tables(expected)]
        stated, labelled = self._outputs.kinds.get(layout.name), self._outputs.class_names
        self.habits = Habits(layout, tables, stated.threshold if stated else None)
        names = next((labelled[name] for name in layout.outputs if name in labelled), ())
        for name in layout.outputs:
            reason = layout.reason if name == layout.name else f"it goes with '{layout.name}'"
            self.meanings[name] = Meaning("detections", reason, names=names)
        for name, columns in layout.extras(np.concatenate(tables)).items():
            columns = columns if len(columns) else np.zeros((1, columns.shape[1]))
            self.tensors[name] = FloatBaseline(
                Meaning("values", ""), [Answer(columns)], (-1, columns.shape[1]), self._outputs.is_generated
            )


def _has_rows(name: str, answers: Sequence[tuple[Feed, Feed]]) -> bool:
    """A model that Triton does not batch may still have a row in this output for each row of its input."""
    return all(
        expected[name].ndim > 1
        and expected[name].shape[:1] in {(1,), *(a.shape[:1] for a in feed.values() if a.ndim > 1)}
        for feed, expected in answers
    )
