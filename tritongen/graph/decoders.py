"""Recognises a decoder by its cache, and ties together the axes that exporters name loosely or not at all."""

import dataclasses
import re
from collections.abc import Sequence

from tritongen.graph.declared import Declared
from tritongen.graph.state_pairs import carried_pairs
from tritongen.records.interface import Decoder


def find_decoder(inputs: Sequence[Declared], outputs: Sequence[Declared]) -> Decoder | None:
    """By the names alone. Running the model decides whether its cache really grows."""
    by_name = {tensor.name: tensor for tensor in inputs}
    pairs = carried_pairs(inputs, outputs)
    caches = {
        name: output
        for name, output in pairs.items()
        if re.search("past|cache|key|value", name.lower()) and _length_axis(by_name[name]) and "encoder" not in name
    }
    others = [tensor for tensor in inputs if tensor.name not in pairs and "encoder" not in tensor.name.lower()]
    masks = [t.name for t in others if "mask" in t.name.lower() and t.dims and isinstance(t.dims[-1], str)]
    sequences = [t for t in others if len(t.dims or ()) > 1 and not re.search("mask|position|past", t.name.lower())]
    if not caches or not sequences:
        return None
    return Decoder(
        tokens=sequences[0].name,
        caches=caches,
        cache_axes={name: _length_axis(by_name[name]) for name in caches},
        mask=next(iter(masks), None),
        positions=next((t.name for t in others if "position" in t.name.lower() and t.dims), None),
        switch=next((t.name for t in others if "use_cache" in t.name.lower()), None),
    )


def tied(inputs: Sequence[Declared], decoder: Decoder) -> list[Declared]:
    """All caches have one length, the positions have that of the tokens, and the mask has the sum of both."""
    dims = {tensor.name: list(tensor.dims or ()) for tensor in inputs}
    first, axis = next(iter(decoder.cache_axes.items()))
    new, past = dims[decoder.tokens][1], dims[first][axis]
    past = "past" if past == new else past
    for name, axis in decoder.cache_axes.items():
        dims[name][axis] = past
    if decoder.mask:
        dims[decoder.mask][-1] = f"{past} + {new}"
    if decoder.positions and isinstance(dims[decoder.positions][-1], str):
        dims[decoder.positions][-1] = new if isinstance(new, str) else dims[decoder.positions][-1]
    return [dataclasses.replace(tensor, dims=tuple(dims[tensor.name])) for tensor in inputs]


def _length_axis(cache: Declared) -> int:
    """The last dynamic axis that is not the batch; 0 if there is none."""
    dynamic = [i for i, dim in enumerate(cache.dims or ()) if isinstance(dim, str) and "batch" not in dim.lower()]
    named = [index for index in dynamic if re.search("past|seq|len", str((cache.dims or ())[index]).lower())]
    return max(named or dynamic, default=0)
