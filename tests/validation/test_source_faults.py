"""Faults that the source model shares with the served one, in built and in hand-written repositories."""

import onnx
import pytest
from conformance import tensor
from limited_models import batch_norm, only_length, position_table, skip_connection
from support import codes

import tritongen

pytestmark = pytest.mark.server
MODELS = {
    "one": only_length(1),
    "twelve": only_length(12),
    "multiples": skip_connection([32, 32]),
    "maximum": position_table(64),
    "training": batch_norm(training_mode=1),
}


def doubts(results):
    """Return the last check of each model that did not pass."""
    return {
        validation.model: (validation.checks[-1].name, validation.checks[-1].status)
        for validation in results.validations
        if validation.status != "passed"
    }


def test_built_models(save, tmp_path):
    tritongen.build([save(model, name) for name, model in MODELS.items()], tmp_path / "repo", backend="onnxruntime")
    results = tritongen.validate(tmp_path / "repo")
    assert len(results.validations) == len(MODELS)
    assert doubts(results) == {
        "one": ("other sizes", "inconclusive"),
        "training": ("inference mode", "inconclusive"),
    }
    assert results.exit_code == 4


def test_a_repository_that_tritongen_did_not_write(tmp_path):
    configs = dict.fromkeys(MODELS, "max_batch_size: 4")
    configs["fixed"] = "max_batch_size: 4\n" + tensor("input", "x", [12, 4])
    configs["training"] = tensor("input", "x", [-1, 3, 4]) + tensor("output", "y", [-1, 3, 4])
    for name, model in (MODELS | {"fixed": only_length(12)}).items():
        (tmp_path / "repo" / name / "1").mkdir(parents=True)
        onnx.save(model, tmp_path / "repo" / name / "1/model.onnx")
        (tmp_path / "repo" / name / "config.pbtxt").write_text(f'backend: "onnxruntime"\n{configs[name]}')
    results = tritongen.validate(tmp_path / "repo")
    assert len(results.validations) == len(MODELS) + 1
    assert doubts(results) == {
        "one": ("other sizes", "inconclusive"),
        "twelve": ("other sizes", "inconclusive"),
        "training": ("inference mode", "inconclusive"),
    }
    assert codes(results, "warning").count("sizes-limited") == 2
