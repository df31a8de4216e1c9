"""Helpers that several held-out faults use to find a place in a graph, and to edit it."""

import numpy as np
from injector import needed
from onnx import helper


def attribute(node, name, default=None):
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def set_attribute(node, name, value):
    for found in [found for found in node.attribute if found.name == name]:
        node.attribute.remove(found)
    node.attribute.append(helper.make_attribute(name, value))


def float_input(graph):
    """The name and the values of the first input that holds floats."""
    return needed([(name, array) for name, array in graph.feed.items() if array.dtype.kind == "f"])[0]


def answer(graph):
    """The name and the values of the first output."""
    name = graph.model.graph.output[0].name
    return name, graph.values(name)


def blend(graph, right, wrong, share):
    """Builds the tensor that lies a share of the way from `right` to `wrong`."""
    return graph.op("Add", right, graph.op("Mul", graph.op("Sub", wrong, right), float(share)))


def row_numbers(graph, x):
    """Builds 0, 1, .. for the rows of the request."""
    return graph.op("Range", 0, graph.op("Gather", graph.op("Shape", x), 0), 1)


def rows_before(graph, x):
    """Builds `x` with each row replaced by the one before. The first stays."""
    return graph.op("Gather", x, graph.op("Max", graph.op("Sub", row_numbers(graph, x), 1), 0), axis=0)


def row_means(graph, x, values):
    """Builds each row's mean, in a shape that broadcasts against `x`."""
    return graph.op("ReduceMean", x, axes=list(range(1, values.ndim)))


def longest_axis(values):
    """The last of the longest axes besides the batch: time in a series, and the width in a picture."""
    return max(range(1, values.ndim), key=lambda axis: (values.shape[axis], axis))


def shifted(graph, x, values, steps):
    """Builds `x` delayed along its longest axis, with the first entry repeated."""
    axis = longest_axis(values)
    return graph.op("Gather", x, (np.arange(values.shape[axis]) - steps).clip(0, values.shape[axis] - 1), axis=axis)
