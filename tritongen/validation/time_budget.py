"""The time budget that a user may give one model's validation, and what it left out. By default there is none."""

import time
from dataclasses import dataclass, field


@dataclass
class TimeBudget:
    seconds: float | None
    seconds_per_sample: float = 0
    """The time that the reference and the server together take for one sample."""
    left_out: list[str] = field(default_factory=list)
    is_partial: bool = False
    _started: float = field(default_factory=time.monotonic)

    @property
    def is_slow(self) -> bool:
        return self.seconds is not None and self.seconds_per_sample > self.seconds / 400

    def has_spent(self, share: float) -> bool:
        return self.seconds is not None and time.monotonic() - self._started > share * self.seconds

    def affordable(self, wanted: int, least: int, share: float, what: str) -> int:
        """Return how many of the wanted samples fit into this share of the budget."""
        if self.seconds is None:
            return wanted
        count = min(wanted, max(least, int(share * self.seconds / max(self.seconds_per_sample, 1e-9))))
        if count < wanted:
            self.left_out.append(f"{wanted - count} of {wanted} {what}")
        return count

    def leave_out(self, what: str) -> None:
        """Record that something the verdict needs was left out, which makes the validation partial."""
        self.left_out.append(what)
        self.is_partial = True
