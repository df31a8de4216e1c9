"""A batch that is not on the first axis."""

import numpy as np
import pytest
from zoo import ints, io, op, rand

import tritongen

RNG = np.random.default_rng(0)
WEIGHTS = {"w": rand(RNG, 1, 12, 3), "r": rand(RNG, 1, 12, 4), "zero": np.int64(0), "one": ints(1)}
GRU = [op("GRU", "x w r", "o", hidden_size=4), op("Squeeze", "o one", "y")]
RUNNING_SUM = [op("CumSum", "x zero", "y")]


@pytest.mark.parametrize(
    ("nodes", "before", "after", "said"),
    [
        (GRU, ["time", "batch", 3], ["time", "batch", 4], "is axis 1 of 'x'"),
        (GRU, [None, 1, 3], [None, 1, 4], "is axis 1 of 'x'"),
        (GRU, [20, "batch_size", 3], [20, "batch_size", 4], "is axis 1 of 'x'"),
        ([op("Relu", "x", "y")], ["time", 3, "batch"], ["time", 3, "batch"], "is axis 2 of 'x'"),
        (RUNNING_SUM, [None, None, 3], [None, None, 3], "seems to be axis 1 of 'x', axis 1 of 'y'"),
        ([op("Transpose", "x", "y", perm=[1, 0, 2])], ["N", "T", 3], ["T", "N", 3], "seems to be axis 1 of 'y',"),
    ],
)
def test_the_warning_names_the_axis(nodes, before, after, said, probe):
    interface = probe(nodes, [io("x", before)], [io("y", after)], WEIGHTS)
    fault = interface.batching_fault
    assert (interface.max_batch_size, fault.code, fault.severity) == (0, "batch-axis-not-first", "warning")
    assert said in fault.message
    assert "Transpose" in fault.remedy


def test_a_batch_size_that_cannot_be_had_gets_the_same_advice(probe):
    with pytest.raises(tritongen.BadInput, match=r"axis 1 of 'x'.*batch_first"):
        probe(GRU, [io("x", [20, "batch", 3])], [io("y", [20, "batch", 4])], WEIGHTS, max_batch_size=4)


def test_rows_that_mix_on_an_axis_called_batch_are_still_blamed(probe):
    interface = probe(RUNNING_SUM, [io("x", ["batch", "T", 3])], [io("y", ["batch", "T", 3])], WEIGHTS)
    assert interface.batching_fault.code == "batching-mixes-rows"
