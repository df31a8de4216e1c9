"""Two engines of one model: what changed, by ONNX node, and the most that the change could have gained."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tritongen.engines.explanation import OVERHEADS
from tritongen.engines.layers import BITS
from tritongen.records.engine import Difference, Explanation, Layer, NodeChange

_HEAVY = re.compile(r"conv(?!ert)|matmul|gemm|linear", re.IGNORECASE)
_NOTICED = 0.1


def difference(engine: Explanation, baseline: Explanation) -> Difference:
    is_reordered = not _shared(engine, baseline)
    engine = _matched_by_order(engine, baseline) if is_reordered else engine
    shared = _shared(engine, baseline)
    after, before = (_by_node(side.layers, shared) for side in (engine, baseline))
    is_timed = bool(_ms(engine.layers) and _ms(baseline.layers))
    changes = []
    for node in before | after:
        old, new = before.get(node, []), after.get(node, [])
        times = (_ms(old), _ms(new)) if is_timed else (None, None)
        is_slower_or_faster = is_timed and abs(_ms(new) - _ms(old)) > _NOTICED * _ms(old)
        # A cheap node that only one side has was fused elsewhere on the other, which is no change of type.
        is_retyped = _types(old) != _types(new) and (bool(old and new) or node.startswith("("))
        if is_retyped or is_slower_or_faster:
            changes.append(
                NodeChange(node=node, before=_types(old), after=_types(new), before_ms=times[0], after_ms=times[1])
            )
    changes.sort(key=lambda change: -abs((change.after_ms or 0) - (change.before_ms or 0)))
    speedup = baseline.ms / engine.ms if engine.ms and baseline.ms else None
    speedup = speedup or (_ms(baseline.layers) / _ms(engine.layers) if is_timed else None)
    share, ceiling, detail = _ceiling(engine, baseline, shared)
    detail += " The nodes' names differ, so products are matched by size and order." * (is_reordered and bool(shared))
    if engine.shapes and baseline.shapes and engine.shapes != baseline.shapes:
        speedup, detail = None, f"{detail} The two were timed at different shapes."
    elif speedup:
        costs = [sum(overhead.ms or 0 for overhead in side.overheads) for side in (baseline, engine)]
        detail += f" It runs at {speedup:.2f}× the baseline's speed."
        detail += " Reformats, casts and unfused Q/DQ take {:.3g} ms, against {:.3g}.".format(*costs[::-1]) * any(costs)
    return Difference(
        name=engine.name,
        baseline=baseline.name,
        changes=tuple(changes),
        speedup=speedup,
        affected_share=share,
        ceiling=ceiling,
        detail=detail.strip(),
    )


def _shared(*engines: Explanation) -> set[str]:
    return set.intersection(*({node for layer in engine.layers for node in layer.nodes} for engine in engines))


def _matched_by_order(engine: Explanation, baseline: Explanation) -> Explanation:
    """Pairs the products by their order, because two exports of one network number their nodes differently."""
    theirs = defaultdict(list)
    for layer in (layer for layer in baseline.layers if layer.role == "product"):
        theirs[layer.channels].append(layer.nodes)
    if Counter(e.channels for e in engine.layers if e.role == "product") != {k: len(v) for k, v in theirs.items()}:
        return engine
    layers = [e.updated(nodes=theirs[e.channels].pop(0)) if e.role == "product" else e for e in engine.layers]
    return engine.updated(layers=tuple(layers))


def _ceiling(engine: Explanation, baseline: Explanation, shared: set[str]) -> tuple[float | None, float | None, str]:
    """Amdahl's law, with each product gaining as much as its type shrinks, or twofold from sparsity."""
    total = _ms(baseline.layers)
    sparse = {r.name for r in engine.sparsity if r.chosen is not False or (engine.dense_ms and r.eligible is not False)}
    sparse -= {row.name for row in baseline.sparsity if row.chosen is not False}
    products = [layer for layer in engine.layers if layer.role in ("product", "attention") and layer.precision]
    if not shared and engine.layers and baseline.layers:
        return None, None, "The two have no ONNX node in common, so their layers cannot be matched."
    of_node = {node: layer for layer in products for node in layer.nodes}
    affected, saved, causes, factors, now = 0.0, 0.0, set(), set(), set()
    for old in (layer for layer in baseline.layers if layer.role in ("product", "attention") and layer.precision):
        new = of_node.get(_anchor(old, shared) or "") or next((of_node[n] for n in old.nodes if n in of_node), None)
        if new and old.precision and new.precision:
            shrinks = BITS[old.precision] // BITS[new.precision]
            factor = shrinks if shrinks > 1 else 2 if shrinks == 1 and new.name in sparse else 1
            if factor > 1:
                affected, saved = affected + (old.ms or 0), saved + (old.ms or 0) * (1 - 1 / factor)
                causes.add(new.precision.upper() if shrinks > 1 else "sparsity")
                factors.add(factor)
                now.add(id(new))
    if not total or not causes:
        return None, None, ""
    share, ceiling = affected / total, total / (total - saved)
    kernels = engine.summary.sparse_kernels
    is_applied = all(row.chosen for row in engine.sparsity if row.name in sparse) or "sparsity" not in causes
    text = "No layer runs a sparse kernel. " if "sparsity" in causes and kernels == 0 else ""
    text += (
        f"{share:.0%} of the time is in layers that {' or '.join(sorted(causes))} "
        f"{'speeds' if is_applied else 'could speed'} up; even at "
        f"{' to '.join(f'{factor}×' for factor in sorted(factors))} on those, the gain is {ceiling:.2f}×."
    )
    if taken := _ms([layer for layer in products if id(layer) in now]):
        text += f" Those layers take {taken:.3g} ms, against {affected:.3g}."
    return share, ceiling, text


def _anchor(layer: Layer, shared: set[str]) -> str | None:
    """The node that a layer is booked under: its product, if it has one."""
    return min(
        (n for n in layer.nodes if n in shared),
        key=lambda n: (not _HEAVY.search(n.rpartition("/")[2]), n),
        default=None,
    )


def _by_node(layers: Sequence[Layer], shared: set[str]) -> dict[str, list[Layer]]:
    groups = defaultdict(list)
    for layer in (layer for layer in layers if layer.role != "idle"):
        overhead = OVERHEADS.get(layer.role or "")
        groups[f"({overhead})" if overhead else _anchor(layer, shared) or "(unmatched)"].append(layer)
    return groups


def _types(layers: Sequence[Layer]) -> str:
    main = [layer for layer in layers if layer.role in ("product", "attention")] or layers
    return ", ".join(
        sorted({(layer.precision or "unknown") + " fused" * (layer.role == "attention") for layer in main})
    )


def _ms(layers: Sequence[Layer]) -> float:
    return sum(layer.ms or 0 for layer in layers)
