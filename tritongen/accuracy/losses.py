"""Estimates without labels how much of a task metric a conversion costs.

A changed decision costs what the reference itself thought it was worth, so a flip between near-ties costs little.
Each class learns its scales from the reference's first answers.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tritongen.accuracy.answers import Answer, comparable
from tritongen.accuracy.boxes import corners, lost_precision, overlap
from tritongen.accuracy.estimate import Loss
from tritongen.accuracy.meaning import WIDE, Meaning, log_odds, softmax
from tritongen.data.arrays import Array

_FEWEST_FOR_A_SPREAD = 8
_LEAST_LEAD = 0.5
"""Scores whose winner is usually less far ahead are no logits yet, and are scaled up to this lead."""
_RARE = 0.05
_KEY_POINT_REACH = 0.1
"""COCO's constant for a typical joint: the distance, as a share of the object's size, that counts as a miss."""

FirstAnswers = Sequence[tuple[Answer, Array]]
"""The reference's first answers, each with a mask of its values in use."""


class LossModel(Protocol):
    metric: str

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss | None:
        """Return one request's loss. `found` and the answer's values are 0 where they are not in use."""


class TopClass:
    """The fall in the reference's probability of the class that is chosen."""

    def __init__(self, meaning: Meaning, answers: FirstAnswers, *, is_segmentation: bool) -> None:
        self._meaning = meaning
        self.metric = "IoU" if is_segmentation else "top-1"
        self._foreground_weight = _foreground_weight(is_segmentation)
        logits = [self._logits(answer, used) for answer, used in answers]
        logits = [rows[np.isfinite(rows).any(axis=-1)][:: rows.size * len(logits) // 2**22 | 1] for rows in logits]
        self._sharpness = _sharpness([rows for rows in logits if rows.shape[-1] > 1])
        winners = np.bincount(np.concatenate([[0], *(rows.argmax(axis=-1) for rows in logits)]))
        self._background = int(winners.argmax()) if winners.max() > 0.5 * winners.sum() else None

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        logits = self._logits(answer, used)
        if answer.scores is None:
            chosen = _channels_last(np.where(used, found, -np.inf), self._meaning.axis).argmax(axis=-1)
        else:
            chosen = found.reshape(len(found), logits.shape[1], -1)[..., 0].astype(np.int64)
        in_use = np.asarray(np.isfinite(logits).any(axis=-1))
        probabilities = softmax(np.where(in_use[..., None], logits, 0) * self._sharpness)
        fall = probabilities.max(axis=-1) - np.take_along_axis(probabilities, chosen[..., None], -1)[..., 0]
        # Where one class is the background, the loss counts against the others, as in an F1 score.
        has_background = self._background is not None and self._background < probabilities.shape[-1]
        worth = self._foreground_weight * (1 - probabilities[..., self._background]) if has_background else 1
        changed = int(((chosen != logits.argmax(axis=-1)) & in_use).sum())
        return Loss((fall * in_use).sum(axis=1), (worth * in_use).sum(axis=1), changed, int(in_use.sum()))

    def _logits(self, answer: Answer, used: Array) -> Array:
        """Return [rows, positions, classes], with minus infinity for what is not in use."""
        if answer.scores is not None:
            scores = np.where(used[..., None], answer.scores, -np.inf)
            return _channels_last(scores[..., 0, :] if is_ranked(answer) else scores, -1)
        values = answer.values
        if self._meaning.probabilities is not None:
            values = np.log(np.maximum(values, 1e-30)) if self._meaning.is_softmax else log_odds(values)
        return _channels_last(np.where(used, values, -np.inf), self._meaning.axis)


class Threshold:
    """The fall in F1 at a threshold. A score that crosses it costs more the farther the reference's was from it."""

    def __init__(
        self, meaning: Meaning, answers: FirstAnswers, *, is_segmentation: bool = False, sharpens: bool = True
    ) -> None:
        self._meaning = meaning
        self._threshold = meaning.threshold or 0.0
        self._is_probability = meaning.probabilities is not None
        if self._is_probability and self._threshold == 0.5:
            # An event that hardly ever reaches an even chance is flagged from a lower score.
            tops = [
                (answer.values * self._counted(used)).reshape(len(used), -1).max(axis=1) for answer, used in answers
            ]
            self._threshold = float(np.clip(np.quantile(np.concatenate(tops), 1 - _RARE), 1e-3, 0.5))
        self.metric = "IoU" if is_segmentation else "F1"
        self._foreground_weight = _foreground_weight(is_segmentation)
        parts = (self._distances(answer)[self._counted(used)] for answer, used in answers)
        distances = np.concatenate([[0], *(part[:: len(part) * len(answers) // 2**18 | 1] for part in parts)])
        self._sign_of_rarer = -1 if (distances > 0).mean() > 0.5 else 1
        usual = float(np.median(np.abs(distances)))
        self._sharpness = 1 / usual if sharpens and 0 < usual < 1 else 1

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        distances, counted = self._distances(answer), self._counted(used)
        if answer.scores is None:
            is_changed = ((found > self._threshold) != (answer.values > self._threshold)) & counted
        else:
            is_changed = (found != answer.values) & counted
        certainty = np.tanh(distances * self._sharpness / 2)
        worth = self._foreground_weight * (1 + self._sign_of_rarer * certainty) / 2 * counted
        return Loss(_by_row(np.abs(certainty) * is_changed), _by_row(worth), int(is_changed.sum()), int(counted.sum()))

    def _counted(self, used: Array) -> Array:
        return used if self._meaning.probabilities is None else used & self._meaning.probabilities

    def _distances(self, answer: Answer) -> Array:
        """Return how far the reference's scores are above the threshold, in log-odds."""
        if answer.scores is not None:
            return answer.scores[..., 0]
        if self._is_probability:
            return np.asarray(log_odds(answer.values, 1e-6) - log_odds(self._threshold, 1e-6))
        return answer.values - self._threshold


class FirstRank:
    """The fall in the reference's probability of the candidate that is ranked first among consecutive samples."""

    metric = "first rank"

    def __init__(self, meaning: Meaning, answers: FirstAnswers, *, sharpens: bool) -> None:
        self._meaning = meaning
        self._waiting = np.zeros((2, 0))
        scores = np.concatenate([meaning.on_scale(answer.values).ravel() for answer, _ in answers])
        self._size = answers[0][0].values[0].size if answers[0][0].values[0].size > 1 else meaning.group_size
        queries = scores[: len(scores) - len(scores) % self._size].reshape(-1, self._size)
        self._sharpness = _sharpness([queries]) if sharpens else 1

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        scores = np.hstack([self._waiting, self._meaning.on_scale(np.stack([found.ravel(), answer.values.ravel()]))])
        whole = scores.shape[1] - scores.shape[1] % self._size
        served, reference = scores[:, :whole].reshape(2, -1, self._size)
        self._waiting = scores[:, whole:]
        probabilities = softmax(reference * self._sharpness)
        fall = probabilities.max(axis=1) - probabilities[np.arange(len(served)), served.argmax(axis=1)]
        return Loss(fall, np.ones(len(fall)), int((fall > 0).sum()), len(fall))


class Neighbours:
    """The fall in retrieval, when each served embedding searches the reference's.

    A search loses the lead of the nearest embedding over the one that it finds.
    """

    metric = "retrieval"

    def __init__(self, meaning: Meaning, answers: FirstAnswers) -> None:
        self._axis = meaning.axis or -1
        self._gallery = np.unique(np.concatenate([self._vectors(answer.values) for answer, _ in answers]), axis=0)

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        rows = np.arange(len(found))
        if len(self._gallery) < 3:
            return Loss(np.zeros(len(rows)), np.ones(len(rows)))
        served, reference = (self._vectors(side) @ self._gallery.T for side in (found, answer.values))
        is_other = reference < 1 - 1e-9
        best, chosen = (np.where(is_other, side, -np.inf).argmax(axis=1) for side in (reference, served))
        lead = reference[rows, best] - (reference * is_other).sum(axis=1) / np.maximum(is_other.sum(axis=1), 1)
        fall = np.clip((reference[rows, best] - reference[rows, chosen]) / np.maximum(lead, 1e-12), 0, 1)
        return Loss(fall, np.ones(len(rows)), int((best != chosen).sum()), len(rows))

    def _vectors(self, array: Array) -> Array:
        """Return a vector of length 1 for each row. A sequence or a feature map is pooled by its mean."""
        vectors = _channels_last(array, self._axis).sum(axis=1)
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


class Variance:
    """The fall in R²: the error's variance as a share of the output's own, averaged over the channels."""

    metric = "R²"

    def __init__(self, meaning: Meaning, answers: FirstAnswers, *, is_generated: bool) -> None:
        self._meaning = meaning
        values = [_channels_last(answer.values, meaning.axis) for answer, _ in answers]
        count = np.maximum(sum(_channels_last(used, meaning.axis).sum(axis=(0, 1)) for _, used in answers), 1)
        rows, size = sum(map(len, values)), sum(np.square(part).sum(axis=(0, 1)) for part in values) / count
        self._centre: Array = np.zeros((1, 1))
        # A trained model answers all noise much alike, so generated inputs show the output's size but not its spread.
        if rows >= _FEWEST_FOR_A_SPREAD and not is_generated:
            self._centre = sum(part.sum(axis=(0, 1)) for part in values) / count[None]
        variance = np.maximum(size - np.square(self._centre[0]), 0)
        # A steady channel beside others that vary is held to its size, and one of next to nothing to the others.
        is_steady = variance <= 4e-6 * size
        scale = variance if is_steady.all() and variance.any() else np.where(is_steady, size, variance)
        typical = np.median(scale[scale > 0]) if scale.any() else 1
        is_held_to_others = (len(scale) >= WIDE) | (size <= 1e-6 * min(scale.max(), 1))
        self._scale = np.where(is_held_to_others, np.maximum(scale, typical), scale) + 1e-300
        self._unexplained = 1 - variance / self._scale

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss | None:
        if self._meaning.probabilities is not None and self._meaning.threshold is not None:
            used = used & ~self._meaning.probabilities
        served, reference, used = (_channels_last(side, self._meaning.axis) for side in (found, answer.values, used))
        if reference.shape[-1] != len(self._scale):
            return None
        count = np.maximum(_by_row(used), 1)
        spread = np.square(reference - self._centre) / self._scale + self._unexplained
        return Loss(_by_row(np.square(served - reference) / self._scale * used) / count, _by_row(spread * used) / count)

    def channel_errors(self, found: Array, expected: Array, used: Array) -> Array:
        """Sum over the rows each channel's mean squared error, in units of its variance."""
        errors, used = (_channels_last(side, self._meaning.axis) for side in (found - expected, used))
        if errors.shape[-1] != len(self._scale):
            return np.zeros(1)
        return np.asarray((np.square(errors).sum(axis=1) / np.maximum(used.sum(axis=1), 1)).sum(axis=0) / self._scale)


class Boxes:
    """The fall in precision over the IoU thresholds 0.5 to 0.95, for boxes that each have a place of their own."""

    metric = "mAP"

    def __init__(self, meaning: Meaning) -> None:
        self._format = meaning.box_format or "xyxy"

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        lost = lost_precision(overlap(corners(found, self._format), corners(answer.values, self._format)))
        return Loss(_by_row(lost), _by_row(np.ones_like(lost)))


class PointSimilarity:
    """The fall in COCO's object key point similarity, with the points' own extent as the object's size."""

    metric = "OKS"

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        columns = 3 if found.ndim > 2 and found.shape[-1] == 3 else 2
        served, reference = (side.reshape(len(side), -1, columns)[..., :2] for side in (found, answer.values))
        reach = _KEY_POINT_REACH * np.ptp(reference, axis=1).max(axis=1, keepdims=True)
        misses = np.square(served - reference).sum(axis=2) / (2 * np.square(np.where(reach > 0, reach, np.inf)))
        return Loss((1 - np.exp(-misses)).mean(axis=1), np.ones(len(found)))


class Agreement:
    """The share of whole numbers or texts that change, where the scores behind them are not known."""

    metric = "agreement"

    def __init__(self, answers: FirstAnswers) -> None:
        values = np.concatenate([comparable(answer.values).ravel()[: 2**14] for answer, _ in answers])
        distinct, counts = np.unique(values, return_counts=True)
        is_map = answers[0][0].values.ndim > 2 and counts.max() > 0.5 * len(values)
        self._background = distinct[counts.argmax()] if is_map else None

    def loss(self, found: Array, answer: Answer, used: Array) -> Loss:
        expected = comparable(answer.values)
        is_changed = (comparable(found) != expected) & used
        worth = used if self._background is None else 2 * (used & (expected != self._background))
        return Loss(_by_row(is_changed), _by_row(worth), int(is_changed.sum()), int(used.sum()))


def is_ranked(answer: Answer) -> bool:
    """Does the last axis list the best classes in order, all chosen from the same scores?"""
    scores = answer.scores
    if scores is None or not scores.size or scores.shape[-1] == 1:
        return False
    return np.array_equal(scores[..., 0, :], scores[..., -1, :])


def _foreground_weight(is_segmentation: bool) -> int:
    """Return how often the foreground counts against a wrong position: once in an IoU, and twice in an F1 score."""
    return 1 if is_segmentation else 2


def _sharpness(logits: Sequence[Array]) -> float:
    """Return the factor that puts the winner usually at least `_LEAST_LEAD` ahead of the second."""
    leads = np.concatenate([[], *(np.diff(np.partition(rows, -2)[:, -2:])[:, 0] for rows in logits)])
    lead = float(np.median(leads)) if leads.size else 0.0
    return _LEAST_LEAD / lead if 0 < lead < _LEAST_LEAD else 1.0


def _channels_last(array: Array, axis: int | None) -> Array:
    """Return the array as [rows, positions, channels]."""
    array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    return array.reshape(len(array), -1, array.shape[-1])


def _by_row(array: Array) -> Array:
    return np.asarray(array.reshape(len(array), -1).sum(axis=1, dtype=np.float64))
