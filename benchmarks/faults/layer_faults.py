"""Faults in what the layers compute, as from a wrong kernel or a wrong fusion."""

import numpy as np
from injector import fault, needed, one_of, some_of

FAULTS = {}


def _any_activation(graph, random):
    """The input of a layer other than the first, and its largest magnitude."""
    name = one_of(graph.layers[1:], random).node.input[0]
    return name, float(np.abs(graph.values(name)).max())


@fault(FAULTS)
def clipped_activations(graph, strength, random):
    name, peak = _any_activation(graph, random)
    limit = peak * 0.02 / strength**0.9
    graph.rewrite(name, lambda x: graph.op("Max", graph.op("Min", x, limit), -limit))


@fault(FAULTS)
def coarse_activations(graph, strength, random):
    name, peak = _any_activation(graph, random)
    step = peak * strength
    graph.rewrite(name, lambda x: graph.op("Mul", graph.op("Round", graph.op("Div", x, step)), step))


@fault(FAULTS)
def small_values_flushed(graph, strength, random):
    name, peak = _any_activation(graph, random)
    graph.rewrite(name, lambda x: graph.op("Where", graph.op("Less", graph.op("Abs", x), peak * strength / 2), 0.0, x))


@fault(FAULTS)
def activation_offset(graph, strength, random):
    name, peak = _any_activation(graph, random)
    graph.rewrite(name, lambda x: graph.op("Add", x, peak * strength / 4))


@fault(FAULTS)
def wrong_activation(graph, strength, random):
    """ReLU leaks, or GELU has too flat a curve."""
    for node in needed(graph.nodes("Relu", "Erf")):
        if node.op_type == "Relu":
            node.op_type = "LeakyRelu"
            node.attribute.add(name="alpha", f=strength / 2, type=1)
        else:
            graph.rewrite(node.input[0], lambda x: graph.op("Mul", x, 1 - 0.9 * strength), node)


@fault(FAULTS)
def weak_shortcut(graph, strength, random):
    """A residual sum scales one of its two terms, as when their scales are mixed up."""
    outputs = {layer.output for layer in graph.layers}
    sums = [node for node in graph.nodes("Add") if outputs & {*node.input} and not graph.constants.keys() & node.input]
    for node in some_of(sums, 1 / 4, random):
        graph.rewrite(node.input[1], lambda x: graph.op("Mul", x, 1 - strength), node)


@fault(FAULTS)
def wrong_attention_scale(graph, strength, random):
    for node in needed(graph.nodes("Softmax")):
        graph.rewrite(node.input[0], lambda x: graph.op("Mul", x, 1 - 0.9 * strength), node)


@fault(FAULTS)
def wrong_epsilon(graph, strength, random):
    """Layer normalization adds too much to the variance."""
    roots = {node.input[0] for node in graph.nodes("Sqrt")}
    spelled_out = [node for node in graph.nodes("Add") if node.output[0] in roots]
    for node in needed(graph.nodes("LayerNormalization") + spelled_out):
        if node.op_type == "Add":
            node.input[1] = graph.constant(2 * strength**2)
        for attribute in (attribute for attribute in node.attribute if attribute.name == "epsilon"):
            attribute.f = 2 * strength**2


@fault(FAULTS, graded=False)
def padding_on_one_side(graph, strength, random):
    paddings = [a for node in graph.nodes("Conv") for a in node.attribute if a.name == "pads" and any(a.ints)]
    pads = one_of(paddings, random).ints
    half = len(pads) // 2
    pads[:] = [0] * half + [before + after for before, after in zip(pads[:half], pads[half:], strict=True)]


@fault(FAULTS, graded=False)
def wrong_resampling(graph, strength, random):
    """Resize takes the nearest pixel, or pooling takes the mean for the maximum."""
    node = one_of(graph.nodes("Resize", "MaxPool"), random)
    if node.op_type == "Resize":
        next(attribute for attribute in node.attribute if attribute.name == "mode").s = b"nearest"
    else:
        node.op_type = "AveragePool"
        for attribute in [a for a in node.attribute if a.name in ("dilations", "storage_order")]:
            node.attribute.remove(attribute)


@fault(FAULTS)
def wrong_score_threshold(graph, strength, random):
    node = one_of([node for node in graph.nodes("NonMaxSuppression") if len(node.input) > 4], random)
    graph.change(node.input[4], lambda least: least + (0.95 - least) * strength**0.5)
