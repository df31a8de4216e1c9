import re
import struct

import numpy as np
import onnx
import pytest
import zoo
from onnx import TensorProto as T
from onnx.reference import ReferenceEvaluator
from outliers import outlier_model
from sentences import save_tokenized, sentences
from support import BRIEFLY, ROOT, cli_json, codes, config_of, dims_of, downloaded
from zoo import io, model, op, rand, weighted

import tritongen
from tritongen.accuracy import repair
from tritongen.graph.session import Session
from tritongen.graph.sparsity import weighted_layers
from tritongen.precision.calibration_cache import cache_text, read_cache
from tritongen.repository.store import read_record

DIGITS = ROOT / "examples/digits"
TOKENIZER = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/tokenizer.json"


@pytest.fixture
def samples(tmp_path):
    def write(*shape, name="samples", seed=0):
        np.savez(tmp_path / f"{name}.npz", x=np.random.default_rng(seed).standard_normal((128, *shape), np.float32))
        return tmp_path / f"{name}.npz"

    return write


@pytest.fixture
def convert(tmp_path):
    def go(source, precision, **options):
        results = tritongen.build(
            source, tmp_path / "repo", name="m", backend="onnxruntime", precision=precision, **options
        )
        assert results.passed, results.findings
        return results, onnx.load(tmp_path / "repo/m/1/model.onnx")

    return go


def quantized_inputs(graph, kind):
    wide = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [[name in wide for name in node.input[:2]] for node in graph.node if node.op_type == kind]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder, texts, tokenizer = tmp_path_factory.mktemp("tokens"), sentences(), downloaded(TOKENIZER, "tokenizer.json")
    return {
        "calibration": save_tokenized(folder / "calibration.npz", texts[:48], tokenizer),
        "data": save_tokenized(folder / "data.npz", texts[128:192], tokenizer),
    }


def minilm_options(precision, tokens):
    least = {"fp16": 0.9995, "int8": 0.99, "fp8": 0.997}[precision]
    metrics = [{"kind": "cosine", "min": least}, {"kind": "neighbours", "min": 0.8}]
    return least, {"precision": precision, "metrics": metrics, **tokens}


@pytest.mark.infrastructure
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_minilm_on_unseen_sentences(precision, minilm, tokens, tmp_path):
    least, options = minilm_options(precision, tokens)
    results = tritongen.build(minilm, tmp_path / "repo", backend="onnxruntime", triton="25.06", **options)
    assert results.passed, results.findings
    assert results.conversions[0].quantized_share == (1 if precision == "int8" else None)
    (validation,) = tritongen.validate(tmp_path / "repo").validations
    assert (validation.status, validation.simulated, validation.metrics[0].samples) == ("passed", True, 64)
    assert least <= validation.metrics[0].value < 1


@pytest.mark.infrastructure
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_minilms_plans_build_from_an_accurate_graph(precision, minilm, tokens, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    least, options = minilm_options(precision, tokens)
    shapes = {"input_ids": "1x1:4x32:8x64"}
    results = tritongen.build(minilm, tmp_path / "plans", backend="tensorrt_rtx", arch="L4", shapes=shapes, **options)
    assert results.passed, results.findings
    (conversion,) = results.conversions
    assert conversion.quantized_share == 1
    assert conversion.metrics[0].samples == 64 and least <= conversion.metrics[0].value < 1


@pytest.mark.server
@pytest.mark.parametrize("method", ["max", "percentile", "entropy"])
def test_digits_lose_at_most_half_a_point_in_int8(method, tmp_path):
    options = ["--precision", "int8", "--calibration", DIGITS / "calibration.npz", "--data", DIGITS / "samples.npz"]
    options += ["--max-drop", "0.005", "--method", method, "--backend", "onnxruntime"]
    assert cli_json("build", DIGITS / "model.onnx", "-o", tmp_path / "repo", *options)[0] == 0
    (validation,) = tritongen.validate(tmp_path / "repo").validations
    top_1 = validation.metrics[0]
    assert (validation.status, top_1.name, top_1.samples) == ("passed", "top-1", 600)
    assert top_1.reference > 0.98 and top_1.drop <= 0.005


def test_an_overflowing_layernorm_comes_out_right(convert, zoo_model):
    source = zoo_model("fp16_overflow_layernorm")
    results, half = convert(source, "fp16")
    assert "kept-in-fp32" in codes(results, "warning")
    assert {"Pow_squares", "ReduceMean_variance", "Add_safe", "Sqrt_spread"} <= set(results.conversions[0].fp32)
    assert any(tensor.data_type == T.FLOAT16 for tensor in half.graph.initializer)
    feed = {"x": np.random.default_rng(1).standard_normal((4, 16), np.float32)}
    # ONNX's own evaluator really computes in FP16, which ONNX Runtime on a CPU does not.
    np.testing.assert_allclose(
        ReferenceEvaluator(half).run(None, feed)[0], Session(source, "m").run(feed)["y"], atol=0.02
    )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_mask_constant_never_becomes_infinite(precision, convert, save):
    nodes = [op("Cast", "mask", "m", to=T.FLOAT), op("Sub", "one m", "hidden"), op("Mul", "hidden lowest", "bias")]
    nodes += [op("Add", "x bias", "scores"), op("Softmax", "scores", "y")]
    weights = {"one": np.float32(1), "lowest": np.finfo(np.float32).min}
    source = save(model(nodes, [io("x", ["N", 8]), io("mask", ["N", 8], T.INT64)], [io("y", ["N", 8])], weights))
    results, half = convert(source, precision)
    assert (results.conversions[0].masks, results.conversions[0].fp32) == (1, {})
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in half.graph.initializer)


def test_half_precision_leaves_sizes_settings_and_subgraphs_valid(convert, save):
    branch = onnx.helper.make_graph([op("Neg", "up", "negated")], "branch", [], [io("negated", None)])
    other = onnx.helper.make_graph([op("Abs", "up", "magnitude")], "other", [], [io("magnitude", None)])
    nodes = [
        op("Relu", "x", "r"),
        op("Resize", ["r", "", "scales"], ["up"]),
        op("If", "yes", "y", then_branch=branch, else_branch=other),
    ]
    weights = {"scales": np.float32([1, 1, 2, 2]), "yes": np.array(True)}
    _, half = convert(save(model(nodes, [io("x", ["N", 1, 4, 4])], [io("y", ["N", 1, 8, 8])], weights)), "fp16")
    onnx.checker.check_model(half, full_check=True)
    assert [value.type.tensor_type.elem_type for value in [*half.graph.input, *half.graph.output]] == [T.FLOAT] * 2


def test_qdq_is_symmetric_per_channel_and_on_the_residual_path(convert, save, samples):
    rng = np.random.default_rng(0)
    nodes = [
        op("Conv", "x a", "c", pads=[1] * 4),
        op("Add", "c x", "sum"),
        op("Relu", "sum", "r"),
        op("Flatten", "r", "f"),
    ]
    nodes.append(op("Gemm", "f b", "y", transB=1))
    weights = {"a": rand(rng, 16, 16, 3, 3), "b": rand(rng, 32, 256)}
    _, graph = convert(
        save(model(nodes, [io("x", ["N", 16, 4, 4])], [io("y", ["N", 32])], weights)),
        "int8",
        calibration=samples(16, 4, 4),
    )
    onnx.checker.check_model(graph, full_check=True)
    assert [quantized_inputs(graph.graph, kind) for kind in ("Conv", "Gemm", "Add")] == [
        [[True, True]],
        [[True, True]],
        [[False, True]],
    ]
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    pairs = {node.input[0]: node for node in graph.graph.node if node.op_type == "QuantizeLinear"}
    assert {name: arrays[node.input[1]].shape for name, node in pairs.items()} == {
        "x": (),
        "a": (16,),
        "f": (),
        "b": (32,),
    }
    assert not any(arrays[node.input[2]].any() for node in pairs.values())


@pytest.mark.server
@pytest.mark.parametrize(
    ("precision", "attention", "expected"), [("fp8", None, True), ("int8", None, False), ("int8", True, True)]
)
def test_attention_is_quantized_as_a_whole_or_not_at_all(precision, attention, expected, convert, save, samples):
    nodes = [
        op("MatMul", "x w", "q"),
        op("Transpose", "x", "k", perm=[0, 2, 1]),
        op("MatMul", "q k", "s"),
        op("Mul", "s scale", "t"),
    ]
    nodes += [op("Softmax", "t", "p"), op("MatMul", "p x", "y")]
    weights = {"w": rand(np.random.default_rng(0), 32, 32), "scale": np.float32(0.1)}
    source = save(model(nodes, [io("x", ["N", 128, 32])], [io("y", ["N", 128, 32])], weights))
    _, graph = convert(source, precision, calibration=samples(128, 32), quantization={"attention": attention})
    assert quantized_inputs(graph.graph, "MatMul")[1:] == [[expected] * 2] * 2


@pytest.mark.parametrize(
    ("case", "pruned"), [("sparse_conv", 1), ("sparse_conv_qdq", 1), ("sparse_matmul", 1), ("sparse_wrong_axis", 0)]
)
def test_pruned_weights_are_found(case, pruned, zoo_model, tmp_path):
    assert [layer.pruned for layer in weighted_layers(onnx.load(zoo_model(case)), tmp_path)] == [pruned]


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_pruned_weights_stay_pruned_also_behind_a_transpose(precision, convert, zoo_model, save, samples, tmp_path):
    source = onnx.load(zoo_model("sparse_wrong_axis"))
    source.graph.node.insert(0, op("Transpose", "w", "turned"))
    source.graph.node[1].input[1] = "turned"
    assert next(weighted_layers(source, tmp_path)).pruned
    assert next(weighted_layers(convert(save(source), precision, calibration=samples(64))[1], tmp_path)).pruned


@pytest.mark.server
def test_external_data_is_converted_and_the_source_is_untouched(zoo_model, samples, tmp_path):
    source = zoo_model("external_one_file")
    before = [path.read_bytes() for path in sorted(source.parent.iterdir())]
    results = tritongen.run(
        source, tmp_path / "repo", precision="int8", calibration=samples(16), backend="onnxruntime", bench=BRIEFLY
    )
    assert results.passed, results.findings
    assert [path.read_bytes() for path in sorted(source.parent.iterdir())] == before


@pytest.mark.server
def test_repair_names_a_planted_outlier_and_its_spec_lines_work(save, samples, tmp_path):
    source, data = save(outlier_model()), {"calibration": samples(32), "data": samples(32, name="other", seed=1)}
    options = {"precision": "int8", "backend": "onnxruntime", **data}
    results = tritongen.build(source, tmp_path / "repo", quantization={"smooth": False}, **options)
    (finding,) = [finding for finding in results.findings if finding.severity == "error"]
    assert (results.exit_code, (tmp_path / "repo").exists()) == (1, False)
    assert (
        "Keeping MatMul_h3 in higher precision meets the budget on 64 samples that the search did not use"
        in finding.message
    )
    lines = finding.remedy.split("`")[1]
    (tmp_path / "s.yaml").write_text(f"models:\n  m:\n    source: {source}\n    {lines}\n")
    assert tritongen.build(tmp_path / "s.yaml", tmp_path / "repo", quantization={"smooth": False}, **options).passed
    repaired = tritongen.build(source, tmp_path / "repo", quantization={"smooth": False, "repair": True}, **options)
    assert (repaired.exit_code, repaired.conversions[0].kept) == (0, ("MatMul_h3",))
    smoothed = tritongen.build(source, tmp_path / "repo", **options)
    assert (smoothed.exit_code, smoothed.conversions[0].smoothed) == (0, 1)


def test_the_search_finds_several_faults_in_few_trials():
    faults, trials = {"n17": 5.0, "n140": 0.3, "n141": 1.0}, []

    def evaluate(keep):
        trials.append(keep)
        error = sum(size for name, size in faults.items() if name not in keep)
        return repair.RepairScore(error < 0.1, error + 1e-4 * (200 - len(keep)))

    assert repair.search([f"n{index}" for index in range(200)], evaluate) == list(faults)
    assert len(trials) < 60


@pytest.mark.server
def test_a_precision_for_one_architecture(zoo_model, samples, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = ["--backend", "tensorrt_rtx", "--arch", "T4,A10,L4", "--precision", "int8", "--arch-precision", "T4=fp16"]
    status, _ = cli_json(
        "build", zoo_model("sparse_matmul"), "-o", tmp_path / "repo", *options, "--calibration", samples(64)
    )
    plans = read_record(tmp_path / "repo/model").plans
    assert (status, [plan.precision for plan in plans]) == (0, ["fp16", "int8", "int8"])
    assert dims_of(config_of(tmp_path / "repo/model")) == {"x": [64], "y": [64]}


@pytest.mark.server
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "int8", "calibration": None}, "needs scales"),
        ({"precision": "fp8", "arch": "A100"}, "starts with SM 8.9"),
        ({"precision": "bf16", "arch": "T4"}, "--arch-precision sm75=fp16"),
        ({"precision": "int8", "quantization": {"mode": "implicit"}}, "Only TensorRT 8 and 10"),
        ({"precision": "int8", "quantization": {"keep": ["MatMul_Y"]}}, "Did you mean 'MatMul_y'"),
    ],
)
def test_refusals(options, said, zoo_model, samples, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(
            zoo_model("sparse_matmul"),
            tmp_path / "repo",
            **{"backend": "tensorrt_rtx", "arch": "L4", "calibration": samples(64)} | options,
        )


@pytest.mark.server
def test_existing_qdq_passes_through_unless_tensorrt_would_reject_it(zoo_model, save, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = {"backend": "tensorrt_rtx", "arch": "L4", "precision": "int8"}
    results = tritongen.build(zoo_model("sparse_conv_qdq"), tmp_path / "repo", **options)
    assert (results.exit_code, results.conversions) == (0, ())
    asymmetric = weighted("MatMul", rand(np.random.default_rng(0), 16, 16), ["N", 16], ["N", 16], 1)
    next(tensor for tensor in asymmetric.graph.initializer if tensor.name == "x_zero").raw_data = b"\x05"
    with pytest.raises(tritongen.BadInput, match="'QuantizeLinear_xq' is asymmetric"):
        tritongen.build(save(asymmetric), tmp_path / "repo", **options)


@pytest.mark.server
def test_real_calibration_caches(corpus):
    for path in (corpus / "calibration").iterdir():
        algorithm, scales = read_cache(path)
        assert cache_text(scales, algorithm, "8.6.0").splitlines()[1:] == [
            line for line in path.read_text().splitlines()[1:] if line
        ]


@pytest.mark.server
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_matrices_for_rtx_have_one_scale_and_lose_nothing_by_it(precision, tmp_path, save, own_cache):
    rng = np.random.default_rng(0)
    columns = np.float32(2) ** rng.integers(-2, 9, 32).astype(np.float32)
    weights = {"a": rng.standard_normal((32, 32), np.float32) * columns, "bias": np.ones(32, np.float32)}
    weights["b"] = rng.standard_normal((16, 32), np.float32) / 100
    weights["c"] = np.ones(16, np.float32)
    nodes = [zoo.op("Gemm", ["x", "a", "bias"], ["y"]), zoo.op("Gemm", ["x", "b", "c"], ["z"], transB=1)]
    model = zoo.model(nodes, [zoo.io("x", ["N", 32])], [zoo.io("y", ["N", 32]), zoo.io("z", ["N", 16])], weights)
    np.savez(tmp_path / "d.npz", x=(x := rng.standard_normal((64, 32), np.float32)))
    options = {"precision": precision, "calibration": tmp_path / "d.npz", "backend": "tensorrt_rtx", "arch": "sm89"}
    assert tritongen.build(save(model), tmp_path / "repo", **options).passed
    (path,) = own_cache.glob("conversions/*/model.onnx")
    converted = onnx.load(path)
    scales = {node.input[1] for node in converted.graph.node if node.op_type == "QuantizeLinear"}
    assert [list(tensor.dims) for tensor in converted.graph.initializer if tensor.name in scales] == [[]] * 3
    found = ReferenceEvaluator(converted).run(None, {"x": x})
    for ours, exact in zip(found, [x @ weights["a"] + 1, x @ weights["b"].T + 1], strict=True):
        assert np.median(np.linalg.norm(ours - exact, axis=0) / np.linalg.norm(exact, axis=0)) < 0.05


@pytest.mark.server
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("sizes", [(1, 0.7, 0.2), (1, 0.5, 0.002), (60, 1, 0.002)])
def test_rtx_runs_matrices_that_read_one_tensor_as_one_kernel_that_scales(precision, sizes, tmp_path, save, samples):
    pytest.importorskip("tensorrt_rtx")
    rng = np.random.default_rng(0)
    weights = {n: rng.standard_normal((64, 64), np.float32) * size for n, size in zip("abc", sizes, strict=True)}
    nodes = [op("MatMul", ["x", name], [f"y{name}"]) for name in weights]
    source = save(model(nodes, [io("x", ["N", 8, 64])], [io(f"y{name}", ["N", 8, 64]) for name in weights], weights))
    options = {"precision": precision, "calibration": samples(8, 64), "backend": "tensorrt_rtx", "arch": "sm89"}
    results = tritongen.build(source, tmp_path / "repo", tolerance={"max_error": 0.06}, **options)
    assert results.passed, results.findings
    (plan,) = (tmp_path / "repo").glob("*/1/*.plan")
    ((names, scale),) = set(re.findall(rb'fully_connected={ name="(.*?)".*? alpha=(\w+)', plan.read_bytes()))
    assert names.count(b"MatMul") == 3
    assert 0 < struct.unpack(">f", bytes.fromhex(scale.decode()))[0] < 1e-3


@pytest.mark.server
def test_smoothing_on_few_samples_does_not_clip_new_ones(tmp_path, save):
    rng = np.random.default_rng(0)
    source = save(
        model([op("MatMul", "x w", "y")], [io("x", ["N", 512])], [io("y", ["N", 64])], {"w": rand(rng, 512, 64)})
    )
    # As after an activation: each channel is mostly silent, so that few samples show little of its range.
    rows = (rng.exponential(size=(272, 512)) ** 2).astype(np.float32)
    np.savez(tmp_path / "few.npz", x=rows[:16])
    np.savez(tmp_path / "new.npz", x=rows[16:])
    errors = {}
    for smooth in (True, False):
        options = {
            "calibration": tmp_path / "few.npz",
            "data": tmp_path / "new.npz",
            "quantization": {"smooth": smooth},
        }
        options |= {"backend": "onnxruntime", "precision": "int8", "tolerance": {"max_error": 10}}
        (conversion,) = tritongen.build(source, tmp_path / str(smooth), **options).conversions
        errors[smooth] = 1 - conversion.metrics[0].value
    assert errors[True] <= 1.1 * errors[False]


@pytest.mark.server
def test_clipped_ranges_are_the_first_repair(save, tmp_path):
    weights = {"w": rand(np.random.default_rng(0), 32, 32)}
    source = save(model([op("MatMul", "x w", "y")], [io("x", ["N", 32])], [io("y", ["N", 32])], weights))
    rows = np.random.default_rng(1).standard_normal((1064, 32), np.float32)
    rows[0, 0] = 300
    np.savez(tmp_path / "calibration.npz", x=rows[:1000])
    np.savez(tmp_path / "data.npz", x=rows[1000:])
    options = {"backend": "onnxruntime", "precision": "int8", "data": tmp_path / "data.npz"}
    options["calibration"] = tmp_path / "calibration.npz"

    def build(**quantization):
        results = tritongen.build(source, tmp_path / "repo", quantization={"smooth": False} | quantization, **options)
        return results, (results.exit_code, results.conversions[0].method, results.conversions[0].kept)

    refused, outcome = build()
    assert outcome == (1, "max", ())
    assert "`quantization: {method: entropy}`" in next(f.remedy for f in refused.findings if f.severity == "error")
    repaired, outcome = build(repair=True)
    assert outcome == build(method="entropy")[1] == (0, "entropy", ())
    assert "accuracy-repaired" in codes(repaired, "warning")


@pytest.mark.server
def test_int8_matrices_in_a_chain_are_kept_apart_for_rtx(save, samples, tmp_path, own_cache):
    pytest.importorskip("tensorrt_rtx")
    weights = {name: rand(np.random.default_rng(seed), 32, 32) for seed, name in enumerate("abc")}
    nodes = [op("MatMul", "x a", "h"), op("MatMul", "h b", "g"), op("Relu", "g", "r"), op("MatMul", "r c", "y")]
    source = save(model(nodes, [io("x", ["N", 32])], [io("y", ["N", 32])], weights))
    options = {"precision": "int8", "calibration": samples(32), "backend": "tensorrt_rtx", "arch": "sm89"}
    assert tritongen.build(source, tmp_path / "repo", **options).passed
    (path,) = own_cache.glob("conversions/*/model.onnx")
    nodes = onnx.load(path).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    quantized = [makers.get(node.input[0]) for node in nodes if node.op_type == "QuantizeLinear"]
    assert [kind for kind in quantized if kind] == ["Cast", "Clip", "Relu"]
