"""A bad value is blamed on the flag that was typed, and not on the spec's key behind it."""

import pytest
from support import DIGITS, ROOT, cli_json

pytestmark = pytest.mark.server
REPOSITORY, MODEL = ROOT / "model_repos/example", DIGITS / "model.onnx"


@pytest.mark.parametrize(
    ("command", "source", "flag", "value"),
    [
        ("bench", REPOSITORY, "--seconds", "-1"),
        ("bench", REPOSITORY, "--max-p99", "0"),
        ("bench", REPOSITORY, "--protocol", "smtp"),
        ("build", MODEL, "--method", "foo"),
        ("build", MODEL, "--build-timeout", "-1"),
        ("build", MODEL, "--precision", "fp17"),
        ("build", MODEL, "--shape", "image=1xbad"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_error_names_the_flag(command, source, flag, value, tmp_path):
    status, results = cli_json(command, source, flag, value, cwd=tmp_path)
    assert status == 2
    assert [(finding["code"], finding["subject"]) for finding in results["findings"]] == [("option-invalid", flag)]
    assert "max_" not in results["findings"][0]["message"]
    assert list(tmp_path.iterdir()) == []
