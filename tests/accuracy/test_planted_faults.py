"""The quick part of benchmarks/bench_faults.py: every kind of fault, in five trained models, at the loosest limits."""

from dataclasses import replace

import pytest
from injector import FAULTS
from tasks import tasks
from trials import Trials, scores_of

KINDS = {
    "classifier": "classes",
    "detector": "detections",
    "segmenter": "mask",
    "embedder": "embedding",
    "regressor": "regression",
}


@pytest.mark.parametrize("name", KINDS)
def test_harmful_faults_fail_and_right_conversions_pass(name, tmp_path):
    task = next(task for task in tasks(seed=0, pictures=60) if task.name == name)
    trials = Trials(replace(task, calibration=task.calibration[:96]), tmp_path, seed=0)
    right = list(trials.conversions(1, [("fp16", "max"), ("int8", "max")]))
    assert [(trial.is_harmful, scores_of(trial)[0].passed) for trial in right] == [(False, True)] * 2
    assert scores_of(right[0])[0].kind == KINDS[name]

    harmful = [trial for trial in trials.faults("int8", FAULTS, [1.0]) if trial.is_harmful]
    assert len(harmful) >= 10
    assert [trial.what for trial in harmful if scores_of(trial)[0].passed] == []

    mildest = min(harmful, key=lambda trial: trial.cost)
    assert [trials.validated(trial).validations[0].status for trial in (right[1], mildest)] == ["passed", "failed"]
