"""Faults in what a postprocessing step or a server does to the answers."""

import numpy as np
from injector import fault, needed, one_of, some_of
from onnx import TensorProto

from .edits import answer, blend, row_means, row_numbers, rows_before, shifted

FAULTS = {}


@fault(FAULTS)
def answers_a_step_late(graph, strength, random):
    """A forecast's steps, or a picture's columns, are moved towards the next one."""
    name, values = answer(graph)
    needed(values.ndim > 2 and max(values.shape[1:]) > 3)
    graph.rewrite(name, lambda x: blend(graph, x, shifted(graph, x, values, 1), strength))


@fault(FAULTS)
def interval_collapses(graph, strength, random):
    """The quantiles of a forecast move towards their median, which stays right."""
    name, values = answer(graph)
    needed(values.ndim == 3 and values.shape[-1] == 3)
    graph.rewrite(name, lambda x: blend(graph, x, graph.op("Gather", x, [1], axis=2), strength))


@fault(FAULTS)
def coordinates_cut_to_a_grid(graph, strength, random):
    """Points lose their fractions, as when they are cast to integers before they are scaled."""
    name, values = answer(graph)
    needed(values.ndim == 3 and values.shape[-1] == 2)
    graph.rewrite(name, lambda x: graph.op("Mul", graph.op("Floor", graph.op("Div", x, strength)), strength))


@fault(FAULTS)
def probabilities_squashed_again(graph, strength, random):
    """The last output holds probabilities, and goes through a sigmoid as if it held logits."""
    outputs = [(output.name, graph.values(output.name)) for output in graph.model.graph.output]
    name = needed([n for n, v in outputs if v.dtype.kind == "f" and v.ndim == 2 and v.min() >= 0 and v.max() <= 1])[-1]
    graph.rewrite(name, lambda x: blend(graph, x, graph.op("Sigmoid", x), strength))


@fault(FAULTS)
def outdated_label_map(graph, strength, random):
    """A few class numbers are exchanged after the choice. The confidences stay right."""
    node = one_of(graph.nodes("TopK"), random)
    labels = np.arange(graph.values(node.input[0]).shape[-1])
    chosen = some_of(range(len(labels)), max(strength / 2, 2 / len(labels)), random)
    labels[chosen] = np.roll(chosen, 1)
    graph.rewrite(node.output[1], lambda x: graph.op("Gather", labels, x))


@fault(FAULTS)
def top_classes_out_of_order(graph, strength, random):
    """The two best classes change places where their confidences are near. The set of classes stays right."""
    confidences, classes = one_of(graph.nodes("TopK"), random).output
    order = np.arange(graph.values(classes).shape[1])
    order[:2] = 1, 0

    def unsorted(x):
        best, second = (graph.op("Gather", confidences, [place], axis=1) for place in (0, 1))
        is_near = graph.op("Less", graph.op("Sub", best, second), strength**0.5)
        return graph.op("Where", is_near, graph.op("Gather", x, order, axis=1), x)

    graph.rewrite(classes, unsorted)


@fault(FAULTS)
def second_output_from_the_row_before(graph, strength, random):
    """In the last rows of a batch, the second output is another row's. The first output stays right."""
    name = one_of(graph.model.graph.output[1:], random).name
    values = graph.values(name)
    last_right = len(values) - 1 - max(1, round((len(values) - 1) * strength))

    def mixed(x):
        is_late = graph.op(
            "Reshape", graph.op("Greater", row_numbers(graph, x), last_right), [-1] + [1] * (values.ndim - 1)
        )
        return graph.op("Where", is_late, rows_before(graph, x), x)

    graph.rewrite(name, mixed)


@fault(FAULTS)
def cache_takes_similar_for_same(graph, strength, random):
    """A row gets the answer of the row before if the means of their inputs are near, as from too coarse a cache key."""
    source, inputs = next(iter(graph.feed.items()))
    name, values = answer(graph)
    near = strength / 2 * float(inputs.reshape(len(inputs), -1).mean(1).std())

    def cached(x):
        keys = row_means(graph, graph.op("Cast", source, to=TensorProto.FLOAT), inputs)
        is_hit = graph.op("Less", graph.op("Abs", graph.op("Sub", keys, rows_before(graph, keys))), near)
        return graph.op("Where", graph.op("Reshape", is_hit, [-1] + [1] * (values.ndim - 1)), rows_before(graph, x), x)

    graph.rewrite(name, cached)


@fault(FAULTS)
def rare_high_answers_dropped(graph, strength, random):
    """A guard against outliers replaces the highest answers with a usual one."""
    name = graph.layers[-1].output
    values = graph.values(name)
    usual = float(np.median(values))
    limit = usual + float(values.std()) * (0.5 - np.log(strength))
    graph.rewrite(name, lambda x: graph.op("Where", graph.op("Greater", x, float(limit)), usual, x))
