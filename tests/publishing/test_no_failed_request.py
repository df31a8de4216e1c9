"""A destination serves whole releases at every moment, and holds little that Triton has to read."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import numpy as np
import pytest
import release_sequences
from release_sequences import built, mounted, play, run, under_load
from releases import linear, pipeline, scaling, served
from support import ROOT, codes, config_of

import tritongen
from tritongen import pbtxt
from tritongen.files.stores import FileStore
from tritongen.publishing.destination.flattening import flattened
from tritongen.publishing.going_live import confirm_switch

pytestmark = pytest.mark.server
S3 = [pytest.mark.infrastructure, pytest.mark.xdist_group("store")]


def release(repository, live, **options):
    results = tritongen.publish(repository, live, **{"unvalidated": True, "settle": 0} | options)
    assert results.passed, results.findings


@pytest.mark.infrastructure
@pytest.mark.parametrize(
    ("where", "kind"), [("folder", "slow"), ("mount", "plain"), pytest.param("s3", "nested", marks=S3)]
)
def test_a_sequence_of_releases_and_faults_fails_no_request(where, kind, tmp_path, request):
    with ExitStack() as stack:
        destination = tmp_path / "live"
        if where == "mount":
            if os.geteuid():
                pytest.skip("needs root, to mount a folder")
            stack.enter_context(mounted(destination))
        if where == "s3":
            request.getfixturevalue("store")
            destination = f"s3://store/{uuid.uuid4().hex}"
        run("publish", built(tmp_path, kind, 1), destination)
        with under_load(destination) as load:
            play(3, kind, destination, tmp_path, load, [1])
    assert (load.failures, load.mixed, len(set(load.seen)) > 1) == ([], [], True)


def test_old_steps_stay_until_a_server_confirms_or_a_later_release(tmp_path):
    live = tmp_path / "live"
    for factor in (2, 3, 3):
        release(pipeline(tmp_path, factor, factor), live)
    assert (served(live)["first"], codes(tritongen.status(live))) == ([1, 2], [])
    release(pipeline(tmp_path, 4, 4), live, settle=60)
    assert served(live)["first"] == [1, 2, 3]
    release(pipeline(tmp_path, 5, 5), live)
    assert served(live)["first"] == [3, 4]
    assert tritongen.rollback(live, name="both", settle=0).passed
    assert served(live)["first"] == [4, 5]
    assert (live / "first/5/model.onnx").read_bytes() == (live / "first/3/model.onnx").read_bytes()
    confirm_switch(
        FileStore(str(live)), {model.model: model.history[0].number for model in tritongen.status(live).live}
    )
    assert served(live) == {"both": [1], "first": [5], "second": [5]}


def test_an_inner_ensemble_is_written_out_without_what_the_outer_does_not_use():
    def ensemble(inputs, outputs, *steps):
        listed = [{"model_name": name, "input_map": ins, "output_map": outs} for name, ins, outs in steps]
        tensors = {"input": [{"name": name} for name in inputs], "output": [{"name": name} for name in outputs]}
        return pbtxt.from_mapping(tensors | {"ensemble_scheduling": {"step": listed}})

    inner = ensemble(
        "xo",
        "yz",
        ("a", {"i": "x", "j": "o"}, {"k": "t"}),
        ("b", {"i": "t"}, {"k": "y"}),
        ("c", {"i": "t"}, {"k": "z"}),
    )
    outer = ensemble("t", "r", ("inner", {"x": "t"}, {"y": "r"}))
    expected = ensemble("t", "r", ("a", {"i": "t"}, {"k": "inner.0.t"}), ("b", {"i": "inner.0.t"}, {"k": "r"}))
    assert flattened(outer, {"inner": inner}) == expected


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
@pytest.mark.parametrize("whole_bucket", [False, True])
def test_triton_finds_no_more_in_a_store_after_many_releases(store, tmp_path, whole_bucket):
    live = f"s3://store/live[{uuid.uuid4().hex}]*"
    if whole_bucket:
        store.makedirs(bucket := f"own-{uuid.uuid4().hex}")
        live = f"s3://{bucket}"
    place, sizes = FileStore(live), []
    for factor in range(2, 6):
        release(scaling(tmp_path, factor), live)
        sizes.append(sum(size for size, _ in place.listing("m").values()))
    assert sizes[3] == sizes[1] and [name for name in place.names("") if place.listing(name)] == ["m"]
    assert tritongen.rollback(live, to=1).passed and not tritongen.status(live).findings
    assert place.read("m/1/model.onnx") == (tmp_path / "r2/m/1/model.onnx").read_bytes()


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
def test_a_first_upload_that_was_killed_is_undone_or_finished(store, tmp_path):
    live, repository = f"s3://store/{uuid.uuid4().hex}", scaling(tmp_path, 2)
    killed = [sys.executable, release_sequences.__file__, "kill", "6", "publish", repository, live]
    subprocess.run(killed)
    assert codes(tritongen.status(live), "error") == ["release-unfinished"]
    assert codes(tritongen.rollback(live)) == ["rolled-back"] and not FileStore(live).listing("m")
    subprocess.run(killed)
    release(repository, live)
    assert (served(live), tritongen.status(live).findings) == ({"m": [1]}, ())


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
def test_a_poll_after_any_write_to_a_store_still_notices_the_last(store, tmp_path, monkeypatch):
    """Triton reads a config again only if the newest time in the model's folder has risen."""
    live, polls, put = f"s3://store/{uuid.uuid4().hex}", [], FileStore.put
    for factor in (2, 3):
        release(scaling(tmp_path, factor), live)

    def put_and_poll(place, key, content):
        put(place, key, content)
        there = FileStore(live)
        polls.append((max(at for _, at in there.listing("m").values()), there.read("m/config.pbtxt")))

    monkeypatch.setattr(FileStore, "put", put_and_poll)
    assert tritongen.rollback(live).passed
    first_with_new_config = next(at for at, config in polls if config == polls[-1][1])
    assert polls[0][1] != polls[-1][1] and first_with_new_config < polls[-1][0]


@pytest.mark.parametrize("written", ["s3:/bucket/live", "S3:bucket/live"])
def test_a_mistyped_url_is_no_folder(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tritongen.BadInput, match="Write s3://bucket/live"):
        tritongen.publish(scaling(tmp_path, 2), written, unvalidated=True)


def copy_to(folder, live):
    place = FileStore(str(live))
    for path in sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".json"):
        place.put(path.relative_to(folder).as_posix(), path)
    return place


def test_an_inherited_model_becomes_the_first_release_unless_it_has_changed(live, tmp_path):
    for name in ("m", "edited"):
        (tmp_path / "theirs" / name / "1").mkdir(parents=True)
        linear(tmp_path / "theirs" / name / "1/model.onnx", np.eye(4))
        (tmp_path / "theirs" / name / "config.pbtxt").write_text('backend: "onnxruntime"\n')
    place, spec = copy_to(tmp_path / "theirs", live), tmp_path / "spec.yaml"
    tritongen.init(tmp_path / "theirs", spec)
    linear(tmp_path / "retrained.onnx", 2 * np.eye(4))
    spec.write_text(spec.read_text().replace("1: {source: ", "2: {source: retrained.onnx}  # "))
    assert tritongen.build(spec, tmp_path / "r").passed
    place.put("edited/config.pbtxt", b'backend: "onnxruntime"\nmax_batch_size: 64\n')
    with pytest.raises(tritongen.BadInput, match="edited has changed there since `init` read it"):
        tritongen.publish(tmp_path / "r", live, unvalidated=True)
    release(tmp_path / "r", live, name="m")
    history = tritongen.status(live, name="m").live[0].history
    assert [(entry.action, entry.versions) for entry in history] == [("publish", (2,)), ("found", (1,))]
    assert tritongen.rollback(live, name="m").live[0].versions == (1,)
    assert place.read("m/1/model.onnx") == (tmp_path / "theirs/m/1/model.onnx").read_bytes()


def test_a_destination_with_histories_and_nested_ensembles_of_format_1_opens_whole(live, tmp_path):
    place = copy_to(ROOT / "tests/golden/published-1", live)
    status = tritongen.status(live)
    assert (status.findings, {model.model: len(model.history) for model in status.live}) == (
        (),
        dict.fromkeys(("first", "inner", "second", "top"), 2),
    )
    release(built(tmp_path, "nested", 3), live)
    for number in (2, 1):
        assert tritongen.rollback(live, name="top", settle=0).passed
        steps = pbtxt.parse(place.read("top/config.pbtxt").decode()).ensemble_scheduling.step
        for step in steps:
            right = built(tmp_path, "nested", number) / step.model_name / "1/model.onnx"
            assert place.read(f"{step.model_name}/{step.model_version}/model.onnx") == right.read_bytes()
        assert [step.model_name for step in steps] == ["first", "second"]


def test_a_version_that_has_no_record_does_not_get_another_versions(tmp_path):
    live = shutil.copytree(ROOT / "tests/golden/v1/published", tmp_path / "live")
    assert tritongen.rollback(live).passed
    assert list(config_of(live / "m").version_policy.specific.versions) == [1]
    assert tritongen.validate(live).passed
