"""Models whose plans need more care than their ONNX files suggest."""

import numpy as np
from zoo import T, ints, io, model, op, rand

UNEVEN_PROFILES = [{"x": "1x3x64x64:2x3x64x64:2x3x64x64"}, {"x": "1x3x16x16:16x3x16x16:32x3x16x16"}]


def _kernel():
    return {"w": rand(np.random.default_rng(0), 4, 3, 3, 3)}


def convolution(x_shape=("n", 3, "h", "w"), y_shape=("n", 4, "h", "w")):
    return model([op("Conv", "x w", "y", pads=[1] * 4)], [io("x", x_shape)], [io("y", y_shape)], _kernel(), ir=8)


def pinned_axes():
    """The input is declared dynamic, but the output fixes its size."""
    return convolution([1, 3, "h", "w"], [1, 4, 32, 32])


def baked_batch():
    return model([op("Reshape", "x s", "y")], [io("x", ["n", 3, 4])], [io("y", [1, 12])], {"s": ints(1, 12)}, ir=8)


def shape_tensor():
    inputs = [io("x", [1, 1]), io("size", [2], T.INT64)]
    return model([op("Expand", "x size", "y")], inputs, [io("y", ["a", "b"])], ir=8)


def resized():
    """Its shape tensor reaches the Resize through other nodes."""
    nodes = [op("Concat", "lead size", "whole", axis=0), op("Resize", ["x", "", "", "whole"], "y", mode="linear")]
    inputs = [io("x", [1, 3, 8, 8]), io("size", [2], T.INT64)]
    return model(nodes, inputs, [io("y", [1, 3, "h", "w"])], {"lead": ints(1, 3)}, ir=8)


def zoomed():
    """Its shape tensor is cast to the floats that a Resize takes as scales."""
    nodes = [
        op("Cast", "size", "factors", to=T.FLOAT),
        op("Concat", "lead factors", "scales", axis=0),
        op("Resize", ["x", "", "scales"], "y"),
    ]
    inputs = [io("x", [1, 3, 8, 8]), io("size", [2], T.INT64)]
    return model(nodes, inputs, [io("y", [1, 3, "h", "w"])], {"lead": np.float32([1, 1])}, ir=8)


def static_beside_dynamic():
    nodes = [op("Conv", "x w", "c"), op("Mul", "c s", "y")]
    return model(nodes, [io("x", ["n", 3, 8, 8]), io("s", [1])], [io("y", ["n", 4, 6, 6])], _kernel(), ir=8)


def static_beside_dynamic_samples(path):
    np.savez(path, x=np.random.default_rng(0).standard_normal((64, 3, 8, 8), np.float32), s=np.ones(64, np.float32))
    return path


def integers_from_large_values():
    """In FP16, the nodes that read `large` stay in FP32, and none of them gives a float."""
    nodes = [
        op("MatMul", "x w", "y"),
        op("Mul", "x factor", "large"),
        op("ArgMax", "large", "best", axis=1),
        op("Greater", "large factor", "above"),
        op("Shape", "large", "size"),
        op("Reshape", "y size", "z"),
    ]
    outputs = [io("z", ["n", 4]), io("best", ["n", 1], T.INT64), io("above", ["n", 4], T.BOOL)]
    weights = {"w": rand(np.random.default_rng(0), 4, 4), "factor": np.float32([1e6])}
    return model(nodes, [io("x", ["n", 4])], outputs, weights, ir=8)


def halved():
    """The size of its output is computed in floats, and so is a factor that decides no size."""
    nodes = [
        op("Conv", "x w", "c"),
        op("Shape", "c", "size"),
        op("Cast", "size", "floats", to=T.FLOAT),
        op("Mul", "floats halves", "scaled"),
        op("Cast", "scaled", "wanted", to=T.INT64),
        op("Resize", ["c", "", "", "wanted"], "small"),
        op("Size", "c", "count"),
        op("Cast", "count", "number", to=T.FLOAT),
        op("Sqrt", "number", "root"),
        op("Div", "small root", "y"),
    ]
    weights = _kernel() | {"halves": np.float32([1, 1, 0.5, 0.5])}
    return model(nodes, [io("x", [1, 3, 10, 10])], [io("y", [1, 4, 4, 4])], weights, ir=8)


def suppression():
    """NonMaxSuppression stays in FP32, and gives indices."""
    nodes = [op("MatMul", "x w", "y"), op("NonMaxSuppression", "boxes scores most overlap", "kept")]
    inputs = [io("x", [1, 4]), io("boxes", [1, 8, 4]), io("scores", [1, 1, 8])]
    weights = {"w": rand(np.random.default_rng(0), 4, 4), "most": ints(1), "overlap": np.float32([0.5])}
    return model(nodes, inputs, [io("y", [1, 4]), io("kept", ["count", 3], T.INT64)], weights, ir=8)


def uneven_channels(samples):
    """Two dense layers, between which a few channels are far larger than the others. Also writes samples."""
    rng = np.random.default_rng(0)
    np.savez(samples, x=rng.standard_normal((256, 32), np.float32))
    gains = np.where(np.arange(32) < 2, 50, 1).astype(np.float32)
    weights = {"w": rand(rng, 32, 32) * gains, "b": rand(rng, 32), "v": rand(rng, 32, 32) / gains[:, None]}
    nodes = [op("Gemm", "x w b", "h"), op("Relu", "h", "r"), op("MatMul", "r v", "y")]
    return model(nodes, [io("x", ["n", 32])], [io("y", ["n", 32])], weights, ir=8), samples


def upper_triangle():
    return model([op("Trilu", "x", "y")], [io("x", ["n", 4, 4])], [io("y", ["n", 4, 4])], ir=8)


def mean_at_opset_18():
    nodes = [op("ReduceMean", "x axes", "mean", noop_with_empty_axes=0), op("Sub", "x mean", "centred")]
    nodes.append(op("Split", "centred", "y z", axis=2, num_outputs=2))
    outputs = [io(name, ["n", 4, 2]) for name in "yz"]
    return model(nodes, [io("x", ["n", 4, 4])], outputs, {"axes": ints(2)}, ir=9, opset=18)


MISREAD = {case.__name__: case for case in (upper_triangle, suppression, mean_at_opset_18)}
"""TensorRT's parser reads these otherwise than the standard does."""


def cast_from(datatype):
    nodes = [op("Cast", "x", "y", to=T.FLOAT)]
    return model(nodes, [io("x", ["n", 4], datatype)], [io("y", ["n", 4])], ir=8)
