import shutil
import threading

import numpy as np
import pytest
import zoo
from support import codes, snapshot

import tritongen
from tritongen.files.stores import FileStore
from tritongen.repository.listing import list_models


@pytest.fixture
def built(save, tmp_path):
    """A repository whose model multiplies by a factor."""

    def build(factor):
        weights = {"k": np.full(4, factor, np.float32)}
        model = zoo.model([zoo.op("Mul", "x k", "y")], [zoo.io("x", ["N", 4])], [zoo.io("y", ["N", 4])], weights)
        tritongen.build(save(model, f"times{factor}"), tmp_path / f"r{factor}", name="m", backend="onnxruntime")
        return tmp_path / f"r{factor}"

    return build


@pytest.mark.server
def test_only_the_very_files_that_were_validated_are_published(built, tmp_path):
    first, target = built(2), tmp_path / "live"
    assert codes(tritongen.publish(first, target), "error") == ["not-validated"]
    assert tritongen.validate(first).passed
    assert codes(tritongen.publish(built(3), target, results=tmp_path / "r2-results"), "error") == ["not-validated"]
    assert tritongen.publish(first, target, dry_run=True).passed
    assert not target.exists()
    assert [codes(tritongen.publish(first, target)) for _ in range(2)] == [["published"], ["unchanged"]]
    (first / "m/1/model.onnx").write_bytes(b"other")
    with pytest.raises(tritongen.Failed, match="digest"):
        tritongen.publish(first, target)


def test_a_folder_that_is_not_ours_stays(built, tmp_path):
    (tmp_path / "live/m").mkdir(parents=True)
    (tmp_path / "live/m/config.pbtxt").write_text("theirs")
    with pytest.raises(tritongen.BadInput, match="did not write"):
        tritongen.publish(built(2), tmp_path / "live", unvalidated=True)
    assert snapshot(tmp_path / "live") == {"m/config.pbtxt": b"theirs"}


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
def test_an_object_store_names_a_whole_version_after_every_write(built, store, tmp_path, monkeypatch):
    repositories, served, put = [built(2), built(3)], [], FileStore.put
    factors = {
        (built_repository / "m/1/model.onnx").read_bytes(): int(built_repository.name[1])
        for built_repository in repositories
    }

    one_at_a_time = threading.Lock()

    def put_and_look(place, key, content):
        if served[-1:] == [2] and key.endswith("2/model.onnx") and "cut" not in served:
            served.append("cut")
            raise KeyboardInterrupt
        with one_at_a_time:
            put(place, key, content)
            look()

    def look():
        shutil.rmtree(tmp_path / "mirror", ignore_errors=True)
        if store.exists("store/live/m"):
            store.get("store/live/", f"{tmp_path}/mirror/", recursive=True)
        models = list_models(tmp_path / "mirror") if (tmp_path / "mirror/m").exists() else []
        for model in models:
            assert tritongen.lint(tmp_path / "mirror").passed
            served.append(factors[(model.folder / f"{model.served_versions[0]}/model.onnx").read_bytes()])

    monkeypatch.setattr(FileStore, "put", put_and_look)
    assert tritongen.publish(repositories[0], "s3://store/live", unvalidated=True).passed
    with pytest.raises(KeyboardInterrupt):
        tritongen.publish(repositories[1], "s3://store/live", unvalidated=True)
    again = [tritongen.publish(repositories[1], "s3://store/live", unvalidated=True) for _ in range(2)]
    assert [codes(outcome, "info") for outcome in again] == [["published"], ["unchanged"]]
    assert list(dict.fromkeys(served)) == [2, "cut", 3]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(tritongen.Unavailable, match="credentials"):
        tritongen.publish(repositories[1], "s3://store/live", unvalidated=True)
