"""Several versions of one model in one spec."""

import shutil

import pytest
from small_models import linear, weights, written
from support import codes, config_of, snapshot
from written_by_hand import put, scorer

import tritongen
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.proving.on_nodes import _work
from tritongen.repository.config import model_config
from tritongen.repository.listing import list_models
from tritongen.repository.store import altered_files, locked
from tritongen.spec.schema import RepositorySettings

QUICK = {"concurrency": 1, "bench": {"max_seconds": 0.2}}


@pytest.fixture
def spec(tmp_path):
    for seed in (1, 2, 3):
        scorer(tmp_path / f"{seed}.onnx", seed)

    def write(versions="{1: 1.onnx, 3: {source: 3.onnx, max_drop: 0.5}}", more=""):
        text = f"output: repo\nbackend: onnxruntime\nmodels:\n  m:\n    versions: {versions}\n    {more}\n"
        return written(tmp_path / "spec.yaml", text)

    return write


def test_each_version_has_its_own_source_and_record(spec, tmp_path):
    results = tritongen.build(spec())
    (model,) = list_models(tmp_path / "repo")
    assert (results.exit_code, [build.name for build in results.builds]) == (0, ["m-v1-fp32", "m-v3-fp32"])
    assert (model.record.version, model.served_versions) == (3, [3, 1])
    for version, max_drop in ((1, None), (3, 0.5)):
        record = model.at(version).record
        assert (record.version, record.max_drop) == (version, max_drop)
        assert (
            record.source.digest == record.files[f"{version}/model.onnx"] == file_digest(tmp_path / f"{version}.onnx")
        )
        assert set(record.files) == {f"{version}/model.onnx", "config.pbtxt", "warmup/input_0"}
        assert model_config(record) == model.config
    inode = model.folder.stat().st_ino
    tritongen.build(spec())
    assert model.folder.stat().st_ino == inode


def test_a_rebuild_restores_an_older_version_and_stops_serving_an_unlisted_one(spec, tmp_path):
    tritongen.build(spec())
    shutil.copy(tmp_path / "2.onnx", tmp_path / "repo/m/1/model.onnx")
    tritongen.build(spec())
    assert file_digest(tmp_path / "repo/m/1/model.onnx") == file_digest(tmp_path / "1.onnx")
    assert tritongen.build(spec("{1: 1.onnx, 2: 2.onnx}")).passed
    (model,) = list_models(tmp_path / "repo")
    assert (model.record.version, model.served_versions) == (2, [2, 1])
    assert (model.folder / "3/model.onnx").exists()


def test_tuning_one_version_keeps_every_record_true(spec, tmp_path):
    tritongen.build(spec())
    older = list_models(tmp_path / "repo")[0].at(1)
    contents = {name: older.folder / name for name in older.record.files if name != "config.pbtxt"}
    with locked(tmp_path / "repo") as store:
        store.install(older.record.updated(tuned={"instance_group": [{"count": 3}]}), contents)
    tritongen.build(spec())
    (model,) = list_models(tmp_path / "repo")
    assert (model.record.version, model.config.instance_group[0].count) == (3, 3)
    assert [altered_files(model.folder, version.record) for version in model.built_versions] == [[], []]


@pytest.mark.parametrize(
    ("versions", "more", "said"),
    [
        (
            "{1: 1.onnx, 2: wide.onnx}",
            "",
            r"output 'y' is TYPE_FP32 \[3\] in version 1, and TYPE_FP32 \[5\] in version 2",
        ),
        ("{1: 1.onnx}", "source: 2.onnx", "each version has its own `source`"),
        ("{1: 1.onnx}", "version: 2", "both `version` and `versions`"),
        ("{1: 1.onnx, 01: 2.onnx}", "", "'01' is not a version"),
        ("{1: {source: 1.onnx, instances: 2}}", "", "Unknown key 'instances'"),
        ("{1: }", "", "'source' is missing"),
    ],
)
def test_mistakes_write_nothing(versions, more, said, spec, tmp_path):
    linear(tmp_path / "wide.onnx", weights(4, 5))
    with pytest.raises(BadInput, match=said):
        tritongen.build(spec(versions, more))
    assert not (tmp_path / "repo").exists()


def test_a_node_is_sent_every_version_with_its_source(spec, tmp_path):
    tritongen.build(spec())
    job = _work("check", list_models(tmp_path / "repo")[0], None, RepositorySettings(), tmp_path)
    for name, path in job.linked.items():
        put(tmp_path / "node" / name, path.read_bytes())
    (model,) = list_models(tmp_path / "node/repo")
    for version in (model.at(1), model.at(3)):
        assert file_digest(model.folder / version.record.source.location) == file_digest(
            tmp_path / f"{version.version}.onnx"
        )
        assert altered_files(model.folder, version.record) == []


@pytest.mark.server
def test_every_served_version_is_held_to_its_own_source(spec, tmp_path):
    results = tritongen.run(spec(), **QUICK)
    assert [(v.version, v.status) for v in results.validations] == [(3, "passed"), (1, "passed")]
    shutil.copy(tmp_path / "3.onnx", tmp_path / "repo/m/1/model.onnx")
    results = tritongen.validate(tmp_path / "repo")
    assert [(v.version, v.status) for v in results.validations] == [(3, "passed"), (1, "failed")]
    assert "files-altered" in codes(results)


@pytest.mark.server
def test_a_policy_may_serve_only_an_older_version(spec):
    results = tritongen.run(spec(more="config: {version_policy: {specific: {versions: [1]}}}"), **QUICK)
    assert (results.exit_code, [(v.version, v.status) for v in results.validations]) == (0, [(1, "passed")])
    assert "version-not-served" in codes(results)


@pytest.mark.server
def test_the_plans_of_every_version_are_merged_and_explained(spec, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    for output, arch in (("a", "sm86"), ("b", "sm89"), ("both", "sm86,sm89")):
        assert tritongen.build(spec(), tmp_path / output, backend="tensorrt_rtx", arch=arch).passed
    assert tritongen.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "joined").passed
    assert snapshot(tmp_path / "joined") == snapshot(tmp_path / "both")
    assert tritongen.merge([tmp_path / "a"], tmp_path / "b").passed
    assert sorted(config_of(tmp_path / "b/m").cc_model_filenames) == ["8.6", "8.9"]
    assert tritongen.lint(tmp_path / "b").passed
    names = [explanation.name for explanation in tritongen.explain(tmp_path / "a").explanations]
    assert names == ["m version 1 (sm86)", "m version 3 (sm86)"]
    (tmp_path / "a/m/1/model.sm86.plan").write_bytes(b"damaged")
    assert codes(tritongen.merge([tmp_path / "a"], tmp_path / "c")) == ["digest-mismatch"]
