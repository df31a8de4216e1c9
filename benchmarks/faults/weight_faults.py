"""Faults in the weights, as from a bad export, a bad copy or a kernel that reads them wrongly."""

import numpy as np
from injector import fault, needed, one_of, some_of

FAULTS = {}


def _change_channels(graph, layer, function):
    """Calls `function` to edit the layer's weight in place, with the output channels on axis 0."""

    def changed(weight):
        function(np.moveaxis(weight, layer.channel_axis, 0))
        return weight

    graph.change(layer.weight, changed)


def _a_few(layers, random):
    """One layer of a small model, and several of a deep one, which would hardly miss one."""
    return some_of(layers, 1 / 6, random)


@fault(FAULTS)
def noisy_weights(graph, strength, random):
    for layer in _a_few(graph.layers, random):
        graph.change(layer.weight, lambda w: w + 2 * strength * w.std() * random.randn(*w.shape))


@fault(FAULTS)
def wrong_weight_gain(graph, strength, random):
    for layer in _a_few(graph.layers, random):
        graph.change(layer.weight, lambda w: w * (1 - 0.9 * strength))


@fault(FAULTS)
def pruned_weights(graph, strength, random):
    for layer in _a_few(graph.layers, random):
        graph.change(layer.weight, lambda w: np.where(np.abs(w) < np.quantile(np.abs(w), 0.95 * strength**0.4), 0, w))


@fault(FAULTS)
def coarse_weights(graph, strength, random):
    for layer in graph.layers:
        graph.change(layer.weight, lambda w: np.round(w / (step := np.abs(w).max() * strength)) * step)


@fault(FAULTS)
def flipped_signs(graph, strength, random):
    for layer in _a_few(graph.layers, random):
        graph.change(layer.weight, lambda w: np.where(random.rand(*w.shape) < strength / 4, -w, w))


@fault(FAULTS)
def dead_channels(graph, strength, random):
    def silence(weight):
        weight[some_of(range(len(weight)), strength / 2, random)] = 0

    for layer in _a_few(graph.layers[:-1], random):
        _change_channels(graph, layer, silence)


@fault(FAULTS)
def swapped_channels(graph, strength, random):
    def rotate(weight):
        chosen = some_of(range(len(weight)), max(strength / 2, 2 / len(weight)), random)
        weight[chosen] = weight[np.roll(chosen, 1)]

    for layer in _a_few(graph.layers[:-1], random):
        _change_channels(graph, layer, rotate)


@fault(FAULTS)
def lost_end_of_a_sum(graph, strength, random):
    """A kernel leaves out the last tile of the input channels."""

    def cut(weight):
        weight[:, -max(1, round(weight.shape[1] * strength / 2)) :] = 0

    for layer in _a_few(graph.layers[1:], random):
        _change_channels(graph, layer, cut)


@fault(FAULTS)
def lost_biases(graph, strength, random):
    """A share of every layer's biases is zero."""
    for bias in needed([layer.bias for layer in graph.layers if layer.bias]):
        graph.change(bias, lambda values: values * (random.rand(*values.shape) >= strength))


@fault(FAULTS, graded=False)
def transposed_weights(graph, strength, random):
    """One layer has its kernel's height and width, or the two axes of a square matrix, the wrong way round."""
    square = [layer for layer in graph.layers if (dims := graph.constants[layer.weight].dims)[-1] == dims[-2] > 1]
    graph.change(one_of(square, random).weight, lambda weight: weight.swapaxes(-1, -2))
