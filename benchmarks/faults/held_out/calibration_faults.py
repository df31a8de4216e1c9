"""Faults in how a quantized graph rounds, and in where its ranges came from."""

import numpy as np
from injector import fault, needed, one_of, some_of

FAULTS = {}
_quantized = fault(FAULTS, after_conversion=True, precisions=("int8", "fp8"))
_int8 = fault(FAULTS, after_conversion=True, precisions=("int8",))


def _quantizers(graph, of_weights=False):
    return needed([node for node in graph.nodes("QuantizeLinear") if (node.input[0] in graph.constants) == of_weights])


@_int8
def rounding_down(graph, strength, random):
    """A share of the quantizers, of weights too, takes the step below and not the nearest one."""
    for node in some_of(graph.nodes("QuantizeLinear"), strength, random):
        half = graph.array(node.input[1]) / 2
        if node.input[0] in graph.constants:
            axis = next((found.i for found in node.attribute if found.name == "axis"), 1)
            graph.change(
                node.input[0], lambda w, half=half, axis=axis: np.moveaxis(np.moveaxis(w, axis, -1) - half, -1, axis)
            )
        else:
            graph.rewrite(node.input[0], lambda x, half=half: graph.op("Sub", x, half), node)


@_quantized
def range_taken_for_unsigned(graph, strength, random):
    """A tensor with both signs is quantized with too little room below zero, as if it came from a ReLU."""
    lows = [(node, graph.values(node.input[0]).min()) for node in _quantizers(graph)]
    node, low = one_of([(node, low) for node, low in lows if low < 0], random)
    graph.rewrite(node.input[0], lambda x: graph.op("Max", x, low * low.dtype.type(1 - strength**0.3)), node)


@_quantized
def ranges_of_other_tensors(graph, strength, random):
    """A share of the tensors gets another's range, as from a calibration cache whose names have moved."""
    nodes = _quantizers(graph)
    scales = [graph.array(node.input[1]) for node in nodes]
    for index in some_of(range(len(nodes)), strength, random):
        graph.change(nodes[index].input[1], lambda _, other=scales[index - 1]: other)


@_quantized
def ranges_missing_from_the_cache(graph, strength, random):
    """A share of the tensors falls back to the range from -1 to 1."""
    for node in some_of(_quantizers(graph), strength, random):
        steps = 127 if graph.array(node.input[2]).dtype == np.int8 else 448
        graph.change(node.input[1], lambda scale, steps=steps: np.full_like(scale, 1 / steps))
