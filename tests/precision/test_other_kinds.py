"""Small models of the kinds in public reports: trees, graphs, recommenders, diffusion, audio and volumes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper
from zoo import ints, io, model, op, rand

import tritongen
from tritongen.repository.store import read_record

pytestmark = pytest.mark.xdist_group("kinds")

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def graph_network():
    """https://github.com/pyg-team/pytorch_geometric/issues/9808: graphs differ in size, and one has no edges."""
    nodes = [op("Gather", "edge_index zero", "from"), op("Gather", "edge_index one", "to"), op("MatMul", "x w", "h")]
    nodes += [op("Gather", "h from", "messages"), op("Shape", "messages", "size"), op("Unsqueeze", "to last", "column")]
    nodes += [op("Expand", "column size", "at"), op("ScatterElements", "h at messages", "y", reduction="add")]
    weights = {"w": rand(RNG, 8, 8), "zero": np.int64(0), "one": np.int64(1), "last": ints(1)}
    inputs = [io("x", ["nodes", 8]), io("edge_index", [2, "edges"], T.INT64)]
    samples = [{"x": normal(n, 8), "edge_index": RNG.integers(0, n, (2, 3 * n * (n != 6)))} for n in range(4, 10)]
    return model(nodes, inputs, [io("y", ["nodes", 8])], weights), samples


def recommender():
    """https://github.com/microsoft/onnxruntime/issues/6319: bags of embeddings, which PyTorch exports as a Loop."""
    bag = [op("Unsqueeze", "i first", "at"), op("Add", "at step", "after"), op("Gather", "offsets at", "start")]
    bag += [
        op("Gather", "offsets after", "end"),
        op("Slice", "indices start end", "ids"),
        op("Gather", "table ids", "e"),
    ]
    bag.append(op("ReduceSum", "e first", "sum", keepdims=0))
    go = io("go", [], T.BOOL)
    body = helper.make_graph(bag, "bag", [io("i", [], T.INT64), go], [go, io("sum", [8])])
    nodes = [
        op("Shape", "dense", "size"),
        op("Gather", "size zero", "rows"),
        op("Loop", ["rows", ""], "bags", body=body),
    ]
    nodes += [op("Add", "dense bags", "both"), op("MatMul", "both w", "y")]
    weights = {"table": rand(RNG, 20, 8), "w": rand(RNG, 8, 1), "first": ints(0), "step": ints(1), "zero": np.int64(0)}
    inputs = [io("dense", ["rows", 8]), io("offsets", ["rows + 1"], T.INT64), io("indices", ["ids"], T.INT64)]
    samples = [
        {"dense": normal(3, 8), "offsets": ints(0, 2, 2, n), "indices": RNG.integers(0, 20, n)} for n in range(5, 9)
    ]
    return model(nodes, inputs, [io("y", ["rows", 1])], weights), samples


def denoiser():
    """https://github.com/NVIDIA/TensorRT/issues/3246: a timestep of up to 1,000 beside the sample."""
    nodes = [
        op("Cast", "timestep", "t", to=T.FLOAT),
        op("Unsqueeze", "t last", "column"),
        op("Mul", "column f", "angle"),
    ]
    nodes += [op("Sin", "angle", "wave"), op("Add", "sample wave", "both"), op("MatMul", "both w", "y")]
    weights = {"f": np.geomspace(1, 1e-2, 16, dtype=np.float32), "w": rand(RNG, 16, 16), "last": ints(1)}
    inputs = [io("sample", ["n", 16]), io("timestep", ["n"], T.INT64)]
    samples = [{"sample": normal(32, 16), "timestep": RNG.integers(500, 1000, 32)}]
    return model(nodes, inputs, [io("y", ["n", 16])], weights), samples


def log_mel():
    """https://github.com/NVIDIA/TensorRT/issues/4429: STFT on a signal without a last axis, as PyTorch exports it."""
    nodes = [op("STFT", "audio hop window", "z"), op("ReduceSumSquare", "z", "power", axes=[-1], keepdims=0)]
    nodes += [op("MatMul", "power mel", "bands"), op("Clip", "bands floor", "floored"), op("Log", "floored", "log")]
    weights = {"hop": np.int64(16), "window": np.hanning(32).astype("f"), "mel": np.abs(rand(RNG, 17, 8))}
    weights |= {"floor": np.float32(1e-10), "w": rand(RNG, 8, 4)}
    padded = np.pad(normal(8, 96), [(0, 0), (0, 64)])
    graph = model([*nodes, op("MatMul", "log w", "y")], [io("audio", ["n", 160])], [io("y", ["n", 9, 4])], weights)
    return graph, [{"audio": padded}]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("kinds"), ["models:"]
    for make in (graph_network, recommender, denoiser, log_mel):
        (graph, samples), name = make(), make.__name__
        onnx.save(graph, folder / f"{name}.onnx")
        (folder / name).mkdir()
        for index, sample in enumerate(samples):
            np.savez(folder / name / f"{index}.npz", **sample)
        lines.append(f"  {name}: {{source: {name}.onnx, data: {name}}}")
    (folder / "spec.yaml").write_text("\n".join(lines))
    built = tritongen.build(folder / "spec.yaml", folder / "repo", backend="onnxruntime", precision="fp16")
    assert built.passed, built.findings
    return {c.model: c for c in built.conversions}, {
        v.model: v for v in tritongen.validate(folder / "repo").validations
    }


@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "in_fp32"),
    [
        ("graph_network", {"Shape_size", "ScatterElements_y"}),
        ("recommender", {"Shape_size"}),
        ("denoiser", {"Cast_t", "Unsqueeze_column", "Mul_angle", "Sin_wave"}),
        ("log_mel", {"Clip_floored", "Log_log"}),
    ],
)
def test_it_is_served_rightly_in_fp16(name, in_fp32, results):
    conversions, validations = results
    assert (validations[name].status, set(conversions[name].fp32)) == ("passed", in_fp32)


@pytest.mark.server
def test_the_largest_graph_of_the_samples_is_tried(results):
    assert {check.status for check in results[1]["graph_network"].checks} == {"passed"}


def test_a_volume_is_tried_at_the_size_of_a_volume(save, tmp_path):
    """https://github.com/onnx/onnx-tensorrt/issues/328"""
    axes = ["n", 1, "d", "h", "w"]
    graph = model([op("Conv", "x k", "y")], [io("x", axes)], [io("y", axes)], {"k": rand(RNG, 1, 1, 1, 1, 1)})
    assert tritongen.build(save(graph), tmp_path / "repo", backend="onnxruntime").passed
    assert read_record(tmp_path / "repo/model").interface.profiles[0]["x"].max == (8, 1, 64, 64, 64)


def test_a_scikit_learn_pipeline_is_refused_in_fp16_for_its_operators(save, tmp_path):
    """https://github.com/onnx/sklearn-onnx/issues/312"""
    nodes = [op("Scaler", "x", "scaled", domain="ai.onnx.ml", offset=[1.0], scale=[2.0])]
    nodes.append(op("LinearRegressor", "scaled", "y", domain="ai.onnx.ml", coefficients=[1.0, 2.0], intercepts=[0.0]))
    graph = model(nodes, [io("x", ["n", 2])], [io("y", ["n", 1])])
    graph.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    results = tritongen.build(save(graph), tmp_path / "repo", backend="onnxruntime", precision="fp16")
    (error,) = [finding for finding in results.findings if finding.severity == "error"]
    assert "Scaler_scaled, LinearRegressor_y: it is a classical ML operator" in error.message
    assert error.remedy == "Use --precision fp32."
