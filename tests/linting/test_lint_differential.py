import model_mutants
import native
import pytest
from mutants import SEEDS, compare

pytestmark = pytest.mark.server


def test_lint_and_triton_agree_on_mutated_configs(tmp_path):
    verdicts = compare(tmp_path, 36, seed=1)
    assert [(refusal, errors) for _, refusal, errors in verdicts[: len(SEEDS)]] == [(None, [])] * len(SEEDS)
    assert [verdict for verdict in verdicts if bool(verdict[1]) != bool(verdict[2])] == []
    assert 10 < sum(bool(refusal) for _, refusal, _ in verdicts) < 34


def test_lint_and_the_native_onnx_backend_agree_on_configs_against_models(tmp_path):
    verdicts, seeds = model_mutants.compare_with_models(tmp_path, 300, 1, native.tritonserver()), model_mutants.SEEDS
    assert [(refusal, errors) for _, refusal, errors in verdicts[: len(seeds)]] == [(None, [])] * len(seeds)
    assert [verdict for verdict in verdicts if bool(verdict[1]) != bool(verdict[2])] == []
    refusals = [refusal for _, refusal, _ in verdicts if refusal]
    assert len(refusals) < 270
    for reason in ("dimensions", "datatype", "inputs, model provides", "unexpected inference", "sequence control"):
        assert sum(reason in refusal for refusal in refusals) >= 10, reason
