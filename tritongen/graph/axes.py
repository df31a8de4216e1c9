"""The named axes of a model's inputs, and the sizes that the user gave them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongen.data.arrays import Feed
from tritongen.errors import BadInput, suggest
from tritongen.graph.declared import Declared
from tritongen.records.base import Shape
from tritongen.records.interface import Profile, ShapeRange


class Span(NamedTuple):
    min: int
    opt: int
    max: int


Sizes = dict[str, int]
Spans = dict[str, Span]


@dataclass(frozen=True)
class Axes:
    subject: str
    inputs: Sequence[Declared]

    @property
    def names(self) -> list[str]:
        """The names of the dynamic axes, except those that follow from the others, such as `past + 1`."""
        every = list(dict.fromkeys(d for tensor in self.inputs for d in tensor.dims or () if isinstance(d, str)))
        return [name for name in every if _computed(name, dict.fromkeys(set(every) - {name}, 1)) is None]

    @property
    def leading(self) -> list[str]:
        """Axes that come first, and nowhere else: the ones that could count the rows of a batch."""
        inner = {dim for tensor in self.inputs for dim in (tensor.dims or ())[1:]}
        return [name for name in self.names if name not in inner]

    def inputs_with(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [tensor.name for tensor in self.inputs if wanted & set(tensor.dims or ())]

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        def size(dim: int | str) -> int:
            return dim if isinstance(dim, int) else sizes.get(dim) or _computed(dim, sizes) or 1

        return {tensor.name: tuple(map(size, tensor.dims or ())) for tensor in self.inputs}

    def profile(self, spans: Spans) -> Profile:
        low, opt, high = (self.shapes({name: span[end] for name, span in spans.items()}) for end in range(3))
        return {name: ShapeRange(min=low[name], opt=opt[name], max=high[name]) for name in low}

    def stated(self, shapes: Profile) -> Spans:
        spans: Spans = {}
        givers: dict[str, str] = {}
        by_name = {tensor.name: tensor for tensor in self.inputs}
        for name, given in shapes.items():
            if name not in by_name:
                message = f"A shape is given for '{name}', but the model has no such input."
                raise BadInput("shape-invalid", self.subject, message, suggest(name, by_name))
            dims = by_name[name].dims or ()
            ends = list(map(Span._make, zip(given.min, given.opt, given.max, strict=True)))
            if len(dims) != len(ends) or any(
                isinstance(dim, int) and set(span) != {dim} for dim, span in zip(dims, ends, strict=True)
            ):
                message = f"The shape {given} does not fit input '{name}', which is {list(dims)}."
                remedy = "Give every axis, the batch axis too, and repeat the fixed sizes."
                raise BadInput("shape-invalid", self.subject, message, remedy)
            for dim, span in zip(dims, ends, strict=True):
                if isinstance(dim, str) and spans.setdefault(dim, span) != span:
                    message = f"'{givers[dim]}' and '{name}' share the axis '{dim}', but are given different sizes."
                    raise BadInput("shape-invalid", self.subject, message, "Give it the same sizes in both.")
                givers[str(dim)] = name
        return spans

    def observed(self, samples: Sequence[Feed]) -> Spans:
        seen: dict[str, list[int]] = {}
        for sample in samples:
            for tensor in self.inputs:
                for dim, size in zip(tensor.dims or (), sample[tensor.name].shape, strict=True):
                    if isinstance(dim, str):
                        seen.setdefault(dim, []).append(size)
        return {name: Span(min(sizes), sizes[0], max(sizes)) for name, sizes in seen.items()}

    def example(self, name: str, profile: Profile | None = None) -> str:
        """A `--shape` option for one input, for the user to adjust."""
        if profile:
            return f"--shape {name}={profile[name]}"
        dims = next(tensor.dims or () for tensor in self.inputs if tensor.name == name)
        return f"--shape {name}=" + "x".join(str(dim) if isinstance(dim, int) else "SIZE" for dim in dims)


def _computed(expression: str, sizes: Mapping[str, int]) -> int | None:
    """The value of an axis named by a sum of products, such as `past_length + 1` or `2*height`."""
    if not re.search(r"[+*]", expression):
        return None
    terms = [[factor.strip() for factor in term.split("*")] for term in expression.split("+")]
    if not all(factor in sizes or factor.isdecimal() for term in terms for factor in term):
        return None
    return sum(math.prod(sizes.get(factor) or int(factor) for factor in term) for term in terms)
