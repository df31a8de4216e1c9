"""Releasing and rolling back under a Triton that polls, on a folder and in an object store."""

import random
import subprocess
from itertools import groupby

import numpy as np
import pytest
from kills import kill_releases
from releases import CLASSES, polled, scaling, served, trained
from support import TRITONGEN, cli, codes, wait_for

import tritongen
from tritongen.files.stores import FileStore
from tritongen.publishing.destination import lock

pytestmark = pytest.mark.server


def in_order(seen):
    return [value for value, _ in groupby(seen)]


@pytest.fixture(scope="module")
def retrains(tmp_path_factory):
    folder, confused = tmp_path_factory.mktemp("retrains"), np.eye(4)[[0, 1, 3, 3]]
    renamed = [*CLASSES[:3], "hound"]
    return (
        trained(folder, "first", np.eye(4)),
        trained(folder, "worse", confused),
        trained(folder, "good", 2 * np.eye(4), renamed),
    )


@pytest.mark.xdist_group("store")
def test_release_refuse_release_and_roll_back(retrains, live):
    first, worse, good = retrains
    assert codes(tritongen.publish(first, live)) == ["published"]
    with polled(live, "m") as seen:
        refused = tritongen.publish(worse, live)
        assert (refused.exit_code, set(codes(refused)), served(live)) == (1, {"worse-than-live"}, {"m": [1]})
        assert "top-1 is 0.7500 against 1.0000" in refused.findings[0].message
        assert [(lost.name, lost.candidate) for lost in refused.against_live[0].classes] == [("cat", 0)]
        assert codes(tritongen.publish(good, live)) == ["published"]
        wait_for(lambda: 2 in seen)
        assert codes(tritongen.rollback(live, name="m")) == ["rolled-back"]
        wait_for(lambda: seen[-1] == 1)
    assert in_order(seen) == [1, 2, 1]
    (model,) = tritongen.status(live).live
    assert [(entry.action, entry.versions) for entry in model.history] == [
        ("rollback", (1,)),
        ("publish", (2,)),
        ("publish", (1,)),
    ]
    assert (model.since, model.evidence[0].status, model.evidence[0].scores["top-1"]) == (
        model.history[0].time,
        "passed",
        1,
    )
    config = FileStore(str(live)).read("m/config.pbtxt").decode()
    labels = config.partition('label_filename: "')[2].partition('"')[0]
    assert FileStore(str(live)).read(f"m/{labels}").decode().split() == CLASSES


@pytest.mark.xdist_group("store")
def test_the_dry_run_is_markdown_and_an_override_is_recorded(retrains, tmp_path):
    """The candidate brings samples without labels, and is not spared the live model's."""
    first, worse = retrains[0], tmp_path / "worse"
    np.savez(tmp_path / "x.npz", x=np.eye(4, dtype=np.float32))
    assert tritongen.build(
        retrains[1].with_suffix(".onnx"),
        worse,
        name="m",
        backend="onnxruntime",
        labels=retrains[1].with_suffix(".txt"),
        data=tmp_path / "x.npz",
    ).passed
    assert tritongen.publish(first, tmp_path / "live").passed
    shown = cli("publish", worse, tmp_path / "live", "--dry-run", "--unvalidated")
    assert shown.returncode == 1
    assert shown.stdout.startswith("## tritongen publish: Failed") and "| cat | 1.00 | 0.00 | 50 |" in shown.stdout
    assert tritongen.publish(worse, tmp_path / "live", allow_worse=True, unvalidated=True).passed
    assert "top-1 is 0.7500" in tritongen.status(tmp_path / "live").live[0].history[0].overrides[1]


def test_publishers_at_once_each_get_a_version_of_their_own(live, tmp_path):
    commands = [[*TRITONGEN, "publish", scaling(tmp_path, factor), live, "--unvalidated"] for factor in (2, 3, 4)]
    running = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [process.wait() for process in running] == [0, 0, 0]
    place = FileStore(str(live))
    assert [entry.versions for entry in tritongen.status(live).live[0].history] == [(3,), (2,), (1,)]
    assert len({place.read(f"m/{version}/model.onnx") for version in (1, 2, 3)}) == 3
    assert place.names("") == ["m"]


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
def test_a_silent_writer_on_another_host_loses_the_lock(store, monkeypatch):
    place = FileStore("s3://store/locked")
    monkeypatch.setattr(lock, "_ABANDONED_SECONDS", 0.5)
    silent = lock.Lease(place)
    silent.acquire()
    with lock.leased(place), pytest.raises(tritongen.Failed, match="another writer took its place"):
        silent.renew()


def test_a_kill_leaves_the_old_or_the_new_release(live, tmp_path):
    assert len(kill_releases(tmp_path, 2, random.Random(0), live)) == 2
