"""Axes whose size follows from others, as a decoder's mask covers its past and its new tokens."""

import math
import re
from collections.abc import Mapping

from tritongen.records.base import Shape

AxisNames = Mapping[str, tuple[int | str, ...]]


def computed(expression: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size of an axis named by a sum of products, such as `past_length + 1` or `2*height`."""
    if not re.search(r"[+*]", expression):
        return None
    terms = [[factor.strip() for factor in term.split("*")] for term in expression.split("+")]
    if not all(factor in sizes or factor.isdecimal() for term in terms for factor in term):
        return None
    return sum(math.prod(sizes[factor] if factor in sizes else int(factor) for factor in term) for term in terms)


def sum_places(axes: AxisNames) -> set[tuple[str, int]]:
    """Return the input and the index of an axis that follows from others."""
    ones = {dim: 1 for dims in axes.values() for dim in dims if isinstance(dim, str)}
    return {
        (name, index)
        for name, dims in axes.items()
        for index, dim in enumerate(dims)
        if isinstance(dim, str) and computed(dim, ones) is not None
    }


def with_sums(axes: AxisNames, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shapes, with each axis that follows from others at the size that those give it."""
    places = {name: list(zip(axes[name], shapes[name], strict=True)) for name in shapes if name in axes}
    sizes = {dim: size for pairs in places.values() for dim, size in pairs if isinstance(dim, str)}

    def size_of(dim: int | str, size: int) -> int:
        total = computed(dim, sizes) if isinstance(dim, str) else None
        return size if total is None else total

    return {**shapes, **{name: tuple(size_of(*pair) for pair in pairs) for name, pairs in places.items()}}
