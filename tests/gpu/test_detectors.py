"""Detectors with TensorRT's own NMS plugins, on Triton's native backend, against their standard operators."""

import native
import pytest
import zoo
from nms_models import BATCHED, OUTPUTS, detector
from onnx import TensorProto as T
from onnx import numpy_helper
from proven import assert_proven, shown
from support import codes

import tritongen

pytestmark = pytest.mark.infrastructure


def batched_detector():
    model = detector(max_output_boxes=BATCHED["keepTopK"])
    model.graph.node.pop()
    model.graph.initializer.append(numpy_helper.from_array(zoo.ints(0, 0, 1, 4), "shared"))
    nms = zoo.op("BatchedNMSDynamic_TRT", "shared_boxes scores", OUTPUTS, domain="TRT", **BATCHED)
    model.graph.node.extend([zoo.op("Reshape", "boxes shared", "shared_boxes"), nms])
    model.graph.output[3].type.tensor_type.elem_type = T.FLOAT
    return model


def run(source, tmp_path, kind="trtexec", **options):
    return shown(tritongen.run(source, tmp_path / "repo", **native.options(kind) | options))


@pytest.mark.parametrize(
    ("model", "kind", "precision"),
    [
        (detector(), "trtexec", "fp32"),
        (detector(), "trtexec", "fp16"),
        (batched_detector(), "api", "fp16"),
        (detector(domain="", background_class=0, box_coding=0, max_output_boxes=20), "api", "fp32"),
        (detector(score_activation=1, score_threshold=0.57, max_output_boxes=20), "trtexec", "fp32"),
        (batched_detector(), "trtexec", "fp32"),
    ],
    ids=["efficient", "fp16", "batched_fp16", "corners", "logits", "batched"],
)
def test_the_plugin_agrees_with_its_replacement(model, kind, precision, save, tmp_path):
    results = run(save(model), tmp_path, kind, precision=precision)
    assert_proven(results)
    assert "plugin-replaced" in codes(results)


def test_a_plugin_with_another_threshold_fails(save, tmp_path):
    results = run(save(detector(iou_threshold=0.7)), tmp_path, reference=save(detector(), "reference"))
    assert results.validations[0].status == "failed"


def test_with_no_reference_the_verdict_is_inconclusive(save, tmp_path):
    """TensorRT disregards an attribute that its plugin does not list."""
    results = run(save(detector(unknown=1)), tmp_path)
    assert results.validations[0].status == "inconclusive" and "reference-none" in codes(results)
