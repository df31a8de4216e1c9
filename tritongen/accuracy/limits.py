"""The limits that a model's answers must meet, by the precision that it runs in."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from tritongen.precisions import PRECISIONS, ErrorTraits, PrecisionName, is_quantized
from tritongen.records.checks import Tolerance
from tritongen.spec.schema import Checks

DEFAULT_BUDGET = 0.01
"""The share of a task metric that a conversion may lose."""
SLACK_FOR_UNKNOWN_SCALES = 2
INTEGER_KERNEL_ERROR = 6e-3
"""The `least_error` where the simulation runs the very Q/DQ graph that is served."""

Arithmetic = Literal[PrecisionName, "tf32"]
"""A precision, or TF32: GPUs compute FP32 matrix products with FP16's 10-bit mantissa."""
A = TypeVar("A", bound=Arithmetic)

TRAITS: dict[Arithmetic, ErrorTraits] = {
    "fp32": PRECISIONS["fp32"].error,
    "tf32": ErrorTraits(factor=4, rounding=2.5e-4, assumed_error=3e-3),
    **{name: traits.error for name, traits in PRECISIONS.items()},
}
"""The error traits of each arithmetic, from the finest to the coarsest."""


@dataclass(frozen=True)
class Limits:
    precision: Arithmetic
    tolerance: Tolerance
    """The limits that the user stated."""
    budget: float
    """The largest estimated loss that passes."""
    slack: float = 1
    """Above 1 where the scales of the served model are unknown, so that the simulation has to choose its own."""
    least_error: float = 0
    """The simulation's error counts as at least this share of each value."""
    is_simulation: bool = False
    """Are the answers those of the simulation itself?"""

    @property
    def traits(self) -> ErrorTraits:
        return TRAITS[self.precision]

    @property
    def factor(self) -> float:
        return self.traits.factor * self.slack

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.precision)

    @property
    def accepts_stated_error(self) -> bool:
        """Has the user said how large the error may be? That takes the place of the simulation."""
        return self.tolerance.max_error is not None or self.tolerance.max_channel_error is not None

    @property
    def compares_with_simulation(self) -> bool:
        """Is the error compared with a simulation's, to show that the server computes this conversion?"""
        return not (self.is_simulation or self.accepts_stated_error)


def coarsest(*precisions: A) -> A:
    return max(precisions, key=list(TRAITS).index)


def limits_for(precision: Arithmetic, settings: Checks) -> Limits:
    return Limits(precision, settings.tolerance, _budget(settings))


def _budget(settings: Checks) -> float:
    """Return the budget of the estimates. A task metric's budget holds for them too, if it is larger."""
    if settings.tolerance.max_changed is not None:
        return settings.tolerance.max_changed
    if settings.max_drop is not None and not settings.metrics:
        return settings.max_drop
    drops = [metric.max_drop for metric in settings.metrics if metric.kind != "custom"]
    return max(filter(None, [DEFAULT_BUDGET, settings.max_drop, *drops]))
