"""The one rule that holds a measured value, with its confidence interval, to a limit."""

import math
from collections.abc import Iterable

from tritongen.records.base import Status

Interval = tuple[float, float]
"""A value that is known exactly has the same number at both ends."""

_BEST_FIRST: tuple[Status, ...] = ("passed", "not run", "inconclusive", "failed")
_ROUNDING = 1e-9


def at_most(interval: Interval, limit: float) -> Status:
    """Pass if the whole interval is within the limit, and fail if all of it is beyond. A NaN fails."""
    low, high = interval
    margin = _ROUNDING * abs(limit) + 1e-12
    if high <= limit + margin:
        return "passed"
    if low <= limit + margin:
        return "inconclusive"
    return "failed"


def at_least(interval: Interval, limit: float) -> Status:
    low, high = interval
    return at_most((-high, -low), -limit)


def worst(statuses: Iterable[Status]) -> Status:
    """Return the status of a whole from those of its parts. With no parts, nothing has run."""
    return max(statuses, key=_BEST_FIRST.index, default="not run")


def samples_to_settle(value: float, interval: Interval, limit: float, samples: int) -> int | None:
    """Estimate how many samples would narrow the interval to one side of the limit. None if the value is at it."""
    distance = abs(limit - value)
    if distance <= 0.02 * abs(limit):
        return None
    reach = interval[1] - value if value < limit else value - interval[0]
    needed = 1.1 * samples * max(reach / distance, 1) ** 2
    step = 10 ** max(math.floor(math.log10(needed)) - 1, 0)
    return int(math.ceil(needed / step) * step)
