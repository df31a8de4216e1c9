"""TensorRT 8 cannot build a Mul by channel of a 2-D tensor that is quantized next."""

import numpy as np
import onnx
import onnxruntime
import plan_cases

from tritongen.graph.source import open_source
from tritongen.precision.converter import Converter
from tritongen.precision.editable_graph import EditableGraph
from tritongen.records.checks import Quantization


def test_rows_are_smoothed_with_a_third_axis_and_answer_alike(save, tmp_path):
    model, samples = plan_cases.uneven_channels(tmp_path / "x.npz")
    source, rows, answers, operators = open_source(str(save(model))), np.load(samples)["x"], {}, {}
    for form in ("flagged", "runtime"):
        (folder := tmp_path / form).mkdir()
        graph = EditableGraph.open(source, tmp_path, "m")
        feeds = [{"x": row[None]} for row in rows]
        Converter(graph, "int8", Quantization(), feeds, form).convert().graph.save(folder, external=False)
        operators[form] = " ".join(node.op_type for node in onnx.load(folder / "model.onnx").graph.node)
        (answers[form],) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": rows})
    assert "Relu Unsqueeze Mul Squeeze QuantizeLinear" in operators["flagged"]
    assert "Relu Mul QuantizeLinear" in operators["runtime"]
    np.testing.assert_allclose(answers["flagged"], answers["runtime"], atol=1e-4)
