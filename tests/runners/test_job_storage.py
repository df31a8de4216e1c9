from tritongen.files.digests import file_digest
from tritongen.runners.kubernetes.storage import Storage
from tritongen.spec.schema import Kubernetes


def test_only_damaged_inputs_are_removed(tmp_path):
    files = {name: tmp_path / name for name in ("whole", "damaged", "lost")}
    for name, path in files.items():
        path.write_text(name)
    digests = {name: file_digest(path) for name, path in files.items()}
    storage, blobs = Storage(Kubernetes(storage=str(tmp_path), volume_claim="shared")), tmp_path / "blobs"
    storage.send("job", files, digests)
    (blobs / digests["damaged"]).write_text("DAMAGED")
    (blobs / digests["lost"]).unlink()
    storage.remove_damaged(digests.values())
    assert [path.name for path in blobs.iterdir()] == [digests["whole"]]
