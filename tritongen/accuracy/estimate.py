"""The share of a task metric that is lost, estimated without labels, with its confidence interval."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tritongen.accuracy.limits import Limits
from tritongen.data.arrays import Array
from tritongen.records.results import MetricResult
from tritongen.verdict.rule import Interval, at_most, samples_to_settle

_Z_95 = 1.96
_UNSEEN_LOSS = 0.25


class Loss(NamedTuple):
    """The loss of one request: what each sample or query loses, and out of how much."""

    lost: Array
    out_of: Array
    changed: int = 0
    decisions: int = 0
    """How many decisions the request held, of which `changed` differ from the reference's."""


@dataclass
class Estimate:
    sums: Array = field(default_factory=lambda: np.zeros((2, 3)))
    """The products of [lost, out of] with [lost, out of, 1], summed over the samples."""
    changed: int = 0
    decisions: int = 0

    def add(self, loss: Loss) -> None:
        columns = np.stack([loss.lost, loss.out_of, np.ones(len(loss.lost))])
        self.sums = self.sums + columns[:2] @ columns.T
        self.changed += loss.changed
        self.decisions += loss.decisions

    @property
    def lost(self) -> float:
        return float(self.sums[0, 2])

    @property
    def out_of(self) -> float:
        return max(float(self.sums[1, 2]), 1)

    def result(self, metric: str, output: str, samples: int, limits: Limits, *, is_generated: bool) -> MetricResult:
        """Return the estimate with its interval, judged against the budget.

        Generated inputs stand for no population, so they give no interval, and cannot fail a quantized model.
        """
        drop = self.lost / self.out_of
        residuals = self.sums[0, 0] - 2 * drop * self.sums[0, 1] + drop**2 * self.sums[1, 1]
        margin = 0 if is_generated else _Z_95 * math.sqrt(max(residuals, 0)) / self.out_of
        interval = max(drop - margin, 0), drop + margin
        if limits.is_quantized and not is_generated:
            interval = with_unseen_loss(drop, interval, samples)
        status = at_most(interval, limits.budget)
        needed = samples_to_settle(drop, interval, limits.budget, samples) if status == "inconclusive" else None
        if status == "failed" and limits.is_quantized and is_generated:
            status = "inconclusive"
        return MetricResult(
            name=f"estimated {metric} of '{output}'",
            status=status,
            value=1 - drop,
            reference=1,
            drop=drop,
            drop_interval=interval,
            max_drop=limits.budget,
            samples=samples,
            output=output,
            is_estimate=True,
            samples_needed=needed,
        )


def with_unseen_loss(drop: float, interval: Interval, samples: int) -> Interval:
    """Widen an interval by one more sample with a large loss, as one beyond the calibrated ranges can have."""
    return interval[0], drop + math.hypot(interval[1] - drop, _Z_95 * _UNSEEN_LOSS / samples)
