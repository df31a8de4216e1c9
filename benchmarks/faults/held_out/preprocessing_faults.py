"""Faults in what a client, a feature store or a preprocessing step does to the inputs."""

import numpy as np
from injector import fault, needed, one_of, some_of

from .edits import blend, float_input, longest_axis, shifted

FAULTS = {}


def _signal(graph):
    """The first float input, if it is a series or a picture."""
    name, values = float_input(graph)
    needed(values.shape[longest_axis(values)] >= 16)
    return name, values


@fault(FAULTS)
def input_shifted(graph, strength, random):
    """A series lags, or a picture is off by part of a pixel, as with the wrong corner alignment."""
    name, values = _signal(graph)
    graph.rewrite(name, lambda x: blend(graph, x, shifted(graph, x, values, 1), strength))


@fault(FAULTS)
def input_smoothed(graph, strength, random):
    """Resampling blurs the input, which it did not in training."""
    name, values = _signal(graph)

    def smoothed(x):
        return blend(graph, x, blend(graph, shifted(graph, x, values, 1), shifted(graph, x, values, -1), 0.5), strength)

    graph.rewrite(name, smoothed)


@fault(FAULTS)
def wrong_gamma(graph, strength, random):
    """The input goes through a power curve, as when linear light is taken for sRGB."""
    name, values = float_input(graph)
    peak = float(np.abs(values).max())

    def curved(x):
        size = graph.op("Pow", graph.op("Div", graph.op("Abs", x), peak), 1 + 1.2 * strength)
        return graph.op("Mul", graph.op("Mul", size, peak), graph.op("Sign", x))

    graph.rewrite(name, curved)


@fault(FAULTS)
def features_filled_with_defaults(graph, strength, random):
    """A share of the columns is missing from the feature store, and gets its usual value."""
    name, values = float_input(graph)
    is_missing = np.isin(np.arange(values.shape[1]), some_of(range(values.shape[1]), strength / 2, random))
    needed(len(is_missing) > 3)
    is_missing = is_missing.reshape([-1] + [1] * (values.ndim - 2))
    graph.rewrite(name, lambda x: graph.op("Where", is_missing, np.median(values, 0), x))


@fault(FAULTS)
def side_input_not_bound(graph, strength, random):
    """The second input, such as the planned promotions, fades to zero. Rows where it is zero anyway are right."""
    name = one_of([name for name, array in list(graph.feed.items())[1:] if array.dtype.kind == "f"], random)
    graph.rewrite(name, lambda x: graph.op("Mul", x, 1 - strength))


@fault(FAULTS)
def newest_ids_unknown(graph, strength, random):
    """An outdated vocabulary maps the highest ids to the first one."""
    tables = [
        node for node in graph.nodes("Gather") if node.input[1] in graph.feed and node.input[0] in graph.constants
    ]
    node = one_of(tables, random)
    known = round(len(graph.array(node.input[0])) * (1 - 0.7 * strength))
    graph.rewrite(node.input[1], lambda ids: graph.op("Where", graph.op("Less", ids, known), ids, 0), node)


@fault(FAULTS)
def large_inputs_capped(graph, strength, random):
    """A narrow type on the way in caps the largest values, so only the largest shops or brightest spots suffer."""
    name, values = float_input(graph)
    limit = float(values.mean() + 0.3 * values.std() / strength)
    graph.rewrite(name, lambda x: graph.op("Min", x, limit))
