import math

import pytest

from tritongen.verdict.rule import at_least, at_most, samples_to_settle, worst


@pytest.mark.parametrize(
    ("interval", "status"),
    [
        ((0.0, 0.01), "passed"),
        ((0.1 - 0.09, 0.1 - 0.09), "passed"),
        ((-0.02, 0.036), "inconclusive"),
        ((0.005, 0.05), "inconclusive"),
        ((0.011, 0.05), "failed"),
        ((math.nan, math.nan), "failed"),
    ],
)
def test_only_a_whole_interval_settles_a_limit(interval, status):
    assert at_most(interval, 0.01) == status
    assert at_least((-interval[1], -interval[0]), -0.01) == status


def test_a_whole_is_as_good_as_its_worst_part():
    assert worst(["passed", "not run", "inconclusive"]) == "inconclusive"
    assert worst(["failed", "inconclusive"]) == "failed"
    assert worst([]) == "not run"


def test_an_interval_twice_too_wide_needs_four_times_the_samples():
    assert 400 <= samples_to_settle(0.005, (-0.005, 0.015), 0.01, 100) <= 500
    assert samples_to_settle(0.01, (0.0, 0.02), 0.01, 100) is None
