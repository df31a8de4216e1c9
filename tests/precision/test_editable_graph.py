"""What onnx-ir would lose, refuse or slow down if it were used as it comes."""

import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from zoo import ints, io, model, op, rand

from tritongen.graph.cutting import Cutter
from tritongen.graph.session import Session
from tritongen.graph.source import open_source
from tritongen.precision.converter import Converter
from tritongen.precision.editable_graph import EditableGraph
from tritongen.records.checks import Quantization

RNG = np.random.default_rng(0)
ROWS = ["n", 32]
FEED = {"x": RNG.standard_normal((4, 32), np.float32)}


def assert_converts(path, folder, *, external=False):
    """Return the model in FP16, whose every node must be converted and whose answers must be the source's."""
    (scratch := folder / "scratch").mkdir()
    (output := folder / "output").mkdir()
    graph = EditableGraph.open(open_source(str(path)), scratch, "m")
    converted = Converter(graph, "fp16", Quantization(), [FEED], "runtime").convert()
    converted.graph.save(output, external=external)
    assert not converted.summary.fp32
    expected = Session(path, "m").run(FEED)["y"]
    np.testing.assert_allclose(Session(output / "model.onnx", "m").run(FEED)["y"], expected, atol=0.05)
    return output / "model.onnx"


@pytest.mark.parametrize("indices", [ints(1, 37), np.int64([[0, 1], [1, 5]])])
@pytest.mark.parametrize("is_constant", [False, True])
def test_sparse_weights_keep_their_values(indices, is_constant, save, tmp_path):
    values = numpy_helper.from_array(np.float32([2, -3]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [32, 32])
    source = model([op("MatMul", "x w", "y")], [io("x", ROWS)], [io("y", ROWS)])
    if is_constant:
        source.graph.node.insert(0, op("Constant", [], "w", sparse_value=sparse))
    else:
        source.graph.sparse_initializer.append(sparse)
    assert_converts(save(source), tmp_path)


def test_nodes_may_be_listed_in_any_order(save, tmp_path):
    nodes = [op("Relu", "h", "y"), op("MatMul", "x w", "h")]
    source = model(nodes, [io("x", ROWS)], [io("y", ROWS)], {"w": rand(RNG, 32, 32)})
    onnx.checker.check_model(assert_converts(save(source), tmp_path))


@pytest.mark.parametrize("external", [False, True])
def test_a_model_may_have_more_weights_than_a_process_has_open_files(external, save, tmp_path):
    names = ["x", *(f"h{index}" for index in range(299)), "y"]
    nodes = [op("MatMul", [names[index], f"w{index}"], names[index + 1]) for index in range(300)]
    weights = {f"w{index}": np.eye(32, dtype=np.float32) for index in range(300)}
    path = save(model(nodes, [io("x", ROWS)], [io("y", ROWS)], weights))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        converted = assert_converts(path, tmp_path, external=external)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert converted.with_suffix(".data").exists() == external


def test_external_weights_need_no_length(tmp_path):
    weights = {name: rand(RNG, 32, 32) for name in ("w1", "w2")}
    source = model([op("MatMul", "x w1", "h"), op("MatMul", "h w2", "y")], [io("x", ROWS)], [io("y", ROWS)], weights)
    path = tmp_path / "m.onnx"
    onnx.save(source, path, save_as_external_data=True, location="weights")
    for tensor in source.graph.initializer:
        tensor.external_data.remove(next(entry for entry in tensor.external_data if entry.key == "length"))
    path.write_bytes(source.SerializeToString())
    assert_converts(path, tmp_path)
    Cutter(path, []).up_to((0,)).save(tmp_path / "cut.onnx")
    assert (tmp_path / "cut.data").read_bytes() == weights["w1"].tobytes()
    np.testing.assert_allclose(Session(tmp_path / "cut.onnx", "m").run(FEED)["h"], FEED["x"] @ weights["w1"], atol=1e-5)


def test_a_build_without_conversion_and_lint_do_not_import_onnx_ir(zoo_model, tmp_path):
    """It imports SymPy, which takes half a second."""
    code = (
        "import sys, tritongen; tritongen.build(sys.argv[1], sys.argv[2], name='m', backend='onnxruntime');"
        "tritongen.lint(sys.argv[2]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, zoo_model("external_one_file"), tmp_path / "repo"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "onnx" in modules and "onnx_ir" not in modules
