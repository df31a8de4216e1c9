"""Caching, merging and interruption, with real TensorRT-RTX plans."""

import itertools
import shutil
import subprocess

import pytest
from support import DIGITS, TRITONGEN, cli_json, codes, config_of, rtx_python, snapshot

import tritongen
from tritongen.repository import store
from tritongen.repository.store import altered_files, read_record

pytestmark = pytest.mark.server
pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def build(zoo_model, tmp_path):
    def go(arch, repository, case="plain_batch", **options):
        results = tritongen.build(
            zoo_model(case), tmp_path / repository, name="m", backend="tensorrt_rtx", arch=arch, **options
        )
        assert results.passed, results.findings
        return results

    return go


def test_merged_in_any_order_and_again_equals_one_build(build, tmp_path):
    for name, arch in {"a": "sm80", "hosts/b": "sm86,sm89", "c": "sm89,sm120", "all": "sm80,sm86,sm89,sm120"}.items():
        build(arch, name)
    for index, order in enumerate(itertools.permutations(["a", "hosts/b", "c"])):
        for _ in range(2):
            assert tritongen.merge([tmp_path / name for name in order], tmp_path / f"out{index}").passed
            assert snapshot(tmp_path / f"out{index}") == snapshot(tmp_path / "all")
    assert cli_json("merge", tmp_path / "hosts/b", tmp_path / "c", "-o", tmp_path / "a")[0] == 0
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "all")


def test_conflicts_and_damage_are_named_and_nothing_is_written(build, tmp_path):
    build("sm86", "a")
    build("sm89", "other-batch", max_batch_size=4)
    build("sm89", "other-model", "ir_version_11")
    build("sm89", "damaged")
    (tmp_path / "damaged/m/1/model.sm89.plan").write_bytes(b"vtrt")
    for name, code, said in [
        ("other-batch", "merge-conflict", "interface"),
        ("other-model", "merge-conflict", "source"),
        ("damaged", "digest-mismatch", "model.sm89.plan"),
    ]:
        results = tritongen.merge([tmp_path / "a", tmp_path / name], tmp_path / "out")
        assert (results.exit_code, codes(results)) == (1, [code])
        assert said in results.findings[0].message
        assert not (tmp_path / "out").exists()


def test_the_cache_is_keyed_by_what_shapes_a_plan(build, own_cache):
    def status(repository="repo", **options):
        return build("sm86", repository, **options).builds[0].status

    assert [status(dry_run=True), status(), status("elsewhere"), status(dry_run=True)] == [
        "to build",
        "built",
        "cached",
        "cached",
    ]
    assert status(builder={"timeout": 100}) == "cached"
    assert {status(max_batch_size=2), status(case="ir_version_11"), status(builder={"optimization_level": 1})} == {
        "built"
    }
    for plan in own_cache.glob("plans/*/model.plan"):
        plan.write_bytes(b"damaged")
    assert status() == "built"


def test_a_parser_error_names_the_node_and_its_command_repeats_it(zoo_model, tmp_path):
    results = tritongen.build(zoo_model("nonzero_output"), tmp_path / "repo", backend="tensorrt_rtx", arch="sm86")
    assert "NonZero node 'NonZero_found'" in results.builds[0].detail
    again = subprocess.run(results.builds[0].command, shell=True, capture_output=True, text=True)
    assert again.returncode == 1
    assert results.builds[0].detail.endswith(again.stderr.strip().splitlines()[-1])


@pytest.mark.infrastructure
@pytest.mark.xdist_group("docker")
def test_a_real_plan_through_the_docker_runner(build, docker_client, triton_image, tmp_path):
    build("sm86", "repo", "external_one_file", runner="docker", image=triton_image)
    assert (tmp_path / "repo/m/1/model.sm86.plan").read_bytes().startswith(b"vtrt")
    assert read_record(tmp_path / "repo/m").plans[0].toolchain.image == triton_image


@pytest.mark.infrastructure
def test_int8_convolutions_stay_in_fp16_where_rtx_has_none_and_it_is_said(tmp_path):
    options = {"precision": "int8", "calibration": DIGITS / "calibration.npz", "arch": "L4"}
    options |= {"backend": "tensorrt_rtx", "builder": {"python": rtx_python("1.6.1.120")}}
    results = tritongen.build(DIGITS / "model.onnx", tmp_path / "repo", **options)
    assert results.passed and "convolutions-unquantized" in codes(results, "warning")
    assert results.conversions[0].nodes == 2


@pytest.mark.infrastructure
def test_an_upgrade_pair_builds_from_one_spec(zoo_model, tmp_path):
    versions = ("1.4.0.76", "1.6.1.120")
    variants = "".join(
        f"      v{version[:3]}: {{builder: {{python: {rtx_python(version)}}}}}\n" for version in versions
    )
    source = zoo_model("plain_batch")
    spec = f"backend: tensorrt_rtx\narch: L4\nmodels:\n  m:\n    source: {source}\n    variants:\n{variants}"
    (tmp_path / "s.yaml").write_text(spec)
    assert tritongen.build(tmp_path / "s.yaml", tmp_path / "repo").passed
    versions = [tuple(path.read_bytes()[24:26]) for path in sorted(tmp_path.glob("repo/*/1/*.plan"))]
    assert versions == [(1, 4), (1, 6)]


def command(model, repository, size, arch="sm86,sm89"):
    return [
        *TRITONGEN,
        "build",
        model,
        "-o",
        repository,
        "--backend",
        "tensorrt_rtx",
        "--arch",
        arch,
        "--max-batch-size",
        str(size),
    ]


def assert_whole(repository):
    assert [path.name for path in repository.iterdir()] == ["model"]
    assert altered_files(repository / "model", read_record(repository / "model")) == []


def test_a_swap_in_two_steps_that_was_killed_between_them_is_undone(build, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "exchange", lambda *paths: False)
    build("sm86", "repo")
    build("sm86", "repo", max_batch_size=2)
    before = snapshot(tmp_path / "repo")
    shutil.move(tmp_path / "repo/m", tmp_path / ".repo.staging/old/m")
    with store.locked(tmp_path / "repo"):
        assert snapshot(tmp_path / "repo") == before


def test_two_at_once(zoo_model, tmp_path, own_cache):
    model, repository = zoo_model("plain_batch"), tmp_path / "repo"
    processes = [subprocess.Popen(command(model, repository, 8, arch)) for arch in ("sm80,sm86", "sm86,sm89")]
    assert [process.wait() for process in processes] == [0, 0]
    assert_whole(repository)
    assert set(config_of(repository / "model").cc_model_filenames) == {"8.0", "8.6", "8.9"}
