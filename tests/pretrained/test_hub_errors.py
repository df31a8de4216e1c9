"""What goes wrong before any framework is needed."""

import json

import pytest
from mock_hub import COMMIT, mock_hub
from onnx.parser import parse_model
from support import cli

from tritongen.repository.store import read_record

pytestmark = pytest.mark.server
FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256))}


@pytest.fixture
def hub(tmp_path, monkeypatch, own_cache):
    models = dict.fromkeys(("org/gated", "org/cut", "org/damaged"), FILES)
    models["org/pickled"] = {"config.json": b"{}", "pytorch_model.bin": b"pickle", "modeling.py": b"code"}
    model = parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[N, 4] x) => (float[N, 4] y) {y = Relu(x)}')
    models["org/onnx"] = {"config.json": b"{}", "onnx/model.onnx": model.SerializeToString()}
    with mock_hub(models, tmp_path / "hf", monkeypatch) as server:
        yield server


def build(source, tmp_path):
    done = cli("build", source, "-o", tmp_path / "repo", "--backend", "onnxruntime", "--format", "json")
    return done.returncode, json.loads(done.stdout)["findings"]


def assert_nothing_is_half_written(tmp_path):
    assert not (tmp_path / "repo").exists()
    assert not list(tmp_path.glob("cache/exports/*"))
    assert not [path for path in tmp_path.glob("hf/**/*") if path.suffix in (".safetensors", ".incomplete")]


@pytest.mark.parametrize(
    ("name", "status", "cause", "remedy"),
    [
        ("org/wrong", 2, "no such model", "Check the name"),
        ("org/a/b", 2, "not the name of a model", "hf://ORG/NAME"),
        ("org/gated", 2, "gated", "HF_TOKEN"),
        ("org/cut", 3, "could not be downloaded", "try again"),
        ("org/damaged", 3, "model.safetensors is damaged", "Try again"),
        ("org/pickled", 2, "Pickled weights", "save_pretrained"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(hub, tmp_path, name, status, cause, remedy):
    found, (finding,) = build(f"hf://{name}", tmp_path)
    assert found == status
    assert cause in finding["message"]
    assert remedy in finding["remedy"]
    assert_nothing_is_half_written(tmp_path)
    assert not {"pytorch_model.bin", "modeling.py"} & set(hub.downloads)


def test_without_a_network_only_a_cached_model_is_built(hub, tmp_path):
    status, findings = build("hf://org/onnx", tmp_path / "first")
    assert status == 0
    assert "bare-tensors" in [finding["code"] for finding in findings]
    assert read_record(tmp_path / "first/repo/onnx").source.location == f"hf://org/onnx@{COMMIT}"
    hub.shutdown()
    hub.server_close()
    assert build("hf://org/onnx", tmp_path / "second")[0] == 0
    status, (finding,) = build("hf://org/cut", tmp_path)
    assert status == 3
    assert "Check the network" in finding["remedy"]
    assert not (tmp_path / "repo").exists()
