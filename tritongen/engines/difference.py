"""Two engines of one model: what changed, by ONNX node, and the most that the change could have gained."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tritongen.engines.explanation import OVERHEADS
from tritongen.engines.layers import BITS
from tritongen.records.engine import Difference, Explanation, Layer, NodeChange

_PRODUCT_NODE = re.compile(r"conv(?!ert)|matmul|gemm|linear", re.IGNORECASE)
_NOTABLE_CHANGE = 0.1


def difference(engine: Explanation, baseline: Explanation) -> Difference:
    """Compare an engine with its baseline, node by node."""
    is_reordered = not _shared_nodes(engine, baseline)
    if is_reordered:
        engine = _matched_by_order(engine, baseline)
    shared = _shared_nodes(engine, baseline)
    after, before = (_by_node(side.layers, shared) for side in (engine, baseline))
    is_timed = bool(_total_ms(engine.layers) and _total_ms(baseline.layers))
    changes = []
    for node in before | after:
        old, new = before.get(node, []), after.get(node, [])
        times = (_total_ms(old), _total_ms(new)) if is_timed else (None, None)
        is_slower_or_faster = is_timed and abs(_total_ms(new) - _total_ms(old)) > _NOTABLE_CHANGE * _total_ms(old)
        # A cheap node that only one side has was fused elsewhere on the other, which is no change of type.
        is_retyped = _types(old) != _types(new) and (bool(old and new) or node.startswith("("))
        if is_retyped or is_slower_or_faster:
            changes.append(
                NodeChange(node=node, before=_types(old), after=_types(new), before_ms=times[0], after_ms=times[1])
            )
    changes.sort(key=lambda change: -abs((change.after_ms or 0) - (change.before_ms or 0)))
    speedup = baseline.ms / engine.ms if engine.ms and baseline.ms else None
    if not speedup and is_timed:
        speedup = _total_ms(baseline.layers) / _total_ms(engine.layers)
    share, ceiling, detail = _ceiling(engine, baseline, shared)
    if is_reordered and shared:
        detail += " The nodes' names differ, so products are matched by size and order."
    if engine.shapes and baseline.shapes and engine.shapes != baseline.shapes:
        speedup = None
        detail = f"{detail} The two were timed at different shapes."
    elif speedup:
        baseline_ms = sum(overhead.ms or 0 for overhead in baseline.overheads)
        engine_ms = sum(overhead.ms or 0 for overhead in engine.overheads)
        detail += f" It runs at {speedup:.2f}× the baseline's speed."
        if baseline_ms or engine_ms:
            detail += f" Reformats, casts and unfused Q/DQ take {engine_ms:.3g} ms, against {baseline_ms:.3g}."
    return Difference(
        name=engine.name,
        baseline=baseline.name,
        changes=tuple(changes),
        speedup=speedup,
        affected_share=share,
        ceiling=ceiling,
        detail=detail.strip(),
    )


def _shared_nodes(*engines: Explanation) -> set[str]:
    return set.intersection(*({node for layer in engine.layers for node in layer.nodes} for engine in engines))


def _matched_by_order(engine: Explanation, baseline: Explanation) -> Explanation:
    """Pair the products by their order, because two exports of one network number their nodes differently."""
    baseline_nodes = defaultdict(list)
    for layer in baseline.layers:
        if layer.role == "product":
            baseline_nodes[layer.channels].append(layer.nodes)
    counts = Counter(layer.channels for layer in engine.layers if layer.role == "product")
    if counts != {channels: len(nodes) for channels, nodes in baseline_nodes.items()}:
        return engine
    layers = [
        layer.updated(nodes=baseline_nodes[layer.channels].pop(0)) if layer.role == "product" else layer
        for layer in engine.layers
    ]
    return engine.updated(layers=tuple(layers))


def _ceiling(engine: Explanation, baseline: Explanation, shared: set[str]) -> tuple[float | None, float | None, str]:
    """Return the share of the time that the change affects, the highest possible speed-up, and a description.

    This is Amdahl's law, with each product gaining as much as its type shrinks, or twofold from sparsity.
    """
    total_ms = _total_ms(baseline.layers)
    sparse = {r.name for r in engine.sparsity if r.chosen is not False or (engine.dense_ms and r.eligible is not False)}
    sparse -= {row.name for row in baseline.sparsity if row.chosen is not False}
    products = _typed_products(engine)
    if not shared and engine.layers and baseline.layers:
        return None, None, "The two have no ONNX node in common, so their layers cannot be matched."
    by_node = {node: layer for layer in products for node in layer.nodes}
    affected_ms = saved_ms = 0.0
    causes, factors, faster_ids = set(), set(), set()
    for old in _typed_products(baseline):
        new = by_node.get(_main_node(old, shared) or "") or next((by_node[n] for n in old.nodes if n in by_node), None)
        if new and old.precision and new.precision:
            shrinks = BITS[old.precision] // BITS[new.precision]
            factor = 2 if shrinks == 1 and new.name in sparse else shrinks
            if factor > 1:
                affected_ms += old.ms or 0
                saved_ms += (old.ms or 0) * (1 - 1 / factor)
                causes.add(new.precision.upper() if shrinks > 1 else "sparsity")
                factors.add(factor)
                faster_ids.add(id(new))
    if not total_ms or not causes:
        return None, None, ""
    share, ceiling = affected_ms / total_ms, total_ms / (total_ms - saved_ms)
    kernels = engine.summary.sparse_kernels
    is_applied = all(row.chosen for row in engine.sparsity if row.name in sparse) or "sparsity" not in causes
    text = "No layer runs a sparse kernel. " if "sparsity" in causes and kernels == 0 else ""
    text += (
        f"{share:.0%} of the time is in layers that {' or '.join(sorted(causes))} "
        f"{'speeds' if is_applied else 'could speed'} up; even at "
        f"{' to '.join(f'{factor}×' for factor in sorted(factors))} on those, the gain is {ceiling:.2f}×."
    )
    if faster_ms := _total_ms([layer for layer in products if id(layer) in faster_ids]):
        text += f" Those layers take {faster_ms:.3g} ms, against {affected_ms:.3g}."
    return share, ceiling, text


def _typed_products(engine: Explanation) -> list[Layer]:
    return [layer for layer in engine.layers if layer.role in ("product", "attention") and layer.precision]


def _main_node(layer: Layer, shared: set[str]) -> str | None:
    """Return the ONNX node that a layer's time is counted under: its convolution or matrix product, if it has one."""
    return min(
        (n for n in layer.nodes if n in shared),
        key=lambda n: (not _PRODUCT_NODE.search(n.rpartition("/")[2]), n),
        default=None,
    )


def _by_node(layers: Sequence[Layer], shared: set[str]) -> dict[str, list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        if layer.role != "idle":
            overhead = OVERHEADS.get(layer.role or "")
            groups[f"({overhead})" if overhead else _main_node(layer, shared) or "(unmatched)"].append(layer)
    return groups


def _types(layers: Sequence[Layer]) -> str:
    main = [layer for layer in layers if layer.role in ("product", "attention")] or layers
    types = set()
    for layer in main:
        precision = layer.precision or "unknown"
        types.add(f"{precision} fused" if layer.role == "attention" else precision)
    return ", ".join(sorted(types))


def _total_ms(layers: Sequence[Layer]) -> float:
    return sum(layer.ms or 0 for layer in layers)
