"""The sizes inside a profile to validate at. TensorRT changes kernels between a profile's ends."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from tritongen.errors import BadInput
from tritongen.graph.axis_sums import sum_places
from tritongen.inference.request_inputs import RequestInputs
from tritongen.records.base import Shape
from tritongen.records.results import AxisCoverage
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import read_record

_STRETCHES = 8
_LEAST_PADDING = 8


@dataclass
class Axis:
    """One dynamic axis. Inputs whose axes have the same range are taken to share it, and change together."""

    profile: int
    places: list[tuple[str, int]]
    low: int
    usual: int
    high: int
    is_batch: bool = False
    padded_to: int = 0
    """Set where a tokenizer pads this axis to multiples of a number."""
    tried: set[int] = field(default_factory=set)
    rejected: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return "batch" if self.is_batch else ", ".join(f"{name}[{index}]" for name, index in self.places)

    @property
    def sizes(self) -> list[int]:
        """The sizes to try: those that clients pad to, and others no more than an eighth of the range apart.

        The first few are spread out, in case a time budget runs out.
        """
        step = max(1, (self.high - self.low) // _STRETCHES)
        spread = _coarse_to_fine([*range(self.low, self.high, step), self.high])
        round_sizes = [factor << power for power in range(self.high.bit_length()) for factor in (1, 3)]
        padded = range(self.padded_to, self.high, self.padded_to) if self.padded_to else ()
        wanted = dict.fromkeys([*spread, self.usual, *round_sizes, *padded])
        return [size for size in wanted if self.low <= size <= self.high]

    def nearest_round(self, size: int) -> int:
        """Return the nearest multiple of what the stated sizes have in common.

        A model that halves an image a few times takes only such sizes.
        """
        unit = math.gcd(self.low, self.usual, self.high)
        return min(self.high, max(self.low, round(size / unit) * unit))

    def at_share_of(self, other: "Axis", size: int) -> int:
        return self.low + (size - other.low) * (self.high - self.low) // (other.high - other.low)

    @property
    def coverage(self) -> AxisCoverage:
        ends = sorted({self.low, self.high, *self.tried, *self.rejected})
        return AxisCoverage(
            name=self.name,
            profile=self.profile,
            min=self.low,
            max=self.high,
            tried=tuple(sorted(self.tried)),
            rejected=tuple(sorted(self.rejected - self.tried)),
            widest_gap=max(b - a for a, b in pairwise(ends)),
        )


def dynamic_axes(request_inputs: RequestInputs, profile: int) -> list[Axis]:
    rows = request_inputs.most_rows(profile)
    axes: dict[tuple[int, ...], Axis] = {}
    ends = [request_inputs.shapes(1, end, profile) for end in ("min", "opt", "max")]
    sums = sum_places(request_inputs.axis_names)  # These follow the others.
    for name in ends[0]:
        for index, sizes in enumerate(zip(*(shapes[name] for shapes in ends), strict=True)):
            if sizes[0] < sizes[2] and (name, index) not in sums:
                axes.setdefault(sizes, Axis(profile, [], *sizes)).places.append((name, index))
    usual = min([rows, *(sizes.opt[0] for sizes in request_inputs.profiles[profile].values() if sizes.opt)])
    batch = [Axis(profile, [(name, 0) for name in ends[0]], 1, usual, rows, is_batch=True)] if rows > 1 else []
    return [*batch, *axes.values()]


def add_padded_lengths(axes: Sequence[Sequence[Axis]], model: StoredModel) -> None:
    """Mark the axes that a tokenizer step of the model's repository pads."""
    lengths = [axis for profile in axes for axis in profile if any(index == 1 for _, index in axis.places)]
    if not lengths:
        return
    for folder in model.folder.parent.iterdir():
        with suppress(BadInput):  # Another model's damaged record is that model's fault.
            tokenization = record.tokenization if (record := read_record(folder)) else None
            for axis in lengths:
                if tokenization and any(name in tokenization.fields for name, _ in axis.places):
                    axis.padded_to = math.gcd(axis.padded_to, max(tokenization.multiple, _LEAST_PADDING))


def unreached_sizes(axes: Sequence[Axis], requests: Sequence[Mapping[str, Shape]]) -> str | None:
    """Describe the gap, if the requests stay more than an eighth of an axis's range away from one of its ends."""
    for axis in axes:
        if axis.is_batch:
            continue
        sizes = [shapes[name][index] for shapes in requests for name, index in axis.places if name in shapes]
        if sizes and max(min(sizes) - axis.low, axis.high - max(sizes)) > (axis.high - axis.low) / _STRETCHES:
            return (
                f"{axis.name} goes from {axis.low} to {axis.high}, but its samples only from {min(sizes)} to "
                f"{max(sizes)}; at other sizes it is compared only with itself. Add samples, or narrow `shapes`."
            )
    return None


def candidates(
    axis: Axis, size: int, axes: list[Axis], usual: dict[str, Shape]
) -> Iterator[tuple[int, dict[str, Shape]]]:
    """Yield shapes with the axis at this size, or near it, for a model that does not take every combination."""
    related = [other for other in axes if other is not axis and not other.is_batch and not axis.is_batch]
    for near in dict.fromkeys([size, axis.nearest_round(size)]):
        yield near, _resized(usual, [(axis, near)])
        if related:
            yield near, _resized(usual, [(axis, near), *((other, other.at_share_of(axis, near)) for other in related)])


def _resized(shapes: dict[str, Shape], sizes: list[tuple[Axis, int]]) -> dict[str, Shape]:
    changed = {place: size for axis, size in sizes for place in axis.places}
    return {
        name: tuple(changed.get((name, index), size) for index, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _coarse_to_fine(sizes: list[int]) -> Iterator[int]:
    yield from dict.fromkeys([sizes[0], sizes[-1]])
    stretches = [(0, len(sizes) - 1)]
    for low, high in stretches:
        if high - low > 1:
            middle = (low + high) // 2
            yield sizes[middle]
            stretches += [(low, middle), (middle, high)]
