"""The standard operators that stand for TensorRT's NMS plugins, against the same search in NumPy."""

import numpy as np
import onnx
import pytest
import zoo
from nms_models import BATCHED, EFFICIENT, OUTPUTS, batched_nms, detector, efficient_nms, plugin_alone
from onnx import helper

from tritongen.graph.plugins import plugin_nodes, replace_plugins, why_not_replaced
from tritongen.graph.session import Session


def scene(boxes=(3, 30, 4), scores=(3, 30, 3), anchors=None, scale=1):
    """Of three images, the first has no score above 0.01, and the second only a few above 0.25."""
    rng = np.random.default_rng(1)
    feed = {"boxes": scale * rng.uniform(-0.1, 1.1, boxes), "scores": rng.uniform(0, 1, scores)}
    for image, highest in enumerate([0.01, 0.27][: scores[0] - 1]):
        feed["scores"][image] *= highest
    if anchors:
        feed["anchors"] = rng.uniform(0.1, 1, anchors)
    return {name: array.astype(np.float32) for name, array in feed.items()}


def logits():
    feed = scene()
    return feed | {"scores": np.log(feed["scores"] / (1 - feed["scores"]))}


def assert_same(found, expected):
    for name in OUTPUTS:
        assert found[name].shape == expected[name].shape
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


EFFICIENT_CASES = {
    "centres": (scene(), {}),
    "corners, some the wrong way round": (scene(), {"box_coding": 0}),
    "a short list": (scene(), {"max_output_boxes": 4}),
    "a list longer than the candidates": (scene(), {"max_output_boxes": 200}),
    "a background class": (scene(), {"background_class": 1}),
    "logits": (logits(), {"score_activation": 1}),
    "across classes": (scene(), {"class_agnostic": 1}),
    "a low overlap": (scene(), {"iou_threshold": 0.1}),
    "an overlap that nothing reaches": (scene(), {"iou_threshold": 1.5}),
    "a threshold that nothing reaches": (scene(), {"score_threshold": 1.0}),
    "a threshold so low that rejected boxes are listed": (scene(), {"score_threshold": 0.006, "background_class": 0}),
    "logits with no threshold": (logits(), {"score_threshold": 0.0, "score_activation": 1, "background_class": 2}),
    "a box for each class": (scene(boxes=(3, 30, 3, 4)), {}),
    "a box for each class, across classes": (scene(boxes=(3, 30, 3, 4)), {"class_agnostic": 1}),
    "axes of size 1": (scene(boxes=(3, 30, 1, 4), scores=(3, 30, 3, 1)), {}),
    "shared anchors": (scene(anchors=(1, 30, 4)), {}),
    "anchors of each image, as corners": (scene(anchors=(3, 30, 4)), {"box_coding": 0}),
    "anchors, and a box for each class": (scene(boxes=(3, 30, 3, 4), anchors=(3, 30, 4)), {}),
    "one image and one class": (scene((1, 30, 4), (1, 30, 1)), {}),
}


@pytest.mark.parametrize("case", EFFICIENT_CASES)
def test_efficient_nms(case, save):
    feed, changes = EFFICIENT_CASES[case]
    given = EFFICIENT | {"max_output_boxes": 70} | changes
    found = Session(save(plugin_alone("EfficientNMS_TRT", feed, given)), "m").run(feed)
    assert_same(found, efficient_nms(feed, given))
    assert [found[name].dtype for name in OUTPUTS] == [np.int32, np.float32, np.float32, np.int32]


BATCHED_CASES = {
    "usual": ((3, 30, 1, 4), 1, {}),
    "a box for each class": ((3, 30, 3, 4), 1, {"shareLocation": 0}),
    "few candidates of each class": ((3, 30, 1, 4), 1, {"topK": 6, "keepTopK": 6, "iouThreshold": 0.01}),
    "more candidates than boxes": ((3, 30, 1, 4), 1, {"topK": 99, "keepTopK": 80, "backgroundLabelId": 0}),
    "pixels": ((3, 30, 1, 4), 5, {"isNormalized": 0, "clipBoxes": 0}),
    "pixels, without Caffe's": ((3, 30, 1, 4), 5, {"isNormalized": 0, "caffeSemantics": 0, "iouThreshold": 0.2}),
}


@pytest.mark.parametrize("case", BATCHED_CASES)
def test_batched_nms(case, save):
    shape, scale, changes = BATCHED_CASES[case]
    feed, given = scene(shape, scale=scale), BATCHED | changes
    expected = batched_nms(feed, given)
    found = Session(save(plugin_alone("BatchedNMSDynamic_TRT", feed, given)), "m").run(feed)
    assert_same(found, expected)
    assert found["cls"].dtype == np.float32
    found = Session(save(plugin_alone("BatchedNMS_TRT", feed, given)), "m").run(feed)
    assert_same(found, expected | {"count": expected["count"].ravel()})


def test_the_plugins_differ_exactly_at_their_thresholds(save):
    """The second box overlaps the first by exactly 0.5, and the third scores exactly 0.25."""
    boxes = np.float32([[[[0, 0, 1, 1]], [[0, 0, 1, 0.5]], [[2, 2, 3, 3]]]])
    feed = {"boxes": boxes, "scores": np.float32([[[0.75], [0.5], [0.25]]])}
    efficient = plugin_alone("EfficientNMS_TRT", feed, EFFICIENT | {"box_coding": 0, "max_output_boxes": 3})
    batched = plugin_alone("BatchedNMS_TRT", feed, BATCHED | {"numClasses": 1, "iouThreshold": 0.5, "keepTopK": 3})
    assert Session(save(efficient), "m").run(feed)["conf"].tolist() == [[0.75, 0.25, 0]]
    assert Session(save(batched), "m").run(feed)["conf"].tolist() == [[0.75, 0.5, 0]]


@pytest.mark.parametrize(("copies", "count"), [(4999, 2), (5000, 1)])
def test_efficient_nms_looks_at_only_5000_boxes(copies, count, save):
    boxes = np.float32([[[1, 1, 1, 1]] * copies + [[9, 9, 1, 1]]])
    feed = {"boxes": boxes, "scores": np.linspace(0.9, 0.5, copies + 1, dtype=np.float32).reshape(1, -1, 1)}
    assert Session(save(plugin_alone("EfficientNMS_TRT", feed, EFFICIENT)), "m").run(feed)["count"] == count


@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
def test_every_opset_gets_a_valid_graph(opset, save):
    feed = scene((3, 30, 1, 4))
    for kind, given, answer in [
        ("EfficientNMS_TRT", EFFICIENT, efficient_nms),
        ("BatchedNMSDynamic_TRT", BATCHED, batched_nms),
    ]:
        assert_same(Session(save(plugin_alone(kind, feed, given, opset)), "m").run(feed), answer(feed, given))
    model = detector(opset=opset)
    assert replace_plugins(model) and not plugin_nodes(model)
    onnx.checker.check_model(model, full_check=True)


def test_half_precision_inputs_give_half_precision_outputs(save):
    feed = {name: array.astype(np.float16) for name, array in scene().items()}
    found = Session(save(plugin_alone("EfficientNMS_TRT", feed, EFFICIENT)), "m").run(feed)
    assert found["kept"].dtype == found["conf"].dtype == np.float16
    np.testing.assert_allclose(found["kept"], efficient_nms(feed, EFFICIENT)["kept"], atol=1e-3)


def _not_imported():
    model = detector()
    del model.opset_import[1]
    return model


def _inside_a_branch():
    model = detector()
    node = model.graph.node.pop()
    node.output[:] = [f"inner_{name}" for name in OUTPUTS]
    branch = helper.make_graph([node], "branch", [], [onnx.ValueInfoProto(name=name) for name in node.output])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
    model.graph.node.append(zoo.op("If", "yes", OUTPUTS, then_branch=branch, else_branch=branch))
    return model


@pytest.mark.parametrize(
    "model",
    [detector(domain=""), _not_imported(), detector(background_class=[-1], box_coding=[1]), _inside_a_branch()],
    ids=["no domain", "domain not imported", "lists of one", "inside a branch"],
)
def test_the_forms_that_exporters_write(model, save, tmp_path):
    feed = {"x": np.random.default_rng(0).normal(size=(2, 20, 8)).astype(np.float32)}
    expected = Session(save(detector()), "m").run(feed)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    assert expected["count"].all()
    assert_same(Session(tmp_path / "m.onnx", "m").run(feed), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"clip_boxes": 1}, "does not implement the attribute `clip_boxes`"),
        ({"plugin_version": "2"}, "does not implement `plugin_version` = 2"),
        ({"box_coding": 2}, "does not implement `box_coding` = 2"),
        ({"iou_threshold": 1}, "does not implement `iou_threshold` = 1"),
        ({"box_coding": None}, "lacks the attribute `box_coding`"),
        ({"opset": 10}, "needs opset 11"),
        ({"kind": "EfficientNMSX_TRT"}, "only for EfficientNMS_TRT, "),
    ],
)
def test_what_is_not_implemented_is_not_replaced(changes, reason):
    model = detector(**changes)
    assert reason in why_not_replaced(model.graph.node[-1], model)
    assert not replace_plugins(model)


@pytest.mark.parametrize(("rows", "size"), [(1, 1), ("n", -1)])
def test_output_shapes_that_are_not_declared_are_those_of_the_plugin(rows, size, save):
    model = detector(rows=rows)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    shapes = [tensor.shape for tensor in Session(save(model), "m").outputs]
    assert shapes == [(size, 1), (size, 5, 4), (size, 5), (size, 5)]
