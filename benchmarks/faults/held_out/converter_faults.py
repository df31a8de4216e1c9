"""Faults from an exporter or a converter that misreads a layer, or that takes the wrong weights."""

import numpy as np
from injector import fault, needed, one_of, some_of

from .edits import attribute, blend, set_attribute

FAULTS = {}


@fault(FAULTS)
def bias_added_again(graph, strength, random):
    """A fusion folds a share of the biases into their layers, and also keeps the addition."""
    for bias in needed([layer.bias for layer in graph.layers if layer.bias]):
        graph.change(bias, lambda values: values * (1 + (random.rand(*values.shape) < strength)))


@fault(FAULTS)
def mirrored_kernels(graph, strength, random):
    """A share of one layer's filters is flipped, as when convolution is taken for correlation."""
    wide = [layer for layer in graph.layers if layer.node.op_type == "Conv" and graph.array(layer.weight).shape[-1] > 1]

    def mirrored(weight):
        chosen = some_of(range(len(weight)), strength, random)
        weight[chosen] = np.flip(weight[chosen], tuple(range(2, weight.ndim)))
        return weight

    graph.change(one_of(wide, random).weight, mirrored)


@fault(FAULTS, graded=False)
def dilation_ignored(graph, strength, random):
    """Dilated convolutions read neighbouring positions, and are padded to keep their size."""
    for node in needed([node for node in graph.nodes("Conv") if max(attribute(node, "dilations", [1])) > 1]):
        dilations = attribute(node, "dilations")
        set_attribute(node, "pads", [pad // by for pad, by in zip(attribute(node, "pads"), dilations * 2, strict=True)])
        set_attribute(node, "dilations", [1] * len(dilations))


@fault(FAULTS, graded=False)
def wrong_pixel_shuffle_order(graph, strength, random):
    """Upsampling fills each block by columns and not by rows."""
    for node in needed(graph.nodes("DepthToSpace")):
        size = attribute(node, "blocksize")
        order = np.arange(graph.values(node.input[0]).shape[1]).reshape(-1, size, size).swapaxes(1, 2).ravel()
        graph.rewrite(node.input[0], lambda x, order=order: graph.op("Gather", x, order, axis=1), node)


@fault(FAULTS, graded=False)
def reset_gate_applied_too_early(graph, strength, random):
    """A GRU loses `linear_before_reset`, on which frameworks differ."""
    for node in needed(graph.nodes("GRU")):
        set_attribute(node, "linear_before_reset", 0)


@fault(FAULTS)
def statistics_of_the_batch(graph, strength, random):
    """A layer is centred on the request's own mean, as by a batch normalization left in training mode."""
    name = one_of(graph.layers[:-1], random).output
    values = graph.values(name)
    axes = [axis for axis in range(values.ndim) if axis != (1 if values.ndim == 4 else values.ndim - 1)]
    usual = values.mean(tuple(axes), keepdims=True)

    def centred(x):
        return blend(
            graph, x, graph.op("Add", graph.op("Sub", x, graph.op("ReduceMean", x, axes=axes)), usual), strength
        )

    graph.rewrite(name, centred)


@fault(FAULTS)
def dropout_left_on(graph, strength, random):
    """The last layer loses a share of its inputs, and the rest are scaled up. The values stand in for chance."""
    node, share = graph.layers[-1].node, strength / 2
    factor = 300 / float(np.abs(graph.values(node.input[0])).mean())

    def dropped(x):
        chance = graph.op("Abs", graph.op("Sin", graph.op("Mul", x, factor)))
        is_lost = graph.op("Less", chance, float(np.sin(share * np.pi / 2)))
        return graph.op("Where", is_lost, 0.0, graph.op("Div", x, 1 - share))

    graph.rewrite(node.input[0], dropped, node)


@fault(FAULTS)
def sparsity_forced(graph, strength, random):
    """A share of the channels keeps only the two largest of every four weights, without retraining."""

    def sparse(weight, axis):
        rows = np.moveaxis(weight, axis, 0)
        for row in some_of(range(len(rows)), strength, random):
            flat = rows[row].flatten()
            groups = flat[: len(flat) // 4 * 4].reshape(-1, 4)
            np.put_along_axis(groups, np.abs(groups).argsort(1)[:, :2], 0, 1)
            rows[row] = flat.reshape(rows[row].shape)
        return weight

    for layer in graph.layers:
        graph.change(layer.weight, lambda weight, axis=layer.channel_axis: sparse(weight, axis))


@fault(FAULTS)
def largest_weights_clipped(graph, strength, random):
    """The weights' range is taken from a percentile, so the few largest are cut."""
    for layer in graph.layers:
        graph.change(layer.weight, lambda w: w.clip(-(limit := np.quantile(np.abs(w), 1 - strength**2 / 3)), limit))


@fault(FAULTS)
def positions_counted_from_an_offset(graph, strength, random):
    """Each token gets the vector of a later position, as when one model's convention is used for another."""
    looked_up = {node.output[0] for node in graph.nodes("Gather") if node.input[1] in graph.feed}
    sums = [node for node in graph.nodes("Add") if looked_up & {*node.input}]
    table = one_of([name for node in sums for name in node.input if name in graph.constants], random)
    graph.change(table, lambda rows: rows[(np.arange(len(rows)) + max(1, round(8 * strength))).clip(0, len(rows) - 1)])
