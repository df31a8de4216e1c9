import pytest
from damage import corrupt
from support import BRIEFLY, codes, config_of, dims_of

import tritongen

STEP = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor({name!r}, {expression})]) for a in arrays]
"""
SPEC = """
backend: onnxruntime
models:
  net: {{source: {source}}}
python_models:
  scale:
    source: scale.py
    config:
      max_batch_size: 16
      input: {{name: raw, data_type: TYPE_UINT8, dims: [4]}}
      output: {{name: x, data_type: TYPE_FP32, dims: [4]}}
  square:
    source: square.py
    config: >
      max_batch_size: 16
      input {{ name: "in" data_type: TYPE_FP32 dims: 3 }}
      output {{ name: "score" data_type: TYPE_FP32 dims: 3 }}
ensembles:
  whole:
    steps: [{{model: front}}, {{model: square, inputs: {{in: y}}}}]
  front:
    steps: [{{model: scale}}, {{model: net}}]
"""


@pytest.fixture
def spec(zoo_model, tmp_path):
    (tmp_path / "scale.py").write_text(STEP.format(name="x", expression="a.astype('float32') - 0.3"))
    (tmp_path / "square.py").write_text(STEP.format(name="score", expression="a * a"))
    (tmp_path / "s.yaml").write_text(SPEC.format(source=zoo_model("plain_batch")))
    return tmp_path / "s.yaml"


@pytest.mark.server
def test_built_and_validated_end_to_end(spec, tmp_path):
    results = tritongen.run(spec, tmp_path / "repo", concurrency=1, bench=BRIEFLY)
    assert results.exit_code == 4, results.findings
    assert {validation.model: validation.status for validation in results.validations} == {
        "net": "passed",
        "front": "inconclusive",  # Nothing says what their Python step should answer.
        "whole": "inconclusive",
    }
    whole = config_of(tmp_path / "repo/whole")
    assert (whole.max_batch_size, dims_of(whole)) == (8, {"raw": [4], "score": [3]})
    assert tritongen.merge(tmp_path / "repo", tmp_path / "copy").passed
    corrupt(tmp_path / "repo/net/1/model.onnx")
    assert "validation-failed" in codes(tritongen.validate(tmp_path / "repo", name="whole"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("model: net", "model: nett", "Did you mean 'net'"),
        ("{in: y}", "{inn: y}", "no input 'inn'"),
        ("model: scale", "model: whole", "contain each other"),
    ],
)
def test_mistakes_write_nothing(old, new, said, spec, tmp_path):
    spec.write_text(spec.read_text().replace(old, new))
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(spec, tmp_path / "repo")
    assert not (tmp_path / "repo").exists()


def test_build_lints_what_it_writes(spec, tmp_path):
    spec.write_text(spec.read_text().replace("TYPE_FP32, dims: [4]", "TYPE_FP16, dims: [4]"))
    results = tritongen.build(spec, tmp_path / "repo")
    assert (results.exit_code, codes(results, "error")) == (1, ["ensemble-type"])
