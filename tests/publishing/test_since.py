"""`--name` and `run --since` select models, and `publish` leaves the others alone."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from releases import linear, trained

import tritongen
from tritongen.building.selecting import spec_models
from tritongen.building.spec_digests import spec_digests
from tritongen.spec.load import load_spec
from tritongen.spec.schema import Settings

QUICK = {"backend": "onnxruntime", "concurrency": 1, "bench": {"max_seconds": 0.1, "capacity": False}}


def checkout(folder, first=2, **alone):
    """The ensemble `both` of `first` and `second`, and the model `alone`."""
    folder.mkdir()
    linear(folder / "first.onnx", first * np.eye(4), ("x", "h"))
    linear(folder / "second.onnx", 3 * np.eye(4), ("h", "y"))
    linear(folder / "alone.onnx", np.eye(4))
    models = {name: {"source": f"{name}.onnx"} for name in ("first", "second", "alone")}
    models["alone"] |= alone
    ensembles = {"both": {"steps": [{"model": "first"}, {"model": "second"}]}}
    (folder / "s.yaml").write_text(json.dumps({**QUICK, "models": models, "ensembles": ensembles}))
    return folder / "s.yaml", folder / "repo"


def built(results):
    return sorted({build.model for build in results.builds})


def failures(path):
    return [case.get("name") for case in ElementTree.parse(path).iter("testcase") if case.find("failure") is not None]


def test_name_selects_a_model_with_what_it_needs(tmp_path):
    spec, repository = checkout(tmp_path / "a")
    assert built(tritongen.build(spec, repository, name="both", dry_run=True)) == ["both", "first", "second"]
    assert built(tritongen.build(spec, repository, name="first", dry_run=True)) == ["first"]
    assert built(tritongen.build(spec.with_name("alone.onnx"), repository, name="new", dry_run=True)) == ["new"]
    with pytest.raises(tritongen.BadInput, match="none is named 'bot'"):
        tritongen.build(spec, repository, name="bot")


def test_the_digest_follows_contents_and_not_paths(tmp_path):
    def digest(folder, **overrides):
        spec = load_spec([str(folder / "s.yaml")])
        return spec_digests(spec_models(spec, Settings(**overrides), None)[0], ["alone"], spec)["alone"]

    here, moved = tmp_path / "a", tmp_path / "b"
    checkout(here, labels="labels.txt")
    (here / "labels.txt").write_text("a\nb\nc\nd\n")
    model = onnx.load(here / "alone.onnx")
    onnx.save(model, here / "alone.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    shutil.copytree(here, moved)
    seen = [digest(here)]
    assert seen[0] and digest(moved) == seen[0]
    (moved / "labels.txt").write_text("b\na\nc\nd\n")
    seen.append(digest(moved))
    (moved / "weights").write_bytes(bytes(64))
    seen += [digest(moved), digest(moved, max_drop=0.001), digest(moved, bench={"min_throughput": 5})]
    assert len(set(seen) - {None}) == 5
    (moved / "samples.py").write_text("def batches(): ...")
    assert digest(moved, data=moved / "samples.py:batches") is None


@pytest.mark.server
def test_fresh_checkouts_prove_and_publish_only_what_changed(tmp_path):
    live = tmp_path / "live"
    spec, repository = checkout(tmp_path / "first")
    assert built(tritongen.run(spec, repository, since=live)) == ["alone", "both", "first", "second"]
    assert tritongen.publish(repository, live, settle=0).passed

    spec, repository = checkout(tmp_path / "same")
    nothing = tritongen.run(spec, repository, since=live)
    assert nothing.passed and not nothing.builds and not repository.exists()
    assert tritongen.compare(spec.with_name("repo-results")).passed
    done = tritongen.publish(repository, live, output=tmp_path / "junit.xml")
    assert done.passed and "nothing to publish" in done.findings[0].message and not failures(tmp_path / "junit.xml")
    with pytest.raises(tritongen.BadInput, match="no such model repository"):
        tritongen.publish(repository, tmp_path / "elsewhere")
    tritongen.build(spec, repository)
    assert tritongen.publish(repository, live).passed

    spec, repository = checkout(tmp_path / "step", first=5)
    assert built(tritongen.run(spec, repository, since=live, dry_run=True)) == ["both", "first", "second"]

    # A new limit leaves the files as they are, and still has to be proven, but only once.
    spec, repository = checkout(tmp_path / "limit", time_budget=500)
    tritongen.build(spec, repository, name="alone")
    assert tritongen.publish(repository, live, results=tmp_path / "first/repo-results").passed
    assert built(tritongen.run(spec, repository, since=live)) == ["alone"]
    assert tritongen.publish(repository, live).passed
    assert not tritongen.run(spec, repository, since=live).builds
    assert {len(model.history) for model in tritongen.status(live).live} == {1}


@pytest.mark.server
def test_a_release_without_proof_is_selected_and_gives_no_evidence(tmp_path):
    spec, repository = checkout(tmp_path / "a")
    tritongen.build(spec, repository, name="alone")
    assert tritongen.publish(repository, tmp_path / "live", unvalidated=True).passed
    assert built(tritongen.run(spec, repository, name="alone", since=tmp_path / "live", dry_run=True)) == ["alone"]
    assert not tritongen.publish(repository, tmp_path / "live").passed


@pytest.mark.server
def test_a_worse_retrain_fails_in_junit_beside_its_validation(tmp_path):
    live, junit, comment = tmp_path / "live", tmp_path / "junit.xml", tmp_path / "comment.md"
    assert tritongen.publish(trained(tmp_path, "good", np.eye(4)), live).passed
    worse = trained(tmp_path, "worse", np.eye(4)[[1, 0, 2, 3]])
    assert tritongen.publish(worse, live, dry_run=True, output=[junit, comment]).exit_code == 1
    assert "accuracy against the live model" in failures(junit) and "fp32 on cpu" in junit.read_text()
    assert "### Matrix" in comment.read_text() and "### Against what is live" in comment.read_text()
    tritongen.report(f"{worse}-results", tmp_path / "again.xml")
    assert failures(tmp_path / "again.xml") == failures(junit)
