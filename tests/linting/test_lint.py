"""Each test of a reported fault is named for what went wrong."""

import json
import shutil
import struct

import numpy as np
import onnx
import pytest
from support import cli, cli_json, codes, snapshot
from zoo import io, model, op

import tritongen

ONNX = 'platform: "onnxruntime_onnx"\n'
PLAN = 'platform: "tensorrt_plan"\n'


def tensor(role, name, dims, kind="FP32", more=""):
    return f'{role} {{\n  name: "{name}"\n  data_type: TYPE_{kind}\n  dims: {dims} {more}\n}}\n'


def dense(size=8, x=(4,), y=(3,), kind="FP32"):
    return f"max_batch_size: {size}\n" + tensor("input", "x", list(x), kind) + tensor("output", "y", list(y), kind)


def plan(version=(10, 11, 0, 33), magic=b"ftrt", size=128):
    return struct.pack("<4sIQQ4B", magic, 0, 1, size, *version).ljust(128, b"\0")


@pytest.fixture
def write(zoo_model, tmp_path):
    def go(config, content="plain_batch", name="m"):
        folder = tmp_path / "repo" / name
        if isinstance(content, str):
            shutil.copytree(zoo_model(content).parent, folder / "1", dirs_exist_ok=True)
        (folder / "1").mkdir(parents=True, exist_ok=True)
        for file, body in content.items() if isinstance(content, dict) else ():
            (folder / "1" / file).write_bytes(body)
        if config is not None:
            (folder / "config.pbtxt").write_bytes(config if isinstance(config, bytes) else config.encode())
        return folder.parent

    return go


def found(repository, severity=None, **options):
    return [code for code in codes(tritongen.lint(repository, **options), severity) if code != "plan-unchecked"]


MIXED_INTEGERS = model([op("Concat", "a b", "y", axis=0)], [io("a", [1], 6), io("b", [1], 7)], [io("y", [2], 7)])
HUGE_MASK = model([op("Add", "x mask", "y")], [io("x", ["N", 4])], [io("y", ["N", 4])], {"mask": np.float32(-1e9)})
QUANTIZING = model(
    [op("DynamicQuantizeLinear", "x", "q s z"), op("DequantizeLinear", "q s z", "y")],
    [io("x", ["N", 4])],
    [io("y", ["N", 4])],
)
BAKED = model([op("Reshape", "x s", "y")], [io("x", ["N", 4])], [io("y", ["N", "K"])], {"s": np.array([1, 4])})
FP16_ACCELERATOR = """optimization { execution_accelerators { gpu_execution_accelerator {
  name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } } }"""
SCALAR = tensor("input", "x", [-1, 4]) + tensor("output", "y", [-1, 4])
KEYS = PLAN + 'cc_model_filenames { key: "8.6" value: "a.plan" }\n'
RTX = 'backend: "tensorrt_rtx"\ndefault_model_filename: "model.plan"\n'
START = 'sequence_batching { control_input { name: "%s" control { %s_false_true: [0, 1] } } }'
STATE = """sequence_batching { state { input_name: "s" output_name: "y" data_type: TYPE_FP32 dims: [4]
  initial_state { name: "zeros" data_type: TYPE_FP32 dims: [4] zero_data: true } } }"""
COUNT = 'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "s" data_type: TYPE_FP32 source_input: "x" }\n'
SCATTER = 'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }\n'
RAGGED = ONNX + "max_batch_size: 4\n" + tensor("input", "x", [-1], more="allow_ragged_batch: true") + COUNT + SCATTER


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def with_second_input(shape, x=("N", 4)):
    return graph(model([op("Relu", "x", "y")], [io("x", list(x)), io("s", shape)], [io("y", list(x))]))


def graph(proto):
    return {"model.onnx": proto.SerializeToString()}


FAULTS = {
    "fixed batch axis": (ONNX + dense(), "static_batch_1", {}, "batching-unsupported"),
    "batch axis repeated in dims": (ONNX + dense(x=(-1, 4)), "plain_batch", {}, "dims-mismatch"),
    "output with a fixed first axis": (ONNX + dense(), "output_wrongly_static", {}, "batching-unsupported"),
    "empty reshape without batching": (
        ONNX + SCALAR + tensor("input", "gain", [1], more="reshape {}"),
        "scalar_input",
        {},
        "reshape-invalid",
    ),
    "scalar on an old server": (
        ONNX + SCALAR + tensor("input", "gain", [1]),
        "scalar_input",
        {"triton": "23.08"},
        "type-unsupported",
    ),
    "precision taken for the interface": (ONNX + dense(kind="FP16"), "plain_batch", {}, "type-mismatch"),
    "sequence output": (ONNX + dense(), "sequence_output", {}, "non-tensor-io"),
    "leftover constant in a reshape": (ONNX + dense(y=(4,)), graph(BAKED), {}, "batching-unsafe"),
    "rows mixed": (None, "rows_mixed", {}, "batching-unsafe"),
    "dynamic quantization": (None, graph(QUANTIZING), {}, "batching-unsafe"),
    "download name kept": (ONNX + dense(), {"resnet.onnx": b"x"}, {}, "model-file-missing"),
    "syntax error": (ONNX + dense()[:-3], "plain_batch", {}, "config-syntax"),
    "short external data": (None, "external_one_file", {}, "external-data"),
    "IR too new": (ONNX + dense(), "ir_version_11", {"triton": "25.06"}, "onnx-too-new"),
    "plan from another TensorRT": (PLAN, {"model.plan": plan((10, 4, 0, 26))}, {"triton": "24.01"}, "plan-version"),
    "fleet not covered": (KEYS, {"a.plan": plan()}, {"arch": "T4,A10"}, "plan-coverage"),
    "key never matches": (KEYS.replace("8.6", "86"), {"a.plan": plan(), "model.plan": plan()}, {}, "plan-key"),
    "silent fallback": (KEYS, {"a.plan": plan(), "model.plan": plan()}, {"arch": "T4"}, "plan-coverage"),
    "constants beyond FP16": (ONNX + FP16_ACCELERATOR, graph(HUGE_MASK), {}, "fp16-overflow"),
    "mixed integer types": (ONNX, graph(MIXED_INTEGERS), {}, "onnx-invalid"),
    "release without the backend": (ONNX, "plain_batch", {"triton": "24.02"}, "backend-not-in-release"),
    "INT64 on 8.6": (
        PLAN + dense(kind="INT64"),
        {"model.plan": plan(magic=b"ptrt")},
        {"triton": "24.04"},
        "type-unsupported",
    ),
    "BF16 before 24.06": (
        PLAN + dense(kind="BF16"),
        {"model.plan": plan((10, 0, 1, 6))},
        {"triton": "24.05"},
        "type-unsupported",
    ),
    "RTX in a stock image": (
        RTX + dense(),
        {"model.plan": plan((1, 6, 1, 120), b"vtrt")},
        {"triton": "26.06"},
        "backend-not-in-release",
    ),
    "control that the model lacks": (ONNX + dense() + START % ("s", "fp32"), "plain_batch", {}, "tensor-unknown"),
    "control of another type": (
        ONNX + dense(y=(4,)) + START % ("s", "int32"),
        with_second_input(["N", 1]),
        {},
        "type-mismatch",
    ),
    "control of another shape": (
        ONNX + dense(y=(4,)) + START % ("s", "fp32"),
        with_second_input(["N"]),
        {},
        "dims-mismatch",
    ),
    "state that autocomplete lists too": (ONNX + STATE, with_second_input(["N", 4]), {}, "tensor-unknown"),
    "batch input stops autocomplete": (ONNX + COUNT, with_second_input(["N"]), {}, "tensor-missing"),
    "scattered along an absent axis": (
        RAGGED + tensor("output", "y", [1, -1]),
        with_second_input(["B"], ["K"]),
        {},
        "batch-output",
    ),
    "thread count in words": (
        ONNX + parameter("intra_op_thread_count", "auto"),
        "plain_batch",
        {},
        "parameter-invalid",
    ),
    "unknown execution mode": (ONNX + parameter("execution_mode", 2), "plain_batch", {}, "parameter-invalid"),
    "yes for true": (ONNX + parameter("enable_mem_arena", "yes"), "plain_batch", {}, "parameter-invalid"),
    "truncated plan": (PLAN, {"model.plan": plan(size=999)}, {}, "plan-truncated"),
    "JSON prefix": (PLAN, {"model.plan": b'\x08\0\0\0{"a": 1}' + plan()}, {}, "plan-prefixed"),
    "RTX plan": (PLAN, {"model.plan": plan((1, 6, 1, 120), b"vtrt")}, {}, "plan-library"),
    "not a plan": (PLAN, {"model.plan": b"\x08\x09 an ONNX file"}, {}, "plan-invalid"),
    "LFS pointer": (PLAN, {"model.plan": b"version https://git-lfs.github.com/spec/v1\n"}, {}, "git-lfs-pointer"),
    "misplaced field": (ONNX + "preferred_batch_size: [2]", "plain_batch", {}, "field-misspelled"),
    "field from a later release": (ONNX + 'runtime: "x.so"', "plain_batch", {"triton": "23.10"}, "field-too-new"),
}
UNCERTAIN = {"dynamic quantization", "silent fallback", "constants beyond FP16", "RTX in a stock image"}
UNCERTAIN |= {"scattered along an absent axis"}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults(fault, write):
    config, content, options, code = FAULTS[fault]
    repository = write(config, content)
    for weights in repository.glob("m/1/*.onnx_data"):
        weights.write_bytes(b"short")
    results = tritongen.lint(repository, **options)
    assert code in codes(results, "warning" if fault in UNCERTAIN else "error"), results.findings
    assert results.exit_code == (fault not in UNCERTAIN)
    assert all(finding.file and finding.remedy for finding in results.findings)


@pytest.mark.server
@pytest.mark.parametrize(
    ("config", "content"),
    [
        (None, "plain_batch"),
        ("", "scalar_input"),
        ("max_batch_size: 4", "output_undeclared"),
        (ONNX + dense(x=(16,), y=(8,)), "initializers_as_inputs"),
        (ONNX + dense(0, (2, 4), (-1, 3)), "plain_batch"),
        (ONNX + dense(y=(4,)) + START % ("s", "fp32"), with_second_input(["N", 1])),
        (ONNX + dense(1, y=(4,)) + STATE, with_second_input(["N", 4])),
        (RAGGED + tensor("output", "y", [-1]), with_second_input(["B"], ["K"])),
        (ONNX + parameter("execution_mode", 1) + parameter("enable_mem_arena", "OFF"), "plain_batch"),
        (PLAN + dense(kind="BF16"), {"model.plan": plan()}),
        (PLAN + 'input { name: "x" }', {"model.plan": plan()}),
        (PLAN, {"model.plan": plan(magic=b"ptrt")}),
        ('backend: "my_own"\nplatform: "anything"', {}),
        ('backend: "vllm"', {"model.json": b"{}"}),
        ('backend: "python"\ninput { name: "x" }', {"model.py": b"def auto_complete_config(c): raise SystemExit"}),
        ('backend: "pytorch"\n' + dense(), {"model.pt": b"x"}),
        (b"# caf\xe9\r\n" + ONNX.encode(), "plain_batch"),
    ],
)
def test_valid_repositories_are_silent(config, content, write):
    assert found(write(config, content), triton="25.06") == []


@pytest.mark.infrastructure
def test_a_real_transformer_with_a_hand_written_config_is_silent(minilm, write):
    inputs = "".join(tensor("input", name, [-1], "INT64") for name in ["input_ids", "attention_mask", "token_type_ids"])
    config = (
        ONNX + "max_batch_size: 32\ndynamic_batching {}\n" + inputs + tensor("output", "last_hidden_state", [-1, 384])
    )
    assert found(write(config, {"model.onnx": minilm.read_bytes()})) == []


def test_a_field_newer_than_the_schema_is_a_warning_and_the_rest_is_still_checked(write):
    repository = write(ONNX + "speculative_decoding { depth: 4 }\n" + dense(x=(5,)))
    assert (found(repository, "warning"), found(repository, "error")) == (["field-unknown"], ["dims-mismatch"])


def test_layout(write, tmp_path):
    repository = write(ONNX)
    assert found(repository / "m") == ["root-misplaced"]
    (tmp_path / "outer").mkdir()
    repository = repository.rename(tmp_path / "outer/models")
    assert found(tmp_path / "outer") == ["root-misplaced"]
    (repository / "reports").mkdir()
    (repository / "m/1").rename(repository / "m/v1")
    assert sorted(found(repository)) == ["stray-folder", "version-ignored", "version-missing"]


@pytest.mark.server
def test_a_plans_record_shows_its_types_and_profiles(zoo_model, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", name="m", backend="tensorrt_rtx", arch="L4")
    config, record = tmp_path / "repo/m/config.pbtxt", tmp_path / "repo/m/1/model.sm89.json"
    assert found(tmp_path / "repo") == []
    for path, old, new, code in [
        (config, "max_batch_size: 8", "max_batch_size: 128", "plan-profile"),
        (record, '"min": [\n          1,', '"min": [\n          8,', "plan-profile"),
        (config, "TYPE_FP32", "TYPE_FP16", "type-mismatch"),
        (config, '"8.9"', '"8.6"', "plan-key"),
    ]:
        original = path.read_text()
        path.write_text(original.replace(old, new))
        assert set(found(tmp_path / "repo")) == {code}
        path.write_text(original)


@pytest.mark.parametrize(
    ("dims", "severity", "code"), [((4,), "warning", "ensemble-batch-axis"), ((1, 1, 4), "error", "ensemble-shape")]
)
def test_shapes_across_steps(dims, severity, code, write):
    write(ONNX + dense())
    step = 'model_name: "m" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    config = f'platform: "ensemble"\n{dense(0, dims, (-1, 3))}ensemble_scheduling {{ step {{ {step} }} }}'
    assert found(write(config, {}, "e"), severity) == [code]


BROKEN = '# Owned by the search team.\r\nname: "old"  # renamed\r\n' + (ONNX + dense(x=(-1, 4), kind="FP16")).replace(
    "max_batch_size", "max_bacth_size"
)


def test_every_finding_at_once_with_its_line_and_correction(write):
    findings = tritongen.lint(write(BROKEN)).findings
    assert [(f.code, f.line, f.fix) for f in findings] == [
        ("name-mismatch", 2, 'name: "m"  # renamed'),
        ("field-misspelled", 4, "max_batch_size: 8"),
        ("type-mismatch", 7, "data_type: TYPE_FP32"),
        ("dims-mismatch", 8, "dims: [ 4 ]"),
        ("type-mismatch", 12, "data_type: TYPE_FP32"),
    ]


@pytest.mark.server
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fix_keeps_comments_and_gives_a_config_that_triton_loads(encoding, write):
    repository = write(BROKEN.encode(encoding))
    before = snapshot(repository)
    assert cli("lint", repository).returncode == 1
    assert snapshot(repository) == before
    assert cli("lint", repository, "--fix").returncode == 0
    assert (
        (repository / "m/config.pbtxt")
        .read_bytes()
        .startswith(b'# Owned by the search team.\r\nname: "m"  # renamed\r\n')
    )
    assert found(repository) == []
    assert tritongen.validate(repository).passed


@pytest.mark.server
def test_rules_can_be_ignored(write):
    repository = write(BROKEN + "# tritongen: ignore=type-mismatch, dims-mismatch\n")
    assert found(repository, ignore=["name-mismatch"]) == ["field-misspelled"]
    assert cli_json("lint", repository, "--ignore", "name-mismach")[0] == 2


@pytest.mark.server
def test_sarif_and_github(write, tmp_path):
    write('name: "a\\n::error::b"\n' + ONNX)
    (result,) = json.loads(cli("lint", "repo", "--format", "sarif", cwd=tmp_path).stdout)["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (result["ruleId"], place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "name-mismatch",
        "repo/m/config.pbtxt",
        1,
    )
    (line,) = cli("lint", "repo", "--format", "github", cwd=tmp_path).stdout.splitlines()
    assert line.startswith("::error file=repo/m/config.pbtxt,line=1,col=1,title=name-mismatch::")


@pytest.mark.infrastructure
def test_weights_are_not_read(minilm):
    from tritongen.graph.skeleton import load_skeleton

    skeleton, whole = load_skeleton(minilm), onnx.load(minilm)
    assert skeleton.ByteSize() < whole.ByteSize() / 100
    assert [(t.name, t.dims) for t in skeleton.graph.initializer] == [(t.name, t.dims) for t in whole.graph.initializer]


@pytest.mark.server
def test_doctor_gives_a_next_step_for_each_gap(tmp_path):
    import os

    import standins

    environment = os.environ | {
        "DOCKER_HOST": f"unix://{tmp_path}/none",
        "LD_LIBRARY_PATH": str(standins.driver(tmp_path)),
    }
    status, results = cli_json("doctor", env=environment)
    able = {capability["name"]: capability for capability in results["capabilities"]}
    assert (status, able["docker"]["available"], able["serve onnxruntime"]["available"]) == (0, False, True)
    assert able["gpu"]["detail"] == "Tesla T4 (sm75), NVIDIA L4 (sm89)"
    assert "no-docker" in [finding["code"] for finding in results["findings"]]
    assert all(finding["remedy"] for finding in results["findings"])
    assert cli("doctor", "--strict", env=environment).returncode == 3
