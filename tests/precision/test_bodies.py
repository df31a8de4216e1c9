"""Lower precision inside If, Loop and Scan, and around operators that ONNX does not define."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import codes
from zoo import ints, io, model, op, rand

import tritongen
from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.session import Session
from tritongen.precision.fp32_nodes import OVERFLOW

RNG = np.random.default_rng(0)
W = {name: rand(RNG, 16, 16) for name in ("w1", "w2")}
X = RNG.standard_normal((32, 16), np.float32)
ROWS = ["n", 16]


def body(nodes, inputs, outputs, **weights):
    return helper.make_graph(
        nodes, "body", inputs, outputs, [numpy_helper.from_array(v, k) for k, v in weights.items()]
    )


def either(condition, outputs, then, otherwise):
    return op("If", condition, outputs, then_branch=then, else_branch=otherwise)


def loop(inputs, outputs, nodes, carried, results, condition="go"):
    counters = [io("i", [], T.INT64), io("go", [], T.BOOL)]
    return op("Loop", inputs, outputs, body=body(nodes, counters + carried, [io(condition, [], T.BOOL), *results]))


def with_domain(graph, domain):
    graph.opset_import.append(helper.make_opsetid(domain, 1))
    return graph


def merged_decoder():
    def branch(tag, keys):
        nodes = [op("MatMul", "x w1", f"{tag}k"), keys, op("ReduceMean", f"{tag}all", f"{tag}m", axes=[1])]
        nodes += [op("Add", f"{tag}k {tag}m", f"{tag}a"), op("MatMul", f"{tag}a w2", f"{tag}y")]
        return body(nodes, [], [io(f"{tag}y", ["n", "t", 16]), io(f"{tag}all", ["n", "total", 16])])

    branches = branch("p_", op("Concat", "past p_k", "p_all", axis=1)), branch("f_", op("Identity", "f_k", "f_all"))
    inputs = [io("x", ["n", "t", 16]), io("past", ["n", "p", 16]), io("use_cache_branch", [1], T.BOOL)]
    outputs = [io("logits", ["n", "t", 16]), io("present", ["n", "total", 16])]
    return model([either("use_cache_branch", "logits present", *branches)], inputs, outputs, W)


def twins(gain=1):
    """Branches that use the same names for nodes, tensors and weights of their own."""

    def branch(weight):
        nodes = [op("MatMul", "x w", "h"), op("Tanh", "h", "t"), op("MatMul", "t w2", "out")]
        return body(nodes, [], [io("out", ROWS)], w=weight)

    node = either("switch", "y", branch(W["w1"] * gain), branch(-W["w1"].T))
    return model([node], [io("x", ROWS), io("switch", [], T.BOOL)], [io("y", ROWS)], {"w2": W["w2"]})


def recurrence():
    """A Loop that carries a value, reads the outer graph, gives every step, and holds an If."""
    first = body([op("MatMul", "h w1", "a")], [], [io("a", ROWS)])
    later = body([op("MatMul", "h w2", "b")], [], [io("b", ROWS)])
    nodes = [op("Equal", "i zero", "is_first"), either("is_first", "m", first, later)]
    nodes += [op("Add", "m r", "s"), op("Tanh", "s", "next")]
    steps = loop(["count", "", "r"], "last all", nodes, [io("h", ROWS)], [io("next", ROWS), io("next", ROWS)])
    nodes = [op("Relu", "x", "r"), steps, op("ReduceMean", "all", "mean", axes=[0], keepdims=0)]
    constants = {"count": np.int64(3), "zero": np.int64(0)}
    return model([*nodes, op("Add", "last mean", "y")], [io("x", ROWS)], [io("y", ROWS)], W | constants)


def scan():
    nodes = [op("MatMul", "h w1", "m"), op("Add", "m row", "s"), op("Tanh", "s", "next"), op("Neg", "next", "out")]
    step = body(nodes, [io("h", [16]), io("row", [16])], [io("next", [16]), io("out", [16])])
    node = op("Scan", "start x", "last y", body=step, num_scan_inputs=1, scan_output_directions=[0])
    return model([node], [io("x", [32, 16])], [io("y", [32, 16])], W | {"start": np.zeros(16, np.float32)})


def in_function():
    opsets = [helper.make_opsetid("", 17)]
    nodes = [op("MatMul", "a w", "m"), op("Tanh", "m", "b")]
    layer = helper.make_function("local", "Layer", ["a", "w"], ["b"], nodes, opsets)
    calls = [op("Layer", "x w1", "h", domain="local"), op("Layer", "h w2", "y", domain="local")]
    graph = with_domain(model(calls, [io("x", ROWS)], [io("y", ROWS)], W), "local")
    graph.functions.append(layer)
    return graph


def recurrent(kind="LSTM"):
    gates = {"LSTM": 4, "GRU": 3}[kind]
    weights = {"w": rand(RNG, 1, 16 * gates, 16), "r": rand(RNG, 1, 16 * gates, 16), "axis": ints(0)}
    nodes = [op("Unsqueeze", "x axis", "steps"), op(kind, "steps w r", ["", "h"], hidden_size=16)]
    nodes += [op("Squeeze", "h axis", "last"), op("MatMul", "last w1", "y")]
    return model(nodes, [io("x", ROWS)], [io("y", ROWS)], W | weights)


def contrib_first():
    embed = op("EmbedLayerNormalization", ["ids", "", "words", "places", "", "g", "b"], "e mi", domain="com.microsoft")
    nodes = [embed, op("MatMul", "e w1", "a"), op("Relu", "a", "r"), op("MatMul", "r w2", "y")]
    weights = {"words": rand(RNG, 50, 16), "places": rand(RNG, 12, 16), "g": np.ones(16, "f"), "b": rand(RNG, 16)}
    graph = model(nodes, [io("ids", ["n", 12], T.INT32)], [io("y", ["n", 12, 16])], W | weights)
    return with_domain(graph, "com.microsoft")


@pytest.fixture
def build(tmp_path, save):
    def go(graph, precision="fp16", backend="onnxruntime", **options):
        for key in {"data", "calibration"} & options.keys():
            np.savez(tmp_path / f"{key}.npz", **options[key])
            options[key] = tmp_path / f"{key}.npz"
        return tritongen.build(
            save(graph), tmp_path / "repo", name="m", backend=backend, precision=precision, **options
        )

    return go


@pytest.fixture
def served(tmp_path):
    return tmp_path / "repo/m/1/model.onnx"


def nodes_in(path, *kinds):
    return [node for graph in graphs_of(onnx.load(path).graph) for node in graph.node if node.op_type in kinds]


def weight_types(path, *kinds):
    types = {tensor.name: tensor.data_type for tensor in onnx.load(path).graph.initializer}
    return [types[node.input[1]] for node in nodes_in(path, *kinds)]


def message(results, code):
    (finding,) = [finding for finding in results.findings if finding.code == code]
    return f"{finding.message} {finding.remedy}"


def assert_near(served, feed, atol=0.02):
    exact = Session(served.parents[3] / "model.onnx", "m").run(feed)
    for name, found in Session(served, "m").run(feed).items():
        np.testing.assert_allclose(found, exact[name], atol=atol)


def test_both_branches_of_a_merged_decoder_are_converted_and_share_their_weights(build, served):
    results = build(merged_decoder())
    assert (results.exit_code, results.conversions[0].fp32) == (0, {})
    assert weight_types(served, "MatMul") == [T.FLOAT16] * 4
    assert len(onnx.load(served).graph.initializer) == 2
    for is_cached, length in ((False, 0), (True, 0), (True, 5)):
        assert_near(served, {"x": X[None, :3], "past": X[None, :length], "use_cache_branch": np.array([is_cached])})


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_samples_may_have_an_empty_cache(precision, build):
    samples = {"x": X.reshape(8, 4, 16), "past": np.zeros((8, 0, 16), "f"), "use_cache_branch": np.arange(8) > 3}
    results = build(merged_decoder(), precision, calibration=samples, quantization={"method": "percentile"})
    assert (results.exit_code, results.conversions[0].nodes) == (0, 10 if precision == "fp16" else 4)


@pytest.mark.parametrize("make", [twins, recurrence, scan, in_function, recurrent, lambda: recurrent("GRU")])
def test_every_layer_is_converted_and_the_answers_stay(make, build, served):
    results = build(make())
    assert (results.exit_code, results.conversions[0].fp32) == (0, {})
    assert set(weight_types(served, "MatMul", "LSTM", "GRU")) == {T.FLOAT16}
    onnx.checker.check_model(served, full_check=True)
    for feed in [{"x": X, "switch": np.array(on)} for on in (False, True)] if make is twins else [{"x": X}]:
        assert_near(served, feed)


def test_a_carried_value_stays_in_half_precision_between_iterations(build, served):
    assert build(recurrence()).passed
    assert len(nodes_in(served, "Cast")) == 2


def test_a_loop_in_half_precision_may_end_a_branch_whose_twin_stays_in_fp32(build, served):
    steps = loop(["count", "", "x"], "a", [op("MatMul", "h w1", "next")], [io("h", ROWS)], [io("next", ROWS)])
    node = either("switch", "y", body([steps], [], [io("a", ROWS)]), body([op("Neg", "x", "b")], [], [io("b", ROWS)]))
    graph = model([node], [io("x", ROWS), io("switch", [], T.BOOL)], [io("y", ROWS)], W | {"count": np.int64(2)})
    assert build(graph, quantization={"keep": ["Neg_b"]}).passed
    assert_near(served, {"x": X, "switch": np.array(True)})


@pytest.mark.server
@pytest.mark.parametrize("make", [twins, recurrence, scan])
def test_the_simulation_rounds_inside_bodies(make, build):
    assert build(make(), "bf16").passed
    assert "accuracy-budget-missed" in codes(build(make(), "bf16", tolerance={"max_error": 1e-4}), "error")


def test_an_overflow_in_one_branch_stays_in_fp32(build, served):
    results = build(twins(gain=1e5))
    assert list(results.conversions[0].fp32.values()) == [OVERFLOW] * 2
    assert sorted(weight_types(served, "MatMul")) == [T.FLOAT] + [T.FLOAT16] * 3


def test_an_overflow_in_a_middle_iteration_stays_in_fp32(build, served):
    nodes = [op("Gather", "gains i", "gain"), op("Mul", "h gain", "a"), op("Mul", "a gain", "next")]
    steps = loop(["count", "", "m"], "y", nodes, [io("h", ROWS)], [io("next", ROWS)])
    weights = W | {"count": np.int64(3), "gains": np.float32([1, 1000, 0.001])}
    results = build(model([op("MatMul", "x w1", "m"), steps], [io("x", ROWS)], [io("y", ROWS)], weights))
    assert results.conversions[0].fp32 == {"Mul_a": OVERFLOW, "Mul_next": OVERFLOW}
    (found,) = ReferenceEvaluator(str(served)).run(None, {"x": X})  # It really computes in FP16.
    np.testing.assert_allclose(found, X @ W["w1"], atol=0.02)


def test_a_sum_over_iterations_and_the_test_that_ends_a_loop_stay_in_fp32(build):
    nodes = [op("MatMul", "x w1", "m"), op("Add", "sum m", "more"), op("Mul", "t growth", "later")]
    nodes += [op("Less", "later end", "again")]
    carried, results = [io("sum", ROWS), io("t", [])], [io("more", ROWS), io("later", [])]
    steps = loop(["", "yes", "x", "one"], "y ended", nodes, carried, results, "again")
    # In FP16 the growth is 1, and the loop would never end.
    weights = {"yes": np.array(True), "one": np.float32(1), "growth": np.float32(1.0004), "end": np.float32(1.01)}
    (conversion,) = build(model([steps], [io("x", ROWS)], [io("y", ROWS)], W | weights)).conversions
    assert (conversion.nodes, conversion.simulated.status) == (1, "passed")
    assert conversion.fp32 == {
        "Add_more": "it adds up over the iterations of a loop",
        "Mul_later": "it decides when a loop ends",
        "Less_again": "it decides when a loop ends",
    }


@pytest.mark.server
def test_keep_names_a_node_in_every_body_that_has_it_or_a_whole_body(build, served):
    assert build(twins(), quantization={"keep": ["MatMul_h"]}).conversions[0].kept == ("MatMul_h", "MatMul_h#2")
    assert weight_types(served, "MatMul") == [T.FLOAT, T.FLOAT16] * 2
    assert "shorten `keep`" in message(build(twins(), quantization={"keep": ["If_y"]}), "precision-unsupported")


@pytest.mark.parametrize(
    ("precision", "samples"),
    [
        ("fp16", {"data": [False]}),
        ("int8", {"calibration": [False]}),
        ("fp16", {"calibration": [False, True], "data": [False]}),
        ("int8", {"calibration": [False, True], "data": [False]}),
    ],
)
def test_a_branch_that_is_not_measured_or_not_judged_is_left_alone(precision, samples, build, served):
    options = {key: {"x": X[:, None], "switch": np.resize(values, 32)} for key, values in samples.items()}
    results = build(twins(), precision, **options)
    assert "do not reach the then_branch of If 'If_y'" in message(results, "body-unreached")
    assert_near(served, {"x": X, "switch": np.array(True)}, atol=1e-5)
    assert results.conversions[0].nodes == (3 if precision == "fp16" else 2)


def test_a_mask_that_leaves_a_branch_does_not_become_infinite(build):
    masked = body([op("Greater", "x zero", "is_hidden"), op("Where", "is_hidden lowest x", "a")], [], [io("a", ROWS)])
    nodes = [either("switch", "s", masked, body([op("Neg", "x", "b")], [], [io("b", ROWS)])), op("Softmax", "s", "y")]
    weights = {"zero": np.float32(0), "lowest": np.finfo(np.float32).min}
    (conversion,) = build(model(nodes, [io("x", ROWS), io("switch", [], T.BOOL)], [io("y", ROWS)], weights)).conversions
    assert (conversion.masks, conversion.fp32) == (1, {})


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_branches_are_quantized_with_their_pairs_inside_them(precision, build, served):
    samples = {"x": X[:, None], "switch": np.arange(32) % 2 > 0}
    (conversion,) = build(twins(gain=0.01), precision, calibration=samples).conversions
    assert (conversion.nodes, conversion.quantized_share, conversion.simulated.status) == (4, 1, "passed")
    for branch in list(graphs_of(onnx.load(served).graph))[1:]:
        wide = {node.output[0] for node in branch.node if node.op_type == "DequantizeLinear"}
        assert {name for node in branch.node if node.op_type == "MatMul" for name in node.input} == wide


def test_layers_that_cannot_be_quantized_are_named_with_the_reason(build):
    results = build(recurrent(), "int8", calibration={"x": X})
    assert "LSTM_: LSTM keeps its weights within one node" in message(results, "layers-unquantized")
    assert (list(results.conversions[0].unquantized), results.conversions[0].quantized_share) == (["LSTM_"], None)
    with pytest.raises(tritongen.BadInput, match="MatMul_b, MatMul_a: it is inside the Loop 'Loop_last'"):
        build(recurrence(), "int8", calibration={"x": X})


def test_a_fused_operator_and_the_nodes_after_it_are_converted(build, served):
    (conversion,) = build(contrib_first()).conversions
    assert (conversion.nodes, conversion.fp32) == (4, {})
    assert {tensor.data_type for tensor in onnx.load(served).graph.initializer} == {T.FLOAT16}
    assert_near(served, {"ids": np.arange(24, dtype=np.int32).reshape(2, 12)})
    (conversion,) = build(contrib_first(), "bf16").conversions
    assert (conversion.nodes, *conversion.fp32.values()) == (
        3,
        "com.microsoft.EmbedLayerNormalization has no BF16 form",
    )


@pytest.mark.parametrize("kind", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_opset_is_raised_past_onnx_runtimes_operators_in_onnxs_domain(kind, build):
    nodes = [op(kind, "x g", "h", axis=-1), op("MatMul", "h w1", "y")]
    graph = model(nodes, [io("x", ROWS)], [io("y", ROWS)], W | {"g": np.ones(16, "f")}, opset=14)
    (conversion,) = build(graph, "fp8", calibration={"x": X}).conversions
    assert (conversion.nodes, conversion.simulated.status) == (1, "passed")


@pytest.mark.server
def test_a_gru_stays_in_fp32_in_a_bf16_plan(build):
    pytest.importorskip("tensorrt_rtx")
    results = build(recurrent("GRU"), "bf16", "tensorrt_rtx", arch="sm89")
    assert (results.exit_code, list(results.conversions[0].fp32)) == (0, ["GRU_"])


@pytest.mark.server
@pytest.mark.parametrize("operator", ["Mish", "GridSample", "RoiAlign"])
def test_an_operator_that_tensorrt_lists_without_bf16_stays_in_fp32(operator, build):
    pytest.importorskip("tensorrt_rtx")
    others = {
        "Mish": {},
        "GridSample": {"grid": rand(RNG, 1, 4, 4, 2)},
        "RoiAlign": {"boxes": np.array([[0, 0, 3, 3]], "f"), "image": ints(0)},
    }[operator]
    nodes = [op("Conv", "x k", "c"), op(operator, ["c", *others], "y")]
    graph = model(nodes, [io("x", [1, 8, 4, 4])], [io("y", [1, 8, "h", "w"])], {"k": rand(RNG, 8, 8, 1, 1)} | others)
    graph.opset_import[0].version = 18
    results = build(graph, "bf16", "tensorrt_rtx", arch="sm89", dry_run=True)
    assert list(results.conversions[0].fp32) == [f"{operator}_y"]


def test_another_custom_operator_stays_in_fp32_and_is_named(build, served):
    distances = op("CDist", "x w1", "d", domain="com.microsoft", metric="euclidean")
    around = model([distances, op("MatMul", "d w2", "y")], [io("x", ROWS)], [io("y", ROWS)], W)
    assert "CDist_d: com.microsoft.CDist is not a standard" in message(
        build(with_domain(around, "com.microsoft")), "kept-in-fp32"
    )
    assert weight_types(served, "CDist", "MatMul") == [T.FLOAT, T.FLOAT16]
    alone = model([distances, op("Identity", "d", "y")], [io("x", ROWS)], [io("y", ROWS)], W)
    said = message(build(with_domain(alone, "com.microsoft")), "precision-unsupported")
    assert "com.microsoft.CDist" in said and "keep" not in said


@pytest.mark.server
@pytest.mark.parametrize(("make", "precision"), [(recurrence, "fp16"), (recurrence, "bf16"), (twins, "int8")])
def test_tensorrt_rtx_builds_converted_bodies(make, precision, build):
    pytest.importorskip("tensorrt_rtx")
    samples = {"x": X[:, None], "switch": np.arange(32) % 2 > 0} if make is twins else {"x": X}
    results = build(make(), precision, "tensorrt_rtx", arch="sm89", calibration=samples)
    assert results.passed, results.findings
    assert results.conversions[0].fp32 == {}
