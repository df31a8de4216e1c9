"""facebook/detr-resnet-50 as an ONNX graph, written from its published weights, so that no exporter is needed."""

import json
import struct

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tritongen.graph.node_writer import NodeWriter

WEIGHTS = "https://huggingface.co/facebook/detr-resnet-50/resolve/main/model.safetensors"
SIDE, CLASSES, MOST_BOXES = 320, 91, 100
_WIDTH, _HEADS, _GRID = 256, 8, SIDE // 32
_BACKBONE = "model.backbone.conv_encoder.model"


def read_weights(path):
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    data = memoryview(content)[8 + length :]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in json.loads(content[8 : 8 + length]).items()
        if entry.get("dtype") == "F32"
    }


def with_nms(weights, iou=0.5, has_centres=1, class_shift=0):
    """Ends as detectors exported for ONNX Runtime do: one list, of an image's number, a box, a class and a score."""
    net = _Detr(weights)
    op, (boxes, scores) = net.op, net.boxes_and_scores()
    by_class = op("Transpose", scores, perm=[0, 2, 1])
    kept = op("NonMaxSuppression", boxes, by_class, [MOST_BOXES], [iou], [0.3], center_point_box=has_centres)
    picked = op("GatherND", boxes, op("Gather", kept, [0, 2], axis=1))
    if has_centres:
        centres, halves = op.part(picked, 0, 2), op("Mul", op.part(picked, 2, 4), 0.5)
        picked = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=1)
    numbers = op("Cast", kept, to=TensorProto.FLOAT)
    classes, score = op("Add", op.part(numbers, 1, 2), float(class_shift)), op("GatherND", by_class, kept)
    columns = [op.part(numbers, 0, 1), picked, classes, op("Unsqueeze", score, [1])]
    op.nodes.append(helper.make_node("Concat", columns, ["detections"], "detections", axis=1))
    return net.model([("detections", TensorProto.FLOAT, ["found", 7])])


def with_plugin(weights, iou=0.5, has_centres=1, class_shift=0):
    """Ends as detectors exported for TensorRT do."""
    net = _Detr(weights)
    op, (boxes, scores) = net.op, net.boxes_and_scores()
    if class_shift:
        scores = op("Pad", scores, [0, 0, class_shift, 0, 0, 0])
    outputs = [
        ("num_dets", TensorProto.INT32, ["batch", 1]),
        ("det_boxes", TensorProto.FLOAT, ["batch", MOST_BOXES, 4]),
        ("det_scores", TensorProto.FLOAT, ["batch", MOST_BOXES]),
        ("det_classes", TensorProto.INT32, ["batch", MOST_BOXES]),
    ]
    attributes = {"iou_threshold": iou, "score_threshold": 0.3, "max_output_boxes": MOST_BOXES}
    attributes |= {"box_coding": has_centres, "background_class": -1, "score_activation": 0, "plugin_version": "1"}
    names = [name for name, _, _ in outputs]
    op.nodes.append(helper.make_node("EfficientNMS_TRT", [boxes, scores], names, "nms", domain="TRT", **attributes))
    return net.model(outputs, helper.make_opsetid("TRT", 1))


class _Detr:
    def __init__(self, weights):
        self.op, self._weights, self._used = NodeWriter("detr"), weights, []

    def model(self, outputs, *imports):
        image = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
        declared = [helper.make_tensor_value_info(*output) for output in outputs]
        graph = helper.make_graph(self.op.nodes, "detr", [image], declared, self._used)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17), *imports], ir_version=8)

    def boxes_and_scores(self):
        """Each box is a centre and a size, in pixels."""
        op, weights = self.op, self._weights
        projection = (self._keep(weights[f"model.input_projection.{part}"]) for part in ("weight", "bias"))
        memory = op("Conv", self._resnet("images"), *projection)
        memory = op("Transpose", op("Reshape", memory, [0, _WIDTH, _GRID**2]), perm=[0, 2, 1])
        places, queries = self._keep(_sine_positions()), self._keep(weights["model.query_position_embeddings.weight"])
        for layer in (f"model.encoder.layers.{index}" for index in range(6)):
            memory = self._feed_forward(self._attend(memory, places, memory, places, f"{layer}.self_attn"), layer)
        x = op("Expand", 0.0, op("Concat", op.size(memory, 0), [100, _WIDTH], axis=0))
        for layer in (f"model.decoder.layers.{index}" for index in range(6)):
            x = self._attend(x, queries, x, queries, f"{layer}.self_attn")
            x = self._feed_forward(self._attend(x, queries, memory, places, f"{layer}.encoder_attn"), layer)
        box = x = self._norm(x, "model.decoder.layernorm")
        for index, activation in enumerate(["Relu", "Relu", "Sigmoid"]):
            box = op(activation, self._linear(box, f"bbox_predictor.layers.{index}"))
        scores = op("Softmax", self._linear(x, "class_labels_classifier"), axis=-1)
        return op("Mul", box, float(SIDE)), op.part(scores, 0, CLASSES)

    def _resnet(self, x):
        op = self.op
        x = op("Relu", self._conv(x, f"{_BACKBONE}.conv1", f"{_BACKBONE}.bn1", 2))
        x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, blocks in enumerate([3, 4, 6, 3], 1):
            for index in range(blocks):
                name, stride = f"{_BACKBONE}.layer{stage}.{index}", 2 if stage > 1 and not index else 1
                y = op("Relu", self._conv(x, f"{name}.conv1", f"{name}.bn1"))
                y = op("Relu", self._conv(y, f"{name}.conv2", f"{name}.bn2", stride))
                x = x if index else self._conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
                x = op("Relu", op("Add", self._conv(y, f"{name}.conv3", f"{name}.bn3"), x))
        return x

    def _conv(self, x, name, norm, stride=1):
        """With its batch normalisation folded in."""
        weights, kernel = self._weights, self._weights[f"{name}.weight"]
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        folded = self._keep(kernel * scale[:, None, None, None]), self._keep(bias)
        return self.op("Conv", x, *folded, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    def _attend(self, x, x_places, memory, memory_places, name):
        op, depth = self.op, _WIDTH // _HEADS

        def heads(tensor, part, order):
            split = op("Reshape", self._linear(tensor, f"{name}.{part}_proj"), [0, 0, _HEADS, depth])
            return op("Transpose", split, perm=order)

        query = op("Mul", heads(op("Add", x, x_places), "q", [0, 2, 1, 3]), depth**-0.5)
        shares = op("Softmax", op("MatMul", query, heads(op("Add", memory, memory_places), "k", [0, 2, 3, 1])), axis=-1)
        mixed = op("Transpose", op("MatMul", shares, heads(memory, "v", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        added = self._linear(op("Reshape", mixed, [0, 0, _WIDTH]), f"{name}.out_proj")
        return self._norm(op("Add", x, added), f"{name}_layer_norm")

    def _feed_forward(self, x, layer):
        added = self._linear(self.op("Relu", self._linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return self._norm(self.op("Add", x, added), f"{layer}.final_layer_norm")

    def _linear(self, x, name):
        product = self.op("MatMul", x, self._keep(self._weights[f"{name}.weight"].T))
        return self.op("Add", product, self._keep(self._weights[f"{name}.bias"]))

    def _norm(self, x, name):
        return self.op("LayerNormalization", x, *(self._keep(self._weights[f"{name}.{p}"]) for p in ("weight", "bias")))

    def _keep(self, array):
        self._used.append(numpy_helper.from_array(array.astype(np.float32), self.op.fresh("weight")))
        return self._used[-1].name


def _sine_positions():
    angles = (np.arange(1, _GRID + 1) / _GRID * 2 * np.pi)[:, None] / 10000 ** (np.arange(64) / 64)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(_GRID, 128)
    return np.concatenate(np.broadcast_arrays(waves[:, None], waves[None]), axis=-1).reshape(-1, _WIDTH)
