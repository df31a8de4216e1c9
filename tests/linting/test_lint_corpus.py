"""Triton's own config test suite gets Triton's verdicts, for Triton's reasons."""

import re
import shutil

import pytest
from support import codes

import tritongen

pytestmark = pytest.mark.server
# From a phrase of Triton's error to the rule that must catch it.
REASONS = {
    "batch input|source input": "batch-(in|out)put",
    "batch output|target output": "batch-output",
    "sequence batching": "sequence-control",
    "preserve_ordering": "preserve-ordering",
    "priority level": "priority-level",
    "instance group .* (has kind|specifies invalid)": "instance-group",
    "must specify 'data_type'": "tensor-incomplete",
    "non-negative": "max-batch-size",
    "must be integer": "dims-invalid",
    "reshape": "reshape-invalid",
    "circular": "ensemble-cycle",
    "empty backend": "backend-pair",
    "inconsistent shape": "ensemble-shape",
    "inconsistent data type": "ensemble-type",
    "maximum batch size": "ensemble-batch-size",
    "decoupled": "ensemble-decoupled",
    "non-existing|not mapped": "ensemble-mapping",
    "required version|not available": "ensemble-model-missing",
    "must specify '(input_map|output_map|model_name)'": "ensemble-step",
    "must specify 'step'|ensemble scheduling|be specified for ensemble": "ensemble-config",
    "only once|unused|not used|not written": "ensemble-tensor",
}


def rule_for(case):
    expected = (case / "expected").read_text()
    return next(rule for phrase, rule in REASONS.items() if re.search(phrase, expected))


def repository_of(folders, root):
    for folder in folders:
        shutil.copytree(folder, root / folder.name, copy_function=shutil.copyfile)
        (root / folder.name).chmod(0o755)
        (root / folder.name / "1").mkdir(exist_ok=True)
    return root


def errors(repository, **options):
    return [code for code in codes(tritongen.lint(repository, **options), "error") if code != "model-file-missing"]


@pytest.mark.parametrize("platform", ["tensorrt_plan", "onnxruntime_onnx", "pytorch_libtorch"])
def test_configs_that_core_refuses(platform, corpus, tmp_path):
    cases = sorted((corpus / "L0_model_config/noautofill_platform").iterdir())
    for case in cases:
        root = repository_of([case], tmp_path / case.name)
        config = root / case.name / "config.pbtxt"
        config.write_text(f'platform: "{platform}"\n' + re.sub(r"(?m)^platform:.*", "", config.read_text()))
        found = errors(root, autocomplete=False)
        assert any(re.fullmatch(rule_for(case), code) for code in found), (case.name, found)
    assert len(cases) > 20


def test_ensembles_that_core_refuses(corpus, tmp_path):
    cases = sorted((corpus / "L0_model_config/autofill_noplatform/ensemble").iterdir())
    for case in cases:
        found = errors(
            repository_of([path for path in case.iterdir() if path.is_dir()] or [case], tmp_path / case.name)
        )
        assert rule_for(case) in found, (case.name, found)
    assert len(cases) > 10


def test_no_error_for_what_triton_loads(corpus, tmp_path):
    cases = sorted((corpus / "L0_model_config/autofill_noplatform_success").glob("*/*"))
    files = {"onnx": "model.onnx", "tensorrt": "model.plan"}
    for case in (case for case in cases if case.parent.name in (*files, "ensemble")):
        folders = [path for path in case.iterdir() if path.is_dir()] if case.parent.name == "ensemble" else [case]
        root = repository_of(folders, tmp_path / case.parent.name / case.name)
        if case.parent.name in files:  # Only its name is used, to tell the backend.
            (root / case.name / "1" / files[case.parent.name]).touch()
        assert errors(root, ignore=["onnx-invalid", "plan-invalid"]) == [], case
    assert len(cases) > 10


def test_onnx_configs_against_a_model_of_the_suites_shape(corpus, tmp_path):
    import onnx
    from zoo import io, model, op

    expected = {
        "bad_input_dims": "dims-mismatch",
        "bad_output_dims": "dims-mismatch",
        "bad_max_batch_size": "batching-unsupported",
        "too_few_inputs": "tensor-missing",
        "too_many_inputs": "tensor-unknown",
        "unknown_input": "tensor-unknown",
        "unknown_output": "tensor-unknown",
    }
    for name, rule in expected.items():
        root = repository_of([corpus / "L0_model_config/autofill_noplatform/onnx" / name], tmp_path / name)
        shape = [16] if name == "bad_max_batch_size" else ["N", 16]
        nodes = [op("Cast", f"INPUT{n}", f"OUTPUT{n}", to=onnx.TensorProto.INT8) for n in "01"]
        inputs, outputs = (
            [io(f"{role}{n}", shape, kind) for n in "01"] for role, kind in [("INPUT", 6), ("OUTPUT", 3)]
        )
        onnx.save(model(nodes, inputs, outputs), root / name / "1/model.onnx")
        assert rule in errors(root), name
