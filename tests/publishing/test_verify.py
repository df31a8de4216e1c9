"""`--verify` against a real Triton, and the commands that read a destination."""

import shutil
import uuid
import zipfile

import numpy as np
import pytest
from bundled import command, documents, pods
from object_store import SECRET
from releases import pipeline, scaling, served, trained
from support import codes

import tritongen
from tritongen.errors import BadInput, Unavailable
from tritongen.publishing.verify.verifier import ANSWERS, SCORES
from tritongen.records.model import ModelRecord


@pytest.mark.server
def test_a_polling_server_is_verified_and_wrong_answers_are_rolled_back(tmp_path):
    live, first = tmp_path / "live", trained(tmp_path, "first", np.eye(4))
    second = trained(tmp_path, "second", 2 * np.eye(4))
    assert tritongen.publish(first, live).passed
    (stored,) = live.rglob("tritongen-answers-*.zip")
    with zipfile.ZipFile(stored) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(row.tobytes() in content for row in np.load(tmp_path / "samples.npz")["x"])

    with tritongen.serve(live, poll=1) as endpoint:
        url = f"grpc://{endpoint.grpc}"
        checked = tritongen.status(live, verify=f"http://{endpoint.http}")
        assert checked.passed and {gate.name for gate in checked.gates} == {ANSWERS, SCORES}
        samples = np.load(tmp_path / "samples.npz")
        np.savez(tmp_path / "drifted.npz", x=samples["x"], labels=np.roll(samples["labels"], 1))
        drifted = tritongen.status(live, verify=url, data=tmp_path / "drifted.npz")
        assert drifted.exit_code == 1 and "score-fell" in codes(drifted)

        # With the first model's answers as its own, the second is a release that the server computes wrongly.
        (answers,) = (tmp_path / "second-results/answers").iterdir()
        shutil.copy(*(tmp_path / "first-results/answers").iterdir(), answers)
        results = tritongen.publish(second, live, verify=url, allow_worse=True, allow_incompatible=True)
        assert results.exit_code == 1 and {"verify-failed", "rolled-back"} <= set(codes(results))
        assert [(gate.version, gate.status) for gate in results.gates] == [(2, "failed"), (1, "passed")]
        assert served(live) == {"m": [1]}

        stored.unlink()
        assert tritongen.status(live, verify=url).exit_code == 4


@pytest.mark.server
def test_a_server_that_does_not_poll_follows_only_with_load(tmp_path):
    live, options = tmp_path / "live", {"unvalidated": True, "allow_incompatible": True, "settle": 0}
    assert tritongen.publish(pipeline(tmp_path, 2, 3), live, **options).passed
    with tritongen.serve(live) as endpoint:
        url, second = f"grpc://{endpoint.grpc}", pipeline(tmp_path, 5, 3)
        assert tritongen.validate(second).passed
        assert tritongen.publish(second, live, **options).passed
        late = tritongen.status(live, verify=url, verify_timeout=0)
        assert late.exit_code == 1 and "release-not-served" in codes(late)
        assert "it serves version 1" in late.gates[0].detail
        assert tritongen.publish(second, live, verify=url, load=True, verify_timeout=20, **options).passed
        # The first release was never validated, so it has no recording.
        back = tritongen.rollback(live, name="both", verify=url, load=True, verify_timeout=20, settle=0)
        assert back.exit_code == 4 and {gate.status for gate in back.gates} <= {"inconclusive", "passed"}
        assert served(live)["first"] == [3]
    with pytest.raises(Unavailable, match="No Triton answers"):
        tritongen.rollback(live, name="both", release=2, verify=url)
    assert served(live)["first"] == [3]


@pytest.mark.parametrize(
    ("options", "flag"),
    [({"load": True}, "--load"), ({"verify": "localhost"}, "--verify"), ({"data": "x.npz"}, "--data")],
)
def test_options_that_would_have_no_effect_are_refused(tmp_path, options, flag):
    with pytest.raises(BadInput, match=flag):
        tritongen.status(tmp_path, **options)


def test_a_bundle_of_a_folder_destination_mounts_and_polls_it(tmp_path):
    live, out = tmp_path / "live", tmp_path / "out"
    assert tritongen.publish(scaling(tmp_path, 2), live, unvalidated=True).passed
    assert tritongen.bundle(live, out, image="triton:own").bundle.destination == str(live)
    assert "--model-control-mode=poll" in command(out) and not list(out.rglob("*.onnx"))
    assert documents(out / "compose.yaml")[0]["services"]["triton"]["volumes"][0]["source"] == str(live)
    assert [pod["volumes"][1]["persistentVolumeClaim"]["claimName"] for pod in pods(out)] == ["live-models"] * 2


@pytest.mark.server
def test_no_command_runs_code_that_the_record_of_a_published_folder_names(tmp_path):
    live = tmp_path / "live"
    assert tritongen.publish(scaling(tmp_path, 2), live, unvalidated=True).passed
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef score(*_): return 1.0\n")
    metric = {"kind": "custom", "function": f"{tmp_path / 'theirs.py'}:score"}
    for path in live.glob("m/**/tritongen.json"):
        path.write_text(
            ModelRecord.model_validate(ModelRecord.load(path).model_dump() | {"metrics": [metric]}).to_json()
        )
    assert [one.status for one in tritongen.validate(live).validations] == ["passed"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.infrastructure
@pytest.mark.xdist_group("store")
def test_commands_read_an_object_store(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    live, repository = f"s3://store/{uuid.uuid4().hex}/prod", scaling(tmp_path, 2)
    path = repository / "m/tritongen.json"
    metric = {"kind": "custom", "function": "only_the_record_names:this"}
    path.write_text(ModelRecord.model_validate(ModelRecord.load(path).model_dump() | {"metrics": [metric]}).to_json())
    assert tritongen.publish(repository, live, unvalidated=True).passed
    assert tritongen.lint(live).checked == 1
    validated = tritongen.validate(live)
    assert [one.status for one in validated.validations] == ["passed"] and validated.repository == live
    assert validated.exit_code == 4 and "recorded-code-not-run" in codes(validated)
    assert list((tmp_path / "prod-results").glob("validate-*.json"))

    assert tritongen.init(live, tmp_path / "project/tritongen.yaml").passed
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert tritongen.build(moved / "tritongen.yaml", moved / "built").passed

    assert tritongen.bundle(live, tmp_path / "out", image="triton:own").passed
    assert not any(SECRET in file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert pods(tmp_path / "out")[0]["containers"][0]["envFrom"] == [{"secretRef": {"name": "prod-storage"}}]
    with tritongen.serve(live, poll=1) as endpoint:
        assert tritongen.publish(
            scaling(tmp_path, 3), live, unvalidated=True, allow_incompatible=True, verify=f"grpc://{endpoint.grpc}"
        ).passed
