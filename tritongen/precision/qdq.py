"""Writes symmetric Q/DQ pairs: one scale for an activation, and one for each output channel of a weight."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx

from tritongen.data.arrays import Array
from tritongen.precision.placement import Site
from tritongen.precision.ranges import Observed, rounded_up
from tritongen.precision.workbench import Workbench

_FORMATS: dict[str, tuple[type, float]] = {"int8": (np.int8, 127), "fp8": (ml_dtypes.float8_e4m3fn, 448)}
_SMALLEST_SCALE = 2.0**-14
"""The least normal FP16 number. In an FP16 graph the scales are FP16, and so may their reciprocals be."""
_LEAST_FACTOR = 0.25
"""A node stays in FP32 from a quarter of FP16's range on, so its output can be divided by this."""


def insert_qdq(
    bench: Workbench,
    precision: str,
    sites: Sequence[Site],
    observed: Mapping[str, Observed],
    divisors: Mapping[str, Array],
    *,
    scales_apart: bool = False,
) -> dict[str, list[str]]:
    """Returns, for each site, the nodes that were put around it.

    Given a scale for each channel of a matrix, TensorRT-RTX stores the unscaled sums in FP16, where they overflow.
    With `scales_apart`, the matrix has one scale, which the kernel applies itself, and a Mul does the rest.
    """
    dtype, top = _FORMATS[precision]
    by_node, nodes = {site.node: site for site in sites}, []
    made: dict[str, tuple[str, list[str]]] = {}
    feeding: dict[str, list[str]] = {}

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
                source = bench.fresh(f"{name}/smoothed")
                factors = bench.put(bench.fresh(f"{name}/smoothing"), 1 / divisors[name])
                nodes.append(bench.node("Mul", [name, factors], source))
            made[name] = (
                pair(source, np.array(observed[name].limit, np.float32), None),
                [node.name for node in nodes[start:]],
            )
        return made[name]

    for node in onnx.GraphProto(node=bench.graph.node).node:
        after: list[onnx.NodeProto] = []
        if site := by_node.get(node.name):
            feeding[node.name] = []
            for index, name in zip(site.activations, site.tensors, strict=True):
                node.input[index], added = activation(name)
                feeding[node.name] += added
            if site.weight and site.channel_axis is not None:
                weight, name = bench.array(site.weight), site.weight
                if site.tensors[0] in divisors:
                    weight = weight * np.expand_dims(divisors[site.tensors[0]], site.channel_axis)
                    name = bench.put(bench.fresh(f"{name}/smoothed"), weight)
                others = tuple(axis for axis in range(weight.ndim) if axis != site.channel_axis)
                limits = np.abs(weight).max(axis=others)
                if scales_apart and node.op_type != "Conv":
                    weight, after = _levelled(bench, node, weight, limits, site.channel_axis)
                    name = bench.put(bench.fresh(f"{name}/levelled"), weight)
                    node.input[1] = pair(name, np.array(np.abs(weight).max()), None)
                else:
                    node.input[1] = pair(name, limits, site.channel_axis)
                feeding[node.name] += [each.name for each in [*nodes[-2:], *after]]
        nodes += [node, *after]
    bench.set_nodes(nodes)
    return feeding


def _levelled(
    bench: Workbench, node: onnx.NodeProto, weight: Array, limits: Array, axis: int
) -> tuple[Array, list[onnx.NodeProto]]:
    """The weight with every channel brought to one range, and the Mul that undoes that."""
    bias = node.input[2] if len(node.input) > 2 else ""
    usual = np.median(limits[limits > 0]) if limits.any() else 1
    if bias and bias not in bench.weights:
        return weight, []
    factors = rounded_up(np.clip(limits / usual, _LEAST_FACTOR, 2.0**14).astype(np.float32))
    if bias:
        node.input[2] = bench.put(bench.fresh(f"{bias}/levelled"), bench.array(bias) / factors)
    output, node.output[0] = node.output[0], bench.fresh(f"{node.output[0]}/levelled")
    restore = bench.node("Mul", [node.output[0], bench.put(bench.fresh(f"{output}/factors"), factors)], output)
    return weight / np.expand_dims(factors, 1 - axis), [restore]
