import pytest

from tritongen.targets.arch import capability, parse_arch
from tritongen.targets.releases import loads_plan, numbers, release, releases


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
        ("22.10", (None, None, None)),
        ("29.01", (None, None, None)),
    ],
)
def test_the_system_of_an_image_is_not_extrapolated(name, system):
    row = release(name)
    assert (row.os, row.python, row.numpy) == system


def test_which_runtime_loads_which_plan():
    assert loads_plan("8.6.1.6", "8.6.1")
    assert not loads_plan("10.11.0.33", "10.10.0.31")
    assert loads_plan("10.11.0.33", "8.6.1", version_compatible=True)
    assert not loads_plan("11.0.0", "8.6.1", version_compatible=True)
    assert not loads_plan("10.0.1", "10.11.0", version_compatible=True)
