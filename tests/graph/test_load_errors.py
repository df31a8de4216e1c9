"""Each way in which ONNX Runtime refuses a model gets the remedy for that cause."""

import numpy as np
import pytest
import zoo
from nms_models import with_domain
from onnx import TensorProto as T

import tritongen
from tritongen.errors import BadInput


def graph(*nodes, kind=T.FLOAT, output=None, shape=("n", 4), domain="", **more):
    model = zoo.model(nodes, [zoo.io("x", shape, kind)], [zoo.io("y", shape, output or kind)], **more)
    return with_domain(model, domain)


def normalizer(locale):
    node = zoo.op("StringNormalizer", "x", "y", case_change_action="LOWER", locale=locale)
    return graph(node, kind=T.STRING, shape=["n"])


def named_alike():
    model = graph(zoo.op("Relu", "x", "a"), zoo.op("Relu", "a", "y"))
    model.graph.node[1].name = model.graph.node[0].name
    return model


RELU, MIXED = zoo.op("Relu", "x", "y"), [zoo.op("Cast", "x", "i", to=T.INT64), zoo.op("Add", "x i", "y")]
CASES = {
    "locale": (normalizer("xx_YY.UTF-8"), "needs the locale xx_YY.UTF-8. Install it"),
    "opset": (graph(RELU, opset=99), "It has opset 99 of ai.onnx. Export it with opset"),
    "IR version": (graph(RELU, ir=99), "Save it with `ir_version`"),
    "custom": (graph(zoo.op("Mine", "x", "y", domain="me"), domain="me"), "If Mine is a TensorRT plugin"),
    "no import": (graph(zoo.op("Mine", "x", "y", domain="me")), "Add the domain 'me'"),
    "later operator": (graph(zoo.op("Gelu", "x", "y")), "Opset 17 has no Gelu"),
    "contrib": (graph(zoo.op("New", "x", "y", domain="com.microsoft"), domain="com.microsoft"), "Upgrade onnxruntime"),
    "ATen": (graph(zoo.op("ATen", "x", "y", domain="org.pytorch.aten"), domain="org.pytorch.aten"), "PyTorch left"),
    "removed": (graph(zoo.op("Upsample", "x x", "y")), "Upsample was removed"),
    "kernel": (graph(zoo.op("Erf", "x", "y"), kind=T.BFLOAT16), "CPU kernels have no Erf"),
    "mixed types": (graph(*MIXED), "inputs of that Add must have one type"),
    "wrong type": (graph(zoo.op("Sigmoid", "x", "y"), kind=T.INT64), "Sigmoid does not take tensor(int64)"),
    "declared type": (graph(RELU, output=T.INT64), "Declare 'y' as tensor(float), or"),
    "shapes": (graph(zoo.op("MatMul", "x w", "y"), weights={"w": np.ones((3, 4), "f")}), "do not fit it"),
    "names": (named_alike(), "a name of its own"),
    "loose end": (graph(zoo.op("Add", "x z", "y")), "breaks ONNX's rules"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_remedy_fits_the_cause(case, save, tmp_path):
    model, remedy = CASES[case]
    with pytest.raises(BadInput) as raised:
        tritongen.build(save(model), tmp_path / "out", backend="onnxruntime")
    found = raised.value.finding
    assert found.code == "onnx-unloadable" and remedy in found.remedy
    assert "onnxruntime_src" not in found.message


def test_the_locale_that_the_remedy_offers_works(save, tmp_path):
    with pytest.raises(BadInput, match=r"`locale` attribute .* such as C\.UTF-8"):
        tritongen.build(save(normalizer("xx_YY")), tmp_path / "out", backend="onnxruntime")
    assert tritongen.build(save(normalizer("C.UTF-8")), tmp_path / "out", backend="onnxruntime").passed


def test_a_broken_graph_is_not_built_as_declared(save, tmp_path):
    with pytest.raises(BadInput, match="must have one type"):
        tritongen.build(save(graph(*MIXED)), tmp_path / "out", backend="tensorrt", arch="sm86", dry_run=True)
