"""From the evidence about one engine to its explanation."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tritongen.engines.attention import attention_use
from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import read_layer
from tritongen.engines.sparsity import count_kernels, sparse_layers
from tritongen.errors import BadInput
from tritongen.records.base import Precision
from tritongen.records.engine import Explanation, Layer, Share, Summary

if TYPE_CHECKING:
    from tritongen.engines.graph_facts import GraphFacts

OVERHEADS = {"reformat": "reformats", "qdq": "unfused Q/DQ", "cast": "casts"}


def explanation_of(
    name: str, facts: EngineFacts, graph: "GraphFacts | None" = None, precision: Precision | None = None
) -> Explanation:
    layers = _timed_layers(name, facts)
    is_timed = any(layer.ms for layer in layers)
    total = sum(layer.ms or 0 for layer in layers) if is_timed else None
    by_precision, by_overhead = defaultdict(list), defaultdict(list)
    for layer in layers:
        if layer.role == "idle" and not layer.ms:
            continue
        if layer.role in OVERHEADS:
            by_overhead[OVERHEADS[layer.role]].append(layer)
        elif layer.role == "idle":
            by_precision["no kernel"].append(layer)
        elif layer.precision and layer.role != "opaque":
            by_precision[str(layer.precision)].append(layer)
        else:  # The types at the ends of a compiled block say nothing of what is inside.
            by_precision["unknown"].append(layer)
    sparsity = sparse_layers(layers, facts, graph.weighted if graph else None)
    attention = attention_use(layers, facts, graph.attention if graph else None, precision)
    marked = [layer.sparse_weights for layer in layers if layer.sparse_weights is not None]
    sparse_weights = sum(marked) if marked else None
    if graph:
        sparse_weights = sum(weighted.pruned for weighted in graph.weighted)
    summary = Summary(
        layers=len(facts.layers) if facts.layers is not None else len(layers) or None,
        reformats=sum(layer.kind in ("Reformat", "MyelinReformat") for layer in layers) if facts.is_detailed else None,
        fused_attention=None if attention.fused is None else sum(attention.fused.values()),
        sparse_weights=sparse_weights,
        sparse_kernels=count_kernels(layers, facts, sparsity),
    )
    return Explanation(
        name=name,
        precision=precision,
        arch=facts.arch,
        device=facts.device,
        tensorrt=facts.tensorrt,
        summary=summary,
        ms=facts.ms,
        shapes=facts.shapes,
        precisions=_shares(by_precision.items(), total),
        overheads=_shares(by_overhead.items(), total),
        sparsity=sparsity,
        attention=attention,
        layers=tuple(layers),
    )


def _timed_layers(name: str, facts: EngineFacts) -> list[Layer]:
    """Give each layer its time from the profile, by name, and in order where a name repeats.

    A time that belongs to no known layer becomes a layer of its own.
    """
    pending: dict[str, deque[float]] = defaultdict(deque)
    for layer_name, ms in facts.times:
        pending[layer_name].append(ms)
    layers = [
        layer.updated(ms=pending[layer.name].popleft()) if pending[layer.name] else layer
        for layer in facts.layers or ()
    ]
    unmatched = [read_layer(key).updated(ms=ms) for key, times in pending.items() for ms in times]
    if layers and 2 * len(unmatched) > len(facts.times) and all(layer.role != "opaque" for layer in layers):
        message = f"Only {len(facts.times) - len(unmatched)} of the profile's {len(facts.times)} layers are in it."
        raise BadInput("profile-mismatch", name, message, "Export both from the same engine.")
    return layers + unmatched


def _shares(groups: Iterable[tuple[str, Sequence[Layer]]], total: float | None) -> tuple[Share, ...]:
    shares = []
    for name, layers in groups:
        ms = sum(layer.ms or 0 for layer in layers)
        shares.append(
            Share(name=name, layers=len(layers), ms=ms if total else None, time_share=ms / total if total else None)
        )
    return tuple(sorted(shares, key=lambda share: (-(share.ms or 0), -share.layers, share.name)))
