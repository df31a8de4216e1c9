"""Writes symmetric Q/DQ pairs: one scale for an activation, and one for each output channel of a weight."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from tritongen.data.arrays import Array
from tritongen.graph.nodes import replace_nodes
from tritongen.precision.bodies import innermost_first
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import element_type
from tritongen.precision.placement import Site
from tritongen.precision.ranges import Observed, rounded_up
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_SMALLEST_SCALE = 2.0**-14
"""The least normal FP16 number. In an FP16 graph the scales are FP16, and so may their reciprocals be."""
_LEAST_FACTOR = 0.25
"""A node whose output passes a quarter of FP16's range stays in FP32, so dividing by this cannot overflow."""
_MOST_FACTOR = 2.0**14


def insert_qdq(
    bench: EditableGraph,
    precision: Precision,
    sites: Sequence[Site],
    observed: Mapping[str, Observed],
    divisors: Mapping[str, Array],
    *,
    scales_apart: bool = False,
    smooths_in_3d: bool = False,
) -> dict[str, list[str]]:
    """Returns, for each site, the nodes that were put around it.

    Given a scale for each channel of a matrix, TensorRT-RTX stores the unscaled sums in FP16, where they overflow.
    With `scales_apart`, the matrix has one scale, which the kernel applies itself, and a Mul does the rest.

    TensorRT 8 merges a Mul by channel of a 2-D tensor with the quantization after it, and then fails to build. With
    `smooths_in_3d`, such a tensor has a third axis while it is smoothed.
    """
    traits = PRECISIONS[precision]
    dtype, top = onnx.helper.tensor_dtype_to_np_dtype(element_type(precision)), traits.largest
    by_node, nodes = {site.node: site for site in sites}, []
    made: dict[str, tuple[str, list[str]]] = {}
    feeding: dict[str, list[str]] = {}
    levels = _levels(bench, sites, divisors, top * _SMALLEST_SCALE) if scales_apart else {}
    chained = _straight_from_matrices(bench, sites) if scales_apart and traits.is_integer else set()

    def pair(name: str, limit: Array, axis: int | None) -> str:
        scale = rounded_up(np.maximum(limit / top, np.float32(_SMALLEST_SCALE)))
        settings = [
            bench.put(bench.fresh(f"{name}/scale"), scale),
            bench.put(bench.fresh(f"{name}/zero"), np.zeros(scale.shape, dtype)),
        ]
        narrow, wide = bench.fresh(f"{name}/{precision}"), bench.fresh(f"{name}/dequantized")
        along = {} if axis is None else {"axis": axis}
        nodes.append(bench.node("QuantizeLinear", [name, *settings], narrow, **along))
        nodes.append(bench.node("DequantizeLinear", [narrow, *settings], wide, **along))
        return wide

    def activation(name: str) -> tuple[str, list[str]]:
        if name not in made:  # One pair for all readers, or TensorRT would quantize the tensor once for each.
            start, source = len(nodes), name
            if name in divisors:
                nodes.extend(_smoothing(bench, name, divisors[name], smooths_in_3d and len(observed[name].shape) == 2))
                source = nodes[-1].output[0]
            limit = np.array(observed[name].limit, np.float32)
            if name in chained:
                ends = [bench.put(bench.fresh(f"{name}/end"), np.array(sign * rounded_up(limit))) for sign in (-1, 1)]
                nodes.append(bench.node("Clip", [source, *ends], source := bench.fresh(f"{name}/clipped")))
            made[name] = pair(source, limit, None), [node.name for node in nodes[start:]]
        return made[name]

    # A pair stays in the graph of the node that reads it, since TensorRT does not fuse across a body's border.
    for graph in innermost_first(bench.graph):
        for node in graph.node:
            after: list[onnx.NodeProto] = []
            if site := by_node.get(node.name):
                feeding[node.name] = []
                for index, name in zip(site.activations, site.tensors, strict=True):
                    node.input[index], added = activation(name)
                    feeding[node.name] += added
                if site.weight and site.channel_axis is not None:
                    weight, name = _smoothed(bench, site, divisors), site.weight
                    limits = _channel_limits(weight, site)
                    if scales_apart and _is_matrix(bench, site):
                        level = levels[site.tensors[0]]
                        weight, after = _levelled(bench, node, weight, limits / level, site.channel_axis)
                        name = bench.put(bench.fresh(f"{name}/levelled"), weight)
                        node.input[1] = pair(name, np.array(level if after else limits.max(), np.float32), None)
                    else:
                        if site.tensors[0] in divisors:
                            name = bench.put(bench.fresh(f"{name}/smoothed"), weight)
                        node.input[1] = pair(name, limits, site.channel_axis)
                    feeding[node.name] += [added.name for added in [*nodes[-2:], *after]]
            nodes += [node, *after]
        replace_nodes(graph, nodes)
        nodes.clear()
        made.clear()
    return feeding


def _smoothing(bench: EditableGraph, name: str, divisors: Array, adds_an_axis: bool) -> list[onnx.NodeProto]:
    factors, smoothed = bench.put(bench.fresh(f"{name}/smoothing"), 1 / divisors), bench.fresh(f"{name}/smoothed")
    if not adds_an_axis:
        return [bench.node("Mul", [name, factors], smoothed)]
    axis = bench.put(bench.fresh(f"{name}/axis"), np.array([1], np.int64))
    before, after = bench.fresh(f"{name}/3d"), bench.fresh(f"{name}/smoothed_3d")
    return [
        bench.node("Unsqueeze", [name, axis], before),
        bench.node("Mul", [before, factors], after),
        bench.node("Squeeze", [after, axis], smoothed),
    ]


def _straight_from_matrices(bench: EditableGraph, sites: Sequence[Site]) -> set[str]:
    """The tensors that a quantized matrix gives with nothing but constant factors in between.

    Where a Mul by channel is then quantized to INT8, TensorRT-RTX fuses the three and drops the matrix's scale, and
    most values saturate. A Clip to the range, which quantizing implies anyway, keeps them apart.
    """
    matrices, found = {site.node for site in sites if _is_matrix(bench, site)}, set()
    for node in bench.nodes():
        others = [name for name in node.input if name not in bench.weights]
        is_factor = node.op_type in ("Mul", "Div", "Identity") and len(others) == 1
        if node.name in matrices or (is_factor and others[0] in found):
            found.add(node.output[0])
    return found


def _smoothed(bench: EditableGraph, site: Site, divisors: Mapping[str, Array]) -> Array:
    weight, divisor = bench.array(site.weight or ""), divisors.get(site.tensors[0])
    return weight if divisor is None else weight * np.expand_dims(divisor, site.channel_axis or 0)


def _channel_limits(weight: Array, site: Site) -> Array:
    return np.asarray(np.abs(weight).max(axis=tuple(axis for axis in range(weight.ndim) if axis != site.channel_axis)))


def _levels(
    bench: EditableGraph, sites: Sequence[Site], divisors: Mapping[str, Array], floor: float
) -> dict[str, float]:
    """For each tensor that matrices read, the range that all their channels are brought to: the least usual one.

    Such matrices, like attention's query, key and value, need equal scales. With others, TensorRT-RTX either runs them
    apart, or joins them and leaves the sums unscaled.
    """
    limits = defaultdict(list)
    for site in filter(lambda site: _is_matrix(bench, site), sites):
        limits[site.tensors[0]].append(_channel_limits(_smoothed(bench, site, divisors), site))
    return {
        name: max(
            min((float(np.median(sibling[sibling > 0])) for sibling in siblings if sibling.any()), default=1),
            max(float(sibling.max()) for sibling in siblings) / _MOST_FACTOR,
            floor,
        )
        for name, siblings in limits.items()
    }


def _is_matrix(bench: EditableGraph, site: Site) -> bool:
    return bool(site.weight and len(bench.weights[site.weight].dims) == 2)


def _levelled(
    bench: EditableGraph, node: onnx.NodeProto, weight: Array, ratios: Array, axis: int
) -> tuple[Array, list[onnx.NodeProto]]:
    """The weight with each channel divided by about its ratio, and the Mul that undoes that."""
    bias = node.input[2] if len(node.input) > 2 else ""
    if bias and bias not in bench.weights:
        return weight, []
    factors = rounded_up(np.clip(ratios, _LEAST_FACTOR, _MOST_FACTOR).astype(np.float32))
    if bias:
        node.input[2] = bench.put(bench.fresh(f"{bias}/levelled"), bench.array(bias) / factors)
    output, node.output[0] = node.output[0], bench.fresh(f"{node.output[0]}/levelled")
    restore = bench.node("Mul", [node.output[0], bench.put(bench.fresh(f"{output}/factors"), factors)], output)
    return weight / np.expand_dims(factors, 1 - axis), [restore]
