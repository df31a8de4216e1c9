"""The decisions that a client takes from an output, against those that it would take from the reference's.

A decision that the reference all but tied is not counted as changed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tritongen.accuracy.answers import Figure
from tritongen.accuracy.boxes import MATCHING_IOU
from tritongen.accuracy.limits import Limits
from tritongen.accuracy.meaning import Meaning
from tritongen.data.arrays import Array

Decision = Literal["top class", "threshold", "mask", "neighbour", "detection"]

_ONE_CLASS = {"top class": 30, "threshold": 30, "mask": 10, "detection": 30}
"""How many times the budget a single class may lose."""
_LEAST_LEAD_IN_LOG_ODDS = 2.0
_WORDS: dict[Decision, str] = {
    "top class": "the top class changes in {} of the decisions",
    "threshold": "{} of the decisions at the threshold change",
    "mask": "the masks lose {} of their overlap",
    "neighbour": "the nearest neighbour changes for {} of the samples",
    "detection": "{} of the detections are lost or new",
}


@dataclass
class Changes:
    """Counts, for each class, the decisions that either model took for it and those on which they differ."""

    decision: Decision
    meaning: Meaning
    limits: Limits
    budget: float
    total: int = 0
    changed: int = 0
    taken_by_class: Counter[int] = field(default_factory=Counter)
    changed_by_class: Counter[int] = field(default_factory=Counter)
    taken_by_position: Counter[str] = field(default_factory=Counter)
    changed_by_position: dict[str, list[int]] = field(default_factory=dict)
    """The samples in which the decision at each position of a sequence changed."""
    examples: dict[int | None, tuple[float, int, str]] = field(default_factory=dict)
    """The clearest change for each class, and under None for all: its margin, its sample and what happened."""

    def note(self, classes: Sequence[int], margin: float, sample: int, what: str) -> None:
        for key in (None, *classes):
            self.examples[key] = max(self.examples.get(key, (-np.inf, 0, "")), (margin, sample, what))

    def figure(self) -> Figure | None:
        if not self.total:
            return None
        stray = self.limits.stray_decisions
        losses = {
            key: max(self.changed_by_class[key] - stray, 0) / count
            for key, count in self.taken_by_class.items()
            if count > stray
        }
        share = float(np.mean([*losses.values()] or 0)) if self.decision == "mask" else self.changed / self.total
        if share > self.budget and self.changed > stray:
            worst = max(losses, key=lambda key: losses[key]) if self.decision == "mask" else None
            return self._failure(share, self.budget, _WORDS[self.decision].format(f"{share:.1%}"), worst)
        most = min(_ONE_CLASS.get(self.decision, np.inf) * self.budget, max(0.5, self.budget))
        for key in sorted((key for key in losses if losses[key] > most), key=lambda key: -losses[key]):
            lost = self.changed_by_class[key] / self.taken_by_class[key]
            return self._failure(lost, most, f"{lost:.0%} of the decisions for class {self._name(key)} change", key)
        for position, samples in self.changed_by_position.items():
            if len(samples) - stray > most * self.taken_by_position[position]:
                lost = len(samples) / self.taken_by_position[position]
                text = f"{lost:.0%} of the decisions at position {position} change (budget {most:.0%})"
                return Figure(lost, most, False, text, samples[0])
        text = f"{_WORDS[self.decision].format(f'{share:.1%}')} (budget {self.budget * 100:.3g}%)"
        return Figure(share, self.budget, True, text)

    def _failure(self, share: float, limit: float, text: str, key: int | None) -> Figure:
        _, sample, what = self.examples.get(key) or self.examples[None]
        return Figure(share, limit, False, f"{text} (budget {limit * 100:.3g}%): {what}", sample)

    def _name(self, key: int) -> str:
        return self.meaning.class_name(key)


def usual_lead(scores: Sequence[Array], meaning: Meaning) -> float:
    """How far the winner is usually ahead of the other classes, or a score from the threshold. Classes come last."""
    leads = []
    for matrix in (array.reshape(-1, array.shape[-1])[:: array.size // 2**18 | 1] for array in scores if array.size):
        if matrix.shape[1] == 1:
            leads.append(np.abs(matrix[np.isfinite(matrix)]))
            continue
        matrix = matrix[np.isfinite(matrix).sum(axis=1) > 1]
        is_used, top = np.isfinite(matrix), matrix.max(axis=1)
        leads.append(top - (matrix.sum(axis=1, where=is_used) - top) / (is_used.sum(axis=1) - 1))
    joined = np.concatenate([[], *leads])
    lead = float(np.median(joined)) if joined.size else 0.0
    return max(lead, _LEAST_LEAD_IN_LOG_ODDS) if meaning.is_in_log_odds else lead


def count_choices(changes: Changes, found: Array, expected: Array, margins: Array, tie: float, samples: Array) -> Array:
    """Both models chose one class at each position. Returns where that changed.

    `margins` is how far the reference preferred its own choice.
    """
    is_changed = (found != expected) & ~(margins <= tie)
    changes.total += expected.size
    changes.changed += int(is_changed.sum())
    if changes.decision != "neighbour":
        changes.taken_by_class.update(_counts(expected) + _counts(found[is_changed]))
        changes.changed_by_class.update(_counts(expected[is_changed]) + _counts(found[is_changed]))
    places = np.flatnonzero(is_changed)
    places = places[np.argsort(-margins.ravel()[places], kind="stable")]
    firsts = (np.unique(side.ravel()[places], return_index=True)[1] for side in (expected, found))
    for place in places[np.union1d(*firsts).astype(int)]:
        old, new, name = int(expected.flat[place]), int(found.flat[place]), changes.meaning.class_name
        noun = "sample" if changes.decision == "neighbour" else "class"
        sample = int(samples[np.unravel_index(place, expected.shape)[0]])
        changes.note([old, new], margins.flat[place], sample, f"{noun} {name(old)} becomes {name(new)}")
    return np.asarray(is_changed)


def count_positions(changes: Changes, is_changed: Array, samples: Array) -> None:
    """`is_changed` is [rows, positions]. The last counts apart, since a client that generates text reads only that."""
    for position, column in [*enumerate(is_changed.T), ("last", is_changed[:, -1])]:
        changes.taken_by_position[str(position)] += len(column)
        changes.changed_by_position.setdefault(str(position), []).extend(samples[column].tolist())


def count_missed_boxes(changes: Changes, overlaps: Array, samples: Array) -> None:
    """`overlaps` is [rows, positions]: that of each box with the reference's box at the same position."""
    changes.total += overlaps.size
    changes.changed += int((overlaps < MATCHING_IOU).sum())
    row, position = np.unravel_index(overlaps.argmin(), overlaps.shape)
    what = f"box {position} has an IoU of {overlaps.min():.2f} with the reference's"
    changes.note([], -overlaps.min(), int(samples[row]), what)


def count_top_classes(changes: Changes, found: Array, expected: Array, tie: float, samples: Array) -> None:
    """The scores have their classes last, and -inf where they are not in use."""
    served, chosen = found.argmax(axis=-1), expected.argmax(axis=-1)
    is_used = np.isfinite(expected).any(axis=-1)
    rows = np.broadcast_to(samples.reshape(-1, *[1] * (is_used.ndim - 1)), is_used.shape)[is_used]
    margins = margins_of(expected[is_used], served[is_used], chosen[is_used])
    count_choices(changes, served[is_used], chosen[is_used], margins, tie, rows)


def margins_of(scores: Array, found: Array, expected: Array) -> Array:
    """How far the reference's scores put its own choice above the other model's. An unknown class is infinitely far."""
    is_known = (found >= 0) & (found < scores.shape[-1])
    picks = np.stack([expected, np.where(is_known, found, 0)], axis=-1).astype(np.int64)
    own, other = np.moveaxis(np.take_along_axis(scores, picks, axis=-1), -1, 0)
    return np.where(is_known, own - other, np.inf)


def count_crossings(
    changes: Changes, found: Array, expected: Array, margins: Array, tie: float, samples: Array
) -> None:
    """Each model said yes or no at each position. The arrays are [rows, positions, channels]."""
    is_changed = (found != expected) & ~(margins <= tie)
    changed, positives = is_changed.sum(axis=(0, 1)), expected.sum(axis=(0, 1))
    gained = (is_changed & found).sum(axis=(0, 1))
    negatives = expected.shape[0] * expected.shape[1] - positives
    # The rarer answer is the one that counts, so that a channel of 99% background cannot score by saying nothing.
    taken = np.minimum(positives + gained, negatives + changed - gained)
    changes.total += int(taken.sum())
    changes.changed += int(changed.sum())
    changes.taken_by_class.update({int(key): int(taken[key]) for key in np.flatnonzero(taken)})
    changes.changed_by_class.update({int(key): int(changed[key]) for key in np.flatnonzero(changed)})
    for key in map(int, np.flatnonzero(changed)):
        clearness = np.where(is_changed[..., key], margins[..., key], -np.inf)
        row, position = np.unravel_index(clearness.argmax(), clearness.shape)
        way = "falls below" if expected[row, position, key] else "rises above"
        score = f"channel {changes.meaning.class_name(key)}" if expected.shape[2] > 1 else "a score"
        what = f"{score} {way} {changes.meaning.threshold:g}"
        changes.note([key], clearness[row, position], int(samples[row]), what)


def _counts(classes: Array) -> Counter[int]:
    keys, counts = np.unique(classes, return_counts=True)
    return Counter(dict(zip(map(int, keys), map(int, counts), strict=True)))
