import pytest

from tritongen.targets.arch import capability, parse_arch
from tritongen.targets.releases import (
    last_with_backend,
    loads_plan,
    numbers,
    plugins_dropped,
    plugins_in,
    release,
    releases,
)


@pytest.mark.parametrize(
    ("text", "arch"),
    {
        "sm89": "sm89", "SM_86": "sm86", "8.9": "sm89", "12.0": "sm120", "sm100": "sm100", "L4": "sm89", "t4": "sm75",
        "orin": "sm87", "thor": "sm110", "NVIDIA A100-SXM4-80GB": "sm80", "NVIDIA A10G": "sm86",
        "NVIDIA GeForce RTX 4070 Ti": "sm89", "RTX 6000 Ada Generation": "sm89", "Jetson AGX Orin": "sm87",
    }.items(),
)  # fmt: skip
def test_architectures(text, arch):
    assert parse_arch(text) == arch


def test_architectures_sort_as_numbers():
    assert sorted(["sm100", "sm75"], key=capability) == ["sm75", "sm100"]


def test_the_table_has_every_month_and_never_goes_back():
    table = releases()
    months = [int(row.name[:2]) * 12 + int(row.name[3:]) for row in table]
    assert (table[0].name, months) == ("22.11", list(range(months[0], months[-1] + 1)))
    for field in ("tensorrt", "onnxruntime", "server"):
        versions = [numbers(getattr(row, field))[:3] for row in table if getattr(row, field)]
        assert versions == sorted(versions)
    row = release("25.06")
    assert (row.tensorrt, row.max_ir_version, row.max_opset, row.unconfirmed) == ("10.11.0.33", 10, 22, ())
    assert "tensorrt" in release("24.04").unconfirmed


@pytest.mark.parametrize(
    ("name", "system"),
    [
        ("23.04", ("Ubuntu 20.04", "3.8", "1")),
        ("24.10", ("Ubuntu 22.04", "3.10", "1.26")),
        ("24.11", ("Ubuntu 24.04", "3.12", "1.26")),
        ("26.12", (None, None, None)),
        ("22.10", (None, None, None)),
        ("29.01", (None, None, None)),
    ],
)
def test_the_system_of_an_image_is_not_extrapolated(name, system):
    row = release(name)
    assert (row.os, row.python, row.numpy) == system


def test_which_image_has_which_backend():
    names = ("22.10", "25.02", "25.03", "26.12")
    assert [release(name).has_backend("tensorflow") for name in names] == [None, True, False, False]
    assert [release(name).has_backend("onnxruntime") for name in ("24.01", "24.02", "26.12")] == [True, False, None]
    assert (last_with_backend("tensorflow").name, last_with_backend("vllm")) == ("25.02", None)


def test_which_tensorrt_has_which_plugin():
    assert {"BatchedNMS_TRT", "EfficientNMS_TRT"} <= plugins_in("10.16.1.11")
    assert {"BatchedNMS_TRT", "EfficientNMS_TRT"} & plugins_in("11.0.0.114") == {"EfficientNMS_TRT"}
    assert (plugins_dropped("11.3.0")["BatchedNMS_TRT"], plugins_dropped("8.5.3")) == ("11.0", {})


def test_a_later_release_never_needs_an_older_driver():
    drivers = [row.driver for row in releases() if row.driver]
    assert drivers == sorted(drivers)
    assert release("24.07").driver == 555


def test_which_runtime_loads_which_plan():
    assert loads_plan("8.6.1.6", "8.6.1")
    assert not loads_plan("10.11.0.33", "10.10.0.31")
    assert loads_plan("10.11.0.33", "8.6.1", version_compatible=True)
    assert not loads_plan("11.0.0", "8.6.1", version_compatible=True)
    assert not loads_plan("10.0.1", "10.11.0", version_compatible=True)
