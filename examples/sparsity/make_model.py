"""Writes model.onnx, a residual network with six wide convolutions pruned 2:4, and its samples, beside this file."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HERE, WIDTH, BLOCKS, SIDE = Path(__file__).parent, 512, 3, 56
rng = np.random.default_rng(0)
nodes, weights = [], []


def add(kind, name, *inputs, **attributes):
    nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
    return name


def constant(name, array):
    weights.append(numpy_helper.from_array(array, name))
    return name


def pruned_convolution(name, source, gain):
    groups = rng.standard_normal((WIDTH, WIDTH // 4, 4, 3, 3), np.float32) * (gain / WIDTH / 9) ** 0.5
    # The two smallest of every four input channels become zero.
    np.put_along_axis(groups, np.argsort(np.abs(groups), axis=2)[:, :, :2], 0, axis=2)
    return add("Conv", name, source, constant(f"{name}/weight", groups.reshape(WIDTH, WIDTH, 3, 3)), pads=[1] * 4)


def images(count):
    """Patches of colour under a little noise."""
    patches = rng.uniform(-1, 1, (count, 3, 2, 2)).repeat(SIDE // 2, 2).repeat(SIDE // 2, 3)
    return (patches + rng.uniform(-0.3, 0.3, patches.shape)).astype(np.float32)


stem = constant("stem/weight", rng.standard_normal((WIDTH, 3, 4, 4), np.float32) / 5)
flowing = add("Relu", "stem/relu", add("Conv", "stem/conv", "image", stem, strides=[4, 4]))
for block in (f"block{index}" for index in range(BLOCKS)):
    inner = add("Relu", f"{block}/relu1", pruned_convolution(f"{block}/conv1", flowing, 2))
    total = add("Add", f"{block}/add", pruned_convolution(f"{block}/conv2", inner, 0.5), flowing)
    flowing = add("Relu", f"{block}/relu2", total)
add("ReduceMean", "embedding", flowing, axes=[2, 3], keepdims=0)
image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
embedding = helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["batch", WIDTH])
graph = helper.make_graph(nodes, "pruned", [image], [embedding], weights)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), HERE / "model.onnx")
np.savez(HERE / "calibration.npz", image=images(32))
np.savez(HERE / "samples.npz", image=images(160))
