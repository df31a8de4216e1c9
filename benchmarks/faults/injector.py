"""Plants silent faults in an ONNX graph of any precision. The graph still loads, and its outputs keep their types.

A fault takes the graph, a strength from 0 to 1, and a seeded random generator that chooses where it goes.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FAULTS = {}
STRENGTHS = (0.03, 0.1, 0.3, 1.0)


class Graph:
    def __init__(self, model, ranges):
        """`ranges` has, for each tensor of the source model, its shape and its highest value on the samples."""
        self.model, self.ranges, self._added = onnx.shape_inference.infer_shapes(model), ranges, 0
        graph = self.model.graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self.layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
        self.activations = [node for node in graph.node if node.op_type == "Relu"]

    def weights(self, layer, index=1):
        """The initializer behind a layer's input, past any Q/DQ or Cast."""
        name = layer.input[index]
        while name not in self._tensors:
            name = self._makers[name].input[0]
        return self._tensors[name]

    def change(self, tensor, function):
        array = numpy_helper.to_array(tensor)
        changed = np.asarray(function(array.astype(np.float32))).astype(array.dtype)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))

    def rewrite(self, name, function):
        """Every reader of the tensor gets `function` of it, computed in FP32."""
        graph, self._nodes = self.model.graph, []
        types = {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.value_info]}
        place = next((index + 1 for index, node in enumerate(graph.node) if name in node.output), 0)
        original = self.op("Cast", name, to=TensorProto.FLOAT)
        result = self.op("Cast", function(original), to=types.get(name, TensorProto.FLOAT))
        if name in (output.name for output in graph.output):
            self._makers[name].output[0] = self._nodes[0].input[0] = f"{name} before"
            self._nodes[-1].output[0] = result = name
        for node in graph.node:
            node.input[:] = [result if read == name else read for read in node.input]
        for offset, node in enumerate(self._nodes):
            graph.node.insert(place + offset, node)

    def op(self, kind, *inputs, **attributes):
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [self._name()], **attributes))
        return self._nodes[-1].output[0]

    def _constant(self, value):
        array = np.asarray(value)
        tensor = numpy_helper.from_array(array if array.dtype == np.int64 else array.astype(np.float32), self._name())
        self.model.graph.initializer.append(tensor)
        return tensor.name

    def _name(self):
        self._added += 1
        return f"fault {self._added}"

    def any_layer(self, random):
        return self.layers[random.randint(len(self.layers))]

    def any_activation(self, random):
        node = self.activations[random.randint(len(self.activations))]
        return node.output[0], self.ranges[node.name][1]

    @property
    def head(self):
        """The last layer's output, its shape, and its highest value."""
        return self.layers[-1].output[0], *self.ranges[self.layers[-1].name]

    @property
    def input(self):
        return self.model.graph.input[0].name


def fault(function):
    FAULTS[function.__name__.replace("_", " ")] = function
    return function


def plant(model, ranges, kind, strength, seed):
    graph = Graph(model, ranges)
    FAULTS[kind](graph, strength, np.random.RandomState(seed))
    return graph.model


def some(count, share, random):
    return random.permutation(count)[: max(1, round(count * share))]


def by_channel(values, shape):
    return np.reshape(values, [-1] + [1] * (len(shape) - 2))


@fault
def noisy_weights(graph, strength, random):
    graph.change(graph.weights(graph.any_layer(random)), lambda w: w + strength * w.std() * random.randn(*w.shape))


@fault
def wrong_weight_scale(graph, strength, random):
    graph.change(graph.weights(graph.any_layer(random)), lambda w: w * (1 - 0.8 * strength))


@fault
def pruned_weights(graph, strength, random):
    def pruned(w):
        return np.where(np.abs(w) < np.quantile(np.abs(w), 0.9 * strength**0.4), 0, w)

    graph.change(graph.weights(graph.any_layer(random)), pruned)


@fault
def coarse_weights(graph, strength, random):
    def rounded(w):
        return np.round(w / (step := np.abs(w).max() * strength)) * step

    for layer in graph.layers:
        graph.change(graph.weights(layer), rounded)


@fault
def flipped_signs(graph, strength, random):
    graph.change(
        graph.weights(graph.any_layer(random)), lambda w: np.where(random.rand(*w.shape) < strength / 4, -w, w)
    )


@fault
def dead_filters(graph, strength, random):
    def silenced(w):
        w[some(len(w), strength / 2, random)] = 0
        return w

    graph.change(graph.weights(graph.any_layer(random)), silenced)


@fault
def misplaced_filters(graph, strength, random):
    def rotated(w):
        chosen = some(len(w), max(strength / 2, 2 / len(w)), random)
        w[chosen] = w[np.roll(chosen, 1)]
        return w

    graph.change(graph.weights(graph.layers[random.randint(len(graph.layers) - 1)]), rotated)


@fault
def lost_biases(graph, strength, random):
    for layer in graph.layers:
        graph.change(graph.weights(layer, 2), lambda bias: bias * (1 - strength))


@fault
def clipped_activations(graph, strength, random):
    name, highest = graph.any_activation(random)
    graph.rewrite(name, lambda x: graph.op("Min", x, highest * 0.06 / strength**0.6))


@fault
def coarse_activations(graph, strength, random):
    name, highest = graph.any_activation(random)
    step = highest * strength / 2
    graph.rewrite(name, lambda x: graph.op("Mul", graph.op("Round", graph.op("Div", x, step)), step))


@fault
def wrong_zero_point(graph, strength, random):
    name, highest = graph.any_activation(random)
    graph.rewrite(name, lambda x: graph.op("Add", x, highest * strength / 4))


@fault
def wrong_input_scale(graph, strength, random):
    graph.rewrite(graph.input, lambda x: graph.op("Mul", x, 1 - 0.9 * strength))


@fault
def wrong_input_mean(graph, strength, random):
    graph.rewrite(graph.input, lambda x: graph.op("Sub", x, strength / 2))


@fault
def swapped_input_columns(graph, strength, random):
    order = np.arange(graph.model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value)
    chosen = some(len(order), max(strength / 2, 2 / len(order)), random)
    order[chosen] = np.roll(chosen, 1)
    graph.rewrite(graph.input, lambda x: graph.op("Gather", x, order, axis=-1))


@fault
def one_output_channel_lowered(graph, strength, random):
    name, shape, highest = graph.head
    offsets = np.eye(shape[1])[random.randint(shape[1])] * strength * highest
    graph.rewrite(name, lambda x: graph.op("Sub", x, by_channel(offsets, shape)))


@fault
def one_output_channel_erased(graph, strength, random):
    name, shape, _ = graph.head
    factors = 1 - np.eye(shape[1])[random.randint(shape[1])] * strength
    graph.rewrite(name, lambda x: graph.op("Mul", x, by_channel(factors, shape)))


@fault
def two_output_channels_mixed(graph, strength, random):
    name, shape, _ = graph.head
    order, pair = np.arange(shape[1]), random.permutation(shape[1])[:2]
    order[pair] = pair[::-1]

    def mixed(x):
        swapped = graph.op("Gather", x, order, axis=1)
        return graph.op("Add", graph.op("Mul", x, 1 - strength), graph.op("Mul", swapped, strength))

    graph.rewrite(name, mixed)


@fault
def coarse_outputs(graph, strength, random):
    name, _, highest = graph.head
    step = highest * strength
    graph.rewrite(name, lambda x: graph.op("Mul", graph.op("Round", graph.op("Div", x, step)), step))


@fault
def a_few_wrong_rows(graph, strength, random):
    """As from a kernel that reads the wrong memory now and then. A row's own values decide whether it is hit."""
    name, shape, _ = graph.head

    def negated(x):
        total = graph.op("ReduceSum", graph.op("Abs", x), np.arange(1, len(shape)))
        noise = graph.op("Abs", graph.op("Sin", graph.op("Mul", total, 100 + random.rand())))
        return graph.op("Where", graph.op("Less", noise, strength / 3), graph.op("Neg", x), x)

    graph.rewrite(name, negated)
