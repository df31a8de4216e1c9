"""Trains the detector, the segmenter, the embedder and the regressor, and writes them into models/.

The classifier is the one in examples/digits. Needs torch, onnx and scikit-learn. Two public data sets are used, as
scikit-learn ships them: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (CC BY 4.0), and the
diabetes data of B. Efron, T. Hastie, I. Johnstone and R. Tibshirani, "Least Angle Regression" (2004).

Every output is named `output`, so that its name tells tritongen nothing about its kind.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from scenes import SIDE, scenes
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional

MODELS = Path(__file__).with_name("models")
STRIDE = 4
GRID = SIDE // STRIDE


def block(inputs, outputs, stride=1):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]


def backbone():
    return [*block(1, 16), *block(16, 32, 2), *block(32, 32), *block(32, 32, 2), *block(32, 32)]


class Detector(nn.Module):
    """For each cell of a grid, ten scores and the distances to the four sides of a box."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*backbone(), nn.Conv2d(32, 14, 1))
        ys, xs = torch.meshgrid(*[(torch.arange(GRID) + 0.5) * STRIDE] * 2, indexing="ij")
        self.register_buffer("centres", torch.stack([xs, ys, xs, ys]).flatten(1))
        self.register_buffer("signs", torch.tensor([[-1.0], [-1], [1], [1]]) * STRIDE)

    def raw(self, images):
        head = self.body(images).flatten(2)
        return (self.centres + self.signs * head[:, 10:]).transpose(1, 2), head[:, :10]

    def forward(self, images):
        boxes, logits = self.raw(images)
        return boxes, logits.sigmoid()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.context, self.detail = nn.Sequential(*backbone()), nn.Sequential(*block(1, 16))
        self.head = nn.Sequential(nn.Conv2d(48, 32, 1), nn.ReLU(), nn.Conv2d(32, 11, 1))

    def forward(self, images):
        context = functional.interpolate(self.context(images), scale_factor=STRIDE, mode="bilinear")
        return self.head(torch.cat([context, self.detail(images)], 1))


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [*block(1, 16), *block(16, 32, 2), nn.Flatten(), nn.Linear(512, 48), nn.ReLU(), nn.Linear(48, 32)]
        self.body = nn.Sequential(*layers)

    def forward(self, images):
        return functional.normalize(self.body(images))


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, features):
        return self.body(features) * 77 + 152


def fit(model, loss_of, count, epochs):
    batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(32)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def export(model, example, name, outputs=("output",), batching=True):
    axes = {tensor: {0: "batch"} for tensor in ("input", *outputs)} if batching else None
    options = {"input_names": ["input"], "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(model, example[:1], MODELS / f"{name}.onnx", opset_version=17, dynamo=False, **options)


def append_suppression(path):
    """The graph then ends in one row for each detection: x1, y1, x2, y2, the score and the digit."""
    model, node = onnx.load(path), helper.make_node
    constants = {"most": [10], "box_index": [0, 2], "class_index": [1], "last": [1]}
    arrays = {name: np.int64(value) for name, value in constants.items()}
    arrays |= {"overlap": np.float32([0.45]), "least": np.float32([0.25])}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    nodes = [
        node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"], "suppress"),
        node("Gather", ["kept", "box_index"], ["box_at"], "box_at", axis=1),
        node("GatherND", ["boxes", "box_at"], ["kept_boxes"], "kept_boxes"),
        node("GatherND", ["scores", "kept"], ["kept_scores"], "kept_scores"),
        node("Unsqueeze", ["kept_scores", "last"], ["score_column"], "score_column"),
        node("Gather", ["kept", "class_index"], ["kept_classes"], "kept_classes", axis=1),
        node("Cast", ["kept_classes"], ["class_column"], "class_column", to=TensorProto.FLOAT),
        node("Concat", ["kept_boxes", "score_column", "class_column"], ["output"], "join", axis=1),
    ]
    model.graph.node.extend(nodes)
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info("output", TensorProto.FLOAT, ["detections", 6]))
    onnx.save(model, path)


def train_detector(pictures):
    model, images = Detector(), torch.from_numpy(pictures.images)
    classes, boxes = torch.zeros(len(images), 10, GRID**2), torch.zeros(len(images), GRID**2, 4)
    for index, placed in enumerate(pictures.boxes):
        for box in torch.from_numpy(placed):
            near = ((model.centres[:2].T - (box[:2] + box[2:4]) / 2).abs() <= 0.75 * STRIDE).all(1)
            classes[index, int(box[4]), near], boxes[index, near] = 1, box[:4]

    def loss_of(rows):
        found, logits = model.raw(images[rows])
        used = classes[rows].any(1)
        scores = functional.binary_cross_entropy_with_logits(logits, classes[rows])
        return 300 * scores + functional.l1_loss(found[used], boxes[rows][used])

    fit(model, loss_of, len(images), 12)
    export(model, images, "detector", ("boxes", "scores"), batching=False)
    append_suppression(MODELS / "detector.onnx")


def train_segmenter(pictures):
    model, images, masks = Segmenter(), torch.from_numpy(pictures.images), torch.from_numpy(pictures.masks)
    fit(model, lambda rows: functional.cross_entropy(model(images[rows]), masks[rows]), len(images), 3)
    export(model, images, "segmenter")


def train_embedder(images, labels):
    model, images, labels = Embedder(), torch.from_numpy(images), torch.from_numpy(labels)

    def loss_of(rows):
        vectors = model(images[rows])
        alike = (labels[rows, None] == labels[None, rows]).float()
        return functional.cross_entropy(vectors @ vectors.T / 0.2, alike / alike.sum(1, keepdim=True))

    fit(model, loss_of, len(images), 6)
    export(model, images, "embedder")


def train_regressor():
    features, targets = (array.astype(np.float32) for array in load_diabetes(return_X_y=True))
    features /= features.std(0)
    model, x, y = Regressor(), torch.from_numpy(features), torch.from_numpy(targets[:, None])
    fit(model, lambda rows: functional.mse_loss(model(x[rows]), y[rows]) / 77**2, 221, 12)
    export(model, x, "regressor")
    np.savez_compressed(MODELS / "diabetes.npz", seen=features[:221], unseen=features[221:], targets=targets[221:])


def main():
    torch.manual_seed(0)
    MODELS.mkdir(exist_ok=True)
    digits = load_digits()
    seen = np.random.RandomState(0).permutation(len(digits.images))[600:]  # The same split as in examples/digits.
    images, labels = (digits.images[seen, None] / 16).astype(np.float32), digits.target[seen]
    pictures = scenes(images, labels, 8000, seed=0)
    train_regressor()
    train_embedder(images, labels)
    train_detector(pictures)
    train_segmenter(pictures)


if __name__ == "__main__":
    main()
