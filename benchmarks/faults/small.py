"""Five small trained models as tasks, all with true labels. `train.py` made four, and examples/digits the fifth.

The data sets have only 600 unseen digits and 221 unseen patients. Copies with a little noise make up the rest.
"""

from pathlib import Path

import numpy as np
from scenes import scenes
from scores import coco_map, mean_iou, neighbour_precision, r_squared, top_1
from tasks import Task

MODELS = Path(__file__).with_name("models")
DIGITS = Path(__file__).parents[2] / "examples/digits"
SAMPLES = 1000


def _padded(samples, truth, count, noise):
    rows = np.arange(count) % len(samples)
    padded = samples[rows]
    copies = padded[len(samples) :]
    copies += noise * np.random.RandomState(0).randn(*copies.shape).astype(np.float32)
    return padded, truth[rows]


def _digits(count):
    unseen = np.load(DIGITS / "samples.npz")
    images, labels = _padded(unseen["image"], unseen["labels"], count, noise=0.1)
    return images.clip(0, 1), labels, np.load(DIGITS / "calibration.npz")["image"]


def _scenes(count):
    images, labels, seen = _digits(600)
    return scenes(images, labels, count, seed=1), {"input": scenes(seen, np.zeros(len(seen), int), 128, seed=2).images}


def classifier(count=SAMPLES):
    images, labels, seen = _digits(count)
    return Task("classifier", DIGITS / "model.onnx", {"image": images}, {"image": seen}, top_1(labels))


def detector(count=SAMPLES):
    pictures, calibration = _scenes(count)
    score = coco_map(pictures.boxes)
    options = {"batches": False, "faults_a_precision": 8, "favoured": ("wrong score threshold",)}
    return Task("detector", MODELS / "detector.onnx", {"input": pictures.images}, calibration, score, **options)


def segmenter(count=SAMPLES):
    pictures, calibration = _scenes(count)
    score = mean_iou(pictures.masks)
    options = {"faults_a_precision": 5, "favoured": ("wrong resampling", "last positions unwritten")}
    return Task("segmenter", MODELS / "segmenter.onnx", {"input": pictures.images}, calibration, score, **options)


def embedder(count=SAMPLES):
    images, labels, seen = _digits(count)
    return Task("embedder", MODELS / "embedder.onnx", {"input": images}, {"input": seen}, neighbour_precision(labels))


def regressor(count=SAMPLES):
    known = np.load(MODELS / "diabetes.npz")
    patients, targets = _padded(known["unseen"], known["targets"], count, noise=0.2)
    return Task(
        "regressor", MODELS / "regressor.onnx", {"input": patients}, {"input": known["seen"]}, r_squared(targets)
    )


TASKS = {function.__name__: function for function in (classifier, detector, segmenter, embedder, regressor)}
