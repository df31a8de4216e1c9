"""The user's samples, checked against a model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float, numpy_type
from tritongen.data.readers import read_chunks
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.records.interface import Tensor


@dataclass(frozen=True)
class Dataset:
    """Iterates over samples. A sample is the smallest feed the model takes: one row, where it takes rows."""

    path: Path
    inputs: Sequence[Tensor]

    def __iter__(self) -> Iterator[Feed]:
        count = 0
        for chunk in read_chunks(self.path, self.inputs):
            for sample in self._samples(chunk):
                count += 1
                yield sample
        if not count:
            raise BadInput("data-invalid", self.path, "It holds no samples.", "Give at least one.")

    def _samples(self, chunk: Feed) -> Iterator[Feed]:
        stacks = {t.name: self._stacked(t, self._typed(t, self._array(t, chunk))) for t in self.inputs}
        counts = {name: len(stack) for name, stack in stacks.items() if chunk[name].ndim}
        if len(set(counts.values())) > 1:
            message = f"The inputs hold different numbers of samples: {counts}."
            raise BadInput("data-mismatch", self.path, message, "Give each input the same length on axis 0.")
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
        """Floats may change width. Integers must keep their values; pixels are never taken for floats."""
        wanted = numpy_type(tensor.datatype)
        if array.dtype == wanted:
            return array
        textual = array.dtype.kind in "USO"
        if tensor.datatype == "BYTES" and textual:
            return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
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
        """As [samples, *shape]."""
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
        if stack.ndim == rank + 1 and all(wanted in (-1, found) for wanted, found in sizes):
            return stack
        axes = tensor.shape[1:] if tensor.shape[:1] in ((-1,), (1,)) else tensor.shape
        expected = ", ".join(["samples", *("any" if size < 0 else str(size) for size in axes)])
        message = f"Input '{tensor.name}': expected shape [{expected}], found {list(array.shape)}."
        raise BadInput("data-mismatch", self.path, message, "Put the samples along axis 0.")
