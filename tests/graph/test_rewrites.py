"""The rewrites of `--fix-graph`, and what is said of a Squeeze without axes."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from refused_graphs import bare_squeeze, bert_mask, graph, in_a_branch, uint8_transpose
from support import codes, config_of, dims_of

import tritongen
from tritongen.files.digests import digest_of
from tritongen.graph import rewrites
from tritongen.graph.nodes import first_output, inferred, nodes_of
from tritongen.graph.source import edited, open_source, widened
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.interface import GraphEdits
from tritongen.repository.listing import list_models
from tritongen.spec.schema import Settings

UINT8 = "uint8[n,4,4]"
SQUEEZED = "a = ReduceMax<axes=[1]>(x) [bare] s = Squeeze(a)"
LETTERBOX = """a = Slice(x, zero, two, two) b = Concat<axis=2>(a, x) c, d = Split<axis=1>(b) e = Pad(c, pads, grey)
    f = Cast<to=1>(e) g = Cast<to=7>(d) h = Cast<to=1>(g) y = Concat<axis=1>(f, h)"""
IN_A_BRANCH = """f = Cast<to=1>(x) m = ReduceMax<keepdims=0>(f) c = Greater(m, zero) y = If(c) <
    then_branch = t () => (float[n,4,4] p) { r = Transpose<perm=[0,2,1]>(x) p = Cast<to=1>(r) },
    else_branch = e () => (float[n,4,4] q) { q = Tanh(f) }>"""
BY_HAND = """backend: "onnxruntime"
input { name: "x" data_type: TYPE_FP32 dims: [-1, 3, 4, 4] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, 5] }"""
WIDENED = {
    "letterbox": graph(LETTERBOX, UINT8, zero=[0], two=[2], pads=[0, 1, 0, 0, 0, 0], grey=np.uint8(114)),
    "output": graph("a = Abs(x) b = Cast<to=2>(a) y = Transpose<perm=[0,2,1]>(b)", y=UINT8),
    "in a branch": graph(IN_A_BRANCH, UINT8, zero=np.float32(0)),
    "mask": bert_mask(),
    "any": graph(
        "a = Cast<to=9>(x) b = Slice(a, zero, one, one) c = ReduceMax(b, one) y = Cast<to=1>(c)",
        opset=20,
        zero=[0],
        one=[1],
    ),
}


@pytest.fixture
def build(save, tmp_path):
    return lambda model, **options: tritongen.build(
        save(model, options.get("name", "model")), tmp_path / "repo", **{"backend": "onnxruntime"} | options
    )


@pytest.mark.parametrize("case", WIDENED)
def test_a_widened_graph_answers_alike_without_the_narrow_type(case, save):
    source = open_source(str(save(WIDENED[case])))
    chosen = [first_output(node) for node in rewrites.nodes_to_widen(source.path, ["Flatten", "ReduceMax"])]
    copy = widened(source, chosen).path
    onnx.checker.check_model(copy, full_check=True)
    types, nodes = inferred(copy), list(nodes_of(onnx.load(copy).graph))
    read = {(node.op_type, types[name].elem_type) for node in nodes for name in node.input}
    assert {operator for operator, kind in read if kind == onnx.TensorProto.UINT8} <= {"Cast"}
    assert not read & {("Flatten", onnx.TensorProto.BOOL), ("ReduceMax", onnx.TensorProto.BOOL)}
    shape = (3, 4) if case == "mask" else (3, 4, 4)
    kind = onnx.helper.tensor_dtype_to_np_dtype(types["x"].elem_type)
    feed = {"x": np.random.default_rng(0).choice([0, 1, 127.6, 255], shape).astype(kind)}
    np.testing.assert_array_equal(
        *(onnxruntime.InferenceSession(p).run(None, feed)[0] for p in (copy, source.path)), strict=True
    )


@pytest.mark.parametrize(
    "model",
    [
        graph("t = Transpose<perm=[0,2,1]>(x) s = Add(t, t) y = Cast<to=1>(s)", UINT8),
        graph('t = Resize<mode="linear">(x, , scales) y = Cast<to=1>(t)', UINT8, scales=np.float32([1, 2, 2])),
        graph("a = Cast<to=2>(x) t = Transpose<perm=[0,2,1]>(a) y = Cast<to=1>(t)"),
    ],
)
def test_uint8_that_wraps_or_rounds_is_left_alone(model, save):
    assert rewrites.nodes_to_widen(save(model), []) == []


@pytest.mark.server
def test_a_widening_that_changes_answers_is_refused(build, monkeypatch, own_cache):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(rewrites, "_MOVES_VALUES", {"Add"})
    with pytest.raises(tritongen.BadInput, match=r"refuses to run Add node 'sum' in a wider type.*other values"):
        build(
            graph("[sum] s = Add(x, x) y = Cast<to=1>(s)", UINT8), backend="tensorrt_rtx", arch="sm86", fix_graph=True
        )


@pytest.mark.server
def test_a_widened_plan_is_validated_against_the_source_itself(build, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert build(uint8_transpose(), backend="tensorrt_rtx", arch="sm86", fix_graph=True).passed
    (stored,) = list_models(tmp_path / "repo")
    assert stored.record.interface.edits.widened == ("t",)
    assert ModelUnderTest(stored, Settings()).source.path.samefile(tmp_path / "model.onnx")


def test_the_key_of_a_copy_without_rewrites_is_that_of_earlier_releases(save):
    source = open_source(str(save(bare_squeeze())))
    assert edited(source, GraphEdits(ir_version=7)).digest == digest_of(
        [source.digest, {"ir_version": 7, "shapes": {}}]
    )


@pytest.mark.server
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt_rtx"])
def test_a_squeeze_that_drops_the_batch_axis_is_named_and_refused(backend, build, tmp_path):
    said = r"Squeeze node 'bare' has no axes.*single row loses its batch axis.*\[5\].*--fix-graph.*axes \[2, 3\]"
    with pytest.raises(tritongen.BadInput, match=said):
        build(bare_squeeze(), backend=backend, arch="sm86")
    assert not (tmp_path / "repo").exists()


@pytest.mark.parametrize(
    "model",
    [
        graph(f"{SQUEEZED} y = Relu(s)", y="float[n,4]", opset=11),
        graph(f"{SQUEEZED} t = Neg(s) y = Squeeze(t)", y="float[n,4]"),
        graph(f"{SQUEEZED} y = Softmax<axis=1>(s)", y="float[n,4]"),
        graph(f"{SQUEEZED} y = Relu(s)", y="float[4]"),
        in_a_branch(f"{SQUEEZED} u = Reshape(s, shape) p = Mul(x, u)", -9, shape=[-1, 1, 4]),
    ],
    ids=["opset 11", "twice", "fails on one row", "traced with one row", "in a branch"],
)
def test_with_axes_the_model_batches(model, build):
    results = build(model, fix_graph=True)
    assert results.passed and results.models[0].max_batch_size == 8
    assert "Squeeze node 'bare' has the axes [1]" in results.findings[0].message


def test_a_squeeze_that_makes_a_single_row_fail_is_named(build):
    results = build(graph(f"{SQUEEZED} y = Softmax<axis=1>(s)", y="float[n,4]"))
    assert codes(results, "warning") == ["squeeze-without-axes", "batching-fails"]
    assert "Squeeze node 'bare'" in results.findings[0].message


@pytest.mark.server
def test_a_squeeze_whose_axis_comes_back_is_refused_only_for_plans(build):
    model = graph(f"{SQUEEZED} y = Reshape(s, shape)", y="float[n,4]", shape=[-1, 4])
    assert build(model).models[0].max_batch_size == 8
    with pytest.raises(tritongen.BadInput, match="a TensorRT plan cannot change a tensor's rank"):
        build(model, backend="tensorrt_rtx", arch="sm86")


def test_axes_that_would_change_the_answer_to_a_single_row_are_refused(build):
    model = graph(f"{SQUEEZED} p = Softmax<axis=0>(s) y = Reshape(p, shape)", y="float[n,4]", shape=[-1, 4])
    with pytest.raises(tritongen.BadInput, match=r"refuses to give Squeeze node 'bare'.*\[1, 4, 4\].*other values"):
        build(model, fix_graph=True)


@pytest.mark.server
def test_a_single_row_in_another_shape_than_promised_fails_validation(build, tmp_path):
    repository = tmp_path / "repo"
    build(bare_squeeze(), name="fixed", fix_graph=True)
    assert dims_of(config_of(repository / "fixed")) == {"x": [3, 4, 4], "y": [5]}
    build(bare_squeeze(), name="from_two_rows", shapes={"x": "2x3x4x4:2x3x4x4:4x3x4x4"})
    shutil.copytree(repository / "from_two_rows/1", repository / "by_hand/1")
    (repository / "by_hand/config.pbtxt").write_text(BY_HAND)
    build(graph("a = ReduceMax<axes=[2]>(x) [bare] y = Squeeze(a)", "float[2,t,4]", "float[2,t]"), name="inner")
    failed = {
        validation.model: " ".join(check.detail for check in validation.checks if check.status != "passed")
        for validation in tritongen.validate(repository).validations
    }
    assert failed.pop("fixed") == ""
    assert "'y' came back as [2], but the config promises [2, -1]. Squeeze node 'bare'" in failed.pop("inner")
    said = "'y' came back as [5], but the config promises [-1, 5]. Squeeze node 'bare'"
    assert {name: said in detail for name, detail in failed.items()} == {"by_hand": True, "from_two_rows": True}
