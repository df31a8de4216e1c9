"""The user's samples, checked against a model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float, join, numpy_type, shapes_of
from tritongen.data.chunks import Chunk
from tritongen.data.images import is_image, scaled
from tritongen.data.readers import estimate_count, read_chunks
from tritongen.data.samples import SEQUENCE_ID, Samples
from tritongen.data.targets import Targets, read_targets
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.records.interface import Tensor


class Labelled(NamedTuple):
    feed: Feed
    labels: list[Any]
    """The label of each sample in the feed, or None for a sample that has none."""


@dataclass(frozen=True)
class Dataset:
    """Iterates over samples. A sample is the smallest feed the model takes: one row, where it takes rows."""

    samples: Samples
    inputs: Sequence[Tensor]
    targets_path: Path | None = None
    outputs: Sequence[Tensor] = ()
    """The model's outputs. If given, labels are also found by their values, under a name that says nothing."""

    @property
    def path(self) -> Path:
        return self.samples.path

    @cached_property
    def targets(self) -> Targets | None:
        return read_targets(self.targets_path) if self.targets_path else None

    @cached_property
    def count(self) -> int | None:
        """The number of samples, for a progress bar. None if only reading every sample would tell."""
        return estimate_count(self.samples, self.inputs)

    def __iter__(self) -> Iterator[Feed]:
        return (feed for chunk in self._chunks() for feed in self._samples(chunk))

    def labelled(self) -> Iterator[Labelled]:
        return (sample for _, sample in self.with_chunks())

    def with_chunks(self) -> Iterator[tuple[Chunk, Labelled]]:
        """Yield each sample, after the chunk that it was read from."""
        count = 0
        for chunk in self._chunks():
            feeds = list(self._samples(chunk))
            if self.targets:
                labels = [self.targets.of(count + index, chunk.file) for index in range(len(feeds))]
            else:
                labels = _labels_in_chunk(chunk, len(feeds))
            count += len(feeds)
            yield from ((chunk, Labelled(feed, [label])) for feed, label in zip(feeds, labels, strict=True))
        if self.targets:
            self.targets.check_count(count)

    def sequence_ids(self) -> Iterator[object]:
        """Yield each sample's sequence id, or None if its file has none. A file may give one id to all its samples."""
        for chunk in self._chunks():
            count = sum(1 for _ in self._samples(chunk))
            ids = np.ravel(chunk.arrays.get(SEQUENCE_ID, [None])).tolist()
            if len(ids) not in (1, count):
                message = f"It holds {count} samples, and {len(ids)} values of '{SEQUENCE_ID}'."
                raise BadInput("data-mismatch", chunk.file, message, "Give one id for each sample, or one for all.")
            yield from ids if len(ids) == count else ids * count

    def _chunks(self) -> Iterator[Chunk]:
        is_empty = True
        for chunk in read_chunks(self.samples, self.inputs, self.outputs):
            if is_empty and all(array.shape[:1] == (0,) for array in chunk.arrays.values()):
                continue
            is_empty = False
            yield chunk
        if is_empty:
            raise BadInput("data-invalid", self.path, "It holds no samples.", "Give at least one.")

    def _samples(self, chunk: Chunk) -> Iterator[Feed]:
        stacks: Feed = {}
        counts: dict[str, int] = {}
        for tensor in self.inputs:
            try:
                array = self._typed(tensor, self._array(tensor, chunk.arrays))
                lacks_sample_axis = chunk.is_item and array.ndim < len(tensor.shape)
                stacks[tensor.name] = self._stacked(tensor, array[None] if lacks_sample_axis else array)
            except BadInput as error:
                raise BadInput(error.finding.code, chunk.file, error.finding.message, error.finding.remedy) from None
            if array.ndim:
                counts[tensor.name] = len(stacks[tensor.name])
        if len(set(counts.values())) > 1:
            if chunk.is_item and all(chunk.arrays[t.name].ndim == len(t.shape) for t in self.inputs):
                # Axis 0 counts something else, such as the nodes of a graph, so the file is one sample.
                yield from self._samples(chunk._replace(arrays={n: a[None] for n, a in chunk.arrays.items()}))
                return
            message = f"The inputs hold different numbers of samples: {counts}."
            remedy = "Give each input the same length on axis 0, or a folder with a file for each request."
            raise BadInput("data-mismatch", chunk.file, message, remedy)
        for index in range(max(counts.values(), default=1)):
            yield {name: stack[index if name in counts else 0, ...] for name, stack in stacks.items()}

    def _array(self, tensor: Tensor, chunk: Feed) -> Array:
        if tensor.name in chunk:
            return chunk[tensor.name]
        message = f"Expected arrays named {[t.name for t in self.inputs]}, found {list(chunk)}."
        spare = [name for name in chunk if all(name != t.name for t in self.inputs)]
        nearest = suggest(tensor.name, spare)
        remedy = f"Name an array '{tensor.name}'."
        if nearest.startswith("Did"):
            remedy = f"Rename {nearest.removeprefix('Did you mean ')[:-1]} to '{tensor.name}'."
        raise BadInput("data-mismatch", self.path, message, remedy)

    def _typed(self, tensor: Tensor, array: Array) -> Array:
        """Convert an array to the input's type.

        Floats may change width, integers must keep their values, and pixels become floats only by `preprocess`.
        """
        wanted, steps = numpy_type(tensor.datatype), self.samples.preprocess
        if array.dtype == wanted:
            return array
        if steps and array.dtype == np.uint8 and tensor.datatype in FLOATS and is_image(array, tensor, steps):
            array = scaled(array, steps)
        textual = array.dtype.kind in "USO"
        if tensor.datatype == "BYTES" and textual:
            return _decoded(array).astype(object)
        if tensor.datatype != "BYTES" and not textual and array.dtype.kind != "c":
            with np.errstate(all="ignore"):
                converted = array.astype(wanted)
            if tensor.datatype not in FLOATS:
                fits = np.array_equal(converted, array)
            elif is_float(array):
                fits = np.array_equal(np.isfinite(converted), np.isfinite(array))
            else:
                fits = array.dtype != np.uint8 and np.array_equal(converted, array)
            if fits:
                return converted
        message = f"Input '{tensor.name}': expected {wanted}, found {array.dtype} that does not convert as it is."
        raise BadInput("data-mismatch", self.path, message, "Save it preprocessed, in the model's own type.")

    def _stacked(self, tensor: Tensor, array: Array) -> Array:
        """Return the array in the shape [samples, *shape]."""
        rank, stack = len(tensor.shape), array
        if array.ndim == rank:
            rows = max(tensor.shape[0], 1) if rank else 1
            if not rank:
                stack = array[None]
            elif len(array) % rows == 0:
                stack = array.reshape(len(array) // rows, rows, *array.shape[1:])
        elif rank == 0 and array.shape[1:] == (1,):
            stack = array[:, 0]
        sizes = zip(tensor.shape, stack.shape[1:], strict=False)
        if stack.ndim == rank + 1 and all(wanted in (-1, length) for wanted, length in sizes):
            return stack
        axes = tensor.shape[1:] if tensor.shape[:1] in ((-1,), (1,)) else tensor.shape
        expected = ", ".join(["samples", *("any" if size < 0 else str(size) for size in axes)])
        message = f"Input '{tensor.name}': expected shape [{expected}], found {list(array.shape)}."
        raise BadInput("data-mismatch", self.path, message, "Put the samples along axis 0.")


def _labels_in_chunk(chunk: Chunk, count: int) -> list[Any]:
    if candidates := chunk.choice.candidates:
        message = f"It is not clear whether {' or '.join(map(repr, candidates))} holds the labels."
        remedy = "Name the labels 'labels', or give --targets. Start a name with '_' if it holds no labels."
        raise BadInput("targets-ambiguous", chunk.file, message, remedy)
    if chunk.choice.name not in chunk.arrays:
        return [chunk.label] * count
    labels = _decoded(chunk.arrays[chunk.choice.name])
    labels = labels[None] if count == 1 and labels.shape[:1] != (1,) else np.atleast_1d(labels)
    if len(labels) != count:
        message = f"Expected {count} labels, one for each sample; found {len(labels)} in '{chunk.choice.name}'."
        raise BadInput("targets-mismatch", chunk.file, message, "Give one label for each sample.")
    return list(labels)


def _decoded(array: Array) -> Array:
    """Decode byte strings to text, unless they are not UTF-8, as an image file is not."""
    with suppress(UnicodeDecodeError):
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    return array


def batched(samples: Iterable[Labelled], rows: int) -> Iterator[Labelled]:
    """Join consecutive samples of one shape into batches of up to `rows`, keeping their order."""
    for _, alike in groupby(samples, key=lambda sample: shapes_of(sample.feed)):
        while group := list(islice(alike, max(rows, 1))):
            yield Labelled(join([sample.feed for sample in group]), [sample.labels[0] for sample in group])
