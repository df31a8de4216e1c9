"""Faults in the answers, as from a wrong last kernel, a wrong buffer or a wrong batcher."""

import numpy as np
from injector import fault, needed

FAULTS = {}


def _head(graph):
    """The name, values and channel axis of the output, or of a detector's last layer."""
    name = graph.layers[-1].output if graph.nodes("NonMaxSuppression") else graph.model.graph.output[0].name
    values = graph.values(name)
    needed(values.dtype == np.float32)
    return name, values, 1 if values.ndim == 4 else values.ndim - 1


def _along(axis, values):
    """The shape that lays a vector along one axis of `values`."""
    return [-1] + [1] * (values.ndim - 1 - axis)


def _busy_channel(values, axis, random):
    """A channel that is the largest somewhere, since a fault in a class that never wins costs nothing."""
    return random.choice(np.unique(values.argmax(axis)))


def _from_position(graph, x, axis, first, values):
    """True from position `first` on, along one axis of `x`."""
    positions = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", x), axis), 1)
    return graph.op("Reshape", graph.op("Greater", positions, first - 1), _along(axis, values))


@fault(FAULTS)
def output_gain(graph, strength, random):
    graph.rewrite(_head(graph)[0], lambda x: graph.op("Mul", x, 1 - 0.8 * strength))


@fault(FAULTS)
def output_offset(graph, strength, random):
    name, values, _ = _head(graph)
    graph.rewrite(name, lambda x: graph.op("Add", x, 2 * strength * float(values.std())))


@fault(FAULTS)
def one_output_channel_lowered(graph, strength, random):
    name, values, axis = _head(graph)
    offsets = (np.arange(values.shape[axis]) == _busy_channel(values, axis, random)) * strength * float(np.ptp(values))
    graph.rewrite(name, lambda x: graph.op("Sub", x, offsets.reshape(_along(axis, values))))


@fault(FAULTS, graded=False)
def two_output_channels_swapped(graph, strength, random):
    name, values, axis = _head(graph)
    order, channel = np.arange(values.shape[axis]), _busy_channel(values, axis, random)
    needed(len(order) > 1)
    order[[channel - 1, channel]] = order[[channel, channel - 1]]
    graph.rewrite(name, lambda x: graph.op("Gather", x, order, axis=axis))


@fault(FAULTS)
def coarse_outputs(graph, strength, random):
    name, values, _ = _head(graph)
    step = float(np.ptp(values)) * strength
    graph.rewrite(name, lambda x: graph.op("Mul", graph.op("Round", graph.op("Div", x, step)), step))


@fault(FAULTS)
def clipped_outputs(graph, strength, random):
    name, values, _ = _head(graph)
    limit = float(values.max() - (values.max() - values.mean()) * strength**0.5)
    graph.rewrite(name, lambda x: graph.op("Min", x, limit))


@fault(FAULTS)
def a_few_wrong_rows(graph, strength, random):
    """As from a kernel that reads the wrong memory now and then. A row's own values decide whether it is hit."""
    name, values, _ = _head(graph)
    factor, mean = 1000 / float(np.abs(values).mean()), float(values.mean())

    def mirrored(x):
        size = graph.op("ReduceMean", graph.op("Abs", x), axes=list(range(1, values.ndim)))
        noise = graph.op("Abs", graph.op("Sin", graph.op("Mul", size, factor)))
        return graph.op("Where", graph.op("Less", noise, strength / 3), graph.op("Sub", 2 * mean, x), x)

    graph.rewrite(name, mirrored)


@fault(FAULTS)
def last_row_of_a_full_batch(graph, strength, random):
    """Part of the first row's answer leaks into the last row of a full batch. Smaller batches are right."""
    name, values, _ = _head(graph)
    needed(len(values) > 1)

    def leaked(x):
        leak = graph.op("Mul", graph.op("Sub", graph.op("Gather", x, [0]), x), strength**0.5)
        return graph.op("Where", _from_position(graph, x, 0, len(values) - 1, values), graph.op("Add", x, leak), x)

    graph.rewrite(name, leaked)


@fault(FAULTS)
def last_positions_unwritten(graph, strength, random):
    """The last tokens, or the last lines of a picture, stay zero."""
    name, values, _ = _head(graph)
    needed(values.ndim > 2)
    axis = values.ndim - 2
    first = int(values.shape[axis] * (1 - 0.75 * strength**0.5))
    graph.rewrite(name, lambda x: graph.op("Where", _from_position(graph, x, axis, first, values), 0.0, x))
