"""Taking over a repository with `init`, and judging one with `upgrade`."""

import re
import shutil

import numpy as np
import pytest
import standins
import zoo
from onnx import TensorProto, helper, numpy_helper
from small_models import written
from support import checkout, cli_json, codes, config_of, snapshot
from written_by_hand import TENSORS, configs_of, files_of, mixing_model, plan, put, scorer, taken_over, tuned_repository

import tritongen
from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.preparing import plans as plan_drafts
from tritongen.repository.config import model_config
from tritongen.repository.listing import list_models
from tritongen.runners import jobs
from tritongen.targets.gpus import Gpu

QUICK = {"concurrency": 1, "bench": {"max_seconds": 0.2}}
ODD_TEXT = r"""parameters { key: "<<" value { string_value: "null" } }
parameters { key: "1.10" value { string_value: " a: #b\n\"größe\" \302\205" } } parameters { key: "e" value {} }"""


@pytest.fixture
def repo(tmp_path):
    return tuned_repository(tmp_path / "repo")


def edit(spec, old, new):
    assert old in spec.read_text()
    return written(spec, spec.read_text().replace(old, new))


@pytest.mark.server
def test_every_kind_of_model_comes_out_the_same(repo, tmp_path):
    scorer(repo / "bare/2/model.onnx")
    put(repo / "minimal/config.pbtxt", f'default_model_filename: "net.onnx" backend: "onnxruntime" {ODD_TEXT}')
    scorer(repo / "minimal/1/net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    put(repo / "minimal/configs/h100.pbtxt", "max_batch_size: 2")
    put(repo / "code/config.pbtxt", f'backend: "python" {TENSORS}')
    for name in ("1/model.py", "1/lib/__init__.py", "2/model.py", "env.tar.gz", "triton_python_backend_stub"):
        put(repo / "code" / name, name).chmod(0o755)
    put(repo / "traced copy/config.pbtxt", f'platform: "pytorch_libtorch" {TENSORS}')
    put(repo / "traced copy/1/model.pt", "weights")
    put(
        repo / "fast/config.pbtxt",
        f'backend: "tensorrt" cc_model_filenames {{ key: "7.5" value: "t4.plan" }} {TENSORS}',
    )
    plan(repo / "fast/1/t4.plan")
    (repo / "scorer/4").symlink_to("3")
    (repo / "linked").symlink_to(scorer(tmp_path / "elsewhere/1/model.onnx").parents[1])
    before = snapshot(repo)

    found, built, copy = taken_over(repo)
    assert (found.exit_code, built.exit_code) == (0, 0), built.findings
    assert files_of(copy) == files_of(repo)
    assert snapshot(repo) == before
    assert not [path for path in copy.rglob("*") if path.is_symlink()]
    assert (copy / "code/triton_python_backend_stub").stat().st_mode & 0o100
    carried = {finding.subject: finding.remedy for finding in found.findings if finding.code == "model-carried"}
    assert carried.keys() == {"fast", "traced copy"}
    assert "`existing_models.fast.versions.1.source`" in carried["fast"]
    assert (tmp_path / "spec.yaml").read_text().count("# Carried as it is") == 2
    for model in list_models(copy):
        records = [version.record for version in model.built_versions]
        assert [record.version for record in records] == sorted(int(p.name) for p in model.folder.glob("[0-9]*"))
        assert {name for record in records for name in record.files} == files_of(model.folder).keys()
        assert all(model_config(record) == model.config for record in records)
    inodes = [path.stat().st_ino for path in sorted(copy.iterdir())]
    tritongen.build(tmp_path / "spec.yaml")
    assert [path.stat().st_ino for path in sorted(copy.iterdir())] == inodes
    assert tritongen.merge([copy], tmp_path / "merged").passed
    assert files_of(tmp_path / "merged") == files_of(repo)


def test_the_spec_changes_the_tuning_and_the_versions(repo, tmp_path):
    copy, spec = taken_over(repo)[2], tmp_path / "spec.yaml"
    edit(spec, "count: 2", "count: 5")
    edit(spec, '3: {source: "repo/scorer/3/model.onnx"}', "4: new.onnx")
    scorer(tmp_path / "new.onnx", 9)
    results = tritongen.build(spec)
    expected = config_of(repo / "scorer")
    expected.instance_group[0].count = 5
    assert config_of(copy / "scorer") == expected
    assert sorted(path.name for path in (copy / "scorer").glob("[0-9]")) == ["1", "4"]
    assert file_digest(copy / "scorer/4/model.onnx") == file_digest(tmp_path / "new.onnx")
    assert (results.exit_code, codes(results, "warning")) == (0, ["file-left-out"])
    record = list_models(copy, ["scorer"])[0].record
    assert record.labels == {"y": "names.txt"}
    assert model_config(record.updated(labels={"y": "other"})).output[0].label_filename == "other"


def test_what_cannot_be_carried_or_probed_is_named(repo, tmp_path):
    put(repo / "README.md")
    (repo / "scorer/gone").symlink_to("nowhere")
    (repo / "scorer/1/loop").symlink_to("..")
    tensors = [zoo.io("x", ["N", 4])], [zoo.io("y", ["N", 4])]
    put(repo / "odd/1/model.onnx", zoo.model([zoo.op("Unheard", "x", "y")], *tensors).SerializeToString())
    put(repo / "pointer/1/model.onnx", "version https://git-lfs.github.com/spec/v1\n")
    put(repo / "typo/config.pbtxt", 'backend: "python" max_bach_size: 4')
    put(repo / "typo/1/model.py")
    found, built, copy = taken_over(repo)
    said = " ".join(f"{finding.subject}: {finding.message}" for finding in found.findings)
    assert all(word in said for word in ("README.md", "gone", "1/loop", "pointer: Version 1", "max_bach_size"))
    assert ("model-carried", "odd") in [(finding.code, finding.subject) for finding in built.findings]
    assert built.exit_code == 1  # Triton would not load them.
    assert all(files_of(copy / name) == files_of(repo / name) for name in ("odd", "pointer", "typo"))


def test_nothing_is_written_into_the_original(repo, tmp_path):
    before, spec = snapshot(repo), tmp_path / "spec.yaml"
    tritongen.init(repo, spec)
    (tmp_path / "link").symlink_to(repo)
    for attempt in (
        lambda: tritongen.init(repo, repo / "spec.yaml"),
        lambda: tritongen.build(spec, repo),
        lambda: tritongen.build(spec, tmp_path / "link"),
        lambda: tritongen.build(spec, repo / "scorer/1/out"),
        lambda: tritongen.build(spec, results=repo / "results"),
    ):
        with pytest.raises(BadInput, match="never changed"):
            attempt()
    assert snapshot(repo) == before


@pytest.mark.server
@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("instances: 2", "keeps its own config"),
        ("precision: fp16", "version 1 has no source"),
        ("source: new.onnx", "several versions"),
        ("versions: {7: }", "has no version 7"),
        ("backend: tensorrt_rtx, versions: {1: new.onnx}, precision: [fp32, fp16]", "only one precision"),
        ("versions: {1: other.onnx}", "the output 'y', which the source of version 1 lacks"),
    ],
)
def test_mistakes_write_nothing(entry, said, repo, tmp_path):
    scorer(tmp_path / "new.onnx")
    other = zoo.model([zoo.op("Relu", "x", "z")], [zoo.io("x", ["N", 4])], [zoo.io("z", ["N", 4])])
    put(tmp_path / "other.onnx", other.SerializeToString())
    spec = written(tmp_path / "spec.yaml", f"existing_models: {{scorer: {{folder: repo/scorer, {entry}}}}}")
    with pytest.raises(BadInput, match=said):
        tritongen.build(spec, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_source_replaces_another_backends_file(tmp_path):
    put(tmp_path / "repo/m/config.pbtxt", f'platform: "pytorch_libtorch" max_batch_size: 4 {TENSORS}')
    put(tmp_path / "repo/m/1/model.pt")
    scorer(tmp_path / "model.onnx")
    copy = taken_over(tmp_path / "repo")[2]
    results = tritongen.build(edit(tmp_path / "spec.yaml", "# source:", "source:"))
    assert (results.exit_code, files_of(copy).keys()) == (0, {"m/config.pbtxt", "m/1/model.onnx"})
    assert config_of(copy / "m") == pbtxt.parse(f'platform: "onnxruntime_onnx" max_batch_size: 4 {TENSORS}')
    assert "config-changed" in codes(results)


def test_a_spec_of_only_python_models_builds(tmp_path):
    config = "{input: {name: x, data_type: TYPE_FP32, dims: 1}, output: {name: y, data_type: TYPE_FP32, dims: 1}}"
    spec = written(
        tmp_path / "spec.yaml", f"python_models: {{p: {{source: {put(tmp_path / 'p.py')}, config: {config}}}}}"
    )
    assert [model.name for model in tritongen.build(spec, tmp_path / "out").models] == ["p"]


@pytest.mark.server
def test_taken_over_models_are_validated(repo, tmp_path):
    tensors = TENSORS.replace("[3]", "[4]")
    mixing_model(repo / "mixes", f'backend: "onnxruntime" max_batch_size: 4 {tensors}')
    mixing_model(repo / "mixes_unasked", None)
    nodes = [zoo.op("Relu", "x", "y"), zoo.op("Neg", "x", "z")]
    two = zoo.model(nodes, [zoo.io("x", ["N", 4])], [zoo.io(name, ["N", 4]) for name in "yz"])
    put(repo / "part/1/model.onnx", two.SerializeToString())
    put(repo / "part/config.pbtxt", f"max_batch_size: 4 {tensors}")
    tritongen.build(scorer(tmp_path / "half.onnx"), repo, precision="fp16", backend="onnxruntime")
    shutil.copytree(repo / "half", tmp_path / "kept")
    tritongen.build(scorer(tmp_path / "swapped.onnx"), repo, backend="onnxruntime")
    scorer(repo / "swapped/1/model.onnx", 5)
    edit(repo / "swapped/config.pbtxt", "max_batch_size: 8", "max_batch_size: 8  # As built.")
    tritongen.build(scorer(tmp_path / "orphan.onnx", 7), repo, precision="fp16", backend="onnxruntime")
    (tmp_path / "orphan.onnx").unlink()
    _, built, copy = taken_over(repo)
    assert ("batching-mixes-rows", "mixes") in [(finding.code, finding.subject) for finding in built.findings]
    assert files_of(copy / "half") == files_of(tmp_path / "kept")
    results = tritongen.validate(copy)
    assert {(v.model, v.version): v.status for v in results.validations} == {
        **dict.fromkeys([("scorer", 1), ("scorer", 3), ("chain", 1), ("half", 1), ("part", 1)], "passed"),
        **dict.fromkeys([("mixes", 1), ("mixes_unasked", 1), ("swapped", 1)], "failed"),
        ("orphan", 1): "not run",
    }
    half = next(validation for validation in results.validations if validation.model == "half")
    assert (half.precision, half.source_digest) == ("fp16", file_digest(tmp_path / "half.onnx"))


@pytest.mark.server
def test_a_repository_gets_the_verdict_of_a_spec(tmp_path):
    repo = tmp_path / "repo"
    scorer(repo / "old/1/model.onnx")
    newer = zoo.model([zoo.op("Relu", "x", "y")], [zoo.io("x", ["N", 4])], [zoo.io("y", ["N", 4])], ir=10, opset=21)
    put(repo / "new/1/model.onnx", newer.SerializeToString())
    put(repo / "fast/config.pbtxt", f'platform: "tensorrt_plan" {TENSORS}')
    plan(repo / "fast/1/model.plan")
    before = snapshot(repo)
    results = tritongen.upgrade(repo, from_="25.06", to="24.04", min_speedup=0.01, **QUICK)
    cells = {(cell.model, cell.release): cell.status for cell in results.comparison.cells if cell.status != "not run"}
    assert cells == {
        **dict.fromkeys([("old", "25.06"), ("new", "25.06"), ("old", "24.04")], "passed"),
        **dict.fromkeys([("new", "24.04"), ("fast", "24.04")], "failed"),
    }
    assert results.comparison.verdict.startswith("25.06 to 24.04 is not safe")
    (finding,) = (finding for finding in results.findings if finding.code == "plans-need-source")
    assert "from TensorRT 10.11.0.33" in finding.message
    assert "--onnx fast=FILE" in finding.remedy
    assert snapshot(repo) == before


@pytest.mark.server
def test_plans_are_rebuilt_from_a_recorded_or_a_given_source(tmp_path, monkeypatch, own_cache):
    for module in (plan_drafts, jobs):
        monkeypatch.setattr(module, "local_gpus", lambda: (Gpu("L4", "GPU-89", "sm89"),))
    old, new = ({"trtexec": str(put(tmp_path / v, standins.trtexec_script(v)))} for v in ("8.6.1.6", "10.11.0.33"))
    for builder in (old, new):
        (tmp_path / builder["trtexec"]).chmod(0o755)
    repo, source = tmp_path / "repo", scorer(tmp_path / "ours.onnx")
    first = tritongen.build(source, repo, backend="tensorrt", precision="fp16", builder=old | {"optimization_level": 2})
    assert first.passed, first.findings
    put(repo / "theirs/config.pbtxt", f'platform: "tensorrt_plan" max_batch_size: 16 {TENSORS}')
    put(repo / "theirs/1/model.plan", b"ptrt" + bytes(24))
    results = tritongen.upgrade(repo, from_="23.12", to="25.06", builder=new, onnx={"theirs": source})
    assert [f.subject for f in results.findings if f.code == "plans-need-rebuild"] == ["ours", "theirs"]
    assert files_of(tmp_path / "repo-23.12") == files_of(repo)
    ours, theirs = list_models(tmp_path / "repo-25.06")
    assert ours.config == config_of(repo / "ours")
    (built,) = ours.record.plans
    assert (built.toolchain.version, built.precision, built.options) == (
        "10.11.0.33",
        "fp16",
        {"optimization_level": 2},
    )
    assert theirs.record.plans[0].profiles[0]["x"].max == (16, 4)
    assert not (theirs.folder / "1/model.plan").exists()
    assert tritongen.lint(tmp_path / "repo-25.06", triton="25.06").passed
    assert "passed" not in results.comparison.verdict.partition(". ")[0]  # No plan has run.


@pytest.mark.server
def test_the_command_line_takes_a_repository(repo, tmp_path):
    assert cli_json("init", repo, "-o", tmp_path / "spec.yaml")[0] == 0
    status, found = cli_json("upgrade", repo, "--from", "24.04", "--to", "25.06", "--onnx", "scorer=a.onnx")
    assert (status, found["findings"][0]["remedy"]) == (2, "Write scorer/VERSION=FILE for each.")


def model_for(config):
    """An ONNX model with the config's tensors, whose answers are zeros."""
    states = config.sequence_batching.state
    inputs = [(entry.name, entry) for entry in config.input] + [(state.input_name, state) for state in states]
    outputs = [(entry.name, entry) for entry in config.output] + [(state.output_name, state) for state in states]

    def declared(name, entry):
        dims = entry.reshape.shape if hasattr(entry, "reshape") and entry.HasField("reshape") else entry.dims
        shape = ["N"] * bool(config.max_batch_size) + [
            size if size > 0 else f"{name}_{n}" for n, size in enumerate(dims)
        ]
        types = {"TYPE_FP32": TensorProto.FLOAT, "TYPE_FP16": TensorProto.FLOAT16, "TYPE_INT64": TensorProto.INT64}
        return zoo.io(name, shape, types[pbtxt.type_name(entry)])

    nodes, constants = [zoo.op("Shape", [inputs[0][0]], "rows", end=int(config.max_batch_size > 0))], {}
    for name, entry in outputs:
        tensor = declared(name, entry).type.tensor_type
        inner = [dim.dim_value or 2 for dim in tensor.shape.dim][config.max_batch_size > 0 :]
        constants[f"{name}_inner"] = np.array(inner, np.int64)
        zero = numpy_helper.from_array(np.zeros(1, helper.tensor_dtype_to_np_dtype(tensor.elem_type)))
        nodes.append(zoo.op("Concat", ["rows", f"{name}_inner"], [f"{name}_shape"], axis=0))
        nodes.append(zoo.op("ConstantOfShape", [f"{name}_shape"], [name], value=zero))
    return zoo.model(nodes, *([declared(*named) for named in role] for role in (inputs, outputs)), constants)


@pytest.mark.parametrize(
    ("project", "folder"),
    [
        ("triton-inference-server/tutorials", "Conceptual_Guide/Part_5-Model_Ensembles/model_repository"),
        ("triton-inference-server/dali_backend", "docs/examples/resnet50_trt/model_repository"),
        ("k2-fsa/sherpa", "triton/model_repo_streaming_zipformer"),
    ],
)
def test_public_repositories_come_out_the_same(project, folder, tmp_path):
    repo = shutil.copytree(checkout(project) / folder, tmp_path / "repo")
    for template in repo.glob("*/config.pbtxt.template"):
        # Its words in capitals stand for sizes, except for Triton's own constants.
        put(
            template.with_suffix(""),
            re.sub(r"\b(?!TYPE_|KIND_|CONTROL_)[A-Z]+_[A-Z_0-9]+\b", "4", template.read_text()),
        )
        template.unlink()
    for model in list_models(repo):
        if model.traits.serves == "onnx":
            put(model.onnx_file, model_for(model.config).SerializeToString())
        elif model.traits.serves == "plans":
            plan(model.version_folder / "model.plan")
        elif not model.version_folder.exists():
            put(model.version_folder / "model.dali")
    _, built, copy = taken_over(repo)
    assert built.passed, built.findings
    assert files_of(copy) == files_of(repo)
    # Without the original files to fall back on, the spec alone must give the same configs.
    configs = configs_of(repo)
    for path in repo.glob("*/config.pbtxt"):
        path.unlink()
    tritongen.build(tmp_path / "spec.yaml")
    assert configs_of(copy) == configs
