import shutil

import pytest
from support import BRIEFLY, ROOT, codes, config_of, snapshot

import tritongen


@pytest.fixture
def plain(zoo_model):
    return zoo_model("plain_batch")


@pytest.mark.server
def test_only_models_sit_in_the_root(plain, tmp_path):
    tritongen.run(plain, tmp_path / "out/repo", name="m", concurrency=1, bench=BRIEFLY)
    assert [path.name for path in (tmp_path / "out/repo").iterdir()] == ["m"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["repo", "repo-results"]


def test_a_folder_that_we_did_not_write_is_refused(plain, tmp_path):
    (tmp_path / "repo/m").mkdir(parents=True)
    (tmp_path / "repo/m/config.pbtxt").write_text("mine")
    with pytest.raises(tritongen.BadInput, match="did not write"):
        tritongen.build(plain, tmp_path / "repo", name="m")
    assert snapshot(tmp_path / "repo") == {"m/config.pbtxt": b"mine"}


def test_a_rebuild_keeps_other_versions_own_files_and_hand_edits(plain, tmp_path):
    folder = tmp_path / "repo/m"
    tritongen.build(plain, tmp_path / "repo", name="m")
    (folder / "NOTES.md").write_text("mine")
    edited = (folder / "config.pbtxt").read_text() + "# tuned\n"
    (folder / "config.pbtxt").write_text(edited)
    (tmp_path / "s.yaml").write_text(f"models:\n  m: {{source: {plain}, version: 2, max_batch_size: 4}}\n")
    assert "edit-set-aside" in codes(tritongen.build(tmp_path / "s.yaml", tmp_path / "repo"))
    assert config_of(folder).max_batch_size == 4
    assert {"1/model.onnx", "2/model.onnx", "NOTES.md"} < set(snapshot(folder))
    assert [path.read_text() for path in folder.glob("config.pbtxt.edited-*")] == [edited]


def test_a_damaged_copy_is_restored_and_never_reaches_the_source(plain, tmp_path):
    original = plain.read_bytes()
    tritongen.build(plain, tmp_path / "repo", name="m")
    with (tmp_path / "repo/m/1/model.onnx").open("r+b") as file:
        file.write(b"damage")
    assert plain.read_bytes() == original
    tritongen.build(plain, tmp_path / "repo", name="m")
    assert (tmp_path / "repo/m/1/model.onnx").read_bytes() == original


@pytest.mark.server
def test_dry_run_writes_nothing(plain, tmp_path):
    results = tritongen.run(plain, tmp_path / "out/repo", dry_run=True)
    assert ([build.status for build in results.builds], results.exit_code) == (["to build"], 0)
    assert not (tmp_path / "out").exists()


def test_the_committed_example_is_what_the_tool_writes(tmp_path):
    shutil.copytree(ROOT / "examples/digits", tmp_path / "examples/digits")
    digits = tmp_path / "examples/digits"
    options = {"name": "digits", "backend": "onnxruntime", "labels": digits / "labels.txt"}
    tritongen.build(digits / "model.onnx", tmp_path / "model_repos/example", **options)
    assert snapshot(tmp_path / "model_repos/example") == snapshot(ROOT / "model_repos/example")
