"""Gives arrays to the judge, and returns its answers to both questions."""

from typing import NamedTuple

import numpy as np

from tritongen.accuracy.judge import Judge, worst_score
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.reference_stats import Outputs
from tritongen.graph.reference import scores_key
from tritongen.spec.schema import Checks
from tritongen.verdict.rule import worst

NOISE = {"fp32": 5e-4, "fp16": 5e-4, "int8": 0.02}
"""The error of the stand-in for a simulation, as a share of each channel's spread. FP32 is simulated as FP16."""


class Judged(NamedTuple):
    scores: tuple
    estimates: tuple

    @property
    def score(self):
        return worst_score(self.scores)

    @property
    def budget(self):
        """The answer to the second question."""
        return worst(["passed", *(estimate.status for estimate in self.estimates)])

    @property
    def passed(self):
        return self.score.passed and self.budget == "passed"


def noisy(array, share, seed=100):
    if array.dtype.kind != "f":
        return array
    with np.errstate(all="ignore"):
        noise = share * np.random.default_rng(seed).standard_normal(array.shape) * array.std(axis=0, dtype=float)
    return array + np.nan_to_num(noise, posinf=0, neginf=0).astype(array.dtype)


def judge_replies(replies, precision, by_row=True, is_generated=False, **checks):
    """Each reply is the served outputs, the reference's, and optionally the simulation's and the request."""
    checks, names = Checks(**checks), list(replies[0][0])
    judge = Judge(Outputs(names, by_row, checks.output_kinds, is_generated=is_generated), limits_for(precision, checks))
    for found, expected, *rest in replies:
        feed = rest[1] if len(rest) > 1 else {"x": np.zeros((len(expected[names[0]]) if by_row else 1, 1))}
        judge.add(feed, found, expected, (lambda right=rest[0]: right) if rest else None)
    return Judged(judge.scores(), judge.estimates())


def judge_arrays(found, expected, precision, right=None, name="y", scores=None, inputs=None, **checks):
    """`right` is a right conversion's answer. `scores` are the reference's and the simulation's behind a decision."""
    right = noisy(expected, NOISE[precision]) if right is None else right
    sides = [{name: found}, {name: expected}, {name: right}, inputs or {"x": np.zeros((len(expected), 1))}]
    for side, behind in zip(sides[1:], scores or (), strict=False):
        side[scores_key(name)] = behind
    rows = max(8, len(expected) // 40)
    starts = range(0, len(expected), rows)
    replies = [[{key: array[n : n + rows] for key, array in side.items()} for side in sides] for n in starts]
    return judge_replies(replies, precision, **checks)
