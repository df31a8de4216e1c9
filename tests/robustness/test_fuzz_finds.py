"""Inputs on which fuzz.py once ended a parser with something other than a clear error."""

import pytest
from fuzz import PARSERS
from support import codes

import tritongen


@pytest.mark.parametrize(("parser", "content", "said"), [("targets", b"\x0c", "empty")])
def test_refused(parser, content, said, tmp_path):
    (tmp_path / "input").write_bytes(content)
    with pytest.raises(tritongen.BadInput, match=said):
        PARSERS[parser](tmp_path / "input")


@pytest.mark.parametrize(
    "content", [b'input { name: "x" data_type:\xff\xff TYPE_FP32 }', b'inupt { name: "\xff" } dims']
)
def test_a_config_that_does_not_parse(content, tmp_path):
    (tmp_path / "input").write_bytes(content)
    PARSERS["config"](tmp_path / "input")
    assert "config-syntax" in codes(tritongen.lint(tmp_path / "repo"), "error")


def test_a_path_that_starts_with_a_tilde_and_names_no_user(tmp_path):
    (tmp_path / "s.yaml").write_text("models: {m: {source: ~model.onnx}}")
    with pytest.raises(tritongen.BadInput, match=r"~model.onnx: There is no such file"):
        tritongen.build(tmp_path / "s.yaml", tmp_path / "repo")
