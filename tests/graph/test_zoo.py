"""Each awkward model gets the config in its docstring, and that config works on Triton."""

import pytest
import zoo
from support import codes, config_of, dims_of

import tritongen
from tritongen import pbtxt

X4_Y3 = {"x": [4], "y": [3]}
BATCHED = {
    "plain_batch": X4_Y3,
    "rank1_batch_only": {"x": [4], "length": [1], "label": [1]},
    "output_undeclared": X4_Y3,
    "initializers_as_inputs": {"x": [16], "y": [8]},
    "unused_input": X4_Y3 | {"token_type_ids": [4]},
    "odd_names": {
        name: [4]
        for name in [
            "serving/input:0",
            "left image, raw",
            'the "gain"',
            "größe_入力",
            "/head/Add_output_0",
            "onnx::it's\\out",
        ]
    },
    "token_ids_gather": {"input_ids": [-1], "y": [-1, 8]},
    "uint8_image": {"image": [-1, -1, 3], "y": [4]},
    "fp16_io": X4_Y3,
    "string_io": {"text": [2], "tag": [1], "tagged": [3]},
    "external_one_file": {"x": [16], "y": [8]},
    "ir_version_11": X4_Y3,
    "fp16_overflow_layernorm": {"x": [16], "y": [16]},
    "sparse_conv": {"x": [32, 8, 8], "y": [32, 8, 8]},
    "sparse_conv_qdq": {"x": [32, 8, 8], "y": [32, 8, 8]},
    "sparse_matmul": {"x": [64], "y": [64]},
    "sparse_wrong_axis": {"x": [64], "y": [64]},
}
UNBATCHED = {
    "static_batch_1": ({"x": [1, 4], "y": [1, 3]}, "fixed at 1"),
    "scalar_input": ({"x": [-1, 4], "gain": [1], "y": [-1, 4]}, "scalar"),
    "nonzero_output": ({"scores": [-1, 6], "hits": [-1, 2]}, "does not count rows"),
    "rows_mixed": ({"x": [-1, 4], "y": [-1, 4]}, "rows depend on each other"),
    "reshape_baked_batch": ({"x": [1, 2, 2], "y": [1, 3]}, "Reshape node 'Reshape_flat'"),
    "output_wrongly_static": ({"x": [1, 4], "y": [1, 3]}, "output 'y'"),
}
REFUSED = {"dim_zero": "--fix-graph", "sequence_output": "'parts'"}


@pytest.fixture
def build(zoo_model, tmp_path):
    def go(case, **options):
        results = tritongen.build(zoo_model(case), tmp_path / "repo", name="m", **{"backend": "onnxruntime"} | options)
        assert results.passed, results.findings
        return results, config_of(tmp_path / "repo/m")

    return go


def test_every_case_has_an_answer():
    assert {*BATCHED, *UNBATCHED, *REFUSED} == set(zoo.CASES)


@pytest.mark.parametrize("case", BATCHED)
def test_batched(case, build):
    results, config = build(case)
    assert config.max_batch_size == 8
    assert config.HasField("dynamic_batching")
    assert dims_of(config) == BATCHED[case]
    assert codes(results, "warning") == (["input-unused"] if case == "unused_input" else [])


@pytest.mark.parametrize("case", UNBATCHED)
def test_unbatched(case, build):
    results, config = build(case)
    dims, reason = UNBATCHED[case]
    assert (config.max_batch_size, dims_of(config)) == (0, dims)
    assert not any(tensor.HasField("reshape") for tensor in config.input)
    assert any(reason in finding.message for finding in results.findings)


@pytest.mark.server
@pytest.mark.parametrize(
    ("case", "options", "said"),
    [
        *((case, {}, said) for case, said in REFUSED.items()),
        ("static_batch_1", {"max_batch_size": 8}, "Export it again"),
        ("reshape_baked_batch", {"max_batch_size": 8}, "Reshape_flat"),
        ("scalar_input", {"triton": "23.04"}, "IR version"),
        ("scalar_input", {"triton": "23.08"}, "23.10 or later"),
        ("ir_version_11", {"triton": "25.06"}, "IR version 11.*IR version 10.*--fix-graph"),
        ("plain_batch", {"triton": "24.02"}, "without the ONNX Runtime backend"),
        ("string_io", {"backend": "tensorrt_rtx"}, "string"),
        ("token_ids_gather", {"backend": "tensorrt_rtx"}, "--shape input_ids="),
        ("uint8_image", {"shapes": {"image": "1x1x1x3:1x8x8x3:4x8x8x3"}}, "does not run at"),
    ],
)
def test_refused(case, options, said, build, tmp_path):
    with pytest.raises(tritongen.BadInput, match=said):
        build(case, **options)
    assert not (tmp_path / "repo").exists()


def test_types_and_reshapes(build):
    _, config = build("rank1_batch_only")
    for tensor in (config.input[1], config.output[0]):
        assert (pbtxt.type_name(tensor), tensor.HasField("reshape"), list(tensor.reshape.shape)) == (
            "TYPE_INT64",
            True,
            [],
        )
    for case, data_type in [("string_io", "TYPE_STRING"), ("fp16_io", "TYPE_FP16"), ("uint8_image", "TYPE_UINT8")]:
        assert pbtxt.type_name(build(case)[1].input[0]) == data_type


@pytest.mark.server
@pytest.mark.parametrize("case", ["dim_zero", "output_wrongly_static", "ir_version_11"])
def test_fixed_in_a_copy(case, build, zoo_model):
    before = zoo_model(case).read_bytes()
    results, config = build(case, fix_graph=True, triton="25.06")
    assert (config.max_batch_size, dims_of(config)) == (8, X4_Y3)
    assert "graph-fixed" in codes(results)
    assert zoo_model(case).read_bytes() == before


@pytest.mark.server
def test_all_of_them_pass_on_triton(zoo_model, tmp_path):
    models = [zoo_model(case) for case in [*BATCHED, *UNBATCHED]]
    tritongen.build(models, tmp_path / "repo")
    for case in ("dim_zero", "output_wrongly_static"):
        tritongen.build(zoo_model(case), tmp_path / "repo", name=f"{case}_fixed", fix_graph=True)
    results = tritongen.validate(tmp_path / "repo", strict=True)
    assert results.passed, results.findings
    assert [validation.status for validation in results.validations] == ["passed"] * (len(models) + 2)
