"""Lets the stand-ins' plans answer, with a planted fault. Such a plan holds its graph, which ONNX Runtime runs.

STANDIN_WRONG holds JSON. The result of the `node` is negated, if all of these conditions that it has are met:
`fused_with`, a node that feeds it through a tensor that is no output; `levels`, the optimization levels;
`quantized`, that it reads a DequantizeLinear; and `once`, a file that does not exist before the first such build.
"""

import base64
import json
import os
from pathlib import Path

import onnx
import onnxruntime


def negate(model, name):
    """Alters the graph so that this node gives the opposite sign, if the graph has the node."""
    for index, node in enumerate(model.graph.node):
        if node.name == name:
            output, node.output[0] = node.output[0], f"{name}/right"
            model.graph.node.insert(index + 1, onnx.helper.make_node("Neg", [node.output[0]], [output], f"{name}/Neg"))
            return


def compiled(path, level):
    model, fault = onnx.load(path), json.loads(os.environ["STANDIN_WRONG"])
    outputs = {value.name for value in model.graph.output}
    node = next((node for node in model.graph.node if node.name == fault.get("node")), None)
    feeding = [other for other in model.graph.node if node and other.output[0] in set(node.input) - outputs]
    conditions = {
        "fused_with": lambda name: any(other.name == name for other in feeding),
        "levels": lambda levels: level in levels,
        "quantized": lambda _: any(other.op_type == "DequantizeLinear" for other in feeding),
        "once": lambda file: not Path(file).exists(),
    }
    if node and all(holds(fault[key]) for key, holds in conditions.items() if key in fault):
        negate(model, node.name)
        if "once" in fault:
            Path(fault["once"]).touch()
    return base64.b64encode(model.SerializeToString()).decode()


def session(graph):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(base64.b64decode(graph), options)


def answers(graph, feed):
    loaded = session(graph)
    return dict(zip([output.name for output in loaded.get_outputs()], loaded.run(None, feed), strict=True))
