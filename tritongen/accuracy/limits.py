"""What a model's answers are held to, by the precision that it runs in."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from tritongen.records.checks import Tolerance
from tritongen.spec.schema import Checks

DEFAULT_BUDGET = 0.01
"""The share of a task metric that a conversion may lose."""
SLACK_FOR_UNKNOWN_SCALES = 2
INTEGER_KERNEL_ERROR = 6e-3
"""The `least_error` where the simulation runs the very Q/DQ graph that is served."""

Arithmetic = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
"""A precision, or TF32: GPUs compute FP32 matrix products with FP16's 10-bit mantissa."""
A = TypeVar("A", bound=Arithmetic)


@dataclass(frozen=True)
class Traits:
    factor: float
    """The served error may be this many times that of the simulation. FP16 kernels may also sum in FP16."""
    rounding: float
    """The share of its own size by which storing an answer moves it."""
    assumed_error: float
    """Stands in for the simulation's error, as a share of each value, where no model can be simulated."""
    simulation_scale: float = 1
    """FP32 is simulated as FP16, whose error it has with 13 more bits, less 6 that long sums can cost."""


TRAITS: dict[Arithmetic, Traits] = {
    "fp32": Traits(factor=4, rounding=2e-6, assumed_error=2e-5, simulation_scale=2.0**-7),
    "tf32": Traits(factor=4, rounding=2.5e-4, assumed_error=3e-3),
    "fp16": Traits(factor=8, rounding=2.5e-4, assumed_error=3e-3),
    "bf16": Traits(factor=4, rounding=2e-3, assumed_error=2.5e-2),
    "int8": Traits(factor=3, rounding=2.5e-4, assumed_error=0.08),
    "fp8": Traits(factor=3, rounding=2.5e-4, assumed_error=0.08),
}
"""From the finest to the coarsest."""


@dataclass(frozen=True)
class Limits:
    precision: Arithmetic
    tolerance: Tolerance
    """The limits that the user stated."""
    budget: float
    """For an estimated loss."""
    slack: float = 1
    """Above 1 where the scales of the served model are unknown, so that the simulation has to choose its own."""
    least_error: float = 0
    """The simulation's error counts as at least this share of each value."""
    is_simulation: bool = False
    """Are the answers those of the simulation itself?"""

    @property
    def traits(self) -> Traits:
        return TRAITS[self.precision]

    @property
    def factor(self) -> float:
        return self.traits.factor * self.slack

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def accepts_stated_error(self) -> bool:
        """Has the user said how large the error may be? That takes the place of the simulation."""
        return self.tolerance.max_error is not None or self.tolerance.max_channel_error is not None

    @property
    def asks_first_question(self) -> bool:
        return not (self.is_simulation or self.accepts_stated_error)


def coarsest(*precisions: A) -> A:
    return max(precisions, key=list(TRAITS).index)


def limits_for(precision: Arithmetic, settings: Checks) -> Limits:
    return Limits(precision, settings.tolerance, _budget(settings))


def _budget(settings: Checks) -> float:
    """Return the budget of the estimates. One that a task metric has holds for them too, if it is larger."""
    if settings.tolerance.max_changed is not None:
        return settings.tolerance.max_changed
    if settings.max_drop is not None and not settings.metrics:
        return settings.max_drop
    drops = [metric.max_drop for metric in settings.metrics if metric.kind != "custom"]
    return max(filter(None, [DEFAULT_BUDGET, settings.max_drop, *drops]))
