"""Spells out what TensorRT's ONNX parser would read otherwise than the standard does, and then answer wrongly."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.errors import TargetRefuses
from tritongen.graph.constants import Constants
from tritongen.graph.nodes import first_output, is_standard, label, nodes_of
from tritongen.graph.onnx_file import opset_of

_LAST_OPSET_WITH_AXES_ATTRIBUTES = 17
_SCORE_THRESHOLD = 4
"""The threshold's position among the inputs of NonMaxSuppression."""


def spell_out(model: onnx.ModelProto, subject: str, *, reads_axes_inputs: bool) -> bool:
    """Edit the model, and return whether anything changed. The model means the same afterwards."""
    changes = [_state_defaults(model), _state_score_thresholds(model)]
    if not reads_axes_inputs:
        changes.append(_make_axes_attributes(model, subject))
    return any(changes)


def _standard_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in nodes_of(model.graph) if is_standard(node)]


def _state_defaults(model: onnx.ModelProto) -> bool:
    """State the attributes for which the parser has other defaults than ONNX."""
    defaults: dict[str, dict[str, object]] = {"Trilu": {"upper": 1}, "RoiAlign": {"sampling_ratio": 0}}
    is_changed = False
    for node in _standard_nodes(model):
        stated = {attribute.name for attribute in node.attribute}
        for name, value in defaults.get(node.op_type, {}).items():
            if name not in stated:
                node.attribute.append(helper.make_attribute(name, value))
                is_changed = True
    return is_changed


def _state_score_thresholds(model: onnx.ModelProto) -> bool:
    """Give each NonMaxSuppression a threshold. Without one, ONNX keeps any score, and TensorRT only those above 0."""
    nodes = [node for node in _standard_nodes(model) if node.op_type == "NonMaxSuppression"]
    nodes = [node for node in nodes if not any(node.input[_SCORE_THRESHOLD:])]
    for node in nodes:
        name = f"{first_output(node)}__any_score"
        model.graph.initializer.append(numpy_helper.from_array(np.array([np.finfo(np.float32).min]), name))
        node.input.extend([""] * (_SCORE_THRESHOLD + 1 - len(node.input)))
        node.input[_SCORE_THRESHOLD] = name
    if nodes:
        model.ir_version = max(model.ir_version, 4)  # Before that, an initializer had to be an input too.
    return bool(nodes)


def _make_axes_attributes(model: onnx.ModelProto, subject: str) -> bool:
    """From opset 18, every reduction takes its axes as an input. TensorRT 8 reads that only for ReduceSum.

    For the others it reduces over all axes, so the model goes back to opset 17, where they are an attribute.
    """
    nodes = _standard_nodes(model)
    reductions = [node for node in nodes if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"]
    reductions = [node for node in reductions if any(node.input[1:])]
    if not reductions:
        return False
    constants = Constants(model.graph)
    for node in reductions:
        axes = constants.value(node.input[1])
        if axes is None or not axes.size:
            message = f"TensorRT 8 would ignore the axes of {label(node)}, which are not a constant list."
            remedy = "Export the model at opset 17, or target --triton 24.05 or later."
            raise TargetRefuses("builder-option-unsupported", subject, message, remedy)
        del node.input[1:]
        node.attribute.append(helper.make_attribute("axes", axes.ravel().tolist()))
    for node in nodes:
        _drop_newer_defaults(node, opset_of(model))
    for imported in model.opset_import:
        if imported.domain in ("", "ai.onnx"):
            imported.version = _LAST_OPSET_WITH_AXES_ATTRIBUTES
    return True


def _drop_newer_defaults(node: onnx.NodeProto, opset: int) -> None:
    if not onnx.defs.has(node.op_type, _LAST_OPSET_WITH_AXES_ATTRIBUTES):
        return
    older = onnx.defs.get_schema(node.op_type, _LAST_OPSET_WITH_AXES_ATTRIBUTES).attributes
    newer = onnx.defs.get_schema(node.op_type, opset).attributes
    for attribute in list(node.attribute):
        if attribute.name in older or attribute.name not in newer:
            continue
        default = newer[attribute.name].default_value
        is_default = default.type and helper.get_attribute_value(default) == helper.get_attribute_value(attribute)
        if is_default or attribute.name == "num_outputs":  # A Split has as many parts as outputs anyway.
            node.attribute.remove(attribute)
