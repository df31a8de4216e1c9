"""Recognises a decoder by its cache, and ties together the axes that exporters name loosely or not at all."""

import dataclasses
import re
from collections.abc import Sequence
from itertools import product

from tritongen.findings import Finding
from tritongen.graph.axes import Axes, Sizes, Span, Spans
from tritongen.graph.declared import Declared
from tritongen.graph.search import Search
from tritongen.graph.state_pairs import carried_pairs
from tritongen.records.interface import Decoder


def find_decoder(inputs: Sequence[Declared], outputs: Sequence[Declared]) -> Decoder | None:
    """Recognise a decoder by its tensors' names. Running the model decides whether its cache really grows."""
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
        encoder_caches={name: output for name, output in pairs.items() if "encoder" in name},
        mask=next(iter(masks), None),
        positions=next(
            (t.name for t in others if "position" in t.name.lower() and isinstance((t.dims or [0])[-1], str)), None
        ),
        switch=next((t.name for t in others if "use_cache" in t.name.lower()), None),
    )


def tied(inputs: Sequence[Declared], decoder: Decoder) -> list[Declared]:
    """Tie the axes: all caches have one length, the positions have that of the tokens, and the mask has the sum."""
    dims = {tensor.name: list(tensor.dims or ()) for tensor in inputs}
    first, axis = next(iter(decoder.cache_axes.items()))
    new, past = dims[decoder.tokens][1], dims[first][axis]
    past = "past" if past == new else past
    for name, axis in decoder.cache_axes.items():
        dims[name][axis] = past
    if decoder.mask:
        dims[decoder.mask][-1] = f"{past} + {new}"
    if decoder.positions and len(dims[decoder.positions]) > 1 and isinstance(new, str):
        dims[decoder.positions][-1] = new
    return [dataclasses.replace(tensor, dims=tuple(dims[tensor.name])) for tensor in inputs]


def _step_axes(axes: Axes, decoder: Decoder) -> tuple[int | str, str]:
    """Return the axis of the new tokens, and that of the cache."""
    dims = {tensor.name: tensor.dims or () for tensor in axes.inputs}
    cache, axis = next(iter(decoder.cache_axes.items()))
    return dims[decoder.tokens][1], str(dims[cache][axis])


def grows(search: Search, decoder: Decoder) -> bool:
    """Does each cache come out longer than it went in, by the number of new tokens?"""
    axes, axis_of = search.axes, decoder.cache_axes
    for rules, size in product(search.hints.value_rules(axes.inputs), (2, 1)):
        search.values = rules
        feed = search.feed(dict.fromkeys(axes.names, size) | dict.fromkeys(axes.leading, 1) | search.dictated)
        if outputs := search.run(feed).outputs:
            added = feed[decoder.tokens].shape[1]
            return all(
                outputs[output].shape[axis_of[name] :][:1] == (feed[name].shape[axis_of[name]] + added,)
                for name, output in decoder.caches.items()
            )
    return False


def inner_batch(axes: Axes, decoder: Decoder, most: int) -> Spans:
    """Return the span of a batch that would pass for a length, as in a cache that stacks keys and values."""
    rows = next(tensor.dims or () for tensor in axes.inputs if tensor.name == decoder.tokens)[0]
    return {rows: Span(1, 1, most)} if isinstance(rows, str) and rows not in axes.leading else {}


def with_later_steps(observed: Spans, axes: Axes, decoder: Decoder) -> Spans:
    """Widen spans that were observed on first steps only, which show no cache and no step of one token."""
    new, past = _step_axes(axes, decoder)
    if observed[past].max:
        return observed
    return {name: span._replace(min=1) if name == new else span for name, span in observed.items() if name != past}


def decoding_spans(search: Search, base: Sizes, spans: Spans, decoder: Decoder) -> Spans:
    """Return spans in which the first step has an empty cache, and the usual step has one new token."""
    (new, past), adjusted = _step_axes(search.axes, decoder), {}
    if search.attempt(base | {past: 0}).ok:
        adjusted[past] = spans[past]._replace(min=0)
    if isinstance(new, str) and spans[new].min == 1:
        adjusted[new] = spans[new]._replace(opt=1)
    return adjusted


def first_step_warning(search: Search, base: Sizes, spans: Sequence[Spans], decoder: Decoder) -> list[Finding]:
    past, cache = _step_axes(search.axes, decoder)[1], next(iter(decoder.caches))
    if any(profile[past].min == 0 for profile in spans) or not search.values or not search.attempt(base | {past: 0}).ok:
        return []
    sizes = search.axes.profile(spans[0] | {past: spans[0][past]._replace(min=0)})[cache]
    message = "Its shapes allow no empty cache, so a plan cannot take a sequence's first step, and none is validated."
    return [Finding("first-step-excluded", "warning", search.axes.subject, message, f"Start at 0: {cache}={sizes}.")]


def _length_axis(cache: Declared) -> int:
    """Return the last dynamic axis that is not the batch, or 0 if there is none."""
    dynamic = [i for i, dim in enumerate(cache.dims or ()) if isinstance(dim, str) and "batch" not in dim.lower()]
    named = [index for index in dynamic if re.search("past|seq|len", str((cache.dims or ())[index]).lower())]
    return max(named or dynamic, default=0)
