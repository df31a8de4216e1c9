"""The quick part of benchmarks/bench_faults.py: every kind of fault, in five trained models, at the loosest limits."""

from contextlib import suppress
from dataclasses import replace

import pytest
import small
from conversions import Conversion, converted
from development import FAULTS
from injector import NotApplicable
from onnx import load
from trials import Trials
from verdicts import judged, validated

pytestmark = pytest.mark.server


@pytest.mark.parametrize("name", small.TASKS)
def test_harmful_faults_fail_and_right_conversions_pass(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGEN_FAULTS_CACHE", str(tmp_path))
    task = small.TASKS[name](96 if name in ("detector", "segmenter") else 600)
    trials = Trials(replace(task, calibration={key: array[:96] for key, array in task.calibration.items()}), tmp_path)
    right = [trials.right(Conversion(precision)) for precision in ("fp16", "int8")]
    for case in right:
        # The detector loses 0.009 in INT8, which these few samples cannot tell from the budget.
        status = "passed" if case.drop < 0.008 else "inconclusive"
        assert (case.group, judged(case.repository, case.answerer()).status) == ("right", status)
    assert converted(trials.task, load(task.model), "int8") == right[1].graph()

    cases = []
    for kind, fault in FAULTS.items():
        with suppress(NotApplicable):
            cases.append(trials.planted(kind, fault, "int8", "strong", 1.0))
    harmful = [case for case in cases if case.is_harmful]
    assert len(harmful) >= 10
    assert [case.kind for case in harmful if judged(case.repository, case.answerer()).status == "passed"] == []

    mildest = min(harmful, key=lambda case: case.drop)
    assert [verdict.status for verdict in validated([right[0], mildest])] == ["passed", "failed"]
