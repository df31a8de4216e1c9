"""Secrets stay out of copies, and edits survive a rebuild."""

import hashlib
import json

import pytest
from support import codes, snapshot
from written_by_hand import put, scorer

import tritongen
from tritongen.files.urls import without_credentials
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import list_models

pytestmark = pytest.mark.server
CODE = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
TENSORS = "input: {name: a, data_type: TYPE_FP32, dims: [8]}, output: {name: x, data_type: TYPE_FP32, dims: [8]}"
INDEX = "--extra-index-url https://ci:SECRET@pkgs.example.invalid/simple\nsix\n"


def build_step(folder, files, more=""):
    for name, content in ({"model.py": CODE} | files).items():
        put(folder / "step" / name, content)
    spec = put(folder / "s.yaml", f"python_models:\n  pre: {{source: step, {more} config: {{{TENSORS}}}}}\n")
    return tritongen.build(spec, folder / "r", triton="25.06")


def leaks(*folders):
    return [name for folder in folders for name, content in snapshot(folder).items() if b"SECRET" in content]


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("-i https://ci:p@ss@host/simple", "-i https://****@host/simple"),
        ("-i https://ci:a/b@host/simple", "-i https://****@host/simple"),
        ("x @ git+https://TOKEN@host/x.git@v1#egg=x", "x @ git+https://****@host/x.git@v1#egg=x"),
        ("https://host/x.whl?sig=abc&raw=true#sha256=1", "https://host/x.whl?****&raw=true#sha256=1"),
        ("x @ git+ssh://git@host/x.git@v1", None),
        ("x @ git+https://host:8443/x.git@v1", None),
        ("-i https://ci:${TOKEN}@host/simple", None),
    ],
)
def test_only_credentials_are_masked(line, masked):
    assert without_credentials(line) == (masked or line) == without_credentials(masked or line)


def test_a_python_models_secrets_reach_no_destination_and_no_message(tmp_path):
    files = {"requirements.txt": f"-r more.txt\n{INDEX}", "more.txt": INDEX, ".env": "SECRET", ".git/config": "SECRET"}
    assert build_step(tmp_path, files | {"out/.keep": ""}).passed
    assert tritongen.publish(tmp_path / "r", tmp_path / "live", unvalidated=True).passed
    assert not leaks(tmp_path / "r", tmp_path / "live") and (tmp_path / "live/pre/1/out").is_dir()
    put(tmp_path / "r/pre/1/requirements.txt", INDEX)
    with pytest.raises(tritongen.BadInput, match=r"\*\*\*\*@pkgs.* needs credentials"):
        tritongen.bundle(tmp_path / "r", tmp_path / "deploy", unvalidated=True)
    with pytest.raises(tritongen.BadInput, match=r"https://\*\*\*\*@host"):
        build_step(tmp_path, {}, 'requirements: ["x @ https://ci:SECRET@host/x.whl"],')


@pytest.mark.parametrize("code", ["from dotenv import load_dotenv", "KEY = open(f'{__path__}/.env').read()"])
def test_a_model_that_needs_a_hidden_file_is_refused(tmp_path, code):
    with pytest.raises(tritongen.BadInput, match=r"model\.py needs \.env"):
        build_step(tmp_path, {"model.py": f"{code}\n{CODE}", ".env": "SECRET"})


def test_a_hand_written_repository_is_taken_over_and_bundled_without_its_secrets(tmp_path):
    folder = tmp_path / "theirs/m"
    scorer(folder / "1/model.onnx")
    put(folder / "config.pbtxt", 'backend: "onnxruntime"')
    for name in (".env", "1/.svn/entries", "notes/.keep", "config.pbtxt.edited-0123abcd"):
        put(folder / name, "SECRET")
    put(folder / "requirements-dev.txt", INDEX.encode("utf-16"))
    tritongen.init(folder.parent, tmp_path / "s.yaml")
    assert {"file-left-out", "credentials-masked"} <= set(codes(tritongen.build(tmp_path / "s.yaml", tmp_path / "r")))
    assert tritongen.bundle(folder.parent, tmp_path / "deploy", triton="25.06", unvalidated=True).passed
    for copy in (tmp_path / "r/m", tmp_path / "deploy/image/models/m"):
        files = snapshot(copy)
        assert files.keys() - {"tritongen.json"} == {
            "1/model.onnx",
            "config.pbtxt",
            "notes/.keep",
            "requirements-dev.txt",
        }
        assert not leaks(copy) and b"//****@" in files["requirements-dev.txt"]


@pytest.mark.parametrize("name", ["1/.env", "1/requirements.txt"])
def test_secrets_that_an_earlier_release_recorded_are_not_published(tmp_path, name):
    build_step(tmp_path, {})
    put(tmp_path / "r/pre" / name, INDEX)
    record = json.loads((tmp_path / "r/pre/tritongen.json").read_text())
    record["files"][name] = hashlib.sha256(INDEX.encode()).hexdigest()
    put(tmp_path / "r/pre/tritongen.json", json.dumps(record))
    with pytest.raises(tritongen.BadInput, match="Build it again"):
        tritongen.publish(tmp_path / "r", tmp_path / "live", unvalidated=True)
    build_step(tmp_path, {})
    assert tritongen.publish(tmp_path / "r", tmp_path / "live", unvalidated=True).passed
    assert not leaks(tmp_path / "r", tmp_path / "live")


def test_edited_code_is_set_aside_and_goes_no_further(tmp_path):
    build_step(tmp_path, {"lib/words.txt": "a"})
    digest = model_digest(list_models(tmp_path / "r")[0], None)
    for name in ("model.py", "lib/words.txt"):
        put(tmp_path / "r/pre/1" / name, "# SECRET")
    assert codes(build_step(tmp_path, {})).count("edit-set-aside") == 2
    assert "edit-set-aside" not in codes(build_step(tmp_path, {}))
    assert sorted(name[:-9] for name in leaks(tmp_path / "r/pre")) == ["1_lib_words.txt.edited", "1_model.py.edited"]
    assert model_digest(list_models(tmp_path / "r")[0], None) == digest
    assert tritongen.publish(tmp_path / "r", tmp_path / "live", unvalidated=True).passed
    assert tritongen.bundle(tmp_path / "r", tmp_path / "deploy", unvalidated=True).passed
    assert not leaks(tmp_path / "live", tmp_path / "deploy")
