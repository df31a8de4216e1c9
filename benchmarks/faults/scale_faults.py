"""Faults in the scales of a quantized graph."""

import numpy as np
from injector import fault, needed, one_of, some_of

FAULTS = {}
_quantized = fault(FAULTS, after_conversion=True, precisions=("int8", "fp8"))
_int8 = fault(FAULTS, after_conversion=True, precisions=("int8",))


def _quantizers(graph, of_weights):
    return needed([node for node in graph.nodes("QuantizeLinear") if (node.input[0] in graph.constants) == of_weights])


def _change_dequantizer(graph, quantizer, index, function):
    """Changes the scale (input 1) or the zero point (input 2) on the way back only."""
    for node in graph.readers(quantizer.output[0]):
        node.input[index] = graph.constant(graph.array(node.input[index]))
        graph.change(node.input[index], function)


@_quantized
def stale_calibration(graph, strength, random):
    """Every range is too small, as if it came from quieter data."""
    for node in _quantizers(graph, of_weights=False):
        graph.change(node.input[1], lambda scale: scale * 0.03 ** (strength**0.5 * random.uniform(0.5, 1)))


@_quantized
def one_range_too_small(graph, strength, random):
    node = one_of(_quantizers(graph, of_weights=False), random)
    graph.change(node.input[1], lambda scale: scale * 0.01 / strength)


@_int8
def ranges_set_by_an_outlier(graph, strength, random):
    """Every range is too large, so few of the 255 steps are used."""
    for node in _quantizers(graph, of_weights=False):
        graph.change(node.input[1], lambda scale: scale * (1 + 64 * strength))


@_quantized
def unequal_scales(graph, strength, random):
    """Some tensors are dequantized with another scale than they were quantized with."""
    for node in some_of(_quantizers(graph, of_weights=False), 1 / 6, random):
        _change_dequantizer(graph, node, 1, lambda scale: scale * (1 - 0.9 * strength))


@_quantized
def scales_of_other_channels(graph, strength, random):
    """A share of the weights' channels is dequantized with the scale of the channel before."""

    def shifted(scales):
        return np.where(random.rand(*scales.shape) < strength, np.roll(scales, 1), scales)

    for node in _quantizers(graph, of_weights=True):
        _change_dequantizer(graph, node, 1, shifted)


@_int8
def wrong_zero_point(graph, strength, random):
    for node in some_of(_quantizers(graph, of_weights=False), 1 / 6, random):
        _change_dequantizer(graph, node, 2, lambda zero: zero + round(48 * strength))
