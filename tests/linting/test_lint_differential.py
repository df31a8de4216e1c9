from mutants import SEEDS, compare


def test_lint_and_triton_agree_on_mutated_configs(tmp_path):
    verdicts = compare(tmp_path, 60, seed=1)
    assert [(refusal, errors) for _, refusal, errors in verdicts[: len(SEEDS)]] == [(None, [])] * len(SEEDS)
    assert [verdict for verdict in verdicts if bool(verdict[1]) != bool(verdict[2])] == []
    assert 10 < sum(bool(refusal) for _, refusal, _ in verdicts) < 55
