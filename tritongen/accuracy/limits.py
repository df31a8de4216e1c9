"""How far a model's answers may be from its reference's, by the precision that it runs in."""

import math
from dataclasses import dataclass, replace

from tritongen.records.base import Precision
from tritongen.records.checks import Tolerance
from tritongen.spec.schema import Checks

DEFAULT_BUDGET = 0.01
"""The share of a task metric that may be lost, and the share of decisions that may change."""


@dataclass(frozen=True)
class Limits:
    """The fields that `Tolerance` has too are described there."""

    max_error: float
    min_cosine: float
    min_agreement: float
    max_channel_error: float
    near_tie: float
    """Two scores are tied if they differ by less than this share of the winner's usual lead."""
    rounding: float
    """The share of its own size by which rounding alone can move a value."""
    stray_decisions: int
    """So many changed decisions prove nothing, however few samples there are."""
    max_changed: float = DEFAULT_BUDGET
    stated: frozenset[str] = frozenset()
    """The limits that the user set."""

    @property
    def is_exact(self) -> bool:
        """Is this FP32, whose rounding no other precision could avoid?"""
        return not self.stray_decisions

    def for_repeated_samples(self) -> "Limits":
        """Where a few samples are each sent several times, one decision that changes is a large share."""
        return replace(self, max_changed=10 * self.max_changed)


# From the tightest to the loosest. GPUs compute FP32 matrix products in TF32, with FP16's 10-bit mantissa.
DEFAULT_LIMITS = {
    "fp32": Limits(1e-4, 0.999999, 1.0, max_channel_error=1e-3, near_tie=1e-4, rounding=1e-5, stray_decisions=0),
    "tf32": Limits(0.02, 0.9998, 0.99, max_channel_error=0.04, near_tie=0.01, rounding=2e-3, stray_decisions=1),
    "fp16": Limits(0.05, 0.999, 0.98, max_channel_error=0.05, near_tie=0.015, rounding=2e-3, stray_decisions=1),
    "bf16": Limits(0.15, 0.99, 0.95, max_channel_error=0.25, near_tie=0.05, rounding=0.01, stray_decisions=2),
    "int8": Limits(0.35, 0.95, 0.9, max_channel_error=0.35, near_tie=0.08, rounding=0.01, stray_decisions=2),
    "fp8": Limits(0.35, 0.95, 0.9, max_channel_error=0.45, near_tie=0.12, rounding=0.04, stray_decisions=2),
}


def loosest(*precisions: str) -> str:
    return max(precisions, key=list(DEFAULT_LIMITS).index)


def limits_for(served: str, source: Precision, on_gpu: bool, settings: Checks) -> Limits:
    if source in ("int8", "fp8") and not on_gpu:
        source = "fp16"  # The reference quantizes alike; only a rounding here and there can differ.
    limits = DEFAULT_LIMITS[loosest(served, source, "tf32" if on_gpu else "fp32")]
    stated = settings.tolerance.model_dump(exclude_none=True)
    limits = replace(_implied_by(settings.tolerance, limits), max_changed=_budget(settings))
    return replace(limits, **stated, stated=frozenset(stated))


def _implied_by(given: Tolerance, limits: Limits) -> Limits:
    """A user who allows a larger row error also allows what that error does to cosines, channels and ties."""
    error = given.max_error
    if error is None or error <= limits.max_error:
        return limits
    like = next((row for row in DEFAULT_LIMITS.values() if row.max_error >= error), DEFAULT_LIMITS["fp8"])
    return replace(
        like,
        min_agreement=limits.min_agreement,
        min_cosine=min(limits.min_cosine, math.sqrt(1 - error**2) if error < 1 else -1.0),
        max_channel_error=max(like.max_channel_error, 2 * error),
    )


def _budget(settings: Checks) -> float:
    """A budget for a task metric holds for decisions too, unless it is smaller than the default."""
    drops = [metric.max_drop for metric in settings.metrics if metric.kind != "custom"]
    return max(filter(None, [DEFAULT_BUDGET, settings.max_drop, *drops]))
