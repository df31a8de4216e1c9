"""The named axes of a model's inputs, and the sizes that the user gave them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongen.data.arrays import Feed
from tritongen.errors import BadInput, suggest
from tritongen.graph.axis_sums import computed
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
        """Return the names of the dynamic axes, except those that follow from the others, such as `past + 1`."""
        every = list(dict.fromkeys(d for tensor in self.inputs for d in tensor.dims or () if isinstance(d, str)))
        return [name for name in every if computed(name, dict.fromkeys(set(every) - {name}, 1)) is None]

    @property
    def leading(self) -> list[str]:
        """Return the axes that come first, and nowhere else: the ones that could count the rows of a batch."""
        inner = {dim for tensor in self.inputs for dim in (tensor.dims or ())[1:]}
        return [name for name in self.names if name not in inner]

    def inputs_with(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [tensor.name for tensor in self.inputs if wanted & set(tensor.dims or ())]

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        def size(dim: int | str) -> int:
            if isinstance(dim, int):
                return dim
            total = computed(dim, sizes)
            return sizes.get(dim, 1) if total is None else total

        return {tensor.name: tuple(map(size, tensor.dims or ())) for tensor in self.inputs}

    def profile(self, spans: Spans) -> Profile:
        low, opt, high = (self.shapes({name: span[end] for name, span in spans.items()}) for end in range(3))
        return {name: ShapeRange(min=low[name], opt=opt[name], max=high[name]) for name in low}

    def stated(self, shapes: Profile) -> Spans:
        spans: Spans = {}
        input_of_axis: dict[str, str] = {}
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
                    message = (
                        f"'{input_of_axis[dim]}' and '{name}' share the axis '{dim}', but are given different sizes."
                    )
                    raise BadInput("shape-invalid", self.subject, message, "Give it the same sizes in both.")
                input_of_axis[str(dim)] = name
        names = self.names
        for total in spans:
            if total not in names:
                self._check_sum(total, input_of_axis[total], spans)
        return {name: span for name, span in spans.items() if name in names}

    def _check_sum(self, total: str, input_name: str, spans: Spans) -> None:
        """Check that the sum holds at each end of a profile, since TensorRT runs the model there."""
        ends = [computed(total, {name: span[end] for name, span in spans.items()}) for end in range(3)]
        if ends != list(spans[total]):
            given, wanted = (":".join(map(str, sizes)) for sizes in (spans[total], ends))
            message = f"The axis '{total}' of '{input_name}' is given as {given}, but " + (
                "not all that it follows from have sizes." if None in ends else f"the others make it {wanted}."
            )
            remedy = f"Give the shapes of the other inputs, and leave '{input_name}' out: its sizes follow from theirs."
            raise BadInput("shape-invalid", self.subject, message, remedy)

    def observed(self, samples: Sequence[Feed]) -> Spans:
        seen, names = dict[str, list[int]](), self.names
        for sample in samples:
            for tensor in self.inputs:
                for dim, size in zip(tensor.dims or (), sample[tensor.name].shape, strict=True):
                    if isinstance(dim, str):
                        seen.setdefault(dim, []).append(size)
        return {name: Span(min(sizes), sizes[0], max(sizes)) for name, sizes in seen.items() if name in names}

    def example(self, name: str, profile: Profile | None = None) -> str:
        """Return a `--shape` option for one input, for the user to adjust."""
        if profile:
            return f"--shape {name}={profile[name]}"
        dims = next(tensor.dims or () for tensor in self.inputs if tensor.name == name)
        return f"--shape {name}=" + "x".join(str(dim) if isinstance(dim, int) else "SIZE" for dim in dims)
