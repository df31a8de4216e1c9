"""Runs a graph as Triton's ONNX Runtime backend does, and renames its inputs and outputs."""

import onnx
import onnxruntime


def answerer(model):
    """Loads a file or a `ModelProto`, and returns the function from a request to its reply."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def rename(model):
    """Calls the graph's inputs and outputs input0.. and output0.., and returns the new name of each."""
    graph = model.graph
    names = {value.name: f"input{index}" for index, value in enumerate(graph.input)}
    names |= {value.name: f"output{index}" for index, value in enumerate(graph.output)}
    for value in [*graph.input, *graph.output, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
    return names


def with_names(names, feed):
    return {names[name]: value for name, value in feed.items()}
