"""Models that run at only some of the sizes that they declare, or that are in training mode."""

import numpy as np
from onnx import TensorProto as T
from zoo import ints, io, model, op, rand

RNG = np.random.default_rng(0)


def only_length(length):
    """The length was baked into a Reshape at export."""
    nodes = [op("Reshape", "x baked", "flat"), op("MatMul", "flat w", "y")]
    weights = {"baked": ints(0, 4 * length), "w": rand(RNG, 4 * length, 3)}
    return model(nodes, [io("x", ["N", "L", 4])], [io("y", ["N", 3])], weights)


def skip_connection(strides, **pooling):
    """As in a U-Net, the image is made smaller, made larger again, and joined with itself."""
    nodes = [op("MaxPool", "x", "small", kernel_shape=strides, strides=strides, **pooling)]
    nodes += [op("Resize", ["small", "", "scales"], "large"), op("Concat", "x large", "y", axis=1)]
    weights = {"scales": np.float32([1, 1, *strides])}
    return model(nodes, [io("x", ["N", 1, "H", "W"])], [io("y", ["N", 2, "H", "W"])], weights)


def position_table(rows, offset=0):
    nodes = [
        op("Shape", "ids", "shape"),
        op("Gather", "shape one", "length"),
        op("Range", "zero length one", "counted"),
    ]
    nodes += [op("Add", "counted offset", "at"), op("Gather", "positions at", "p"), op("Gather", "words ids", "e")]
    nodes += [op("Add", "e p", "h"), op("Mul", "h mask", "y")]
    weights = {"zero": np.int64(0), "one": np.int64(1), "offset": np.int64(offset)}
    weights |= {"positions": rand(RNG, rows, 4), "words": rand(RNG, 900, 4)}
    inputs = [io("ids", ["N", None], T.INT64), io("mask", ["N", None, 1])]
    return model(nodes, inputs, [io("y", ["N", None, 4])], weights)


def batch_norm(outputs="y mean var", opset=17, **attributes):
    node = op("BatchNormalization", "x scale bias learned_mean learned_var", outputs, **attributes)
    weights = {name: np.ones(3, np.float32) for name in node.input[1:]}
    return model([node], [io("x", ["N", 3, 4])], [io("y", ["N", 3, 4])], weights, opset=opset)
