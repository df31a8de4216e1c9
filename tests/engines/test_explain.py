import json
import os
import re

import numpy as np
import pytest
import zoo
from layer_info import layer, write
from standins import driver, trtexec_script
from support import cli, cli_json, codes

import tritongen
from tritongen.engines.difference import difference
from tritongen.engines.explanation import explanation_of
from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import read_layer

LAYER_INFO = {  # layers, reformats, fused attention; the main precision and its layers; unfused Q/DQ
    "rtx1.4_matmul_int8_h200": (2, 0, 0, "int8", 1, 1),
    "rtx1.4_vit_small_fp16_h200": (127, 0, 12, "fp16", 125, 0),
    "rtx1.6_matmul_fp8_h200": (2, 0, 0, "fp8", 1, 1),
    "rtx1.6_matmul_sparse_fp16_h200": (1, 0, 0, "fp16", 1, 0),
    "rtx1.6_resnet50_fp16_h200": (82, 0, 0, "fp16", 69, 0),
    "trt10.16_mnist_fp32_h100": (9, 0, 0, "fp32", 8, 0),
    "trt8.6_controlnet_fp16_myelin": (389, 79, None, "fp16", 141, 0),
    "trt8.6_mnist_names_only": (15, None, None, "unknown", 15, 0),
    "trt8_mobilenet_int8qdq_residuals_turing": (58, 3, 0, "int8", 53, 2),
    "trt8_resnet_fp16_a100": (36, 2, 0, "fp16", 23, 0),
    "trt8_resnet_int8qdq_a100": (37, 12, 0, "int8", 21, 10),
}
LOGS = {  # layers, reformats, eligible, architecture, TensorRT, milliseconds
    "builder10_sparsity_verbose": (5, 0, 3, None, None, None),
    "builder8_sparsity": (20, 0, 20, None, None, None),
    "trtexec10.16_build_fp16_verbose": (6, 1, 0, "sm90", "10.16.1", None),
    "trtexec10.16_dump_layer_info": (9, 0, 0, "sm90", "10.16.1", None),
    "trtexec10.16_dump_profile": (15, None, 0, "sm90", "10.16.1", None),
    "trtexec10.16_load_run_cudagraph": (None, None, 0, "sm90", "10.16.1", 0.0388184),
    "trtexec8.6_build_fp16_verbose": (15, 2, 0, "sm86", "8.6.0", None),
    "trtexec8.6_load_run_verbose": (None, None, 0, "sm86", "8.6.0", 0.0439453),
}
SPARSE = "sm80_xmma_fprop_sparse_conv_interleaved_i8i8_i8i32_sptensor16x8x64"
DENSE = "sm80_xmma_fprop_implicit_gemm_interleaved_i8f16_i8i32"


def pruned_model(pruned=True):
    weight = np.random.default_rng(0).standard_normal((16, 4, 64), np.float32)
    weight[:, :2] *= not pruned
    node = zoo.op("MatMul", ["x", "w"], ["y"])
    node.name = "mm"
    return zoo.model([node], [zoo.io("x", ["N", 64])], [zoo.io("y", ["N", 64])], {"w": weight.reshape(64, 64)})


@pytest.mark.server
@pytest.mark.parametrize("name", LAYER_INFO)
def test_public_layer_info(name, corpus):
    path = corpus / f"layer_info/{name}.layers.json"
    profile = path.with_name(f"{name}.profile.json")
    results = tritongen.explain(path, profile=profile if profile.exists() else None)
    (engine,), summary = results.explanations, results.summary
    qdq = sum(found.role == "qdq" for found in engine.layers)
    main = engine.precisions[0]
    assert (summary.layers, summary.reformats, summary.fused_attention, main.name, main.layers, qdq) == LAYER_INFO[name]
    if profile.exists():
        total = sum(timing.get("averageMs", 0) for timing in json.loads(profile.read_text()))
        assert sum(share.ms for share in (*engine.precisions, *engine.overheads)) == pytest.approx(total)
    assert any("--profilingVerbosity=detailed" in finding.remedy for finding in results.findings) == (
        "names_only" in name
    )


@pytest.mark.server
@pytest.mark.parametrize("name", LOGS)
def test_public_logs(name, corpus):
    results = tritongen.explain(corpus / f"logs/{name}.log")
    (engine,), summary = results.explanations, results.summary
    eligible = sum(row.eligible and row.chosen is False for row in engine.sparsity)
    assert (summary.layers, summary.reformats, eligible, engine.arch, engine.tensorrt, engine.ms) == LOGS[name]


@pytest.mark.server
def test_a_dump_in_a_log_reads_as_its_json_does(corpus):
    dumped, exported = (
        [
            found.model_dump(include={"kind", "role", "precision", "sparse_weights", "nodes"})
            for found in tritongen.explain(corpus / path).explanations[0].layers
        ]
        for path in ("logs/trtexec10.16_dump_layer_info.log", "layer_info/trt10.16_mnist_fp32_h100.layers.json")
    )
    assert dumped == exported


@pytest.mark.server
def test_two_exports_are_matched_by_their_products(corpus):
    low, half = (corpus / f"layer_info/trt8_resnet_{kind}_a100" for kind in ("int8qdq", "fp16"))
    (found,) = tritongen.explain(
        f"{low}.layers.json",
        profile=f"{low}.profile.json",
        against=f"{half}.layers.json",
        against_profile=f"{half}.profile.json",
    ).differences
    assert sum((change.before, change.after) == ("fp16", "int8") for change in found.changes) >= 21
    assert found.speedup < 1 < found.ceiling < 2


def test_pruned_eligible_and_chosen_are_apart(tmp_path):
    convolution = {"kind": "CaskConvolution", "types": ["Int8"], "HasSparseWeights": 1}
    layers = [
        layer("chosen", **convolution, out="Int8", TacticName=SPARSE),
        layer("sparse_in_name_only", **convolution, out="Int8", channels=64, TacticName=DENSE),
        layer("wide", **convolution, TacticName=DENSE),
        layer("hidden", **convolution, out="Int8", TacticName="__myelin_CASK_STUB"),
        layer("dense", kind="CaskConvolution", HasSparseWeights=0, TacticName=DENSE),
    ]
    results = tritongen.explain(write(tmp_path, "e", layers)[0])
    rows = results.explanations[0].sparsity
    assert [(row.pruned, row.eligible, row.chosen) for row in rows] == [
        (None, True, chosen) for chosen in (True, False, False, None)
    ]
    assert ["channels" in " ".join(row.reasons) for row in rows] == [False, True, False, False]
    assert ["not quantized" in " ".join(row.reasons) for row in rows] == [False, False, True, False]
    assert (results.summary.sparse_weights, results.summary.sparse_kernels) == (4, 1)
    assert codes(results, "warning") == ["sparsity-not-chosen", "sparsity-unknown"]


def test_the_log_and_the_graph_fill_in_what_the_layers_hide(tmp_path, save):
    path, _ = write(tmp_path, "e", [layer("mm_myl0_0", nodes=["mm"], TacticName="__myelin_CASK_STUB")])
    (row,) = tritongen.explain(path, onnx=save(pruned_model())).explanations[0].sparsity
    assert (row.pruned, row.eligible, row.chosen) == (True, None, None)
    lines = ["(foreignNode) (Sparsity) Found 1 layer(s) eligible to use sparse tactics: mm"]
    lines += ["(foreignNode) (Sparsity) Chose 1 layer(s) using sparse tactics: mm"]
    lines += ["(Sparsity) Found 1 layer(s) eligible to use sparse tactics: c + PWN(a, b)"]
    lines += ["(Sparsity) Chose 0 layer(s) using sparse tactics:"]
    (tmp_path / "log").write_text("".join(f"[TRT] [V] {line}\r\n" for line in lines), encoding="utf-16")
    rows = tritongen.explain(path, log=tmp_path / "log").explanations[0].sparsity
    assert [(row.name, row.eligible, row.chosen) for row in rows] == [
        ("mm_myl0_0", True, True),
        ("c + PWN(a, b)", True, False),
    ]


@pytest.mark.server
@pytest.mark.parametrize("pruned", [True, False])
def test_an_onnx_file(pruned, save):
    status, found = cli_json("explain", save(pruned_model(pruned)))
    assert status == 0
    assert found["summary"] == dict.fromkeys(["layers", "reformats", "fused_attention", "sparse_kernels"]) | {
        "sparse_weights": pruned
    }


def test_attention_is_counted_typed_and_held_to_its_conditions(tmp_path, save):
    nodes = [zoo.op("MatMul", ["q", "k"], ["s"]), zoo.op("Softmax", ["s"], ["p"]), zoo.op("MatMul", ["p", "q"], ["y"])]
    inputs = [zoo.io("q", [1, 2, 64, 24]), zoo.io("k", [1, 2, 24, 64])]
    graph = save(zoo.model(nodes, inputs, [zoo.io("y", [1, 2, 64, 24])]))
    unfused = tritongen.explain(write(tmp_path, "a", [layer("mm", types=["FP8"])])[0], onnx=graph)
    assert "fused: 0 of 1. Not met: the head size is 24" in unfused.findings[0].message
    kernel = {"kind": "kgen", "TacticName": "_gemm_mha_v2_0x1"}
    layers = [
        layer("_gemm_mha_v2_myl0_1", types=["FP8"] * 3 + ["Half"], **kernel),
        layer("_gemm_mha_v2_myl0_2", types=["Half"] * 3, **kernel),
    ]
    mixed = tritongen.explain(write(tmp_path, "b", [*layers, layer("mm", types=["FP8"])])[0])
    assert mixed.explanations[0].attention.fused == {"fp8": 1, "fp16": 1}
    assert "attention-type" in codes(mixed)


def test_the_ceiling(tmp_path):
    half = write(tmp_path, "half", [layer("mm"), layer("norm", "kgen")], [0.61, 0.39])
    cast = layer("__myl_MulCast_myl0_0", "kgen", out="FP8", nodes=["q"])
    low = write(
        tmp_path,
        "low",
        [cast, layer("mm_myl0_1", types=["FP8"], nodes=["mm", "dq"]), layer("norm", "kgen")],
        [0.1, 0.31, 0.39],
    )
    (found,) = tritongen.explain(low[0], profile=low[1], against=half[0], against_profile=half[1]).differences
    assert found.detail.startswith(
        "61% of the time is in layers that FP8 speeds up; even at 2× on those, the gain is 1.44×."
    )
    assert found.speedup == pytest.approx(1.25)
    assert [(change.node, change.before, change.after) for change in found.changes] == [
        ("mm", "fp16", "fp8"),
        ("(unfused Q/DQ)", "", "fp16"),
    ]


@pytest.mark.parametrize(("ms", "warns"), [(0.9, True), (0.6, True), (0.4, False)])
def test_a_lower_precision_that_gains_nothing_is_said_to(ms, warns, tmp_path):
    half = write(tmp_path, "half", [layer("mm"), layer("norm", "kgen")], [0.61, 0.39])
    low = write(tmp_path, "low", [layer("mm", types=["FP8"]), layer("norm", "kgen")], [ms, 0.39])
    results = tritongen.explain(low[0], profile=low[1], against=half[0], against_profile=half[1])
    assert f"Those layers take {ms} ms, against 0.61." in results.differences[0].detail
    assert ("no-gain" in codes(results, "warning"), results.exit_code) == (warns, 0)
    again = tritongen.explain(half[0], profile=half[1], against=half[0], against_profile=half[1])
    assert "no-gain" not in codes(again)


@pytest.mark.parametrize("layers", ['[{\n  "Name": "the "gain""\n}]', '["the "gain""\n]'])
def test_names_in_the_lists_of_layers_and_bindings_are_not_escaped_either(layers, tmp_path):
    (tmp_path / "e.json").write_text(f'{{"Layers": {layers},\n"Bindings": ["a "b""\n,"it\'s\\out"\n]}}')
    assert [found.name for found in tritongen.explain(tmp_path / "e.json").explanations[0].layers] == ['the "gain"']


@pytest.mark.parametrize(
    "timing",
    [
        "first Set Tactic Name: {0} Tactic: {1}\n[V] [TRT] Tactic: {1} Time: {2}",  # 8.5
        "Tactic Name: {0} Tactic: {1} Time: {2}",
    ],
)
def test_a_sparse_kernel_that_lost_is_shown_with_both_times(timing, tmp_path):
    faster = DENSE.replace("i8f16", "i8i8")
    log = []
    for kernels in ([(SPARSE, "0x1", 0.032), (faster, "0x2", 0.03), (SPARSE, "0x3", 0.05)], [(DENSE, "0x4", 0.04)]):
        log += ["*** Autotuning format combination: Int8 -> Int8 ***", "--- Timing Runner: first (CaskConvolution)"]
        log += [timing.format(*kernel) for kernel in kernels]
    (tmp_path / "build.log").write_text("".join(f"[V] [TRT] {line}\n" for line in log))
    convolution = {"kind": "CaskConvolution", "types": ["Int8"], "out": "Int8", "HasSparseWeights": 1}
    kernels = {"first": faster, "equal": faster, "other_types": DENSE, "untimed": "sm90_xmma"}
    path, _ = write(tmp_path, "e", [layer(name, **convolution, TacticName=kernel) for name, kernel in kernels.items()])
    assert [row.reasons for row in tritongen.explain(path, log=tmp_path / "build.log").explanations[0].sparsity] == [
        ("TensorRT timed the best sparse kernel at 0.032 ms, and this one at 0.03",),
        ("for first, TensorRT timed the best sparse kernel at 0.032 ms, and this one at 0.03",),
        ("TensorRT tried no sparse kernel for its types",),
        (),
    ]


@pytest.mark.server
def test_names_that_trtexec_does_not_escape(tmp_path):
    names = ['a "quoted" name', "back\\tslash", "[red]x[/red]\x1b[2J", "twice", "twice"]
    path, profile = write(tmp_path, "e", [layer(name, nodes=[f"{name}[0]"]) for name in names], [1, 2, 3, 4, 5])
    layers = tritongen.explain(path, profile=profile).explanations[0].layers
    assert [(found.name, found.nodes, found.ms) for found in layers] == [
        (n, (f"{n}[0]",), ms) for ms, n in enumerate(names, 1)
    ]
    shown = cli("explain", path, "--profile", profile).stdout
    assert "[red]x[/red]\\x1b[2J" in shown


@pytest.mark.parametrize(
    "header",
    ["Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %", "Layer   Time (ms)   Avg. Time (ms)   Time %"],
)
def test_the_profile_table_of_older_versions(header, tmp_path):
    median = "0.4" * ("Median" in header)
    lines = [
        "=== Profile (10 iterations ) ===",
        f"   {header}",
        f"  Conv_0 + Relu_1  5.0  0.5  {median}  100.0",
        f"  Total  5.0  0.5  {median}  100.0",
    ]
    (tmp_path / "log").write_text("".join(f"[01/01/2023-00:00:00] [I] {line}\n" for line in lines))
    assert [(e.nodes, e.ms) for e in tritongen.explain(tmp_path / "log").explanations[0].layers] == [
        (("Conv_0", "Relu_1"), 0.5)
    ]


@pytest.mark.parametrize(
    "content", ["", "hello", '{"Layers": [{"Name": "a"', '{"a": 1}', "[1, 2]", "[]", '[{"count": 1}, {"name": "a"}]']
)
def test_what_is_not_evidence_is_refused(content, tmp_path):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(tritongen.BadInput, match=r"x\.json"):
        tritongen.explain(tmp_path / "x.json")


def test_a_profile_of_another_engine_is_refused(tmp_path):
    path, _ = write(tmp_path, "a", [layer("a")])
    with pytest.raises(tritongen.BadInput, match="same engine"):
        tritongen.explain(path, profile=write(tmp_path, "b", [layer("b")], [1])[1])


@pytest.mark.server
@pytest.mark.parametrize(
    ("expect", "statuses"),
    [
        ({"sparse_kernels": True, "fused_attention": 1, "precision_share": 0.7}, ["passed", "failed", "passed"]),
        ({"sparse_kernels": 2, "precision_share": 0.8}, ["failed", "failed"]),
    ],
)
def test_expectations(expect, statuses, tmp_path, save):
    options = {"backend": "tensorrt_rtx", "arch": "sm86", "precision": "fp16", "builder": {"sparsity": True}}
    tritongen.build(save(pruned_model()), tmp_path / "repo", expect=expect, **options)
    unseen = tritongen.explain(tmp_path / "repo")
    assert "passed" not in {expected.status for expected in unseen.expectations}
    assert tritongen.explain(tmp_path / "repo", strict=True).exit_code == 1
    folder = tmp_path / "repo/model/1"
    path, profile = write(folder, "x", [layer("mm", TacticName=SPARSE), layer("copy", "Reformat")], [3, 1])
    path.rename(folder / "model.sm86.layers.json")
    profile.rename(folder / "model.sm86.profile.json")
    for target in (tmp_path / "repo", folder.parent, folder / "model.sm86.plan", folder / "model.sm86.json"):
        results = tritongen.explain(target)
        assert ([expected.status for expected in results.expectations], results.exit_code) == (statuses, 1)


@pytest.mark.server
def test_run_fails_when_nothing_could_be_sparse(tmp_path, save):
    options = {"backend": "tensorrt_rtx", "arch": "sm86", "precision": "fp16", "expect": {"sparse_kernels": True}}
    results = tritongen.run(save(pruned_model()), tmp_path / "repo", **options)
    assert (results.exit_code, codes(results, "error")) == (1, ["expectation-missed"])
    assert "without the sparsity flag" in tritongen.explain(results.path).findings[0].message


@pytest.mark.server
@pytest.mark.parametrize("version", ["8.6.1.6", "10.11.0.33", "11.0.0.114"])
def test_only_plans_built_here_are_run_to_time_them(version, tmp_path, save, own_cache):
    program = tmp_path / "bin/trtexec"
    program.parent.mkdir()
    program.write_text(trtexec_script(version))
    program.chmod(0o755)
    env = os.environ | {
        "LD_LIBRARY_PATH": str(driver(tmp_path / "driver")),
        "PATH": f"{program.parent}:{os.environ['PATH']}",
    }
    env.pop("CUDA_VISIBLE_DEVICES", None)
    assert (
        cli(
            "build",
            save(pruned_model()),
            "-o",
            tmp_path / "repo",
            "--backend",
            "tensorrt",
            "--arch",
            "L4",
            "--trtexec",
            program,
            env=env,
        ).returncode
        == 0
    )
    elsewhere = env | {"TRITONGEN_CACHE": str(tmp_path / "other")}
    times = [
        cli_json("explain", tmp_path / "repo", *flags, env=variables)[1]["explanations"][0]["ms"]
        for flags, variables in [((), env), (("--no-measure",), env), ((), elsewhere), (("--measure",), elsewhere)]
    ]
    assert times == [0.2, None, None, 0.2]


@pytest.mark.parametrize(
    ("tactic", "said"),
    [
        (SPARSE, r"^100% of the time is in layers that sparsity speeds up"),
        (DENSE, r"^No layer runs a sparse kernel\. .*could speed up"),
    ],
)
def test_sparsity_is_said_to_speed_up_only_the_layers_that_have_its_kernel(tactic, said):
    def engine(name, kernel, allowed):
        entry = layer("conv", kind="CaskConvolution", TacticName=kernel, HasSparseWeights=1)
        facts = EngineFacts(layers=(read_layer(entry),), times=(("conv", 1.0),), ms=1.0, sparsity_allowed=allowed)
        return explanation_of(name, facts)

    allowed = engine("sparse", tactic, True).updated(dense_ms=1.0)
    assert re.search(said, difference(allowed, engine("dense", DENSE, False)).detail)
