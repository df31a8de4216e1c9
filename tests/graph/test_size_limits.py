"""Axes that are declared dynamic, and run at only some sizes."""

import numpy as np
import pytest
from limited_models import RNG, only_length, position_table, skip_connection
from onnx import TensorProto as T
from support import codes
from zoo import ints, io, op, rand

from tritongen.graph.session import Session


def messages(interface):
    return " ".join(limit.finding.message for limit in interface.size_limits)


def test_an_axis_with_one_size_is_named_and_fixed(probe):
    interface = probe(only_length(12))
    assert (interface.inputs[0].shape, interface.max_batch_size) == ((-1, 12, 4), 8)
    assert codes(interface, "warning") == ["one-size-only"]
    assert "axis 1 of 'x' dynamic, but runs only at the size 12. At 13 it fails in Reshape" in messages(interface)


@pytest.mark.server
def test_a_size_of_one_is_fixed_only_on_request(probe):
    guessed = probe(only_length(1))
    assert (guessed.inputs[0].shape, guessed.size_limits[0].only_size) == ((-1, -1, 4), 1)
    assert "--shape x=" in guessed.findings[0].remedy
    assert probe(only_length(1), shapes={"x": "8x1x4"}).inputs[0].shape == (-1, 1, 4)


def test_channels_that_a_weight_dictates_are_fixed_and_the_image_is_not(probe):
    parts = [op("Conv", "x w", "y")], [io("x", ["N", "C", "H", "W"])], [io("y", ["N", 2, "H", "W"])]
    assert probe(*parts, {"w": rand(RNG, 2, 3, 1, 1)}).inputs[0].shape == (-1, 3, -1, -1)


@pytest.mark.parametrize(
    ("limited", "said"),
    [
        (skip_connection([32, 32]), "axis 2 of 'x', axis 3 of 'x' dynamic, but runs at multiples of 32,"),
        (skip_connection([1, 14]), "declares axis 3 of 'x' dynamic, but runs at multiples of 14,"),
        (skip_connection([8, 8], ceil_mode=1), "multiples of 8,"),
        (position_table(512), "axis 1 of 'ids', axis 1 of 'mask' dynamic, but runs only at sizes up to 512."),
        (position_table(514, offset=2), "up to 512."),
        (position_table(77, offset=7), "up to 70."),
        (position_table(32), "up to 32."),
        (position_table(20), "up to 20."),
    ],
)
def test_multiples_and_maximums_are_named_and_left_open(limited, said, probe):
    interface = probe(limited)
    assert said in messages(interface)
    assert codes(interface, "warning") == ["sizes-limited"]
    assert [tensor.shape.count(-1) for tensor in interface.inputs] in ([3], [2, 2])


def test_a_maximum_beyond_the_stated_range_is_no_warning(probe):
    interface = probe(position_table(512), shapes={"ids": "1x1:4x16:8x64", "mask": "1x1x1:4x16x1:8x64x1"})
    assert codes(interface) == codes(interface, "info") == ["sizes-limited"]


def test_a_table_behind_a_strided_convolution(probe):
    nodes = [op("Conv", "x w", "h", strides=[2]), op("Shape", "h", "n", start=2), op("Slice", "table zero n", "p")]
    weights = {"w": rand(RNG, 1, 1, 1), "table": rand(RNG, 150), "zero": ints(0)}
    interface = probe([*nodes, op("Add", "h p", "y")], [io("x", ["N", 1, "T"])], [io("y", ["N", 1, "U"])], weights)
    assert "up to 300." in messages(interface)


def test_no_size_far_past_a_table_is_tried_without_a_stride(probe, monkeypatch):
    lengths, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: lengths.append(feed["x"].shape[1]) or run(self, feed))
    nodes = [op("Shape", "x", "n", start=1), op("Slice", "table zero n", "p"), op("ReduceSum", "p", "s")]
    weights = {"table": rand(RNG, 384), "zero": ints(0)}
    probe([*nodes, op("Add", "x s", "y")], [io("x", ["N", "T"])], [io("y", ["N", "T"])], weights)
    assert max(lengths) == 385


def test_a_table_that_is_reshaped_before_it_is_cut(probe):
    nodes = [op("Unsqueeze", "table zero", "row"), op("Shape", "x", "n", start=1), op("Slice", "row zero n one", "p")]
    weights = {"table": rand(RNG, 1000), "zero": ints(0), "one": ints(1)}
    interface = probe([*nodes, op("Add", "x p", "y")], [io("x", ["N", "T"])], [io("y", ["N", "T"])], weights)
    assert "up to 1000." in messages(interface)


def test_a_least_size_is_only_noted(probe):
    parts = [op("Conv", "x w", "y")], [io("x", ["N", 1, "T"])], [io("y", ["N", 1, "U"])], {"w": rand(RNG, 1, 1, 11)}
    interface = probe(*parts)
    assert "only at sizes from 11." in messages(interface)
    assert not codes(interface, "warning")


@pytest.mark.parametrize(
    ("nodes", "inputs", "shapes"),
    [
        ([op("Add", "a b", "y")], [io("a", ["N", "A"]), io("b", ["N", "B"])], None),
        (
            [op("Concat", "a b", "both", axis=1), op("Mul", "both mask", "y")],
            [io("a", ["N", "A"]), io("b", ["N", "B"]), io("mask", ["N", "M"])],
            {"a": "2x5", "b": "2x7", "mask": "2x12"},
        ),
        ([op("GatherElements", "a at", "y", axis=1)], [io("a", ["N", "A"]), io("at", ["N", 2], T.INT64)], None),
    ],
    ids=["equal", "sum", "indexed"],
)
def test_axes_that_follow_other_inputs_are_not_limited(nodes, inputs, shapes, probe):
    assert probe(nodes, inputs, [io("y", ["N", None])], shapes=shapes).size_limits == ()


def test_a_maximum_on_a_first_axis_that_is_time(probe):
    nodes = [op("Shape", "x", "n", end=1), op("Slice", "table zero n", "p"), op("Add", "x p", "y")]
    weights = {"table": rand(RNG, 100, 1, 2), "zero": np.int64([0])}
    interface = probe(nodes, [io("x", ["time", "batch", 2])], [io("y", ["time", "batch", 2])], weights)
    assert "axis 0 of 'x' dynamic, but runs only at sizes up to 100." in messages(interface)
