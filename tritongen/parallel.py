"""Work on the CPU that is spread over the cores which this process may use."""

import math
import os
import resource
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that may be used. A container sees all the host's, but may get only the time of a few."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No such file, or no limit.
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def affordable_threads() -> int:
    """Count the threads that fit in memory. Call this after one item, so that the process's peak covers an item."""
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(1, min(usable_cores(), _free_bytes() // (2 * peak_bytes)))


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """Map `work` over the items in several threads, in order. The caller's thread reads `items`, a few ahead.

    Without `threads`, the first item runs alone, and shows how many the memory has room for.
    """
    remaining = iter(items)
    if threads is None:
        yield from map(work, islice(remaining, 1))
        threads = affordable_threads()
    if threads < 2:
        yield from map(work, remaining)
        return
    pool = ThreadPoolExecutor(threads)
    pending = deque[Future[Result]]()
    try:
        for item in remaining:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _free_bytes() -> int:
    """Return the host's available memory, or what a container's limit leaves, if that is less."""
    free = 0
    with suppress(OSError, ValueError, KeyError):
        free = _counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    for limit, usage, counter in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):
            free = min(free, int((_CGROUP / limit).read_text()) - _counters(_CGROUP / usage)[counter])
    return free


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
