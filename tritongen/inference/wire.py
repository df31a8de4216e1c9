"""Converts between the tensors that a model sees and those on the wire, by the config that the server reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from tritongen import pbtxt
from tritongen.data.arrays import Feed, is_float, numpy_type
from tritongen.data.images import as_pixels, scaled
from tritongen.datatypes import from_config
from tritongen.errors import Failed
from tritongen.records.base import Shape
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor
from tritongen.records.model import ModelRecord, OnnxRecord
from tritongen.records.results import ServedModel
from tritongen.repository.config import inner_shape


@dataclass(frozen=True)
class WireFormat:
    config: pbtxt.Config
    renamed: Mapping[str, str] = field(default_factory=dict)
    pixel_inputs: Mapping[str, Preprocess] = field(default_factory=dict)
    """By their served names, the inputs that travel as UINT8 and that the graph scales."""

    @classmethod
    def of(cls, config: pbtxt.Config, record: ModelRecord | None) -> "WireFormat":
        if not isinstance(record, OnnxRecord):
            return cls(config)
        pixels = record.interface.client_types.pixel_inputs if record.interface.client_types else {}
        return cls(config, record.renamed, {record.renamed.get(name, name): steps for name, steps in pixels.items()})

    @property
    def max_batch_size(self) -> int:
        return int(self.config.max_batch_size)

    @property
    def is_decoupled(self) -> bool:
        return bool(self.config.model_transaction_policy.decoupled)

    @cached_property
    def interface(self) -> ServedModel:
        inputs, outputs = (
            tuple(Tensor(name=e.name, datatype=from_config(pbtxt.type_name(e)), shape=self._dims(e)) for e in entries)
            for entries in ([tensor for tensor in self.config.input if not tensor.optional], self.config.output)
        )
        name, size = self.config.name, self.max_batch_size
        return ServedModel(name=name, max_batch_size=size, batching="as served", inputs=inputs, outputs=outputs)

    def request(self, feed: Feed) -> Feed:
        """Return a feed as it is sent: each input in its served type, and without the inputs that a plan dropped."""
        feed = {self.renamed.get(name, name): array for name, array in feed.items()}
        sent = {}
        for entry in self.config.input:
            if entry.name in feed:
                array, datatype = feed[entry.name], from_config(pbtxt.type_name(entry))
                if datatype == "UINT8" and is_float(array) and (steps := self.pixel_inputs.get(entry.name)):
                    array = as_pixels(array, steps, entry.name)
                array = array.astype(numpy_type(datatype), copy=False)
                sent[entry.name] = array.reshape(self._outer(entry, array.shape))
            elif not entry.optional:
                message = f"The server wants an input '{entry.name}', which the source model does not have."
                raise Failed("interface-differs", self.config.name, message, "Check which model it serves.")
        return sent

    def config_mismatches(self, response: Feed) -> Iterator[str]:
        """Name each output that lacks the config's type or shape. Triton checks neither for a Python model."""
        for tensor in self.interface.outputs:
            if tensor.name not in response:
                continue
            datatype, shape = np_to_triton_dtype(response[tensor.name].dtype), response[tensor.name].shape or (1,)
            if datatype != tensor.datatype:
                yield f"'{tensor.name}' came back as {datatype}, but the config promises {tensor.datatype}."
            sizes = zip(shape, tensor.shape, strict=False)
            if len(shape) != len(tensor.shape) or any(promised not in (-1, size) for size, promised in sizes):
                yield f"'{tensor.name}' came back as {list(shape)}, but the config promises {list(tensor.shape)}."

    def joined(self, responses: Sequence[Feed]) -> Feed:
        """Return the responses to one request as one reply. Those of a decoupled model are put end to end, in a row."""
        if not self.is_decoupled:
            return responses[0]
        reply = {}
        for tensor in self.interface.outputs:
            parts = [response[tensor.name].ravel() for response in responses if tensor.name in response]
            reply[tensor.name] = np.concatenate(parts or [np.empty(0, numpy_type(tensor.datatype))])[None]
        return reply

    def reply(self, reply: Feed, expected: Feed) -> Feed:
        """Return the reply in the reference's shapes, wherever the config's `reshape` explains the difference."""
        outputs = dict(reply)
        for entry in self.config.output:
            found, wanted = reply.get(entry.name), expected.get(entry.name)
            if found is not None and wanted is not None and found.shape == self._outer(entry, wanted.shape):
                outputs[entry.name] = found.reshape(wanted.shape)
        return outputs

    def inner(self, sent: Feed) -> Feed:
        """Convert inputs from their form on the wire to the form that the model sees."""
        entries = {entry.name: entry for entry in self.config.input}
        sent = sent | {name: scaled(sent[name], steps) for name, steps in self.pixel_inputs.items() if name in sent}
        return {
            name: array.reshape(
                _reshaped(array.shape, self._dims(entries[name]), inner_shape(self.config, entries[name]))
            )
            for name, array in sent.items()
        }

    def for_source(self, sent: Feed, inputs: Sequence[Tensor]) -> Feed:
        """Convert a request from its form on the wire to that of the source model's `inputs`."""
        inner = self.inner(sent)
        feed = {}
        for tensor in inputs:
            # An input that a plan dropped is unused, so anything of the right shape does for it.
            shape = tuple(size if size > 0 else len(next(iter(inner.values()))) for size in tensor.shape)
            array = inner.get(self.renamed.get(tensor.name, tensor.name), np.zeros(shape))
            if tensor.datatype == "BYTES":
                array = np.vectorize(lambda item: item.decode() if isinstance(item, bytes) else item, [object])(array)
            feed[tensor.name] = array.astype(numpy_type(tensor.datatype)).reshape(array.shape if tensor.shape else ())
        return feed

    def outer(self, outputs: Feed) -> Feed:
        """Convert outputs from the form that the model gives to their form on the wire."""
        return {
            entry.name: array.reshape(self._outer(entry, array.shape)).astype(
                numpy_type(from_config(pbtxt.type_name(entry)))
            )
            for entry in self.config.output
            if (array := outputs.get(entry.name)) is not None
        }

    def _dims(self, entry: pbtxt.Tensor) -> Shape:
        return (-1, *entry.dims) if self.max_batch_size else tuple(entry.dims)

    def _outer(self, entry: pbtxt.Tensor, shape: Shape) -> Shape:
        return _reshaped(shape, inner_shape(self.config, entry), self._dims(entry)) or (1,) * len(entry.dims)


def _reshaped(shape: Shape, old: Shape, new: Shape) -> Shape:
    """Apply a `reshape` from `old` to `new`. As in Triton, the variable sizes are carried over in their order."""
    if old == new or len(old) != len(shape):
        return shape
    free = iter([size for size, dim in zip(shape, old, strict=True) if dim == -1])
    return tuple(next(free) if dim == -1 else dim for dim in new)
