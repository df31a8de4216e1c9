"""No load may be an update in place, which kills the native TensorRT backend. Triton's verbose log shows each one."""

import json
from contextlib import ExitStack

import native
import pytest
from own_server import write_server
from timed_model import write_timed

import tritongen
from tritongen import pbtxt
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.results import Setting
from tritongen.repository.listing import list_models
from tritongen.server import reloading
from tritongen.server.client import Client
from tritongen.spec.schema import Settings
from tritongen.tuning.tuner import Tuner

pytestmark = pytest.mark.server
UPDATE, LOAD, UNLOAD = "UpdateModelConfig()", "CreateModel()", "AsyncUnload()"


@pytest.fixture(params=["embedded", "native"])
def logged(request, tmp_path, zoo_model):
    """A repository, and a server that has loaded it, with its log."""
    repository, log = tmp_path / "repo", tmp_path / "server.log"
    command = [native.tritonserver()] if request.param == "native" else None
    if command:
        tritongen.build(zoo_model("plain_batch"), repository, name="m")
    else:
        write_timed(repository / "m", 0.005)
        (repository / "m/1/__pycache__").touch()  # If Python could write there, the model's files would seem changed.
    server = write_server(tmp_path / "tritonserver", "--log-verbose=2", f"--log-file={log}", command=command)
    with tritongen.serve(repository, server=server) as endpoint, Client(endpoint) as client:
        yield repository, client, log


def test_on_our_own_server_each_config_is_loaded_anew_and_so_is_the_models_own(logged, tmp_path):
    repository, client, log = logged
    with ExitStack() as stack:
        subject = ModelUnderTest(list_models(repository)[0], Settings(bench={"max_memory_mb": 9000}), results=tmp_path)
        tuner, own = Tuner(client.endpoint, subject, stack), client.config("m")
        assert tuner.loaded_with(Setting(concurrency=1, instances=1)).wire.config.instance_group[0].count == 1
        assert tuner.loaded_with(Setting(concurrency=1)).wire.config == own
    assert [log.read_text().count(sign) for sign in (UPDATE, LOAD, "successfully unloaded")] == [0, 3, 2]

    # The log does show an update, when a client makes no effort to avoid one.
    for _ in range(2):
        client.load("m", json.dumps(pbtxt.to_mapping(own)))
    assert UPDATE in log.read_text()


def test_a_server_given_by_url_never_loses_the_model_and_gets_its_config_back(logged, monkeypatch):
    repository, client, log = logged
    before = client.config("m")

    def short_search(tuner):
        tried = [tuner.trial(Setting(concurrency=1, instances=count)) for count in (1, 2)]
        assert client.config("m").instance_group[0].count == 2
        return tried[1], tried[0]

    monkeypatch.setattr(Tuner, "search", short_search)
    url = f"grpc://{client.endpoint.grpc}"
    assert tritongen.tune(repository, server=url, load=True, bench={"max_seconds": 0.1}, strict=False).passed
    after = client.config("m")
    del after.parameters[reloading.MARK]
    assert after == before
    assert [log.read_text().count(sign) for sign in (UPDATE, UNLOAD, LOAD)] == [0, 0, 4]


def test_a_config_file_that_changed_behind_a_url_is_not_loaded_in_place(logged, monkeypatch, caplog):
    repository, client, log = logged
    monkeypatch.setattr(reloading, "dies_of_updates", lambda config: True)
    config = repository / "m/config.pbtxt"
    config.write_text(config.read_text() + "instance_group { count: 3 }\n")
    assert tritongen.validate(repository, server=f"http://{client.endpoint.http}", load=True, strict=False).passed
    assert [log.read_text().count(sign) for sign in (UPDATE, UNLOAD)] == [0, 0]
    assert "keeps the config that it had" in caplog.text


def test_only_the_native_tensorrt_backend_is_known_to_die_of_updates():
    backends = ("tensorrt", "tensorrt_rtx", "onnxruntime", "python")
    assert [name for name in backends if reloading.dies_of_updates(pbtxt.from_mapping({"backend": name}))] == [
        "tensorrt"
    ]
