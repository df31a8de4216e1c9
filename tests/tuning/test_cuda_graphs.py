"""CUDA graphs are asked for at the shapes that the native TensorRT backend needs, and only where it replays them."""

from types import SimpleNamespace

import numpy as np
import pytest

import tritongen
from tritongen import pbtxt
from tritongen.records.results import Setting
from tritongen.repository.cuda_graphs import generated_graph_fields, graph_findings
from tritongen.repository.listing import list_models
from tritongen.tuning.graphs import why_graphs_cannot_help
from tritongen.tuning.search import optimization_fields


@pytest.fixture
def record(zoo_model, tmp_path):
    """Of a model whose length varies, as if it had been built for classic TensorRT with graphs."""
    shapes = {"input_ids": "1x1:8x16:48x32"}
    tritongen.build(zoo_model("token_ids_gather"), tmp_path / "repo", name="m", shapes=shapes)
    return list_models(tmp_path / "repo")[0].record.updated(backend="tensorrt", cuda_graphs=True)


def with_batch(record, size):
    return record.interface.updated(max_batch_size=size)


def sizes_of(cuda):
    return [
        spec.batch_size for spec in pbtxt.from_mapping({"optimization": {"cuda": cuda}}).optimization.cuda.graph_spec
    ]


@pytest.mark.server
def test_the_config_captures_the_batches_that_form_and_none_that_triton_would_refuse(record):
    def sizes(**changes):
        return sizes_of(generated_graph_fields(record.updated(**changes)))

    assert sizes() == [*range(1, 17), 32, 48]
    assert sizes(config={"dynamic_batching": {"preferred_batch_size": [24]}})[16:] == [24, 32, 48]
    assert sizes(interface=with_batch(record, 4)) == [1, 2, 3, 4]
    assert sizes(interface=with_batch(record, 0)) == sizes(backend="tensorrt_rtx") == []


@pytest.mark.server
def test_a_build_says_where_graphs_do_nothing(record):
    def severities(**changes):
        return [finding.severity for finding in graph_findings(record.updated(**changes))]

    assert (severities(), severities(interface=with_batch(record, 0))) == (["info"], ["warning"])
    assert severities(cuda_graphs=False) == severities(backend="tensorrt_rtx", interface=with_batch(record, 0)) == []


@pytest.mark.server
def test_tune_tries_graphs_only_for_requests_that_can_replay_one(record):
    def reason(length=16, record=record, dims=-1, is_shape_tensor=False, **fields):
        entry = {"name": "input_ids", "dims": [dims], "is_shape_tensor": is_shape_tensor}
        config = pbtxt.from_mapping({"backend": "tensorrt", "max_batch_size": 48, "input": [entry]} | fields)
        subject = SimpleNamespace(stored=SimpleNamespace(onnx_record=record))
        loaded = SimpleNamespace(wire=SimpleNamespace(config=config), subject=subject)
        return why_graphs_cannot_help(SimpleNamespace(loaded=loaded, feeds=[{"input_ids": np.zeros((1, length))}]))

    assert reason() is reason(dims=16, record=None) is reason(9, backend="tensorrt_rtx", max_batch_size=0) is None
    assert "`opt` shape" in reason(9)
    assert "max_batch_size is 0" in reason(max_batch_size=0)
    assert "shape tensor" in reason(is_shape_tensor=True)
    assert "graph_spec" in reason(record=None)


def test_tune_adds_the_batch_sizes_and_keeps_a_users_own():
    def fields(cuda, graphs):
        written = pbtxt.from_mapping({"optimization": {"cuda": cuda}})
        served = pbtxt.from_mapping({"backend": "tensorrt", "max_batch_size": 4})
        return optimization_fields(written, served, Setting(concurrency=1, instances=1, cuda_graphs=graphs))

    own = {"graphs": True, "graph_spec": [{"batch_size": 3}]}
    assert sizes_of(fields({}, True)["optimization"]["cuda"]) == [1, 2, 3, 4]
    assert fields({}, False) == fields(own, True) == {}
    assert fields(own, False) == {"optimization": {"cuda": own | {"graphs": False}}}
