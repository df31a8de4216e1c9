from typing import get_args

from tritongen.accuracy.kinds import KINDS
from tritongen.records.checks import Kind


def test_every_kind_that_a_spec_can_state_has_a_class():
    assert KINDS.keys() == set(get_args(Kind))
