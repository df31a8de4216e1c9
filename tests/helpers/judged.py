"""Gives arrays to the judge, and returns its scores."""

import numpy as np

from tritongen.accuracy.baseline import Outputs
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.limits import limits_for
from tritongen.spec.schema import Checks


def scores(pairs, precision, by_row=True, **checks):
    checks = Checks(**checks)
    judge = Judge(Outputs(list(pairs[0][1]), by_row, checks.output_kinds), limits_for(precision, "fp32", False, checks))
    for found, expected in pairs:
        judge.add({"x": np.zeros((len(next(iter(expected.values()))) if by_row else 1, 1))}, found, expected)
    return judge.scores()


def score(found, expected, precision, name="y", **checks):
    batches = [({name: found[n : n + 8]}, {name: expected[n : n + 8]}) for n in range(0, len(expected), 8)]
    return scores(batches, precision, **checks)[0]
