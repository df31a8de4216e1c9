"""Which image a Jetson gets, and the releases that do not know a GPU or are older than the table."""

import pytest

import tritongen
from tritongen.errors import TargetRefuses
from tritongen.targets import jetson
from tritongen.targets.releases import assumed_tensorrt, builds_for, release


@pytest.fixture
def jetson_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "_L4T_FILE", tmp_path / "release")
    return lambda version: (tmp_path / "release").write_text(f"# R{version} (release), REVISION: 4.3, BOARD: generic")


@pytest.mark.parametrize(
    ("linux", "arch", "tag"), [(36, "sm87", "25.08-py3-igpu"), (39, "sm87", "25.08-py3"), (38, "sm110", "25.08-py3")]
)
def test_the_image_follows_jetpack(linux, arch, tag, jetson_linux):
    jetson_linux(linux)
    assert jetson.require_stock_image(release("25.08"), [arch]).endswith(f":{tag}")


@pytest.mark.parametrize(("linux", "triton"), [(35, "25.06"), (36, "23.04")])
def test_an_orin_without_an_image_is_refused(linux, triton, jetson_linux):
    jetson_linux(linux)
    with pytest.raises(TargetRefuses, match=r"no (Triton )?image"):
        jetson.require_stock_image(release(triton), ["sm87"])


@pytest.mark.parametrize(
    ("arch", "last_without", "first_with"), [("sm110", "25.07", "25.08"), ("sm103", "25.03", "25.05")]
)
def test_a_gpu_is_unknown_to_an_earlier_tensorrt(arch, last_without, first_with):
    assert [builds_for(release(name).tensorrt, arch) for name in (last_without, first_with)] == [False, True]


@pytest.mark.server
def test_thor_on_25_01_and_a_release_before_the_table_are_refused(zoo_model, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    options = {"backend": "tensorrt", "dry_run": True}
    with pytest.raises(TargetRefuses, match="does not support sm110"):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", triton="25.01", arch="thor", **options)
    with pytest.raises(tritongen.Unavailable, match="older than any release"):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", triton="22.08", arch="T4", **options)


def test_an_unknown_release_is_never_taken_for_a_later_one():
    assert assumed_tensorrt(release("26.10")) == release("26.09").tensorrt
    assert (release("22.08").max_opset, release("31.01").max_opset) == (17, None)
