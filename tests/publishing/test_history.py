"""The numbers of versions, the way back, and pruning."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from releases import from_spec, linear, pipeline, scaling, served
from support import ROOT, cli, cli_json, codes, config_of, snapshot

import tritongen
from tritongen.files.stores import FileStore
from tritongen.publishing.destination import writing


def release(repository, live, **options):
    results = tritongen.publish(repository, live, unvalidated=True, settle=0, **options)
    assert results.passed, results.findings
    return results


def versioned(tmp_path, factor, version=1, **settings):
    model = {"source": linear(tmp_path / f"{factor}.onnx", factor * np.eye(4)), "version": version, **settings}
    return from_spec(tmp_path, f"v{factor}-{version}-{len(settings)}", models={"m": model})


@pytest.mark.server
def test_a_version_keeps_its_number_where_that_is_free_and_is_not_sent_twice(live, tmp_path, monkeypatch):
    sent, send, numbers = [], FileStore.send, []
    monkeypatch.setattr(FileStore, "send", lambda place, key, content: sent.append(key) or send(place, key, content))
    for factor, version in [(2, 5), (3, 2), (4, 2), (2, 1)]:
        sent.clear()
        release(versioned(tmp_path, factor, version), live)
        numbers += served(live)["m"]
    assert numbers == [5, 2, 6, 5]
    assert not any(key.endswith(".onnx") for key in sent)
    assert tritongen.status(live).live[0].stored_versions == (2, 5, 6)


@pytest.mark.server
def test_each_rollback_goes_one_release_further_back(tmp_path):
    live = tmp_path / "live"
    for factor in (2, 3, 4):
        release(scaling(tmp_path, factor), live)
    assert [tritongen.rollback(live).live[0].versions for _ in range(2)] == [(2,), (1,)]
    with pytest.raises(tritongen.BadInput, match="no earlier release"):
        tritongen.rollback(live)
    before = snapshot(live)
    assert codes(tritongen.rollback(live, to=1)) == ["unchanged"]
    assert codes(tritongen.rollback(live, to=3, dry_run=True)) == ["would-roll-back"]
    with pytest.raises(tritongen.BadInput, match="no version 9; it has 1, 2, 3"):
        tritongen.rollback(live, to=9)
    assert snapshot(live) == before
    status, found = cli_json("rollback", live, "--name", "m", "--to", 3)
    assert (status, found["live"][0]["versions"]) == (0, [3])
    assert tritongen.rollback(live).live[0].versions == (1,)
    assert "rollback" in cli("status", live).stdout
    assert tritongen.lint(live).passed


@pytest.mark.server
def test_the_way_back_restores_the_config_and_its_warm_up(live, tmp_path):
    release(versioned(tmp_path, 2, instances=3), live)
    place = FileStore(str(live))
    old = place.read("m/config.pbtxt").decode()
    wider = from_spec(tmp_path, "wider", models={"m": {"source": linear(tmp_path / "w.onnx", np.ones((6, 4)))}})
    refused = tritongen.publish(wider, live, unvalidated=True)
    assert codes(refused, "error") == ["incompatible-with-live"]
    assert "'x' was [-1, 4] and is [-1, 6]" in refused.against_live[0].differences[0].detail
    release(wider, live, allow_incompatible=True)
    assert tritongen.rollback(live).passed
    assert set(old.splitlines()) <= set(place.read("m/config.pbtxt").decode().splitlines())
    assert place.size("m/warmup/input_0") == 16


def test_a_change_of_config_alone_keeps_the_version_and_can_be_rolled_back(tmp_path):
    for settings in ({}, {"instances": 3}):
        release(versioned(tmp_path, 2, **settings), tmp_path / "live")
    assert (served(tmp_path / "live"), config_of(tmp_path / "live/m").instance_group[0].count) == ({"m": [1]}, 3)
    assert tritongen.rollback(tmp_path / "live").passed
    assert not config_of(tmp_path / "live/m").instance_group


@pytest.mark.server
def test_pruning_keeps_what_was_live_last_and_never_frees_a_number(live, tmp_path):
    for factor in (2, 3, 4):
        release(scaling(tmp_path, factor), live)
    assert tritongen.rollback(live, to=1).passed
    assert "pruned" in codes(release(scaling(tmp_path, 5), live, keep=1))
    assert tritongen.status(live).live[0].stored_versions == (1, 4)
    release(scaling(tmp_path, 5), live, keep=0)
    with pytest.raises(tritongen.Failed, match="was pruned"):
        tritongen.rollback(live)
    release(scaling(tmp_path, 6), live)
    assert served(live) == {"m": [5]}


def test_status_says_what_was_changed_by_hand(tmp_path):
    live = tmp_path / "live"
    release(scaling(tmp_path, 2), live)
    shutil.copytree(live / "m", live / "theirs", ignore=shutil.ignore_patterns("tritongen*"))
    assert (codes(tritongen.status(live)), served(live)) == (["history-missing"], {"m": [1], "theirs": [1]})
    (live / "m/1/model.onnx").write_bytes(b"damaged")
    assert tritongen.status(live, name="m").exit_code == 1
    release(scaling(tmp_path, 2), live)
    assert tritongen.status(live).passed
    with (live / "m/config.pbtxt").open("a") as config:
        config.write("instance_group { count: 4 }")
    assert codes(tritongen.status(live), "warning") == ["files-altered"]
    assert tritongen.rollback(live, name="m").passed and not config_of(live / "m").instance_group


@pytest.mark.server
def test_a_destination_of_version_1_keeps_working(tmp_path):
    """That release wrote no history, and left older versions without a record."""
    live = shutil.copytree(ROOT / "tests/golden/v1/published", tmp_path / "live")
    assert served(live) == {"m": [2]}
    before = snapshot(live)
    source = shutil.copy(live / "m/2/model.onnx", tmp_path / "same.onnx")
    (tmp_path / "labels.txt").write_bytes(next((live / "m").glob("labels.*")).read_bytes())
    tritongen.build(source, tmp_path / "same", name="m", backend="onnxruntime", labels=tmp_path / "labels.txt")
    assert codes(release(tmp_path / "same", live), "info") == ["unchanged"] and snapshot(live) == before
    assert codes(tritongen.rollback(live)) == ["rollback-config-unknown", "rolled-back"]
    assert served(live) == {"m": [1]} and tritongen.lint(live).passed
    release(scaling(tmp_path, 9, labels=tmp_path / "labels.txt"), live)
    assert served(live) == {"m": [3]}


@pytest.mark.server
def test_plans_go_without_their_logs_and_may_not_lose_an_architecture(tmp_path):
    source, options = linear(tmp_path / "m.onnx", np.eye(4)), {"backend": "tensorrt_rtx"}
    for name, arch in (("two", "sm86,sm89"), ("one", "sm86")):
        assert tritongen.build(source, tmp_path / name, arch=arch, **options).passed
    release(tmp_path / "two", tmp_path / "live")
    assert list((tmp_path / "two").rglob("*.log")) and not list((tmp_path / "live").rglob("*.log"))
    release(tmp_path / "live", tmp_path / "further")
    refused = tritongen.publish(tmp_path / "one", tmp_path / "live", unvalidated=True)
    assert (refused.exit_code, "no plan for sm89" in refused.against_live[0].differences[0].detail) == (1, True)


@pytest.mark.server
@pytest.mark.parametrize("command", ["publish", "rollback"])
def test_an_interrupted_change_of_an_ensemble_is_finished_by_the_next_try(command, tmp_path, monkeypatch):
    live, repositories = tmp_path / "live", [pipeline(tmp_path, factor, factor) for factor in (2, 3, 4)]
    for repository in repositories[: 3 if command == "rollback" else 1]:
        release(repository, live)

    def change():
        return (
            tritongen.rollback(live, name="both", settle=0) if command == "rollback" else release(repositories[1], live)
        )

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "wait_for_triton", Mock(side_effect=KeyboardInterrupt))
        change()
    assert codes(tritongen.status(live), "warning") == ["release-unfinished"]
    assert change().passed
    pins = [step.model_version for step in config_of(live / "both").ensemble_scheduling.step]
    assert pins == [max(served(live)[name]) for name in ("first", "second")]
    assert (live / f"first/{pins[0]}/model.onnx").read_bytes() == (repositories[1] / "first/1/model.onnx").read_bytes()


def test_a_version_that_another_ensemble_pins_stays_served(tmp_path):
    release(scaling(tmp_path, 2), tmp_path / "live")
    (tmp_path / "live/theirs/1").mkdir(parents=True)
    (tmp_path / "live/theirs/1/.keep").touch()
    (tmp_path / "live/theirs/config.pbtxt").write_text(
        'ensemble_scheduling { step { model_name: "m" model_version: 1 } }'
    )
    results = tritongen.publish(scaling(tmp_path, 3), tmp_path / "live", unvalidated=True)
    assert codes(results, "error") == ["step-version-gone"]


@pytest.mark.server
def test_a_history_cannot_lead_out_of_its_folder(tmp_path):
    release(scaling(tmp_path, 2), tmp_path / "live")
    path = tmp_path / "live/m/tritongen-releases.json"
    history = json.loads(path.read_text())
    history["releases"][0]["files"]["../../outside"] = "0" * 64
    path.write_text(json.dumps(history))
    assert codes(tritongen.status(tmp_path / "live"), "error") == ["record-invalid"]
    with pytest.raises(tritongen.BadInput, match="damaged"):
        tritongen.rollback(tmp_path / "live", name="m")
    release(pipeline(tmp_path, 2, 3), tmp_path / "live")


@pytest.mark.server
def test_several_versions_are_each_proven_and_keep_their_order(tmp_path):
    def listing(name, **factors):
        versions = {key[1:]: linear(tmp_path / f"{factor}.onnx", factor * np.eye(4)) for key, factor in factors.items()}
        return from_spec(tmp_path, name, models={"m": {"versions": versions, "instances": 1}})

    first, live = listing("first", v1=2, v2=3), tmp_path / "live"
    assert [finding.subject for finding in tritongen.publish(first, live).findings] == ["m version 1", "m version 2"]
    assert tritongen.validate(first).passed and tritongen.publish(first, live).passed
    assert served(live) == {"m": [1, 2]}
    assert [(found.version, found.status) for found in tritongen.validate(live).validations] == [
        (2, "passed"),
        (1, "passed"),
    ]
    second = listing("second", v2=3, v3=4)
    assert codes(tritongen.publish(second, live, unvalidated=True), "error") == ["incompatible-with-live"]
    release(second, live, allow_incompatible=True)
    assert served(live) == {"m": [2, 3]}
    release(listing("third", v1=5, v2=3), live, allow_incompatible=True)
    assert (
        served(live) == {"m": [2, 4, 5]}
        and (live / "m/5/model.onnx").read_bytes() == (live / "m/2/model.onnx").read_bytes()
    )
    assert tritongen.rollback(live).live[0].versions == (2, 3)


@pytest.mark.server
def test_a_repository_that_was_taken_over_is_published_as_it_was_written(live, tmp_path):
    theirs = tmp_path / "theirs"
    for name in ("bare", "by hand"):
        (theirs / name / "3").mkdir(parents=True)
        linear(theirs / name / "3/model.onnx", np.eye(4))
    text = '# Ours.\nbackend: "onnxruntime"\nversion_policy { specific { versions: 3 } }\n'
    (theirs / "by hand/config.pbtxt").write_text(text)
    place, notes = FileStore(str(live)), []
    for note in ("first", "second"):
        (theirs / "by hand/notes.txt").write_text(note)
        tritongen.init(theirs, tmp_path / "spec.yaml", force=True)
        assert tritongen.build(tmp_path / "spec.yaml", tmp_path / "repo").passed
        release(tmp_path / "repo", live)
        notes.append(place.read("by hand/notes.txt"))
    assert (served(live), place.read("by hand/config.pbtxt").decode()) == ({"bare": [3], "by hand": [3]}, text)
    assert tritongen.rollback(live, name="by hand").passed
    assert [*notes, place.read("by hand/notes.txt")] == [b"first", b"second", b"first"]
    assert codes(tritongen.status(live)) == []


@pytest.mark.parametrize("config", [b"not a config", b"version_policy { specific { versions: 9 } }"])
def test_a_broken_config_loses_no_history_and_opens_no_gate(config, tmp_path):
    live = tmp_path / "live"
    for factor in (2, 3):
        release(scaling(tmp_path, factor), live)
    (live / "m/config.pbtxt").write_bytes(config)
    assert codes(tritongen.status(live), "error") == ["nothing-live"]
    smaller = tritongen.publish(scaling(tmp_path, 4, max_batch_size=2), live, unvalidated=True)
    assert codes(smaller, "error") == ["incompatible-with-live"]
    assert [tritongen.rollback(live).live[0].versions for _ in range(2)] == [(2,), (1,)]


@pytest.mark.server
def test_a_file_that_was_overwritten_is_never_rolled_back_to(live, tmp_path):
    release(scaling(tmp_path, 2), live)
    FileStore(str(live)).put("m/1/model.onnx", linear(tmp_path / "other.onnx", 9 * np.eye(4)))
    assert codes(tritongen.status(live), "error") == ["files-altered"]
    release(tmp_path / "r2", live)
    with pytest.raises(tritongen.Failed, match="changed"):
        tritongen.rollback(live)


def test_rollbacks_do_not_go_round_and_pruning_leaves_the_way_back(tmp_path):
    live = tmp_path / "live"
    for factor in (2, 3, 2):
        release(scaling(tmp_path, factor), live)
    assert [tritongen.rollback(live).live[0].versions for _ in range(2)] == [(2,), (1,)]
    with pytest.raises(tritongen.BadInput, match="no earlier release"):
        tritongen.rollback(live)
    release(scaling(tmp_path, 4), live)
    tritongen.rollback(live)
    release(scaling(tmp_path, 3), live, keep=1, allow_rolled_back=True)
    assert tritongen.rollback(live).live[0].stored_versions == (1, 2)


@pytest.mark.server
def test_an_ensemble_returns_to_a_release_by_its_number_and_needs_its_steps(tmp_path):
    live = tmp_path / "live"
    for factor in (2, 3, 4):
        release(pipeline(tmp_path, factor, factor), live)
    assert tritongen.rollback(live, name="both", release=1, settle=0).passed
    assert (live / "first/4/model.onnx").read_bytes() == (live / "first/1/model.onnx").read_bytes()
    shutil.rmtree(live / "first")
    assert codes(tritongen.status(live), "error") == ["step-version-gone"]
    assert codes(tritongen.rollback(live, name="both", release=2, settle=0), "error") == ["step-version-gone"]
