"""One fault, planted in a sound pipeline, gives one error, for the model that has it."""

import shutil

import pytest
from zoo import io, model, op

import tritongen

ADD = model([op("Add", "a b", "sum")], [io("a", ["N", 4]), io("b", ["N", 4])], [io("sum", ["N", 4])])
CONFIGS = {
    "add": """platform: "onnxruntime_onnx"
max_batch_size: 8
input { name: "a" data_type: TYPE_FP32 dims: [4] }
input { name: "b" data_type: TYPE_FP32 dims: [4] }
output { name: "sum" data_type: TYPE_FP32 dims: [4] }
dynamic_batching { preferred_batch_size: [4] }
model_warmup { name: "w" batch_size: 1
  inputs { key: "a" value { data_type: TYPE_FP32 dims: [4] zero_data: true } }
  inputs { key: "b" value { data_type: TYPE_FP32 dims: [4] zero_data: true } } }
""",
    "post": """backend: "python"
max_batch_size: 16
input { name: "in" data_type: TYPE_FP32 dims: [4] }
input { name: "raw" data_type: TYPE_FP32 dims: [4] }
output { name: "out" data_type: TYPE_FP32 dims: [4] }
""",
    "pipe": """platform: "ensemble"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [4] }
input { name: "bias" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [4] }
ensemble_scheduling {
  step { model_name: "add" model_version: -1 input_map { key: "a" value: "x" } input_map { key: "b" value: "bias" }
    output_map { key: "sum" value: "middle" } }
  step { model_name: "post" model_version: -1 input_map { key: "in" value: "middle" }
    input_map { key: "raw" value: "x" } output_map { key: "out" value: "y" } } }
""",
}
A, X = '"a" data_type: TYPE_FP32 dims: [4]', '"x" data_type: TYPE_FP32 dims: [4]'


@pytest.fixture
def repository(tmp_path):
    for name, config in CONFIGS.items():
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(config)
    (tmp_path / "add/1/model.onnx").write_bytes(ADD.SerializeToString())
    (tmp_path / "post/1/model.py").write_text("class TritonPythonModel: ...")
    return tmp_path


def edit(repository, name, old, new):
    path = repository / name / "config.pbtxt"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def errors(repository, **options):
    return [(f.subject, f.code) for f in tritongen.lint(repository, **options).findings if f.severity == "error"]


@pytest.mark.server
def test_the_pipeline_is_sound(repository):
    assert tritongen.lint(repository, triton="25.06").findings == ()


@pytest.mark.parametrize(
    ("name", "old", "new", "code"),
    [
        ("add", A, A.replace("FP32", "FP16"), "type-mismatch"),
        ("add", A, A.replace("[4]", "[5]"), "dims-mismatch"),
        ("add", A, A.replace("[4]", "[0]"), "dims-invalid"),
        ("add", A, A + " reshape { shape: [5] }", "dims-mismatch"),
        ("add", A, '"a" dims: [4]', "tensor-incomplete"),
        ("add", 'name: "a"', 'name: "A"', "tensor-unknown"),
        ("add", 'name: "a"', "", "tensor-unknown"),
        ("add", 'name: "sum"', 'name: "total"', "tensor-unknown"),
        ("add", f"input {{ name: {A} }}", "", "tensor-missing"),
        ("add", "max_batch_size: 8", "max_batch_size: -1", "max-batch-size"),
        ("add", CONFIGS["add"], 'platform: "onnx"', "backend-pair"),
        ("post", "dims: [4]", "dims: [0]", "dims-invalid"),
        ("pipe", 'platform: "ensemble"', "", "ensemble-config"),
        ("pipe", 'platform: "ensemble"', 'platform: "ensembel"', "backend-pair"),
        ("pipe", "max_batch_size: 8", "max_batch_size: 32", "ensemble-batch-size"),
        ("pipe", X, X.replace("FP32", "FP16"), "ensemble-type"),
        ("pipe", X, X.replace("[4]", "[5]"), "ensemble-shape"),
        ("pipe", X, '"x" data_type: TYPE_FP32', "tensor-incomplete"),
        ("pipe", 'name: "x"', "", "tensor-incomplete"),
        ("pipe", 'name: "x"', 'name: "X"', "ensemble-tensor"),
        ("pipe", 'name: "y"', 'name: "Y"', "ensemble-tensor"),
        ("pipe", 'key: "a"', 'key: "A"', "ensemble-mapping"),
        ("pipe", 'value: "bias"', 'value: "bais"', "ensemble-tensor"),
        ("pipe", 'value: "middle"', 'value: "midle"', "ensemble-tensor"),
        ("pipe", 'value: "middle"', 'value: "y"', "ensemble-tensor"),
        ("pipe", 'value: "bias"', 'value: "y"', "ensemble-tensor"),
        ("pipe", 'input_map { key: "b" value: "bias" }', "", "ensemble-mapping"),
        ("pipe", 'input_map { key: "a" value: "x" } input_map { key: "b" value: "bias" }', "", "ensemble-step"),
        ("pipe", 'model_name: "add"', 'model_name: "ad"', "ensemble-model-missing"),
    ],
)
def test_one_wrong_field(name, old, new, code, repository):
    edit(repository, name, old, new)
    assert errors(repository) == [(name, code)]


def test_a_step_whose_file_is_fetched_later(repository):
    edit(repository, "add", CONFIGS["add"], "max_batch_size: 8")
    (repository / "add/1/model.onnx").unlink()
    assert errors(repository) == [("add", "backend-missing")]
    shutil.rmtree(repository / "add/1")
    assert errors(repository) == [("add", "version-missing")]


def test_a_step_that_lists_no_tensors(repository):
    edit(repository, "post", CONFIGS["post"], 'backend: "python"')
    assert errors(repository) == [("pipe", "ensemble-mapping")]


def test_ensembles_that_contain_each_other(repository):
    shutil.copytree(repository / "pipe", repository / "other")
    edit(repository, "pipe", 'model_name: "post"', 'model_name: "other"')
    edit(repository, "other", 'model_name: "post"', 'model_name: "pipe"')
    assert errors(repository) == [("other", "ensemble-cycle")]


def test_separate_faults_are_all_reported(repository):
    (repository / "add/1/model.onnx").unlink()
    edit(repository, "pipe", 'key: "a"', 'key: "A"')
    edit(repository, "post", "TYPE_FP32", "TYPE_INT32")
    assert sorted(errors(repository)) == [
        ("add", "model-file-missing"),
        ("pipe", "ensemble-mapping"),
        ("pipe", "ensemble-type"),
    ]


def test_an_ignored_error_hides_no_other(repository):
    edit(repository, "add", '"sum" data_type: TYPE_FP32', '"sum" data_type: TYPE_FP16')
    assert errors(repository, ignore=["type-mismatch"]) == [("pipe", "ensemble-type")]
