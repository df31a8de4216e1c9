"""Judges one output that has the reference's shape: its error against a simulation's, and its estimated loss."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tritongen.accuracy.answers import Answer, Figure, worst_of
from tritongen.accuracy.errors import Errors, count_figure, error_ratios, groups_of
from tritongen.accuracy.estimate import Estimate
from tritongen.accuracy.kinds import KINDS
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.losses import Agreement, LossModel, Variance
from tritongen.accuracy.meaning import MASKED_BELOW, Meaning
from tritongen.accuracy.stated import PlainErrors, usual_size
from tritongen.data.arrays import Array, is_float

_LARGEST = 1e50
"""Larger values are scaled down, since their fourth powers would overflow."""
_LARGEST_ROW = 10
"""A row over this many times the usual size is scaled down, or its rounding would excuse a fault in other rows."""


class TensorStats:
    """What the reference's first answers, and the first simulations, show about one output."""

    def __init__(self, meaning: Meaning, answers: Sequence[Answer], shape: Sequence[int], is_generated: bool) -> None:
        self.meaning = meaning
        self.shape = tuple(shape)
        self._is_generated = is_generated
        first = answers[0]
        is_quantity = is_float(first.values) or KINDS[meaning.kind].integers_are_amounts
        self.is_quantity = is_quantity and first.scores is None and first.values.dtype.kind not in "OUSb"
        self.is_whole = not is_float(first.values)
        self._unit = 1.0
        if first.values.dtype == np.float64:
            self._unit = max(1.0, *(np.abs(a.values[self.used(a)]).max(initial=0) / _LARGEST for a in answers))
        self._survey = [(self.cleaned(answer), self.used(answer)) for answer in answers]
        self.size = usual_size([answer.values for answer, _ in self._survey]) if self.is_quantity else 0
        self.simulated = Errors()
        self.simulated_changes = Estimate()

    @cached_property
    def loss_models(self) -> list[LossModel]:
        return KINDS[self.meaning.kind].loss_models(
            self.meaning, self._survey, is_quantity=self.is_quantity, is_generated=self._is_generated
        )

    @cached_property
    def variance(self) -> Variance:
        return Variance(self.meaning, self._survey, is_generated=self._is_generated)

    @cached_property
    def agreement(self) -> Agreement:
        return Agreement(self._survey)

    def used(self, answer: Answer) -> Array:
        used = np.isfinite(answer.values) if is_float(answer.values) else np.ones(answer.values.shape, bool)
        if self.meaning.has_masked_scores:
            used &= answer.values > MASKED_BELOW
        return np.asarray(used if answer.in_use is None else used & answer.in_use)

    def numbers(self, values: Array, used: Array) -> Array:
        """Return a quantity in float64, with 0 where it is not in use. Decisions stay as they are."""
        if not self.is_quantity:
            return values
        return np.where(used, values, 0).astype(np.float64) / self._unit

    def cleaned(self, answer: Answer) -> Answer:
        return replace(answer, values=self.numbers(answer.values, self.used(answer)))

    def errors_of(self, errors: Array, values: Array, used: Array, samples: Array) -> Errors:
        if self.size and self.meaning.probabilities is None:
            sizes = np.sqrt(np.square(values).mean(axis=tuple(range(1, values.ndim)), keepdims=True))
            excess = np.maximum(sizes / (_LARGEST_ROW * self.size), 1)
            errors, values = errors / excess, values / excess
        return Errors.of(errors, values, used, samples, groups_of(values.shape, self.shape, self.meaning))


class TensorJudge:
    def __init__(self, stats: TensorStats, limits: Limits, *, is_first: bool) -> None:
        """Start a check. Only the first, which sends every sample once, estimates losses and adds to the `stats`."""
        self._stats = stats
        self._limits = limits
        self._meaning = stats.meaning
        self._is_first = is_first
        self._served = Errors()
        self._rounding = Errors()
        self._assumed = Errors()
        self._simulated = Errors()
        self._latest: tuple[Errors, Errors] | None = None
        self._simulated_changes = Estimate()
        self._changed_sample = 0
        self._changes = Estimate()
        self._plain = PlainErrors(stats.size)
        self._estimates = [(copy.copy(model), Estimate()) for model in stats.loss_models] if is_first else []

    def add(self, found: Array, answer: Answer, samples: Array) -> str | None:
        """Return a difference that no limit covers, if there is one."""
        stats = self._stats
        self._latest = None
        used = stats.used(answer)
        if fault := _fault(found, answer, self._meaning):
            return fault
        found, answer = stats.numbers(found, used), stats.cleaned(answer)
        for model, estimate in self._estimates:
            if loss := model.loss(found, answer, used):
                estimate.add(loss)
        if stats.is_quantity:
            self._add_plain(found, answer.values, used, samples)
        else:
            self._changes.add(loss := stats.agreement.loss(found, answer, used))
            if loss.changed:
                self._changed_sample = int(samples[loss.lost.argmax()])
        if self._limits.compares_with_simulation and (stats.is_quantity or answer.scores is not None):
            self._add_errors(found, answer, used, samples)
        return None

    def add_simulated(self, simulated: Answer, answer: Answer, samples: Array) -> None:
        stats, meaning = self._stats, self._meaning
        used = stats.used(answer)
        if simulated.values.shape != used.shape or (used & ~stats.used(simulated)).any():
            return  # The simulation overflowed, and so says nothing about a right conversion.
        converted, reference = stats.numbers(simulated.values, used), stats.numbers(answer.values, used)
        scale = self._limits.traits.simulation_scale
        if stats.is_quantity:
            values = meaning.on_scale(reference) * used
            errors = stats.errors_of(scale * (meaning.on_scale(converted) * used - values), values, used, samples)
            if meaning.probabilities is not None:
                # A row that is sure of its answer hides the error of its logits, which a less sure row would show.
                hidden = scale * (meaning.on_scale(converted, 1e-12) - meaning.on_scale(reference, 1e-12))
                errors = errors.with_peaks_of(stats.errors_of(hidden, values, used, samples))
            self._simulated += errors
        elif answer.scores is not None and simulated.scores is not None:
            moved = np.where(answer.scores > MASKED_BELOW, simulated.scores - answer.scores, 0).astype(np.float64)
            moved = np.sqrt(2 * np.square(np.nan_to_num(moved, posinf=0, neginf=0)).mean(axis=-1)) * used
            self._simulated += stats.errors_of(scale * moved, 0 * moved, used, samples)
        else:
            self._simulated_changes.add(stats.agreement.loss(converted, answer, used))
        if self._is_first:
            stats.simulated, stats.simulated_changes = self._simulated, self._simulated_changes

    def share_of_limit(self, *, simulated: bool) -> float:
        """Return how near the latest request, or all so far, come to the limit. Without `simulated`, by rounding."""
        if self._latest is None:
            if self._served.rows or not self._changes.changed:
                return 0
            return self._count_figure().share_of_limit if simulated else 1
        simulations = self._simulations if simulated else []
        pairs = [self._latest, (self._served, self._rounding)]
        ratios = (error_ratios(*pair, simulations, self._meaning, self._limits) for pair in pairs)
        return max(figure.share_of_limit for figures in ratios for figure in figures)

    def figures(self) -> list[Figure]:
        """Compare the error with the simulation's and with the user's limits. The most general figure is first."""
        stated = self._limits.tolerance
        if self._stats.is_quantity:
            return [*self._ratios(), *self._plain.figures(stated, self._meaning.axis)]
        if stated.min_agreement is not None:
            text = f"{self._agreement:.2%} equal (least {stated.min_agreement:.0%})"
            return [Figure(1 - self._agreement, 1 - stated.min_agreement, text, self._changed_sample)]
        if self._served.rows or not self._limits.compares_with_simulation:
            return self._ratios()
        return [self._count_figure()]

    def estimates(self) -> list[tuple[str, Estimate]]:
        """Return each metric's estimate. A limit that the user states replaces those that only measure the error."""
        stated = self._limits.tolerance
        replaced = {Variance: self._limits.accepts_stated_error, Agreement: stated.min_agreement is not None}
        return [(model.metric, estimate) for model, estimate in self._estimates if not replaced.get(type(model))]

    def measures(self) -> dict[str, object]:
        """Return the fields of an `OutputScore` that hold plain numbers."""
        stated = self._limits.tolerance
        fields: dict[str, object] = {}
        if ratio := worst_of(self._ratios()):
            fields |= {"ratio": ratio.value, "max_ratio": ratio.limit}
        if not self._stats.is_quantity:
            return fields | {"agreement": self._agreement, "min_agreement": stated.min_agreement}
        if stated.max_channel_error is not None:
            fields["channel_error"] = self._plain.channel_errors.max()
        fields |= {"error": self._plain.error[0], "cosine": self._plain.cosine[0]}
        return fields | stated.model_dump(include={"max_error", "min_cosine", "max_channel_error"})

    @property
    def mean_error(self) -> float:
        return self._plain.error_sum / max(self._plain.rows, 1) + 1 - self._agreement

    @property
    def _agreement(self) -> float:
        return 1 - self._changes.changed / max(self._changes.decisions, 1)

    def _ratios(self) -> list[Figure]:
        if not self._served.rows:
            return []
        rounding = self._rounding if self._simulations else self._assumed
        return list(error_ratios(self._served, rounding, self._simulations, self._meaning, self._limits))

    @property
    def _simulations(self) -> list[Errors]:
        earlier = [] if self._is_first else [self._stats.simulated]
        return [errors for errors in (self._simulated, *earlier) if errors.rows]

    def _count_figure(self) -> Figure:
        simulations = [self._simulated_changes, self._stats.simulated_changes]
        return count_figure(self._changes, simulations, self._limits, "values differ", self._changed_sample)

    def _add_plain(self, found: Array, expected: Array, used: Array, samples: Array) -> None:
        self._plain.add(found, expected, samples)
        if self._limits.tolerance.max_channel_error is not None:
            sums = self._stats.variance.channel_errors(found, expected, used)
            self._plain.channel_sums = self._plain.channel_sums + sums

    def _add_errors(self, found: Array, answer: Answer, used: Array, samples: Array) -> None:
        """Add one request's errors, and what rounding explains.

        A decision's error is how far the reference's scores put the served choice from the reference's choice.
        """
        meaning, limits, traits = self._meaning, self._limits, self._limits.traits
        if answer.scores is None:
            values = meaning.on_scale(answer.values) * used
            errors, sizes = meaning.on_scale(found) * used - values, np.abs(answer.values)
        else:
            errors, sizes = (part * used for part in _margins(found, answer))
            values = 0 * errors
        typical = min(float(sizes.sum() / max(used.sum(), 1)), 1)

        def allowance(share: float, least: float) -> Errors:
            moved = share * sizes + least * (sizes + typical)
            if self._stats.is_whole and self._stats.is_quantity and not limits.is_exact:
                moved = moved + 0.5
            if answer.scores is None and meaning.probabilities is not None:
                moved = meaning.on_scale(answer.values + moved) - meaning.on_scale(answer.values)
            return self._stats.errors_of(moved * used, values, used, samples)

        served = self._stats.errors_of(errors, values, used, samples)
        rounding = allowance(traits.rounding, limits.least_error)
        self._served += served
        self._rounding += rounding
        if not self._simulations:
            self._assumed += allowance(0, traits.assumed_error)
        self._latest = served, rounding


def _margins(found: Array, answer: Answer) -> tuple[Array, Array]:
    """Return how far each served decision is from the reference's by its scores, and the size of those scores."""
    assert answer.scores is not None
    scores = np.nan_to_num(answer.scores.astype(np.float64), posinf=_LARGEST, neginf=-_LARGEST)
    if scores.shape[-1] == 1:
        return np.abs(scores[..., 0]) * (found != answer.values), np.ones(found.shape)
    expected_score, found_score = (
        np.take_along_axis(scores, side.astype(np.int64)[..., None], -1) for side in (answer.values, found)
    )
    return np.abs(expected_score - found_score)[..., 0], np.abs(expected_score[..., 0])


def _fault(found: Array, answer: Answer, meaning: Meaning) -> str | None:
    """Return a difference that no limit covers, such as an unknown class or a misplaced NaN."""
    expected = answer.values
    if answer.scores is not None:
        is_choice = (found >= 0) & (found < max(answer.scores.shape[-1], 2))
        return None if is_choice.all() else f"{found[~is_choice][0]} is not one of its classes"
    if not is_float(expected):
        return None
    must_be_equal = ~np.isfinite(expected)
    is_odd = ~np.isfinite(found) & ~must_be_equal
    if meaning.has_masked_scores:
        is_masked = expected <= MASKED_BELOW
        if (found[is_masked] > MASKED_BELOW).any():
            return "a score that the reference rules out is in play"
        must_be_equal, is_odd = must_be_equal & ~is_masked, is_odd & ~(is_masked & (found < 0))
    if is_odd.any() or not np.array_equal(found[must_be_equal], expected[must_be_equal], equal_nan=True):
        return "NaN or infinity in other places than the reference"
    return "only NaN, in the reference too" if np.isnan(expected).all() else None
