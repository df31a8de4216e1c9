"""Models and repositories from someone else stay in their folders, and run only where the manual says."""

import json
import shlex

import pytest
import zoo
from standins import compile_library
from support import cli, cli_json, codes, config_of, snapshot

import tritongen

NAME = 'x" }\nplatform: "python" # $(touch PWNED) `touch PWNED`; {{ 7*7 }} [red]\x1b[2J \\'


@pytest.fixture
def repository(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", name="m", backend="onnxruntime")
    (tmp_path / "private.txt").write_text("PRIVATE\n")
    return tmp_path / "repo"


def edit_record(repository, change):
    record = json.loads((repository / "m/tritongen.json").read_text())
    (repository / "m/tritongen.json").write_text(json.dumps(record | change(record)))


@pytest.mark.parametrize(
    "change",
    [
        lambda record: {"name": "../escaped"},
        lambda record: {"files": record["files"] | {"../../private.txt": "0" * 64}},
        lambda record: {"files": record["files"] | {"/private.txt": "0" * 64}},
        lambda record: {"labels": {"y": "../../private.txt"}},
        lambda record: {"requirements": ["--index-url=file:///elsewhere"]},
    ],
)
def test_a_record_cannot_lead_out_of_its_folder(change, repository, tmp_path):
    edit_record(repository, change)
    before = snapshot(tmp_path)
    for verb in (tritongen.merge, tritongen.publish):
        with pytest.raises(tritongen.BadInput, match="damaged"):
            verb(repository, tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_link_to_a_file_outside_is_not_copied(repository, tmp_path):
    (repository / "m/1").rename(tmp_path / "elsewhere")
    (repository / "m/1").symlink_to(tmp_path / "elsewhere")
    assert codes(tritongen.merge(repository, tmp_path / "out")) == ["digest-mismatch"]
    with pytest.raises(tritongen.Failed):
        tritongen.publish(repository, tmp_path / "out", unvalidated=True)
    assert not (tmp_path / "out").exists()


def test_nothing_is_written_through_a_link(repository, zoo_model, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/model.onnx").write_text("PRIVATE")
    (repository / "m/1").rename(tmp_path / "aside")
    (repository / "m/1").symlink_to(tmp_path / "theirs")
    (repository / "m/config.pbtxt").unlink()
    (repository / "m/config.pbtxt").symlink_to(tmp_path / "private.txt")
    assert tritongen.build(zoo_model("plain_batch"), repository, name="m", backend="onnxruntime").passed
    (repository / "linked").symlink_to(tmp_path / "theirs")
    with pytest.raises(tritongen.BadInput, match="did not write"):
        tritongen.build(zoo_model("plain_batch"), repository, name="linked")
    assert snapshot(tmp_path / "theirs") == {"model.onnx": b"PRIVATE"}
    assert (tmp_path / "private.txt").read_text() == "PRIVATE\n"


@pytest.mark.server
@pytest.mark.parametrize("command", ["lint", "explain"])
@pytest.mark.parametrize("how", ["config", "labels", "model"])
def test_a_file_outside_is_neither_shown_nor_changed(command, how, repository, tmp_path):
    config = repository / "m/config.pbtxt"
    if how == "config":
        config.unlink()
        config.symlink_to(tmp_path / "private.txt")
    elif how == "labels":
        config.write_text(config.read_text().replace('name: "y"', 'name: "y" label_filename: "../../private.txt"'))
    else:
        config.write_text(config.read_text() + 'default_model_filename: "../../../private.txt"\n')
    _, found = cli_json(command, repository, *["--fix"] * (command == "lint"))
    assert "PRIVATE" not in json.dumps(found)
    assert (tmp_path / "private.txt").read_text() == "PRIVATE\n"


@pytest.mark.server
def test_lint_and_explain_run_nothing(zoo_model, tmp_path):
    repository, code = tmp_path / "repo", f"open({str(tmp_path / 'PWNED')!r}, 'w')\ndef f(): pass\n"
    tritongen.build(zoo_model("plain_batch"), repository, name="m", backend="tensorrt_rtx", arch="sm86")
    (repository / "py/1").mkdir(parents=True)
    (repository / "py/1/model.py").write_text(code)
    (repository / "py/config.pbtxt").write_text('backend: "python"')
    edit_record(repository, lambda _: {"metrics": [{"kind": "custom", "function": f"{repository}/py/1/model.py:f"}]})
    source = f'#include <stdio.h>\n__attribute__((constructor)) void f() {{ fopen("{tmp_path}/PWNED", "w"); }}'
    compile_library(repository / "m/1/plugin.0.x.so", source)
    assert [cli_json(command, repository)[0] for command in ("lint", "explain")] == [0, 0]
    assert not (tmp_path / "PWNED").exists()


@pytest.mark.server
def test_a_tensors_name_stays_text(save, tmp_path):
    tensors = [zoo.io(NAME, ["N", 4])], [zoo.io(f"y{NAME}", ["N", 4])]
    source = save(zoo.model([zoo.op("Relu", [NAME], [f"y{NAME}"])], *tensors))
    assert cli_json("init", source, cwd=tmp_path)[0] == 0
    done = cli("run", "-o", "repo", "--concurrency", "1", "--seconds", "0.2", cwd=tmp_path)
    assert (done.returncode, "\x1b" in done.stdout + done.stderr) == (0, False), done.stdout + done.stderr
    config = config_of(tmp_path / "repo/model")
    assert (config.input[0].name, config.platform) == (NAME, "onnxruntime_onnx")
    options = {"backend": "tensorrt", "triton": "25.06", "arch": "L4", "dry_run": True}
    (build,) = tritongen.build(source, tmp_path / "plans", **options).builds
    assert f"--minShapes={NAME}:1x4" in shlex.split(build.command)
    (manifest,) = tritongen.build(source, tmp_path / "plans", runner="kubernetes", **options).manifests
    assert "PWNED" not in json.dumps(manifest)
    assert not list(tmp_path.rglob("PWNED"))
