"""Faults in how the inputs reach the model, as from wrong preprocessing or a wrong binding."""

import numpy as np
from injector import fault, needed, one_of, some_of
from onnx import TensorProto

FAULTS = {}


def _float_input(graph):
    return needed([(name, array) for name, array in graph.feed.items() if array.dtype.kind == "f"])[0]


def _flags(graph, first):
    """The integer input of zeros and ones whose rows start with `first`: 1 for a mask, 0 for token types."""
    flags = {name: a for name, a in graph.feed.items() if a.dtype.kind == "i" and set(np.unique(a)) == {0, 1}}
    return needed([name for name, array in flags.items() if (array[:, 0] == first).all()])[0]


@fault(FAULTS)
def wrong_input_gain(graph, strength, random):
    graph.rewrite(_float_input(graph)[0], lambda x: graph.op("Mul", x, 1 - 0.9 * strength))


@fault(FAULTS)
def wrong_input_mean(graph, strength, random):
    name, values = _float_input(graph)
    graph.rewrite(name, lambda x: graph.op("Sub", x, 2 * strength * float(values.std())))


@fault(FAULTS)
def swapped_input_columns(graph, strength, random):
    name, values = _float_input(graph)
    order = np.arange(values.shape[-1])
    chosen = some_of(range(len(order)), max(strength / 2, 2 / len(order)), random)
    order[chosen] = np.roll(chosen, 1)
    graph.rewrite(name, lambda x: graph.op("Gather", x, order, axis=-1))


@fault(FAULTS, graded=False)
def swapped_colours(graph, strength, random):
    name, values = _float_input(graph)
    needed(values.ndim == 4 and values.shape[1] == 3)
    graph.rewrite(name, lambda x: graph.op("Gather", x, [2, 1, 0], axis=1))


@fault(FAULTS, graded=False)
def ignored_mask(graph, strength, random):
    graph.rewrite(_flags(graph, first=1), lambda x: graph.op("Add", graph.op("Mul", x, 0), 1))


@fault(FAULTS, graded=False)
def ignored_token_types(graph, strength, random):
    graph.rewrite(_flags(graph, first=0), lambda x: graph.op("Mul", x, 0))


@fault(FAULTS)
def long_texts_cut_short(graph, strength, random):
    """The mask is zero from some position on, so only the longer texts are wrong."""
    name = _flags(graph, first=1)
    limit = round(graph.feed[name].sum(1).max() * (1 - 0.8 * strength**0.5))

    def cut(mask):
        positions = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", mask), 1), 1)
        return graph.op("Mul", mask, graph.op("Cast", graph.op("Less", positions, limit), to=TensorProto.INT64))

    graph.rewrite(name, cut)


@fault(FAULTS)
def wrong_embedding_rows(graph, strength, random):
    """A share of the vocabulary gets the next token's vector."""
    tables = [node.input[0] for node in graph.nodes("Gather") if node.input[1] in graph.feed]
    table = one_of([name for name in tables if name in graph.constants and graph.constants[name].dims[0] > 99], random)
    graph.change(table, lambda rows: np.where(random.rand(len(rows), 1) < strength / 2, np.roll(rows, -1, 0), rows))
