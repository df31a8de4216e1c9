import json
from pathlib import Path

import pytest

import tritongen
from tritongen.publishing.destination.history import History
from tritongen.records.model import (
    EnsembleRecord,
    ModelRecord,
    OnnxRecord,
    PythonRecord,
    StepRecord,
    TakenOverOnnxRecord,
    TakenOverRecord,
    as_taken_over,
)
from tritongen.records.releases import LiveDifference

PUBLISHED = Path(__file__).parents[1] / "golden/published-1"
ONNX, ENSEMBLE = (json.loads((PUBLISHED / name / "tritongen.json").read_text()) for name in ("first", "top"))
PYTHON = ENSEMBLE | {"backend": "python", "requirements": ["pillow>=10"]}
STEP = PYTHON | {"step": {"kind": "top_k", "k": 3}}
OLD_RECORDS = [
    (ONNX, OnnxRecord),
    (ENSEMBLE, EnsembleRecord),
    (PYTHON, PythonRecord),
    (STEP, StepRecord),
    (STEP | {"existing": True}, TakenOverRecord),
    (ONNX | {"existing": True, "backend": "python", "calls": ["other"]}, TakenOverOnnxRecord),
]


def opened(stored):
    return ModelRecord.parse(json.dumps(stored), "tritongen.json")


@pytest.mark.parametrize(("stored", "kind"), OLD_RECORDS)
def test_an_old_record_opens_as_its_kind_and_is_written_without_fillers(stored, kind):
    record = opened(stored)
    written = json.loads(record.to_json())
    assert type(record) is kind and opened(written) == record
    assert ("opset" in written["interface"]) == bool(written.get("precision")) == bool(stored["source"])
    assert {key for key in stored.keys() - written.keys() if stored[key]} <= {"precision"}


@pytest.mark.parametrize("stored", [stored for stored, _ in OLD_RECORDS])
def test_taking_over_keeps_every_field(stored):
    record = opened(stored)
    taken_over = as_taken_over(record)
    assert taken_over.is_taken_over and dict(taken_over) | dict(record) == dict(taken_over)


def test_a_precision_that_was_read_from_a_file_stays():
    assert opened(ENSEMBLE | {"existing": True, "backend": "onnxruntime", "precision": "int8"}).precision == "int8"


def test_a_field_of_another_kind_is_not_dropped_in_silence():
    with pytest.raises(tritongen.BadInput, match="'warmup' is a field of another kind"):
        opened(ENSEMBLE | {"warmup": True})


@pytest.mark.parametrize("name", ["first", "top"])
def test_a_history_keeps_the_kinds_of_its_records(name):
    history = History.load(PUBLISHED / name / "tritongen-releases.json")
    assert History.parse(history.to_json(), name) == history


def test_old_results_get_named_gates_and_present_statuses():
    findings = [
        {"code": "speedup-gate", "message": "It has 0.5 times the throughput of base."},
        {"code": "expectation-missed", "message": "`expect: sparse_kernels` on sm86: none."},
    ]
    speedup = {"model": "m", "baseline": "base", "status": "failed", "ratio": 0.5, "interval": [0.4, 0.6]}
    stored = {
        "schema": 1,
        "command": "run",
        "findings": [finding | {"severity": "error", "subject": "m"} for finding in findings],
        "validations": [{"model": "m", "backend": "tensorrt", "device": "A10", "status": "passed"}],
        "speedups": [speedup | {"min_speedup": 1, "concurrency": 1, "pairs": 9}],
    }
    gates = tritongen.Results.parse(json.dumps(stored), "old.json").gates
    assert [(gate.name, gate.device) for gate in gates] == [
        ("speed against base", "A10"),
        ("expect: sparse_kernels", None),
    ]
    difference = {"aspect": "decisions", "status": "not judged", "detail": ""}
    assert LiveDifference.model_validate(difference).status == "not run"
