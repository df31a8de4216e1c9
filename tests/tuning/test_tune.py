import json

import pytest
from support import codes, config_of
from timed_model import write_timed

import tritongen
from tritongen.records.checks import Bench
from tritongen.records.results import Trial
from tritongen.tuning import search, tuner
from tritongen.tuning import task as workflow
from tritongen.tuning.tuner import Tuner

pytestmark = pytest.mark.server
QUICK = {"max_seconds": 0.25}


@pytest.fixture(autouse=True)
def _few_finalists(monkeypatch):
    """Each turn of a finalist is a load, which takes a Python model a second or more."""
    monkeypatch.setattr(tuner, "_FINALISTS", (2,))


def test_the_search_nears_the_best_of_a_queueing_model_in_few_steps():
    def measure(setting):
        batch = min(setting.batch_size, max(1, setting.concurrency // setting.instances))
        seconds = 0.004 + 0.0005 * batch + setting.delay_us / 1e6 * (batch < setting.batch_size)
        rate = min(setting.instances, 2, setting.concurrency) * batch / seconds
        return Trial(setting=setting, throughput=rate, p99_ms=1000 * setting.concurrency / rate)

    sizes = [1, 2, 4, 8, 16]
    space = {"concurrency": [*sizes, 32, 64], "instances": (1, 2, 4), "batch_size": sizes}
    space |= {"delay_us": (0, 200, 2000), "cuda_graphs": (False,)}
    budget, every = Bench(max_p99_ms=10), search.all_settings(space)
    found = search.explore(space, search.climb(space, measure, budget, 3), measure, budget, len(every) // 4)
    assert len(found) <= len(every) // 4
    best = max(search.merit(measure(point), budget) for point in every)
    assert max(search.merit(point, budget) for point in found) >= 0.95 * best
    assert all(a.throughput < b.throughput for a, b in zip(search.front(found), search.front(found)[1:], strict=False))


def test_an_interrupted_search_resumes_and_its_winner_is_written_into_a_hand_written_config(tmp_path, monkeypatch):
    repository, measure, seen = write_timed(tmp_path / "repo/m", 0.02), Tuner._measure, []

    def interrupted(self, setting):
        seen.append(setting)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return measure(self, setting)

    monkeypatch.setattr(Tuner, "_measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tritongen.tune(repository, concurrency=4, bench=QUICK)
    (found,) = tritongen.tune(repository, concurrency=4, bench=QUICK, apply=True).tunings
    assert seen[3] == seen[2] != seen[0]
    assert found.applied and found.best.throughput > 1.5 * found.current.throughput
    assert config_of(repository / "m").instance_group[0].count == found.best.setting.instances > 1
    assert (repository / "m/config.pbtxt").read_text().startswith("# Mine.")
    assert not list(tmp_path.glob("repo-results/*.partial"))


def test_an_unreachable_budget_changes_nothing(tmp_path):
    repository = write_timed(tmp_path / "repo/m", 0.02)
    before = (repository / "m/config.pbtxt").read_text()
    results = tritongen.tune(repository, concurrency=1, bench=QUICK | {"max_p99_ms": 1}, apply=True)
    assert (results.exit_code, codes(results, "error")) == (1, ["budget-unreachable"])
    assert (repository / "m/config.pbtxt").read_text() == before


def test_an_applied_config_survives_an_unchanged_rebuild(zoo_model, tmp_path):
    from tritongen.repository.listing import list_models

    source, repository = zoo_model("plain_batch"), tmp_path / "repo"
    tritongen.build(source, repository, name="m")
    workflow._write_back(list_models(repository)[0], {"instance_group": [{"count": 4}]})
    assert "edit-set-aside" not in codes(tritongen.build(source, repository, name="m"))
    assert config_of(repository / "m").instance_group[0].count == 4
    tritongen.build(source, repository, name="m", max_batch_size=4)
    assert json.loads((repository / "m/tritongen.json").read_text())["tuned"] == {}


def test_someone_elses_server_is_not_reloaded_unasked(tmp_path):
    with pytest.raises(tritongen.BadInput, match="--load"):
        tritongen.tune(tmp_path, server="grpc://127.0.0.1:1")
