"""Writes model.onnx, six wide layers whose seeded weights are pruned 2:4, and samples.npz, beside this file."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HERE, WIDTH, LAYERS, TOKENS = Path(__file__).parent, 1024, 6, 128
rng = np.random.default_rng(0)
nodes, weights, flowing = [], [], "x"
for index in range(LAYERS):
    groups = rng.standard_normal((WIDTH // 4, 4, WIDTH), np.float32) * (2.3 / WIDTH) ** 0.5
    # The two smallest of every four become zero, along the axis that is summed over.
    np.put_along_axis(groups, np.argsort(np.abs(groups), axis=1)[:, :2], 0, axis=1)
    weights.append(numpy_helper.from_array(groups.reshape(WIDTH, WIDTH), f"w{index}"))
    nodes.append(helper.make_node("MatMul", [flowing, f"w{index}"], [f"m{index}"], f"layer{index}/MatMul"))
    flowing = "y" if index == LAYERS - 1 else f"h{index}"
    nodes.append(helper.make_node("Relu", [f"m{index}"], [flowing], f"layer{index}/Relu"))
x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", TOKENS, WIDTH])] for name in "xy")
graph = helper.make_graph(nodes, "pruned", x, y, weights)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), HERE / "model.onnx")
np.savez(HERE / "samples.npz", x=rng.standard_normal((16, TOKENS, WIDTH), np.float32))
