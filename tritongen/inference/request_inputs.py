"""The inputs sent to a model: the user's samples where there are any, otherwise generated ones."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np

from tritongen.data.arrays import Feed, join, shapes_of
from tritongen.data.dataset import Dataset, Labelled, batched
from tritongen.data.generate import generate
from tritongen.data.label_choice import scored_outputs
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import digest_of, path_digest
from tritongen.graph.axis_sums import AxisNames, with_sums
from tritongen.inference.ragged import is_ragged
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.records.base import Shape
from tritongen.records.canonical import generator_texts
from tritongen.records.interface import Interface, Profile, ShapeRange, Tensor, Values
from tritongen.repository.config import config_tensors

End = Literal["min", "opt", "max"]
GENERATED_SAMPLES = 64
_POOL = 256
_RAGGED_SIZES = (1, 5, 16)


class RequestInputs:
    def __init__(self, subject: ModelUnderTest, wire: WireFormat) -> None:
        """Read nothing until it is needed, since a model whose recording is replayed needs no samples."""
        self._subject = subject
        self.max_rows = wire.max_batch_size
        self._served = {tensor.name: tensor for tensor in config_tensors(wire.config, "input")}
        self._outputs = config_tensors(wire.config, "output")
        self._ragged = {entry.name for entry in wire.config.input if entry.allow_ragged_batch}
        takes_sequences = bool(subject.sequence_configs(wire.config))
        self.sends_single_rows = takes_sequences or is_ragged(wire.config) or wire.is_decoupled
        """Each step of a sequence, ragged item or stream is a request of its own. Only Triton makes batches of them."""

    def generated(self) -> "RequestInputs":
        """Return traffic of the same shapes that holds nothing of the user's samples."""
        other = copy(self)
        other.profiles = self.profiles
        other.dataset = None
        other.pool = []
        return other

    @property
    def _interface(self) -> Interface | None:
        return self._subject.interface

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._subject.sent_inputs(self._interface.inputs) if self._interface else tuple(self._served.values())

    @property
    def axis_names(self) -> AxisNames:
        return self._interface.axis_names if self._interface else {}

    @cached_property
    def dataset(self) -> Dataset | None:
        subject = self._subject
        outputs = scored_outputs(self._outputs, subject.settings.metrics)
        return Dataset(subject.data, self.inputs, subject.targets, outputs) if subject.data else None

    @cached_property
    def pool(self) -> list[Feed]:
        """The first of the user's samples."""
        return list(islice(self.dataset or (), _POOL))

    @cached_property
    def profiles(self) -> list[Profile]:
        stated = self._subject.given_settings.shapes
        names = [tensor.name for tensor in self.inputs]
        for name in stated:
            if name not in names:
                message = f"A shape is given for '{name}', but the model has no such input."
                raise BadInput("shape-invalid", self._subject.name, message, suggest(name, names))
        if self._interface is None:
            record = self._subject.stored.record
            stated = (record.interface.profiles[0] if record else {}) | stated
            return [{tensor.name: stated.get(tensor.name) or self._declared(tensor) for tensor in self.inputs}]
        known, *others = ({name: profile[name] for name in names} for profile in self._interface.profiles)
        if not stated:
            return [known, *others]
        like = {known[name]: shapes for name, shapes in stated.items()}  # Inputs that were alike stay alike.
        return [{name: stated.get(name) or like.get(shapes, shapes) for name, shapes in known.items()}]

    @property
    def narrowed(self) -> list[str]:
        """The inputs whose range `--shape` makes smaller than the one that they were built for."""
        record = self._subject.stored.onnx_record
        if not record or not self._subject.given_settings.shapes:
            return []
        first_axis = 1 if self.max_rows > 0 else 0
        stated = self.profiles[0]
        return [
            name
            for name in stated
            if name not in record.interface.unstated
            and any(
                low > built_low or high < built_high
                for built in record.interface.profiles
                for low, built_low, high, built_high in list(
                    zip(stated[name].min, built[name].min, stated[name].max, built[name].max, strict=False)
                )[first_axis:]
            )
        ]

    @property
    def usual_rows(self) -> int:
        """The largest batch at the usual shape. Another profile may allow more rows, but not at that shape."""
        return self.most_rows(0)

    def most_rows(self, profile: int) -> int:
        if self.sends_single_rows:
            return 1
        if len(self.profiles) == 1 or not self.max_rows:
            return self.max_rows or 1
        return min(self.max_rows, *(sizes.max[0] for sizes in self.profiles[profile].values())) or 1

    @property
    def digest(self) -> str:
        """The digest of the samples. It is equal on two hosts only if they send the same samples."""
        if self.dataset:
            targets = self.dataset.targets_path
            return digest_of([self.dataset.samples.digest, targets and path_digest(targets)])
        return digest_of(generator_texts(self._values, self.profiles))

    def count(self, generated: int) -> int | None:
        """Return the number of samples, if that is known without reading them all."""
        return self.dataset.count if self.dataset else generated

    def batches(self, rows: int, generated: int) -> Iterator[Labelled]:
        """Yield every sample once, in order, in batches of up to `rows`."""
        made = (Labelled(self.make(1, seed), [None]) for seed in range(generated))
        return batched(self.dataset.labelled() if self.dataset else made, rows)

    def make(self, rows: int, seed: int) -> Feed:
        """Return a request of `rows` distinct rows, in the usual shape or in the samples' own."""
        if not self.dataset:
            return self.at(self.shapes(rows, "opt", 0), seed)
        first = shapes_of(self.pool[seed % len(self.pool)])
        alike = [sample for sample in self.pool if shapes_of(sample) == first]
        return join([alike[(seed * 7 + row) % len(alike)] for row in range(rows if self.max_rows else 1)])

    def single(self, seed: int) -> Feed:
        """Return a request of one row.

        Generated ragged inputs differ in size from seed to seed, since Triton batches them regardless.
        """
        ends: list[End] = ["opt", "min", "max"]
        if self._ragged and not self.dataset:
            return self.at(self.shapes(1, ends[seed % 3], 0), seed)
        return self.make(1, seed)

    def in_order(self, first: int, count: int, end: End) -> list[Feed]:
        """Return consecutive single rows, as the steps of a sequence. Generated rows have the shape at `end`."""
        numbers = range(first, first + count)
        if self.dataset:
            return [self.pool[number % len(self.pool)] for number in numbers]
        return [self.at(self.shapes(1, end, 0), number) for number in numbers]

    def at(self, shapes: dict[str, Shape], seed: int) -> Feed:
        shapes = with_sums(self.axis_names, shapes)
        if not self.dataset:
            return generate(self.inputs, self._values, shapes, 1000 + seed)
        feed = self.make(next(iter(shapes.values()))[0] if self.max_rows else 1, seed)
        # Cropped or tiled, since a model calibrated on real values may be far off on generated ones.
        tiled = {
            name: array[np.ix_(*(np.arange(new) % old for new, old in zip(shapes[name], array.shape, strict=True)))]
            for name, array in feed.items()
            if array.ndim and array.size
        }
        empty = [tensor for tensor in self.inputs if not feed[tensor.name].size]
        rules = {tensor.name: self._values.get(tensor.name, Values(kind="normal")) for tensor in empty}
        return feed | tiled | (generate(empty, rules, shapes, 1000 + seed) if empty else {})

    def at_end(self, rows: int, end: End, profile: int, seed: int) -> Feed:
        """Return a request at one end of a profile, where shape tensors have their least or greatest values too."""
        feed = self.at(self.shapes(rows, end, profile), seed)
        for name, values in self._interface.shape_tensors.items() if self._interface else ():
            if values:
                feed[name] = np.array(getattr(values, end), feed[name].dtype).reshape(feed[name].shape)
        return feed

    @cached_property
    def _values(self) -> dict[str, Values]:
        if self._interface:
            return self._interface.values
        rules = {"BYTES": Values(kind="text")} | dict.fromkeys(FLOATS, Values(kind="normal"))
        return {tensor.name: rules.get(tensor.datatype, Values(kind="integers")) for tensor in self.inputs}

    def shapes(self, rows: int, end: End, profile: int) -> dict[str, Shape]:
        """Return the inputs' shapes at one end of a profile. An axis that the config fixes keeps that size."""
        shapes = {}
        for name, sizes in self.profiles[profile].items():
            shape: Shape = getattr(sizes, end)
            served = self._served[name].shape if name in self._served else ()
            if len(served) == len(shape):
                shape = tuple(size if fixed < 0 else fixed for size, fixed in zip(shape, served, strict=True))
            shapes[name] = (rows, *shape[1:]) if self.max_rows else shape
        return shapes

    def _declared(self, tensor: Tensor) -> ShapeRange:
        if self.dataset:
            shape = self.pool[0][tensor.name].shape
        elif tensor.name in self._ragged:
            low, usual, high = ((1, *(n if size < 0 else size for size in tensor.shape[1:])) for n in _RAGGED_SIZES)
            return ShapeRange(min=low, opt=usual, max=high)
        elif -1 in tensor.shape[1:]:
            message = f"Input '{tensor.name}' has the shape {list(tensor.shape)}, and nothing says which sizes work."
            remedy = f"Give --shape {tensor.name}=SHAPE, or samples with --data."
            raise BadInput("shape-needed", self._subject.name, message, remedy)
        else:
            shape = tuple(max(size, 1) for size in tensor.shape)
        return ShapeRange(min=shape, opt=shape, max=shape)
