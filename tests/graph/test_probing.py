"""Models of the zoo's kinds that the zoo does not hold."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from support import BRIEFLY
from zoo import ints, io, model, op, rand

import tritongen
from tritongen.data.samples import Samples

RNG = np.random.default_rng(0)


def same_shape(nodes, weights=None):
    return nodes, [io("x", ["N", 4])], [io("y", ["N", 4])], weights


@pytest.mark.parametrize(
    "parts",
    [
        same_shape([op("Softmax", "x", "y", axis=0)]),
        same_shape([op("CumSum", "x zero", "y")], {"zero": np.int64(0)}),
        same_shape([op("DynamicQuantizeLinear", "x", "q s z"), op("DequantizeLinear", "q s z", "y")]),
        same_shape(  # A leak of one part in ten thousand.
            [op("ReduceMean", "x", "m", axes=[0]), op("Mul", "m small", "leak"), op("Add", "x leak", "y")],
            {"small": np.float32(1e-4)},
        ),
        same_shape(
            [op("Slice", "x last stop zero back", "y")],
            {"last": ints(-1), "stop": ints(-99), "zero": ints(0), "back": ints(-1)},
        ),
        same_shape([op("RandomNormalLike", "x", "noise"), op("Add", "x noise", "y")]),
        same_shape([op("Mul", "x zero", "y")], {"zero": np.float32(0)}),
    ],
    ids=["softmax", "cumsum", "dynamic-quantization", "faint-leak", "reversed", "random", "constant"],
)
def test_batching_is_off_unless_shown_safe(parts, probe):
    interface = probe(*parts)
    assert interface.max_batch_size == 0
    assert any(finding.severity == "warning" for finding in interface.findings)


@pytest.mark.parametrize("limit", [2, 6, 20])
def test_batch_size_is_lowered_to_where_an_unrolled_loop_ends(limit, probe):
    nodes = [op("Shape", "x", "n", end=1), op("Slice", "keep zero n", "k"), op("Mul", "x k", "y")]
    keep = (np.arange(64) < limit).astype(np.float32)[:, None]
    interface = probe(*same_shape(nodes, {"keep": keep, "zero": ints(0)}), max_batch_size=32)
    assert interface.max_batch_size == limit
    assert f"max_batch_size is {limit}, not 32" in interface.findings[0].message


def test_rounding_amplified_by_softmax_is_not_taken_for_mixing(probe):
    nodes = [op("MatMul", "x a", "h"), op("MatMul", "h b", "logits"), op("Softmax", "logits", "y")]
    weights = {"a": rand(RNG, 512, 512), "b": rand(RNG, 512, 10)}
    assert probe(nodes, [io("x", ["N", 512])], [io("y", ["N", 10])], weights, max_batch_size=64).max_batch_size == 64


def test_ids_stay_in_the_smallest_table_through_casts_and_offsets(probe):
    nodes = [op("Cast", "ids", "wide", to=T.INT64), op("Add", "wide two", "moved"), op("Gather", "small moved", "a")]
    nodes += [op("Gather", "large wide", "b"), op("Add", "a b", "y")]
    weights = {"two": np.int64(2), "small": rand(RNG, 7, 4), "large": rand(RNG, 90, 4)}
    rule = probe(nodes, [io("ids", ["N", "S"], T.INT32)], [io("y", ["N", "S", 4])], weights).values["ids"]
    assert (rule.low, rule.high) == (0, 4)


def test_sequences_stay_within_a_position_table_and_masks_are_never_empty(probe):
    nodes = [op("Shape", "mask", "s", start=1), op("Slice", "positions zero s", "p"), op("Add", "x p", "h")]
    nodes += [op("Cast", "mask", "m", to=T.FLOAT), op("ReduceSum", "m one", "n"), op("Div", "h n", "y")]
    weights = {"positions": rand(RNG, 24), "zero": ints(0), "one": ints(1)}
    interface = probe(nodes, [io("x", ["N", "A"]), io("mask", ["N", "B"], T.INT64)], [io("y", ["N", "A"])], weights)
    assert interface.max_batch_size == 8
    assert interface.values["mask"].kind == "mask"
    assert interface.profiles[0]["x"].max[1] == interface.profiles[0]["mask"].max[1] <= 24


@pytest.mark.server
def test_channels_and_image_size_are_found_when_every_axis_is_dynamic(probe):
    nodes = [op("Conv", "x w", "maps", strides=[4, 4]), op("Flatten", "maps", "flat"), op("MatMul", "flat head", "y")]
    weights = {"w": rand(RNG, 2, 5, 4, 4), "head": rand(RNG, 2 * 7 * 7, 3)}
    interface = probe(nodes, [io("x", ["N", "C", "H", "W"])], [io("y", ["N", 3])], weights)
    assert interface.profiles[0]["x"].opt == (8, 5, 28, 28)


def test_inputs_that_give_nan_are_avoided(probe):
    assert probe(*same_shape([op("Log", "x", "y")])).values["x"].low > 0


def test_an_inner_axis_that_an_output_fixes_is_pinned(probe):
    parts = [op("Relu", "x", "y")], [io("x", ["N", "S"])], [io("y", ["N", 12])]
    assert probe(*parts).inputs[0].shape == (-1, 12)
    assert probe(*parts, fix_graph=True).outputs[0].shape == (-1, -1)


def test_a_batch_of_two_baked_in_at_export(probe):
    parts = [op("Reshape", "x s", "y")], [io("x", ["N", 4])], [io("y", [2, 2, 2])], {"s": ints(2, 2, 2)}
    interface = probe(*parts)
    assert (interface.max_batch_size, interface.inputs[0].shape) == (0, (2, 4))


def test_an_output_of_unknown_rank_is_declared(probe):
    nodes = [op("Shape", "x", "s"), op("NonZero", "s", "at"), op("Squeeze", "at", "kept")]
    nodes += [op("Gather", "s kept", "t"), op("Reshape", "x t", "y")]
    interface = probe(nodes, [io("x", ["N", 4])], [io("y", None)])
    assert (interface.max_batch_size, len(interface.outputs[0].shape)) == (8, 2)


def test_a_shape_for_one_input_reaches_those_that_share_its_axes(probe):
    parts = [op("Add", "a b", "y")], [io("a", ["N", "S"]), io("b", ["N", "S"])], [io("y", ["N", "S"])]
    interface = probe(*parts, shapes={"a": "4x2:8x6:16x9"})
    assert (interface.max_batch_size, str(interface.profiles[0]["b"])) == (16, "1x2:8x6:16x9")
    with pytest.raises(tritongen.BadInput, match="share the axis 'S'"):
        probe(*parts, shapes={"a": "1x5", "b": "1x6"})


@pytest.mark.server
def test_says_what_is_needed_when_nothing_runs(probe, tmp_path):
    checked = (
        [op("Add", "x grid", "y")],
        [io("x", ["N", "H", "W"])],
        [io("y", ["N", 7, 13])],
        {"grid": rand(RNG, 7, 13)},
    )
    assert probe(*checked, shapes={"x": "1x7x13"}).max_batch_size == 1
    needs_values = [op("Reshape", "x size", "y")], [io("x", [77]), io("size", [2], T.INT64)], [io("y", ["A", "B"])]
    with pytest.raises(tritongen.BadInput, match="--data"):
        probe(*needs_values)
    np.savez(tmp_path / "d.npz", x=np.ones((2, 77), np.float32), size=[[7, 11], [11, 7]])
    assert probe(*needs_values, data=Samples(tmp_path / "d.npz")).values == {}
    prime = [op("Reshape", "x s", "y")], [io("x", ["N", "L"])], [io("y", None)], {"s": ints(0, -1, 7919, 13)}
    with pytest.raises(tritongen.BadInput, match="--shape x=SIZExSIZE"):
        probe(*prime)


@pytest.mark.server
def test_external_data_in_many_files_and_over_2_gb(tmp_path):
    rows = (2**31 + 2**20) // 4 // 64
    graph = model(
        [op("Gather", "table ids", "e"), op("Add", "e bias", "y")],
        [io("ids", ["N", 2], T.INT64)],
        [io("y", ["N", 2, 64])],
    )
    (tmp_path / "src/parts").mkdir(parents=True)
    for name, dims, location in [("table", [rows, 64], "parts/table.bin"), ("bias", [64], "bias.bin")]:
        tensor = graph.graph.initializer.add(name=name, data_type=T.FLOAT, dims=dims, data_location=T.EXTERNAL)
        tensor.external_data.add(key="location", value=location)
        with (tmp_path / "src" / location).open("wb") as file:
            file.write(rand(RNG, 64).tobytes())
            file.truncate(4 * int(np.prod(dims)))
    onnx.save(graph, tmp_path / "src/big.onnx")
    np.savez(tmp_path / "d.npz", ids=[[0, rows - 1], [5, 0], [0, 0]])
    results = tritongen.run(
        tmp_path / "src/big.onnx", tmp_path / "repo", data=tmp_path / "d.npz", concurrency=1, bench=BRIEFLY
    )
    assert results.passed, results.findings
    served = tmp_path / "repo/big/1/model.onnx"
    assert (served / "parts/table.bin").stat().st_size > 2**31
    (served / "parts/table.bin").unlink()
