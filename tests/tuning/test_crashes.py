"""`tune` on a server that really dies: the model sends SIGSEGV to the server that the test started."""

import pytest
from support import codes, config_of
from timed_model import TENSORS

import tritongen
from tritongen.records.results import Setting, Trial
from tritongen.tuning import search, tuner
from tritongen.tuning import task as workflow
from tritongen.tuning.crashes import crash_against

SOURCE = """
import json, os, signal, time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.instances = json.loads(args["model_config"])["instance_group"][0]["count"]
        self.requests = 0

    def execute(self, requests):
        self.requests += 1
        if {condition}:
            os.kill(os.getppid(), signal.SIGSEGV)
            time.sleep(60)
        time.sleep(0.01)
        return [pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())]) for request in requests]
"""
OPTIONS = {"concurrency": 4, "bench": {"max_seconds": 0.1}}


def crashing(folder, condition):
    (folder / "m/1").mkdir(parents=True)
    (folder / "m/1/model.py").write_text(SOURCE.format(condition=condition))
    (folder / "m/config.pbtxt").write_text(f'backend: "python"\nmax_batch_size: 8\n{TENSORS.format(4)}')
    return folder


@pytest.mark.server
def test_the_search_goes_on_after_a_crash_and_never_chooses_its_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "_FINALISTS", (1,))
    repository = crashing(tmp_path / "repo", "self.instances == 4 and self.requests > 6")
    results = tritongen.tune(repository, apply=True, strict=False, **OPTIONS)  # A Python model has no reference.
    (found,) = results.tunings
    (crash,) = (trial for trial in found.trials if trial.crashed)
    assert (crash.setting.instances, results.exit_code) == (4, 0)
    assert found.best.setting.instances != 4 and found.trials[-1].throughput > 0
    assert "killed by SIGSEGV: its top frames were" in crash.failure
    assert "server-died" in codes(results, "warning")
    assert all(group.count != 4 for group in config_of(repository / "m").instance_group)
    assert results.validations[0].status != "failed"


@pytest.mark.server
def test_repeated_crashes_end_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "MOST_CRASHES", 2)
    results = tritongen.tune(crashing(tmp_path / "repo", "True"), **OPTIONS)
    (error,) = (finding for finding in results.findings if finding.code == "server-died")
    assert (results.exit_code, results.tunings) == (1, ())
    assert "ended after 2 crashes" in error.message and "SIGSEGV" in error.message


@pytest.mark.server
def test_a_crash_of_a_server_given_by_url_ends_the_search_at_once(tmp_path):
    repository = crashing(tmp_path / "repo", "self.instances == 2")
    with tritongen.serve(repository) as endpoint:
        results = tritongen.tune(repository, server=f"grpc://{endpoint.grpc}", load=True, **OPTIONS)
    messages = {finding.code: finding.message for finding in results.findings}
    assert (results.exit_code, results.tunings) == (1, ())
    assert "it failed with instances 2" in messages["server-died"]
    assert "did not get its config back" in messages["load-failed"]


@pytest.mark.parametrize(
    ("setting", "is_ruled_out"),
    [
        (Setting(concurrency=64, instances=2, batch_size=8), True),
        (Setting(concurrency=1, instances=2, batch_size=2), False),
        (Setting(concurrency=1, instances=4, batch_size=2), True),
        (Setting(concurrency=1), False),
    ],
)
def test_what_a_crash_rules_out(setting, is_ruled_out):
    def trial(instances, batch_size, **result):
        return Trial(setting=Setting(concurrency=1, instances=instances, batch_size=batch_size), **result)

    trials = [trial(2, 4, throughput=5, p99_ms=2), trial(2, 8, throughput=9, p99_ms=1)]
    trials += [trial(*values, failure="died", crashed=True) for values in ((2, 8), (4, 8), (4, 4))]
    assert bool(crash_against(setting, trials)) == is_ruled_out
    assert search.front(trials) == trials[:1]
