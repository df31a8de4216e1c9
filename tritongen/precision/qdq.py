"""Writes symmetric Q/DQ pairs: one scale for an activation, and one for each output channel of a weight."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tritongen.data.arrays import Array
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import element_type
from tritongen.precision.placement import Site
from tritongen.precision.ranges import Observed, rounded_up
from tritongen.precision.values import array_of, dims_of, input_of, inputs_of, is_weight, name_of, rename_apart
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_SMALLEST_SCALE = 2.0**-14
"""The least normal FP16 number. In an FP16 graph the scales are FP16, and so may their reciprocals be."""
_LEAST_FACTOR = 0.25
"""A node whose output passes a quarter of FP16's range stays in FP32, so dividing by this cannot overflow."""
_MOST_FACTOR = 2.0**14


def insert_qdq(
    graph: EditableGraph,
    precision: Precision,
    sites: Sequence[Site],
    observed: Mapping[str, Observed],
    divisors: Mapping[str, Array],
    *,
    scales_apart: bool = False,
    smooths_in_3d: bool = False,
) -> dict[str, list[str]]:
    """Quantize the sites, and return the names of the nodes that were put around each.

    Given a scale for each channel of a matrix, TensorRT-RTX stores the unscaled sums in FP16, where they overflow.
    With `scales_apart`, the matrix has one scale, which the kernel applies itself, and a Mul does the rest.

    TensorRT 8 merges a Mul by channel of a 2-D tensor with the quantization after it, and then fails to build. With
    `smooths_in_3d`, such a tensor has a third axis while it is smoothed.
    """
    traits, by_node = PRECISIONS[precision], {site.node: site for site in sites}
    levels = _levels(sites, divisors, traits.largest * _SMALLEST_SCALE) if scales_apart else {}
    clipped = _straight_from_matrices(graph, sites) if scales_apart and traits.is_integer else set()

    def pair(value: ir.Value, limit: Array, **axis: int) -> list[ir.Node]:
        scale = rounded_up(np.maximum(limit / traits.largest, np.float32(_SMALLEST_SCALE)))
        settings = [
            graph.add_weight(f"{value.name}/scale", scale),
            graph.add_weight(f"{value.name}/zero", np.zeros(scale.shape, element_type(precision).numpy())),
        ]
        narrow = graph.new_node("QuantizeLinear", [value, *settings], f"{value.name}/{precision}", **axis)
        wide = graph.new_node("DequantizeLinear", [*narrow.outputs, *settings], f"{value.name}/dequantized", **axis)
        return [narrow, wide]

    def activation_nodes(value: ir.Value) -> list[ir.Node]:
        name, nodes = name_of(value), []
        if name in divisors:
            nodes = _smoothing(graph, value, divisors[name], smooths_in_3d and len(observed[name].shape) == 2)
            value = nodes[-1].outputs[0]
        limit = np.array(observed[name].limit, np.float32)
        if name in clipped:
            ends = [graph.add_weight(f"{name}/end", np.array(sign * rounded_up(limit))) for sign in (-1, 1)]
            nodes.append(graph.new_node("Clip", [value, *ends], f"{name}/clipped"))
            value = nodes[-1].outputs[0]
        return nodes + pair(value, limit)

    def quantize_weight(node: ir.Node, site: Site) -> list[ir.Node]:
        weight, array = input_of(node, 1), _smoothed(site, divisors)
        limits = _channel_limits(array, site)
        after: list[ir.Node] = []
        if scales_apart and _is_matrix(site):
            level = levels[site.tensors[0]]
            array, after = _levelled(graph, node, array, limits / level, site.channel_axis)
            weight = graph.add_weight(f"{weight.name}/levelled", array)
            before = pair(weight, np.array(level if after else limits.max(), np.float32))
        else:
            if site.tensors[0] in divisors:
                weight = graph.add_weight(f"{weight.name}/smoothed", array)
            before = pair(weight, limits, axis=site.channel_axis)
        node.prepend(before)
        node.append(after)
        node.replace_input_with(1, before[-1].outputs[0])
        return before + after

    added: dict[str, list[str]] = defaultdict(list)
    # A pair stays in the graph of the node that reads it, since TensorRT does not fuse across a body's border.
    for scope in [*graph.scopes()[1:], graph.main]:
        # All readers share one pair, or TensorRT would quantize the tensor once for each.
        shared: dict[ir.Value, list[ir.Node]] = {}
        for node in list(scope):
            if not (site := by_node.get(name_of(node))):
                continue
            for index in site.activations:
                value = input_of(node, index)
                if value not in shared:
                    shared[value] = activation_nodes(value)
                    node.prepend(shared[value])
                node.replace_input_with(index, shared[value][-1].outputs[0])
                added[site.node] += map(name_of, shared[value])
            if site.weight:
                added[site.node] += map(name_of, quantize_weight(node, site))
    return added


def _smoothing(graph: EditableGraph, value: ir.Value, divisors: Array, adds_an_axis: bool) -> list[ir.Node]:
    name = value.name
    factors = graph.add_weight(f"{name}/smoothing", 1 / divisors)
    if not adds_an_axis:
        return [graph.new_node("Mul", [value, factors], f"{name}/smoothed")]
    axis = graph.add_weight(f"{name}/axis", np.array([1], np.int64))
    unsqueeze = graph.new_node("Unsqueeze", [value, axis], f"{name}/3d")
    multiply = graph.new_node("Mul", [unsqueeze.outputs[0], factors], f"{name}/smoothed_3d")
    return [unsqueeze, multiply, graph.new_node("Squeeze", [multiply.outputs[0], axis], f"{name}/smoothed")]


def _straight_from_matrices(graph: EditableGraph, sites: Sequence[Site]) -> set[str]:
    """Return the tensors that a quantized matrix gives with nothing but constant factors in between.

    Where a Mul by channel is then quantized to INT8, TensorRT-RTX fuses the three and drops the matrix's scale, and
    most values saturate. A Clip to the range, which quantizing implies anyway, keeps them apart.
    """
    matrices, tensors = {site.node for site in sites if _is_matrix(site)}, set()
    for node in graph.nodes():
        activations = [value for value in inputs_of(node) if not is_weight(value)]
        is_factor = node.op_type in ("Mul", "Div", "Identity") and len(activations) == 1
        if node.name in matrices or (is_factor and activations[0].name in tensors):
            tensors.add(name_of(node.outputs[0]))
    return tensors


def _smoothed(site: Site, divisors: Mapping[str, Array]) -> Array:
    assert site.weight
    weight, divisor = array_of(site.weight), divisors.get(site.tensors[0])
    return weight if divisor is None else weight * np.expand_dims(divisor, site.channel_axis)


def _channel_limits(weight: Array, site: Site) -> Array:
    return np.asarray(np.abs(weight).max(axis=tuple(axis for axis in range(weight.ndim) if axis != site.channel_axis)))


def _levels(sites: Sequence[Site], divisors: Mapping[str, Array], floor: float) -> dict[str, float]:
    """Return, for each tensor that matrices read, the range that all their channels are brought to: the least median.

    Such matrices, like attention's query, key and value, need equal scales. With others, TensorRT-RTX either runs them
    apart, or joins them and leaves the sums unscaled.
    """
    limits = defaultdict(list)
    for site in filter(_is_matrix, sites):
        limits[site.tensors[0]].append(_channel_limits(_smoothed(site, divisors), site))
    return {
        name: max(
            min((float(np.median(sibling[sibling > 0])) for sibling in siblings if sibling.any()), default=1),
            max(float(sibling.max()) for sibling in siblings) / _MOST_FACTOR,
            floor,
        )
        for name, siblings in limits.items()
    }


def _is_matrix(site: Site) -> bool:
    return site.weight is not None and len(dims_of(site.weight)) == 2


def _levelled(
    graph: EditableGraph, node: ir.Node, weight: Array, ratios: Array, axis: int
) -> tuple[Array, list[ir.Node]]:
    """Return the weight with each channel divided by about its ratio, and the Mul that undoes that."""
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    if bias and not is_weight(bias):
        return weight, []
    factors = rounded_up(np.clip(ratios, _LEAST_FACTOR, _MOST_FACTOR).astype(np.float32))
    if bias:
        node.replace_input_with(2, graph.add_weight(f"{bias.name}/levelled", array_of(bias) / factors))
    levelled = node.outputs[0]
    output = rename_apart(levelled, graph.unique_name(f"{levelled.name}/levelled"))
    restore = graph.new_node("Mul", [levelled, graph.add_weight(f"{output.name}/factors", factors)], output)
    return weight / np.expand_dims(factors, 1 - axis), [restore]
