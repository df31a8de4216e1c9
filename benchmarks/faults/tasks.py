"""Five trained models, each with its samples and the score that its users would measure with labels.

The scores share no code with tritongen. They say what a fault costs; the judges never see the labels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scenes import scenes

MODELS = Path(__file__).with_name("models")
DIGITS = Path(__file__).parents[2] / "examples/digits"


@dataclass(frozen=True)
class Task:
    name: str
    model: Path
    samples: np.ndarray
    calibration: np.ndarray
    score: Callable[[list], float]
    """From the output for each sample to a share, where higher is better."""
    batches: bool = True


def top_1(labels):
    return lambda outputs: float((np.array(outputs).argmax(1) == labels).mean())


def mean_iou(masks):
    def score(outputs):
        counts = np.bincount((11 * masks + np.array(outputs).argmax(1)).ravel(), minlength=121).reshape(11, 11)
        return float((counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())).mean())

    return score


def neighbour_precision(labels):
    """The share of each sample's five nearest neighbours that show the same digit."""

    def score(outputs):
        vectors = np.nan_to_num(np.array(outputs))
        nearest = np.argsort(3 * np.eye(len(vectors)) - vectors @ vectors.T, axis=1, kind="stable")[:, :5]
        return float((labels[nearest] == labels[:, None]).mean())

    return score


def r_squared(targets):
    return lambda outputs: float(1 - np.square(np.array(outputs)[:, 0] - targets).mean() / targets.var())


def coco_map(boxes):
    from faster_coco_eval import COCO, COCOeval_faster

    def entries(tables, scored):
        return [
            {"image_id": image, "bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": round(rest[-1])}
            | ({"score": rest[0]} if scored else {"area": (x2 - x1) * (y2 - y1), "iscrowd": 0})
            for image, table in enumerate(tables)
            for x1, y1, x2, y2, *rest in np.nan_to_num(table).tolist()
        ]

    def score(outputs):
        truths = [entry | {"id": index} for index, entry in enumerate(entries(boxes, scored=False), 1)]
        if not (found := entries(outputs, scored=True)):
            return 0.0
        ids = {"images": [{"id": n} for n in range(len(boxes))], "categories": [{"id": n} for n in range(10)]}
        truth = COCO(ids | {"annotations": truths})
        evaluation = COCOeval_faster(truth, truth.loadRes(found), "bbox", print_function=lambda *_: None)
        evaluation.run()
        return float(evaluation.stats[0])

    return score


def tasks(seed, pictures=200):
    digits, seen = np.load(DIGITS / "samples.npz"), np.load(DIGITS / "calibration.npz")["image"]
    images, labels = digits["image"], digits["labels"]
    pictures, others = scenes(images, labels, pictures, seed + 1), scenes(seen, np.zeros(len(seen), int), 128, seed + 2)
    patients = np.load(MODELS / "diabetes.npz")
    return [
        Task("classifier", DIGITS / "model.onnx", images, seen, top_1(labels)),
        Task("detector", MODELS / "detector.onnx", pictures.images, others.images, coco_map(pictures.boxes), False),
        Task("segmenter", MODELS / "segmenter.onnx", pictures.images, others.images, mean_iou(pictures.masks)),
        Task("embedder", MODELS / "embedder.onnx", images, seen, neighbour_precision(labels)),
        Task(
            "regressor", MODELS / "regressor.onnx", patients["unseen"], patients["seen"], r_squared(patients["targets"])
        ),
    ]
