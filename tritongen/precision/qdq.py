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


def insert_qdq(
    bench: Workbench,
    precision: str,
    sites: Sequence[Site],
    observed: Mapping[str, Observed],
    divisors: Mapping[str, Array],
) -> dict[str, list[str]]:
    """Returns, for each site, the nodes that were put before it."""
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
                node.input[1] = pair(name, np.abs(weight).max(axis=others), site.channel_axis)
                feeding[node.name] += [each.name for each in nodes[-2:]]
        nodes.append(node)
    bench.set_nodes(nodes)
    return feeding
