"""Searches for a small set of nodes whose higher precision brings a model back within its budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

MAX_NODES = 12


@dataclass(frozen=True)
class RepairScore:
    passed: bool
    error: float
    """Any measure that falls as the answers get nearer to the reference."""
    detail: str = ""


Evaluate = Callable[[frozenset[str]], RepairScore]


def search(candidates: Sequence[str], evaluate: Evaluate) -> list[str] | None:
    """Return the nodes to keep in higher precision, or None if no set of up to MAX_NODES was found.

    Each round bisects for the node that helps most, so it takes 2 log n trials instead of n.
    """
    trial = cache(evaluate)
    kept: frozenset[str] = frozenset()
    if not trial(frozenset(candidates)).passed:
        return None
    while not trial(kept).passed:
        if len(kept) >= MAX_NODES:
            return None
        group = [name for name in candidates if name not in kept]
        while len(group) > 1:
            # With the other half kept too, a second fault there cannot drown the difference.
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            group = max(halves, key=lambda half: trial(frozenset(candidates) - set(half)).error)
        kept |= set(group)
    for name in [name for name in candidates if name in kept]:
        if trial(kept - {name}).passed:
            kept -= {name}
    return [name for name in candidates if name in kept]
