"""Finds the nodes that were exported in training mode. No comparison shows them, since the reference has them too."""

from collections.abc import Iterator
from contextlib import suppress

import onnx
import onnx.inliner

from tritongen.findings import Finding, listed
from tritongen.graph.constants import Constants, attributes_of
from tritongen.graph.nodes import is_standard, label
from tritongen.graph.onnx_file import bodies_of
from tritongen.graph.weights import attribute

_NODES_NAMED = 3
_EFFECTS = {
    "BatchNormalization": "BatchNormalization uses each request's own statistics in place of the learned ones",
    "Dropout": "Dropout zeroes values at random",
}
_REMEDY = (
    "Export it again for inference: in PyTorch, call model.eval() first and leave `training` out of "
    "torch.onnx.export; in Keras, call the model with training=False."
)


def training_mode(model: onnx.ModelProto, subject: str) -> Finding | None:
    graph = _with_functions_inlined(model).graph
    nodes = list(_training_nodes(graph, Constants(graph)))
    if not nodes:
        return None
    names = listed([label(node) for node in nodes], _NODES_NAMED)
    effects = ", and ".join(dict.fromkeys(_EFFECTS[node.op_type] for node in nodes))
    message = f"The model is in training mode, in {names}. {effects}, so even a single row is answered wrongly."
    return Finding("training-mode", "warning", subject, message, _REMEDY)


def _with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the functions that matter. A function may get its mode from its caller, as an input or an attribute."""
    if any(node.op_type in _EFFECTS or bodies_of(node) for function in model.functions for node in function.node):
        with suppress(RuntimeError, onnx.checker.ValidationError):
            return onnx.inliner.inline_local_functions(model)
    return model


def _training_nodes(graph: onnx.GraphProto, constants: Constants) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if is_standard(node) and _is_training(node, constants):
            yield node
        for body in _bodies_that_can_run(node, constants):
            yield from _training_nodes(body, constants)


def _bodies_that_can_run(node: onnx.NodeProto, constants: Constants) -> list[onnx.GraphProto]:
    condition = constants.value(node.input[0]) if node.op_type == "If" else None
    if condition is None:
        return bodies_of(node)
    return [attributes_of(node)["then_branch" if condition.any() else "else_branch"]]


def _is_training(node: onnx.NodeProto, constants: Constants) -> bool:
    if node.op_type == "BatchNormalization":
        # Before opset 14 there is no attribute, and asking for the statistics as outputs selects the mode.
        return bool(attribute(node, "training_mode", 0)) or any(node.output[1:])
    if node.op_type == "Dropout" and len(node.input) == 3:
        ratio, mode = constants.value(node.input[1]), constants.value(node.input[2])
        drops_nothing = ratio is not None and not ratio.any()
        return mode is not None and bool(mode.any()) and not drops_nothing
    return False
