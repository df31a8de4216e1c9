"""Pruned, eligible and chosen are three facts, each with its own evidence."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import nodes_in
from tritongen.engines.races import is_sparse_kernel
from tritongen.records.engine import Layer, SparseLayer
from tritongen.targets.arch import capability

if TYPE_CHECKING:
    from tritongen.graph.sparsity import WeightedLayer

_BREAK_EVEN_CHANNELS = 256
"""Channels below which, by NVIDIA's account, a dense kernel is usually faster."""


def sparse_layers(
    layers: Sequence[Layer], facts: EngineFacts, weighted: "Sequence[WeightedLayer] | None"
) -> tuple[SparseLayer, ...]:
    """Return the layers that are pruned, or eligible for a sparse kernel, or were given one."""
    by_node = {weights.name: weights for weights in weighted or ()}
    candidates = [layer for layer in layers if layer.role in ("product", None) or is_sparse_kernel(layer.tactic)]
    known = {name for layer in candidates for name in (layer.name, *layer.nodes)}
    # A layer that the log or the graph names may be hidden inside a compiled block.
    for name in (*(facts.eligible or ()), *(facts.chosen or ()), *(n for n, w in by_node.items() if w.pruned)):
        if name not in known:
            candidates.append(Layer(name=name, nodes=nodes_in(name)))
            known |= {name, *nodes_in(name)}
    listed = [None if names is None else set(names) for names in (facts.eligible, facts.chosen)]
    rows = []
    for layer in candidates:
        layer_weights = [by_node[node] for node in (layer.name, *layer.nodes) if node in by_node]
        pruned = any(weights.pruned for weights in layer_weights) if layer_weights else None
        eligible, chosen = (None if names is None else bool(names & {layer.name, *layer.nodes}) for names in listed)
        if layer.tactic and not chosen:
            chosen = is_sparse_kernel(layer.tactic)
        eligible = chosen or layer.sparse_weights or (layer.sparse_weights if eligible is None else eligible)
        if chosen is None and (eligible is False or any(_obstacles(facts))):
            chosen = False
        if pruned or eligible or chosen:
            channels = (layer_weights[0].inputs, layer_weights[0].outputs) if layer_weights else layer.channels
            reasons = (
                () if chosen else (*_obstacles(facts), *_race_results(layer, facts, eligible), *_hints(layer, channels))
            )
            rows.append(SparseLayer(name=layer.name, pruned=pruned, eligible=eligible, chosen=chosen, reasons=reasons))
    return tuple(rows)


def count_kernels(layers: Sequence[Layer], facts: EngineFacts, rows: Sequence[SparseLayer]) -> int | None:
    """Return the number of sparse kernels. None if a compiled block may hide one."""
    chosen = sum(bool(row.chosen) for row in rows)
    if chosen or facts.chosen is not None or any(_obstacles(facts)):
        return chosen
    hidden = [
        layer
        for layer in layers
        if layer.role == "opaque"
        or (layer.role == "product" and not layer.tactic and layer.sparse_weights is not False)
    ]
    return None if hidden or not facts.is_detailed or any(row.chosen is None for row in rows) else 0


def _obstacles(facts: EngineFacts) -> Iterator[str]:
    """Yield the reasons why no layer of this engine can have a sparse kernel."""
    if facts.sparsity_allowed is False:
        yield "it was built without the sparsity flag"
    if facts.arch and capability(facts.arch) < (8, 0):
        yield f"{facts.arch} has no sparse tensor cores"


def _race_results(layer: Layer, facts: EngineFacts, eligible: bool | None) -> Iterator[str]:
    """Yield what the builder's timings say about why a layer runs dense.

    TensorRT times only the first of several equal layers, so the others are known by the kernel that they share.
    """
    won = facts.races.get(layer.tactic or "", ()) if eligible and not any(_obstacles(facts)) else ()
    races = [race for race in won if race.layer == layer.name] or won
    if races and all(race.sparse_ms is None for race in races):
        yield "TensorRT tried no sparse kernel for its types"
    elif len(races) == 1:
        (race,) = races
        where = "" if race.layer == layer.name else f"for {race.layer}, "
        yield f"{where}TensorRT timed the best sparse kernel at {race.sparse_ms:.4g} ms, and this one at {race.ms:.4g}"


def _hints(layer: Layer, channels: tuple[int, int] | None) -> Iterator[str]:
    if layer.precision in ("fp32", "tf32"):
        yield "it runs in FP32, and sparse kernels are for FP16 and INT8"
    if channels and min(channels) < _BREAK_EVEN_CHANNELS:
        yield f"it has under {_BREAK_EVEN_CHANNELS} channels, where dense kernels tend to be faster"
    if layer.precision == "int8" and layer.output_precision not in ("int8", None):
        yield "its output is not quantized, which sparse INT8 kernels need"
