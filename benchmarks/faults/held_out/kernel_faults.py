"""Faults from a kernel that overflows, approximates too much, or reads the wrong memory."""

import numpy as np
from injector import fault, needed, one_of

from .edits import attribute, blend, longest_axis, rows_before, set_attribute

FAULTS = {}


@fault(FAULTS)
def sums_wrap_around(graph, strength, random):
    """The largest sums of one layer overflow, and come back with the other sign."""
    name = one_of(graph.layers, random).output
    span = 2 * float(np.quantile(np.abs(graph.values(name)), 1 - 0.2 * strength**2)) * (1.3 - 0.3 * strength**0.3)
    graph.rewrite(
        name, lambda x: graph.op("Sub", x, graph.op("Mul", graph.op("Round", graph.op("Div", x, span)), span))
    )


@fault(FAULTS)
def accumulator_not_cleared(graph, strength, random):
    """A layer adds its result to part of what the row before left in the buffer."""
    name = one_of(graph.layers, random).output
    graph.rewrite(name, lambda x: graph.op("Add", x, graph.op("Mul", rows_before(graph, x), strength)))


@fault(FAULTS)
def padding_is_not_zero(graph, strength, random):
    """Convolutions pad with another value, as when a zero point is forgotten. Only the borders are wrong."""
    for node in needed([node for node in graph.nodes("Conv") if any(attribute(node, "pads", []))]):
        pads, value = attribute(node, "pads"), -strength * float(np.abs(graph.values(node.input[0])).max())
        widths = [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]]
        graph.rewrite(node.input[0], lambda x, widths=widths, value=value: graph.op("Pad", x, widths, value), node)
        set_attribute(node, "pads", [0] * len(pads))


@fault(FAULTS)
def seams_between_tiles(graph, strength, random):
    """A convolution gets only part of its sum in the last column of every tile of four."""
    name = one_of([layer for layer in graph.layers if layer.node.op_type == "Conv"], random).output
    factors = 1 - strength * (np.arange(graph.values(name).shape[-1]) % 4 == 3)
    graph.rewrite(name, lambda x: graph.op("Mul", x, factors))


@fault(FAULTS)
def relu_fused_where_there_is_none(graph, strength, random):
    """A layer without an activation loses its negative results."""
    plain = [layer for layer in graph.layers if all(node.op_type != "Relu" for node in graph.readers(layer.output))]
    graph.rewrite(one_of(plain, random).output, lambda x: blend(graph, x, graph.op("Relu", x), strength))


@fault(FAULTS)
def softmax_saturates(graph, strength, random):
    """Softmax does not subtract the maximum, so the largest exponentials all stop at one value."""
    node = one_of(graph.nodes("Softmax"), random)
    peaks = graph.values(node.input[0]).max(-1)
    limit = float(peaks.max() - 1.5 * strength**0.5 * (peaks.max() - peaks.min()))
    graph.rewrite(node.input[0], lambda x: graph.op("Min", x, limit), node)


@fault(FAULTS)
def hard_sigmoid(graph, strength, random):
    """Sigmoid is replaced by a clipped straight line, which is right in the middle and wrong in the tails."""
    for node in needed(graph.nodes("Sigmoid")):
        node.op_type = "HardSigmoid"
        set_attribute(node, "alpha", 0.2 - 0.12 * strength)


@fault(FAULTS)
def mask_penalty_too_weak(graph, strength, random):
    """The mask's penalty is clamped to a narrow range, so that padding gets some attention."""
    factors = [name for node in graph.nodes("Mul") for name in node.input if name in graph.constants]
    penalty = one_of([name for name in factors if graph.array(name).max() <= -1000], random)
    graph.change(penalty, lambda value: np.full_like(value, 4 * np.log(strength)))


@fault(FAULTS)
def recurrence_skips_first_steps(graph, strength, random):
    """A GRU runs over fewer steps than it was given, and keeps the last ones."""
    node = one_of(graph.nodes("GRU"), random)
    first = max(1, round(len(graph.values(node.input[0])) * strength / 2))
    graph.rewrite(node.input[0], lambda x: graph.op("Slice", x, [first], [2**30], [0]), node)


@fault(FAULTS)
def wrong_buffer_pitch(graph, strength, random):
    """The end of a layer's result is read from its start, as with a wrong pitch of a padded buffer."""
    name = one_of(graph.layers, random).output
    values = graph.values(name)
    axis = longest_axis(values)
    order = np.arange(needed(values.shape[axis] - 1) + 1)
    count = max(1, round(len(order) * strength / 2))
    order[-count:] = order[:count]
    graph.rewrite(name, lambda x: graph.op("Gather", x, order, axis=axis))
