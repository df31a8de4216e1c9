import pytest

import tritongen
from tritongen.records.canonical import generator_texts, profiles_text, ranges_text
from tritongen.records.interface import ShapeRange, Values

SIZES = ShapeRange(min=(1,), opt=(2,), max=(8,))
SIZES_TEXT = "ShapeRange(min=(1,), opt=(2,), max=(8,))"


def test_an_update_of_a_field_that_a_record_lacks_is_refused():
    results = tritongen.Results(command="run")
    assert results.updated(exit_code=1).exit_code == 1
    with pytest.raises(TypeError, match="Results has no field exit_cod"):
        results.updated(exit_cod=1)


def test_the_texts_in_stored_digests_never_change():
    assert profiles_text(()) == "()"
    assert profiles_text(({"x": SIZES},)) == f"({{'x': {SIZES_TEXT}}},)"
    assert profiles_text(({"x": SIZES}, {})) == f"({{'x': {SIZES_TEXT}}}, {{}})"
    assert ranges_text({"it's": None}) == """{"it's": None}"""
    rules = {"a": Values(kind="sizes", low=1, high=2, sizes=SIZES), "b": Values(kind="text", categories=(("u", 1),))}
    assert generator_texts(rules, [{"a": SIZES}]) == [
        f"{{'a': Values(kind='sizes', low=1.0, high=2.0, sizes={SIZES_TEXT}), "
        "'b': Values(kind='text', low=0, high=1, sizes=None, categories=(('u', 1),))}",
        f"[{{'a': {SIZES_TEXT}}}]",
    ]
