import itertools
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import snapshot

import tritongen
from tritongen import pbtxt
from tritongen.datatypes import DATATYPES
from tritongen.precision.calibration_cache import cache_text, read_cache
from tritongen.records.interface import Interface, ShapeRange, Tensor
from tritongen.records.model import FileRef, ModelRecord, OnnxRecord
from tritongen.repository.config import config_tensors, model_config, render
from tritongen.spec.shapes import parse_option, parse_range

pytestmark = pytest.mark.server
seeded = settings(derandomize=True, database=None, deadline=None)
names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)
sizes = st.lists(st.just(-1) | st.integers(1, 2**40), max_size=4)
tensors = st.lists(st.tuples(names, st.sampled_from(sorted(DATATYPES)), sizes), min_size=1, max_size=3)


@seeded
@given(tensors, tensors, st.sampled_from([0, 1, 8]), names, st.dictionaries(names, names, max_size=2))
def test_a_rendered_config_parses_to_its_record(inputs, outputs, size, reason, parameters):
    inputs, outputs = (
        tuple(Tensor(name=name, datatype=kind, shape=[-1] * bool(size) + dims or [1]) for name, kind, dims in tensors)
        for tensors in (inputs, outputs)
    )
    interface = Interface(
        inputs=inputs, outputs=outputs, max_batch_size=size, batching=reason, profiles=({},), ir_version=9, opset=17
    )
    record = OnnxRecord(
        name="m",
        model="m",
        version=1,
        backend="onnxruntime",
        precision="fp32",
        recipe="",
        source=FileRef(location="m.onnx", digest="0" * 64),
        interface=interface,
        config={"parameters": {key: {"string_value": value} for key, value in parameters.items()}},
    )
    parsed = pbtxt.parse(render(model_config(record), reason))
    assert (config_tensors(parsed, "input"), config_tensors(parsed, "output")) == (inputs, outputs)
    assert {key: value.string_value for key, value in parsed.parameters.items()} == parameters
    assert ModelRecord.model_validate_json(record.to_json()) == record


@seeded
@given(names, st.lists(st.lists(st.integers(1, 200), min_size=3, max_size=3).map(sorted), max_size=4))
def test_a_shape_range_parses_from_its_own_text(name, axes):
    wanted = ShapeRange(**{end: tuple(axis[n] for axis in axes) for n, end in enumerate(["min", "opt", "max"])})
    assert parse_option(f"{name}={wanted}") == (name, wanted)


@seeded
@given(st.text("0123456789xX×:- ,.²٣", max_size=14))
def test_any_text_is_an_ordered_range_or_is_refused(text):
    with suppress(ValueError):
        found = parse_range(text)
        assert all(1 <= a <= b <= c for a, b, c in zip(found.min, found.opt, found.max, strict=True))
        assert parse_range(str(found)) == found


@seeded
@given(scales=st.dictionaries(st.text("ab: /[]()é", min_size=1), st.floats(0, 2.0**100, width=32), min_size=1))
def test_a_calibration_cache_reads_back(scales, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "calibration.cache"
    scales = {name: abs(struct.unpack("f", struct.pack("f", scale))[0]) for name, scale in scales.items()}
    path.write_text(cache_text(scales, "EntropyCalibration2", "10.11.0"), encoding="utf-8")
    assert read_cache(path) == ("EntropyCalibration2", scales)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    import zoo

    folder = tmp_path_factory.mktemp("parts")
    archs = ["sm80", "sm86", "sm89", "sm80,sm89", "sm80,sm86,sm89"]
    for arch in archs:
        tritongen.build(zoo.write("plain_batch", folder), folder / arch, backend="tensorrt_rtx", arch=arch)
    return [folder / arch for arch in archs], itertools.count()


@settings(seeded, max_examples=25)
@given(order=st.permutations([0, 1, 2, 3, 1]), split=st.integers(1, 4), is_into=st.booleans())
def test_merging_in_any_order_and_grouping_equals_one_build(order, split, is_into, parts):
    (*given_parts, whole), numbers = parts
    chosen, (first, second) = [given_parts[n] for n in order], (whole.with_name(f"m{next(numbers)}") for _ in "12")
    tritongen.merge(chosen[:split], first)
    if is_into:
        tritongen.merge(chosen[split:], first)
    else:
        tritongen.merge([*chosen[split:], first], second)
    assert snapshot(first if is_into else second) == snapshot(whole)
