import gc
import os
from pathlib import Path

import onnx
import pytest
import zoo
from support import downloaded, fresh_cache

from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.source import open_source
from tritongen.spec.shapes import parse_range

MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks through every imported module and collected test.


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITONGEN_CACHE", fresh_cache(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGEN_CACHE", fresh_cache(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def zoo_model(tmp_path):
    return lambda name: zoo.write(name, tmp_path / "zoo")


@pytest.fixture
def save(tmp_path):
    def write(model, name="model"):
        onnx.save(model, tmp_path / f"{name}.onnx")
        return tmp_path / f"{name}.onnx"

    return write


@pytest.fixture
def probe(save):
    """Gives the interface of a model, or of the one that `zoo.model` makes of the arguments."""

    def go(*parts, shapes=None, **question):
        whole = parts[0] if len(parts) == 1 else zoo.model(*parts)
        profiles = ({name: parse_range(text) for name, text in shapes.items()},) if shapes else ()
        return interface_of(open_source(str(save(whole))), ProbeRequest("m", profiles, **question))

    return go


@pytest.fixture(scope="session")
def minilm():
    return downloaded(MINILM, "minilm.onnx")


@pytest.fixture(scope="session")
def corpus():
    if not Path(os.environ.get("TRITONGEN_CORPUS", "/nonexistent")).is_dir():
        pytest.skip("TRITONGEN_CORPUS does not name the folder of public test files")
    return Path(os.environ["TRITONGEN_CORPUS"])
