"""No load may be an update in place, which kills the native TensorRT backend. Triton's verbose log tells which it was."""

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

UPDATE, LOAD, UNLOAD = "UpdateModelConfig()", "CreateModel()", "AsyncUnload()"


@pytest.fixture(params=["embedded", "native"])
def logged(request, tmp_path, zoo_model):
    """A repository, and a server that has loaded it, with its log."""
    repository, log = tmp_path / "repo", tmp_path / "server.log"
    command = [native.tritonserver()] if request.param == "native" else None
    if command:
        tritongen.build(zoo_model("plain_batch"), repository, name="m", instances=1)
    else:
        write_timed(repository / "m", 0.005)
    server = write_server(tmp_path / "tritonserver", "--log-verbose=2", f"--log-file={log}", command=command)
    with tritongen.serve(repository, server=server) as endpoint, Client(endpoint) as client:
        yield repository, client, log


def instances(client):
    return client.config("m").instance_group[0].count


def test_on_our_own_server_each_config_is_loaded_anew_and_so_is_the_models_own(logged, tmp_path):
    repository, client, log = logged
    with ExitStack() as stack:
        subject = ModelUnderTest(list_models(repository)[0], Settings(), results=tmp_path)
        tuner = Tuner(client.endpoint, subject, stack)
        for count in (1, 2, 0):
            tuner.live_with(Setting(concurrency=1, instances=count))
            assert instances(client) == (count or 1)
    assert (log.read_text().count(UPDATE), log.read_text().count(LOAD)) == (0, 4)

    # The log does show an update, when a client makes no effort to avoid one.
    fields = pbtxt.to_mapping(client.config("m"))
    for count in (1, 2):
        client.load("m", json.dumps(fields | {"instance_group": [{"count": count}]}))
    assert UPDATE in log.read_text()


def test_a_server_given_by_url_never_loses_the_model_and_gets_its_config_back(logged, monkeypatch):
    repository, client, log = logged
    before = client.config("m")

    def short_search(tuner):
        tried = [tuner.trial(Setting(concurrency=1, instances=count)) for count in (1, 0, 2)]
        assert instances(client) == 2
        return tried[2], tried[1]

    monkeypatch.setattr(Tuner, "search", short_search)
    url = f"grpc://{client.endpoint.grpc}"
    assert tritongen.tune(repository, server=url, load=True, bench={"max_seconds": 0.1}).passed
    after = client.config("m")
    del after.parameters[reloading.MARK]
    assert after == before
    assert [log.read_text().count(sign) for sign in (UPDATE, UNLOAD, LOAD)] == [0, 0, 5]


def test_a_config_file_that_changed_behind_a_url_is_not_loaded_in_place(logged, monkeypatch, caplog):
    repository, client, log = logged
    monkeypatch.setattr(reloading, "dies_of_updates", lambda config: True)
    config = repository / "m/config.pbtxt"
    config.write_text(config.read_text() + "instance_group { count: 2 }\n")
    assert tritongen.validate(repository, server=f"http://{client.endpoint.http}", load=True).passed
    assert [log.read_text().count(sign) for sign in (UPDATE, UNLOAD)] == [0, 0]
    assert "keeps the config that it had" in caplog.text


def test_only_the_native_tensorrt_backend_is_known_to_die_of_updates():
    backends = ("tensorrt", "tensorrt_rtx", "onnxruntime", "python")
    assert [name for name in backends if reloading.dies_of_updates(pbtxt.from_mapping({"backend": name}))] == ["tensorrt"]
