"""What TensorRT's parser would misread is spelled out, and the model still means the same."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto as T
from plan_cases import MISREAD
from zoo import io, model, op

from tritongen.errors import TargetRefuses
from tritongen.graph.constants import attributes_of
from tritongen.graph.for_plans import _spelled_out
from tritongen.graph.misread import spell_out
from tritongen.graph.source import open_source
from tritongen.records.model import Toolchain


def answers(graph):
    session, rng = onnxruntime.InferenceSession(graph.SerializeToString()), np.random.default_rng(0)
    shapes = {tensor.name: [3 if size == "n" else size for size in tensor.shape] for tensor in session.get_inputs()}
    return session.run(None, {name: -rng.random(shape, np.float32) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("case", "operator", "is_spelled_out"),
    [
        ("upper_triangle", "Trilu", lambda node: attributes_of(node) == {"upper": 1}),
        ("suppression", "NonMaxSuppression", lambda node: len(node.input) == 5),
        ("mean_at_opset_18", "ReduceMean", lambda node: attributes_of(node)["axes"] == [2] and len(node.input) == 1),
    ],
)
def test_the_copy_is_valid_and_answers_alike(case, operator, is_spelled_out, save):
    given = MISREAD[case]()
    copy = onnx.load(_spelled_out(open_source(str(save(given))), Toolchain(library="tensorrt", version="8.6.3")).path)
    onnx.checker.check_model(copy)
    assert is_spelled_out(next(node for node in copy.graph.node if node.op_type == operator))
    for spelled, original in zip(answers(copy), answers(given), strict=True):
        assert original.size and np.array_equal(spelled, original)


def test_tensorrt_10_gets_axes_as_they_are(save):
    source = open_source(str(save(MISREAD["mean_at_opset_18"]())))
    assert _spelled_out(source, Toolchain(library="tensorrt", version="10.3.0")) is source


def test_computed_axes_are_refused_for_tensorrt_8():
    inputs = [io("x", ["n", 4]), io("axes", [1], T.INT64)]
    computed = model([op("ReduceMax", "x axes", "y")], inputs, [io("y", ["a", "b"])], ir=9, opset=18)
    with pytest.raises(TargetRefuses, match="would ignore the axes"):
        spell_out(computed, "m", reads_axes_inputs=False)
