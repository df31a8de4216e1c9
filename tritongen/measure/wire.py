"""Between the tensors that a model sees and those that travel, by the config that the server reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritongen import pbtxt
from tritongen.data.arrays import Feed, numpy_type
from tritongen.datatypes import from_config
from tritongen.errors import Failed
from tritongen.records.base import Shape
from tritongen.records.interface import Tensor


@dataclass(frozen=True)
class Wire:
    config: pbtxt.Config
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def max_batch_size(self) -> int:
        return int(self.config.max_batch_size)

    def tensors(self, role: str) -> list[Tensor]:
        """The required inputs, or the outputs, as the model sees them."""
        return [
            Tensor(name=entry.name, datatype=from_config(pbtxt.type_name(entry)), shape=self._inner(entry))
            for entry in getattr(self.config, role)
            if not getattr(entry, "optional", False)
        ]

    def request(self, feed: Feed) -> Feed:
        """Inputs that a plan dropped are left out, and types that it narrowed are narrowed."""
        sent, feed = {}, {self.renamed.get(name, name): array for name, array in feed.items()}
        for entry in self.config.input:
            if entry.name in feed:
                array = feed[entry.name].astype(numpy_type(from_config(pbtxt.type_name(entry))), copy=False)
                sent[entry.name] = array.reshape(self._outer(entry, array.shape))
            elif not entry.optional:
                message = f"The server wants an input '{entry.name}', which the source model does not have."
                raise Failed("interface-differs", self.config.name, message, "Check which model it serves.")
        return sent

    def reply(self, reply: Feed, expected: Feed) -> Feed:
        """In the reference's shapes, where the server's are what the config makes of those."""
        outputs = dict(reply)
        for entry in self.config.output:
            found, wanted = reply.get(entry.name), expected.get(entry.name)
            if found is not None and wanted is not None and found.shape == self._outer(entry, wanted.shape):
                outputs[entry.name] = found.reshape(wanted.shape)
        return outputs

    def _inner(self, entry: pbtxt.Config) -> Shape:
        dims: Sequence[int] = entry.reshape.shape if entry.HasField("reshape") else entry.dims
        return (-1, *dims) if self.max_batch_size else tuple(dims)

    def _outer(self, entry: pbtxt.Config, shape: Shape) -> Shape:
        inner = self._inner(entry)
        if not entry.HasField("reshape") or len(inner) != len(shape):
            return shape or (1,) * len(entry.dims)
        free = iter([size for size, dim in zip(shape, inner, strict=True) if dim == -1])
        return tuple(next(free) if dim == -1 else dim for dim in [-1] * bool(self.max_batch_size) + [*entry.dims])
