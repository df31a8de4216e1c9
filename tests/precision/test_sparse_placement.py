"""With sparse kernels allowed, what a pruned convolution gives is quantized too."""

import numpy as np
import onnx
import pytest
from zoo import io, model, op, rand

from tritongen.graph.source import open_source
from tritongen.precision import placement
from tritongen.precision.editable_graph import EditableGraph

RELU, MEAN = op("Relu", "c", "r"), op("ReduceMean", "r", "y", axes=[2, 3])


@pytest.mark.parametrize(
    ("tail", "is_pruned", "quantized"),
    [
        ([RELU, MEAN], True, ["r"]),
        ([RELU, MEAN], False, []),
        ([op("Add", "c x", "a"), op("Relu", "a", "r"), MEAN], True, ["r"]),
        ([op("Sigmoid", "c", "s"), op("Mul", "c s", "r"), MEAN], True, ["r"]),
        ([RELU, op("Concat", "x r", "y", axis=1)], True, ["r"]),
        ([RELU, op("MaxPool", "r", "p", kernel_shape=[2, 2]), op("Conv", "p w", "y")], True, []),
        ([RELU, op("GlobalAveragePool", "r", "y")], True, []),
        ([op("Relu", "c", "y")], True, []),
    ],
)
def test_added_sites(tail, is_pruned, quantized, tmp_path):
    weight = rand(np.random.default_rng(0), 8, 8, 1, 1)
    weight[:, ::2] *= not is_pruned
    graph = model([op("Conv", "x w", "c"), *tail], [io("x", ["n", 8, 4, 4])], [io("y", None)], {"w": weight})
    onnx.save(graph, tmp_path / "m.onnx")
    editable = EditableGraph.open(open_source(str(tmp_path / "m.onnx")), tmp_path, "m")
    added = placement.after_pruned_convolutions(editable, placement.find_sites(editable, "int8", True))
    assert [name for site in added for name in site.tensors] == quantized
