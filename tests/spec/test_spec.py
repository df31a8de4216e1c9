import codecs

import pytest
from support import cli, cli_json, config_of

import tritongen
from tritongen.spec.load import read_spec
from tritongen.spec.matrix import expand
from tritongen.spec.schema import Settings
from tritongen.spec.shapes import parse_option

SPEC = """\
triton: 25.10
precision: [FP16, fp32]
arch: T4, SM_86
tolerance: {max_error: 1e-3}
models:
  vit:
    source: vit.onnx
    variants:
      a:
      b: {precision: int8, arch: [9.0], tolerance: {min_cosine: 0.9}}
"""


@pytest.fixture
def write(tmp_path):
    def go(text):
        (tmp_path / "tritongen.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "tritongen.yaml"

    return go


def test_settings_are_inherited_and_the_innermost_wins(write, tmp_path):
    spec = read_spec(write(SPEC))
    variants = expand(spec, Settings())
    assert spec.triton == "25.10"
    assert [(v.name, v.settings.arch) for v in variants] == [
        ("vit_a_fp16", ("sm75", "sm86")),
        ("vit_a_fp32", ("sm75", "sm86")),
        ("vit_b", ("sm90",)),
    ]
    assert variants[0].source == str(tmp_path / "vit.onnx")
    assert variants[0].build_name("25.10", "sm75") == "vit_a-fp16-25.10-sm75"
    assert (variants[2].settings.tolerance.max_error, variants[2].settings.tolerance.min_cosine) == (0.001, 0.9)
    assert {v.precision for v in expand(spec, Settings(precision="bf16"))} == {"bf16"}


@pytest.mark.parametrize(
    "saved", [codecs.BOM_UTF8 + SPEC.encode(), SPEC.encode("utf-16"), SPEC.replace("\n", "\r\n").encode()]
)
def test_encodings(saved, write):
    assert read_spec(write(saved)) == read_spec(write(SPEC))


@pytest.mark.parametrize(
    ("body", "line", "said"),
    [
        ("    max_bacth_size: 4", 4, "Did you mean 'max_batch_size'"),
        ("    variants:\n      v: {precison: fp16}", 5, "Did you mean 'precision'"),
        ("    tolerance:\n      max_eror: 1", 5, "Did you mean 'max_error'"),
        ("    triton: 25.06", 4, "top of the spec"),
        ("    config:\n      dynamic_batching:\n        max_queue_delay: 5", 6, "max_queue_delay_microseconds"),
        ("    config:\n      instance_group:\n        - kind: GPU", 6, "KIND_GPU"),
        ("    arch: [sm86, L44]", 4, "Did you mean 'l4'"),
        ("    shapes:\n      x: 4x4:1x4:8x4", 5, "min <= opt <= max"),
        ("    max_batch_size: many", 4, "integer"),
        ("    source: other.onnx", 4, "twice"),
        ("\tname: x", 4, "spaces"),
    ],
)
def test_mistakes_name_the_file_the_line_and_the_fix(body, line, said, write):
    path = write(f"models:\n  m:\n    source: m.onnx\n{body}\n")
    with pytest.raises(tritongen.BadInput, match=said) as caught:
        read_spec(path)
    assert (caught.value.finding.file, caught.value.finding.line) == (str(path), line)


def test_a_newer_format_is_refused(write):
    with pytest.raises(tritongen.BadInput, match="Upgrade"):
        read_spec(write("schema: 2\nnew_key: 1\n"))


def test_shape_option_takes_any_tensor_name():
    name, sizes = parse_option("a=b:0=1x1:8x64:32x256")
    assert (name, sizes.min, sizes.opt, sizes.max) == ("a=b:0", (1, 1), (8, 64), (32, 256))


@pytest.mark.server
def test_config_fields_pass_through_and_are_served(write, zoo_model, tmp_path):
    (tmp_path / "names.txt").write_bytes("a\r\nb\r\nç\r\n".encode("utf-8-sig"))
    spec = write(f"""
models:
  m:
    source: {zoo_model("plain_batch")}
    version: 3
    labels: names.txt
    instances: 1
    config:
      max_batch_size: 16
      dynamic_batching: {{max_queue_delay_microseconds: 500, preferred_batch_size: [4, 8], preserve_ordering: true}}
      parameters: {{intra_op_thread_count: 1}}
      input: [{{name: x, allow_ragged_batch: false}}]
      model_warmup: null
""")
    assert tritongen.build(spec, tmp_path / "repo").passed
    config = config_of(tmp_path / "repo/m")
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (16, 500)
    assert config.parameters["intra_op_thread_count"].string_value == "1"
    assert (list(config.input[0].dims), config.instance_group[0].count, len(config.model_warmup)) == ([4], 1, 0)
    assert (tmp_path / "repo/m" / config.output[0].label_filename).read_bytes() == "a\nb\nç\n".encode()
    assert (tmp_path / "repo/m/3/model.onnx").is_file()
    assert tritongen.validate(tmp_path / "repo", strict=True).passed


@pytest.mark.server
@pytest.mark.parametrize("case", ["token_ids_gather", "odd_names", "static_batch_1", "scalar_input"])
def test_the_starter_spec_builds_as_it_is(case, zoo_model, tmp_path):
    assert cli("init", zoo_model(case), "--name", "m", cwd=tmp_path).returncode == 0
    status, results = cli_json("build", "--backend", "tensorrt_rtx", "--arch", "sm86", cwd=tmp_path)
    assert status == 0, results["findings"]
    assert (tmp_path / "model_repos/m/m/1/model.sm86.plan").is_file()
    assert cli("init", zoo_model(case), cwd=tmp_path).returncode == 2
