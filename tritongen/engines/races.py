"""The kernels that TensorRT timed against each other, from a verbose build log."""

import re
from collections import defaultdict
from collections.abc import Iterator

from tritongen.engines.facts import Race

NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:e[+-]?\d{1,2})?"
_START = "Autotuning format combination"
_LAYER = re.compile(r"Timing Runner: (.*) \(\w+(?:\[\w+\])?\)\s*$")
_NAME = re.compile(r"Tactic Name: (\S{1,500}) Tactic: (\S+)")
_TIME = re.compile(rf"Tactic: (\S+) Time: ({NUMBER})")


def is_sparse_kernel(name: str | None) -> bool:
    return any(sign in (name or "").lower() for sign in ("sparse", "sptensor"))


def read_races(log: str) -> dict[str, tuple[Race, ...]]:
    """Return the races in a log, by the name of the kernel that won them."""
    races = defaultdict[str, tuple[Race, ...]](tuple)
    for section in log.split(_START)[1:]:
        if timed := list(_timed(section)):
            ms, winner, layer = min(timed)
            sparse_ms = min((time for time, kernel, _ in timed if is_sparse_kernel(kernel)), default=None)
            races[winner] += (Race(layer, ms, sparse_ms),)
    return dict(races)


def _timed(section: str) -> Iterator[tuple[float, str, str]]:
    """Yield each timing's milliseconds, kernel and layer. Before 8.6, a kernel's name is on the line above."""
    layer, names = "", {}
    for line in section.split("\n"):
        if runner := _LAYER.search(line):
            layer = runner[1]
        if named := _NAME.search(line):
            names[named[2]] = named[1]
        if (time := _TIME.search(line)) and time[1] in names and "Fastest Tactic" not in line:
            yield float(time[2]), names[time[1]], layer
