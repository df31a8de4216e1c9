import numpy as np
import pytest
from limited_models import batch_norm
from onnx import AttributeProto, helper, numpy_helper
from onnx import TensorProto as T
from zoo import io, model, op

X, Y = [io("x", ["N", 4])], [io("y", ["N", 4])]


def dropout(mode, ratio=0.5):
    return model([op("Dropout", "x ratio mode", "y")], X, Y, {"ratio": np.float32(ratio), "mode": np.bool_(mode)})


def in_a_branch(is_taken):
    trains = helper.make_graph([op("Dropout", "x ratio mode", "dropped")], "trains", [], [io("dropped", ["N", 4])])
    infers = helper.make_graph([op("Identity", "x", "kept")], "infers", [], [io("kept", ["N", 4])])
    weights = {"ratio": np.float32(0.5), "mode": np.bool_(True), "taken": np.bool_(is_taken)}
    return model([op("If", "taken", "y", then_branch=trains, else_branch=infers)], X, Y, weights)


def calling(whole, function_nodes, call, attributes=()):
    function = helper.make_function(
        "own", call.op_type, call.input, call.output, function_nodes, whole.opset_import, attributes
    )
    whole.functions.append(function)
    whole.opset_import.append(helper.make_opsetid("own", 1))
    return whole


def mode_as_a_functions_input(mode):
    call = op("Layer", "x mode", "y", domain="own")
    constant = op("Constant", [], "mode", value=numpy_helper.from_array(np.array(mode)))
    return calling(model([constant, call], X, Y), [op("Dropout", ["x", "", "mode"], "y")], call)


def mode_as_a_functions_attribute():
    whole = batch_norm()
    inner = op("BatchNormalization", list(whole.graph.node[0].input), "y mean var")
    inner.attribute.add(name="training_mode", ref_attr_name="mode", type=AttributeProto.INT)
    whole.graph.node[0].CopyFrom(op("Layer", list(inner.input), "y", domain="own", mode=1))
    return calling(whole, [inner], whole.graph.node[0], ["mode"])


@pytest.mark.parametrize(
    ("trained", "named"),
    [
        (batch_norm(training_mode=1), "BatchNormalization node 'BatchNormalization_y'"),
        (batch_norm("y mean var saved_mean saved_var", opset=11), "BatchNormalization node"),
        (dropout(True), "Dropout node 'Dropout_y'"),
        (in_a_branch(is_taken=True), "Dropout node 'Dropout_dropped'"),
        (mode_as_a_functions_input(True), "Dropout node"),
        (mode_as_a_functions_attribute(), "BatchNormalization node"),
    ],
)
def test_training_mode_is_named(trained, named, probe):
    interface = probe(trained)
    assert named in interface.training_mode.message
    assert interface.training_mode in interface.findings
    assert "model.eval()" in interface.batching_fault.remedy


@pytest.mark.parametrize(
    "right",
    [
        batch_norm("y"),
        dropout(False),
        dropout(True, ratio=0),
        in_a_branch(is_taken=False),
        mode_as_a_functions_input(False),
        model([op("Dropout", ["x", "", "mode"], "y")], [*X, io("mode", [], T.BOOL)], Y),
    ],
)
def test_inference_mode_is_not_mistaken_for_it(right, probe):
    assert probe(right).training_mode is None
