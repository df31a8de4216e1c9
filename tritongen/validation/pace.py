"""The time budget of one model's validation, and what it left out."""

import time
from dataclasses import dataclass, field

DEFAULT_SECONDS = 60.0


@dataclass
class Pace:
    stated: float | None
    """The user's own budget, which covers their samples too. The default one does not."""
    seconds_a_sample: float = 0
    """For the reference and the server together."""
    left_out: list[str] = field(default_factory=list)
    is_partial: bool = False
    _started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return self.stated or DEFAULT_SECONDS

    @property
    def is_slow(self) -> bool:
        return self.seconds_a_sample > self.seconds / 400

    def has_spent(self, share: float) -> bool:
        return time.monotonic() - self._started > share * self.seconds

    def restart(self) -> None:
        self._started = time.monotonic()

    def affordable(self, wanted: int, least: int, share: float, what: str) -> int:
        """How many of the wanted samples fit into this share of the budget."""
        count = min(wanted, max(least, int(share * self.seconds / max(self.seconds_a_sample, 1e-9))))
        if count < wanted:
            self.left_out.append(f"{wanted - count} of {wanted} {what}")
        return count

    def leave_out(self, what: str) -> None:
        """For what the verdict needs: without it, the validation proves only a part."""
        self.left_out.append(what)
        self.is_partial = True
