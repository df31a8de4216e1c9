"""Finds by trial the sizes at which a model runs, along axes that change together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritongen.graph.axes import Sizes
from tritongen.graph.search import Search

_ROUND_SIZES = (2, 4, 8, 16, 32, 64)
_TABLE_OFFSETS = (0, 2, 1)
"""The rows at the start of a position table that are no positions. RoBERTa has two."""
_LARGEST_STRIDE = 8
"""Convolutions may shorten the input by this much before a position table is added to it."""


@dataclass(frozen=True)
class SizeRange:
    """The sizes that run: from `least` to `most`, `step` apart."""

    least: int
    most: int | None
    step: int | None = 1
    """None if the sizes that run follow no such rule."""

    @property
    def is_one_size(self) -> bool:
        return self.least == self.most

    @property
    def is_any_size(self) -> bool:
        return self == SizeRange(1, None)


class SizeSurvey:
    def __init__(self, search: Search, base: Sizes, names: Sequence[str], tables: Sequence[int], longest: int) -> None:
        """`tables` holds the lengths of the graph's position tables, and `longest` the most that is worth trying."""
        self._search, self._base, self._names, self._tables, self._longest = search, base, names, tables, longest
        self.size = base[names[0]]
        self.errors: dict[int, str | None] = {self.size: None}
        """For each size that was tried, why it fails, or None if it runs."""

    @property
    def first_failure(self) -> int:
        """Return the nearest size that fails, above the usual size if there is one."""
        failed = [size for size, error in self.errors.items() if error]
        return min(failed, key=lambda size: (size < self.size, abs(size - self.size)))

    def runs(self, size: int) -> bool:
        """Return whether a size runs. One that is too large to try neither runs nor counts as a failure."""
        sizes = self._base | dict.fromkeys(self._names, size)
        if size not in self.errors and self._search.is_affordable(sizes, self._base):
            self.errors[size] = self._search.size_error(sizes)
        return size in self.errors and self.errors[size] is None

    def find_range(self) -> SizeRange:
        usual = self.size
        for size in (*_ROUND_SIZES, max(2, usual - 1), usual + 1, 2 * usual):
            self.runs(size)
        divisors = [step for step in range(1, usual + 1) if usual % step == 0]
        for step in sorted({*divisors, 3, *_ROUND_SIZES}):
            neighbours = [self.runs(size) for size in (usual - step, usual + step) if size > 1]
            if any(neighbours) and self._has_no_gap(step):
                return SizeRange(self._least(step), self._most(step), step)
        if not any(self.errors.values()):
            return SizeRange(1, None)
        # A size of 1 is never among those tried here. It broadcasts, and so runs even where it is wrong.
        working = self._working(1)
        return SizeRange(usual, usual) if working == [usual] else SizeRange(working[0], None, None)

    def _tried(self, step: int) -> list[int]:
        return sorted(size for size in self.errors if (size - self.size) % step == 0)

    def _working(self, step: int) -> list[int]:
        return [size for size in self._tried(step) if not self.errors[size]]

    def _has_no_gap(self, step: int) -> bool:
        working = self._working(step)
        return not any(self.errors[size] for size in self._tried(step) if working[0] < size < working[-1])

    def _least(self, step: int) -> int:
        first, lowest = (self.size - 1) % step + 1, self._working(step)[0]
        failed = [size for size in self._tried(step) if size < lowest]
        if not failed and self.runs(first):
            return first
        return self._last_working(lowest, max(failed, default=first), step)

    def _most(self, step: int) -> int | None:
        for size in self._past_the_tables(step):
            if size > self._tried(step)[-1] and self.runs(self._tried(step)[-1]):
                self.runs(size)
        for size in (table - offset for table in self._tables for offset in _TABLE_OFFSETS):
            if (size - self.size) % step == 0 and self._working(step)[-1] < size < (self._failure_above(step) or 0):
                self.runs(size)  # The likeliest answers, which spare most of a search among slow runs.
        failure = self._failure_above(step)
        return None if failure is None else self._last_working(self._working(step)[-1], failure, step)

    def _past_the_tables(self, step: int) -> Iterator[int]:
        largest = min(self._search.hints.total_stride(), _LARGEST_STRIDE)
        ends = {table * stride for table in self._tables for stride in (1, largest)}
        for end in sorted({min(end, self._longest) for end in ends}):
            yield end + step - (end - self.size) % step

    def _failure_above(self, step: int) -> int | None:
        highest = self._working(step)[-1]
        return next((size for size in self._tried(step) if size > highest), None)

    def _last_working(self, working: int, failing: int, step: int) -> int:
        while abs(failing - working) > step:
            middle = working + (failing - working) // step // 2 * step
            if self.runs(middle):
                working = middle
            else:
                failing = middle
        return working
