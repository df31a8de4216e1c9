"""`validate --record` and `--against`, on the embedded Triton and on one that is reached by URL."""

import json
import shutil
import stat

import numpy as np
import pytest
from small_models import linear, samples, weights, written
from support import ROOT, cli_json, codes
from team_repository import (
    CHANGES,
    changed_copy,
    edit,
    python_model,
    running,
    team_repository,
    traces_of,
)

import tritongen
from tritongen.recording.exchanges import Exchange, read_conversations, write_conversation
from tritongen.recording.folder import open_recording

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("recording")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("team")
    results = tritongen.validate(team_repository(home / "repo"), record=home / "recording")
    assert (results.exit_code, codes(results, "error")) == (4, ["strict"]), results.findings
    return home


def blamed(results):
    return sorted(finding.subject for finding in results.findings if finding.severity == "error")


def by_model(results):
    return {validation.model: validation for validation in results.validations}


def test_a_recording_has_every_model_and_only_its_owner_can_read_it(home):
    index = open_recording(home / "recording").index
    versions = sorted((model.name, model.version) for model in index.models)
    assert versions == sorted([*((folder.name, 1) for folder in (home / "repo").iterdir()), ("scorer", 2)])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [home / "recording", *(home / "recording").iterdir()]}
    assert modes == {0o700, 0o600}


def test_an_unchanged_repository_is_proven_by_its_recording(home):
    status, results = cli_json("validate", home / "repo", "--against", home / "recording")
    assert (status, results["findings"]) == (0, [])
    assert [one["replay"]["answers"] for one in results["validations"]] == ["identical"] * 9
    calls = {one["model"]: one["calls"] for one in results["validations"] if one["calls"]}
    assert calls == {"front": ["ranker_b", "router"], "router": ["ranker_b"]}


def test_each_change_is_blamed_on_the_model_that_changed_first(home, tmp_path):
    changes = ["a step that clips large values", "one weight lost", "a gain of 1% in the older version"]
    changes += ["a stream without its last response", "a state that fades faster"]
    results = tritongen.validate(changed_copy(home / "repo", tmp_path / "r", *changes), against=home / "recording")
    assert blamed(results) == ["ranker_b", "scale", "scorer version 1", "tally", "words"]
    assert set(codes(results, "error")) == {"answers-changed"}
    followers = {name: one.follows_from for name, one in by_model(results).items() if one.follows_from}
    assert followers == {"pipe": ("scale",), "front": ("ranker_b",), "router": ("ranker_b",)}
    message = next(finding.message for finding in results.findings if finding.subject == "ranker_b")
    assert "These follow from it: front, router." in message


@pytest.mark.parametrize("change", ["the ensemble pinned to the older version", "the inner caller raises"])
def test_one_model_is_replayed_with_its_steps_and_callees(home, tmp_path, change):
    name = {"pipe": "pipe", "router": "front"}[culprit := CHANGES[change][0]]
    repository = changed_copy(home / "repo", tmp_path / "r", change)
    assert blamed(tritongen.validate(repository, against=home / "recording", name=name)) == [culprit]


def test_a_server_given_by_url_is_recorded_and_replayed(home, tmp_path):
    repository = changed_copy(home / "repo", tmp_path / "r", "weights rounded to two digits")
    with running(repository, tmp_path / "server") as url:
        tritongen.validate(repository, server=url, record=tmp_path / "live", name="front")
        results = tritongen.validate(repository, server=url, against=home / "recording")
    assert blamed(results) == ["ranker_b"]
    assert blamed(tritongen.validate(home / "repo", against=tmp_path / "live", name="front")) == ["front"]


def test_traces_are_a_recording_and_each_model_takes_its_own(home, tmp_path):
    traces = traces_of(home / "repo", tmp_path)
    same = by_model(tritongen.validate(home / "repo", against=traces))
    assert {name for name, one in same.items() if one.status == "passed"} >= {"pipe", "scale", "front", "words"}
    assert (same["tally"].status, same["front"].sample_origin) == ("not run", "real")
    repository = changed_copy(home / "repo", tmp_path / "r", "a step without its offset", "a stream in another order")
    assert blamed(tritongen.validate(repository, against=traces)) == ["scale", "words"]
    with_data = by_model(tritongen.validate(home / "repo", data=traces))
    origins = {name: one.sample_origin for name, one in with_data.items()}
    assert [origins[name] for name in ("pipe", "scorer", "front", "tally")] == ["real", "real", "real", "generated"]
    assert with_data["front"].checks[0].samples == 60


def noisy_models(root, offset):
    python_model(root / "noisy", f"return reply(x[:, :3] + {offset} + 1e-3 * np.random.randn(len(x), 3))")
    return python_model(root / "random", f"return reply(x[:, :3] + {40 * offset} + np.random.randn(len(x), 3))")


def test_noise_is_the_yardstick_and_random_answers_are_compared_by_distribution(tmp_path):
    recorded = tritongen.validate(noisy_models(tmp_path / "old", 0), record=tmp_path / "recording")
    assert {one.status for one in recorded.validations} == {"inconclusive"}
    same = by_model(tritongen.validate(tmp_path / "old", against=tmp_path / "recording"))
    assert [(one.status, one.replay.answers) for one in same.values()] == [
        ("passed", "within its noise"),
        ("inconclusive", "random"),
    ]
    moved = tritongen.validate(noisy_models(tmp_path / "new", 0.05), against=tmp_path / "recording")
    assert blamed(moved) == ["noisy", "random"]
    assert "their distribution has changed" in by_model(moved)["random"].replay.detail


def typed(root, datatype, factor=2):
    python_model(root / "m", f'return pb.InferenceResponse([pb.Tensor("y", {factor} * x[:, :3])])')
    config = root / "m/config.pbtxt"
    config.write_text(config.read_text().replace("FP32", datatype))
    return root


def test_int32_is_carried_over_to_int64_and_another_interface_is_refused(tmp_path):
    data = samples(tmp_path / "d.npz", x=np.arange(80, dtype=np.int32).reshape(20, 4))
    tritongen.validate(typed(tmp_path / "old", "INT32"), data=data, record=(recording := tmp_path / "recording"))
    results = tritongen.validate(typed(tmp_path / "new", "INT64"), against=recording)
    assert (results.exit_code, codes(results)) == (0, ["interface-changed"])
    assert "the input 'x' was INT32 and is INT64" in results.findings[0].message
    assert blamed(tritongen.validate(typed(tmp_path / "wrong", "INT64", 3), against=recording)) == ["m"]
    with pytest.raises(tritongen.BadInput, match="another interface: the input 'x' was INT32 and is FP32"):
        tritongen.validate(typed(tmp_path / "other", "FP32"), against=recording)


def test_a_model_whose_source_is_lost_is_published_on_its_recording(tmp_path):
    source = linear(tmp_path / "m.onnx", weights(4, 3))
    tritongen.build(source, tmp_path / "r", backend="onnxruntime", precision="fp16")
    source.unlink()
    assert tritongen.validate(tmp_path / "r", record=tmp_path / "recording").exit_code == 4
    assert not tritongen.publish(tmp_path / "r", tmp_path / "live").passed
    assert tritongen.validate(tmp_path / "r", against=tmp_path / "recording").passed
    assert tritongen.publish(tmp_path / "r", tmp_path / "live").passed


def test_matching_the_recording_of_a_wrong_model_proves_nothing(tmp_path):
    tritongen.build(linear(tmp_path / "m.onnx", weights(4, 3)), tmp_path / "r", backend="onnxruntime")
    linear(tmp_path / "r/m/1/model.onnx", weights(4, 3, seed=1))
    assert tritongen.validate(tmp_path / "r", record=tmp_path / "recording").exit_code == 1
    assert tritongen.validate(tmp_path / "r", against=tmp_path / "recording").exit_code == 4
    tritongen.build(tmp_path / "m.onnx", tmp_path / "r", backend="onnxruntime")
    (validation,) = tritongen.validate(tmp_path / "r", against=tmp_path / "recording").validations
    assert (validation.status, validation.replay.nearer) == ("failed", "new")


def test_what_is_no_longer_served_or_was_not_recorded_is_not_proven(home, tmp_path):
    shutil.copytree(home / "repo/scorer", tmp_path / "r/scorer")
    edit("scorer/config.pbtxt", "all {}", "latest { num_versions: 1 }", tmp_path / "r")
    python_model(tmp_path / "r/added", "return reply(x[:, :3])")
    results = tritongen.validate(tmp_path / "r", against=home / "recording")
    assert (results.exit_code, by_model(results)["added"].status) == (4, "not run")
    assert {"scorer", "pipe"} <= {caveat.subject for caveat in results.caveats}


def cut_short(folder):
    (folder / "1.pb").write_bytes((folder / "1.pb").read_bytes()[:-5])


def newer(folder):
    index = json.loads((folder / "recording.json").read_text())
    written(folder / "recording.json", json.dumps(index | {"schema": 2}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short, "was cut short or changed"),
        (lambda folder: (folder / "2.pb").unlink(), "is missing"),
        (lambda folder: (folder / "recording.json").unlink(), "not a recording, or only a part of one"),
        (lambda folder: written(folder / "recording.json", '{"schema": 1, "mod'), "not valid JSON"),
        (newer, "format version 2"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_damaged_recording_is_refused(home, tmp_path, damage, message):
    damage(shutil.copytree(home / "recording", tmp_path / "copy"))
    with pytest.raises(tritongen.BadInput, match=message):
        tritongen.validate(home / "repo", against=tmp_path / "copy")


def test_options_that_would_lose_a_recording_or_do_nothing_are_refused(home):
    for options, message in [
        ({"record": home / "recording"}, "exists already"),
        ({"record": home / "repo/inside"}, "inside the repository"),
        ({"against": home / "recording", "data": home / "d.npz"}, "--data: --against sends saved requests"),
    ]:
        with pytest.raises(tritongen.BadInput, match=message):
            tritongen.validate(home / "repo", **options)


def test_every_type_survives_the_file(tmp_path):
    request = {
        "text": np.array([[b"\xff\x00", b""]], object),
        "half": np.float16([[1.5]]),
        "none": np.zeros((0, 2), bool),
    }
    steps = [Exchange(request, [], None, is_sample=False), Exchange(request, [request, request], [])]
    with (tmp_path / "1.pb").open("wb") as file:
        write_conversation(file, steps)
        write_conversation(file, steps[1:])
    first, second = read_conversations(tmp_path / "1.pb")
    assert [(len(one.responses), one.repeated, one.is_sample) for one in first] == [(0, None, False), (2, [], True)]
    np.testing.assert_equal(second[0].responses[1], request)
    assert [array.dtype for array in second[0].request.values()] == [array.dtype for array in request.values()]


def test_a_recording_of_format_1_opens_whole():
    recording = open_recording(ROOT / "tests/golden/recording-1")
    (model,) = recording.index.models
    exchanges = [exchange for conversation in recording.conversations(model) for exchange in conversation]
    assert (model.name, len(exchanges), model.requests) == ("m", 29, 29)
    assert all(np.array_equal(one.responses[0]["y"], 2 * one.request["x"][:, :3]) for one in exchanges)
