"""COCO mAP, averaged over IoU 0.5 to 0.95."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput
from tritongen.records.checks import Metric

_MOST_DETECTIONS = 100


def detections_of(metric: Metric, outputs: Feed, images: int, subject: str) -> list[Array]:
    """Return a table for each image, with rows of x1, y1, x2, y2, score and category. Unscored padding is dropped."""
    joined = metric.output or (next(iter(outputs)) if len(outputs) == 1 else None)
    names = [joined] if joined else [metric.boxes, metric.scores, metric.classes]
    widths = [6] if joined else [4, 1, 1]
    if any(
        name not in outputs or (width > 1 and outputs[name].shape[-1] != width)
        for name, width in zip(names, widths, strict=True)
    ):
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        message = f"mAP expects the outputs {names}, with {widths[0]} numbers a box; found {shapes}."
        raise BadInput("spec-invalid", subject, message, "Name them with `boxes`, `scores` and `classes`.")
    parts = [
        outputs[name].reshape(images, outputs[name].size // images // width, width)
        for name, width in zip(names, widths, strict=True)
    ]
    kept = (
        rows[(rows[:, 4] > 0) & np.isfinite(rows).all(axis=1)]
        for rows in np.concatenate(parts, axis=2, dtype=np.float64)
    )
    return [rows[np.argsort(-rows[:, 4], kind="stable")[:_MOST_DETECTIONS]] for rows in kept]


def mean_average_precision(
    coco: dict[str, Any], image_ids: Sequence[Any], detections: Sequence[Array], picked: Array
) -> float:
    """Return the mAP of the images at `picked`. An image picked twice counts twice, as the bootstrap needs."""
    from faster_coco_eval import COCO, COCOeval_faster

    by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    truths: list[dict[str, Any]] = []
    predictions = []
    for image, index in enumerate(picked):
        for annotation in by_image[image_ids[index]]:
            box = {
                "bbox": annotation["bbox"],
                "category_id": annotation["category_id"],
                "iscrowd": annotation.get("iscrowd", 0),
            }
            truths.append(
                box | {"id": len(truths) + 1, "image_id": image, "area": annotation["bbox"][2] * annotation["bbox"][3]}
            )
        for x1, y1, x2, y2, score, category in detections[index].tolist():
            predictions.append(
                {"image_id": image, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": round(category)}
            )
    if not predictions or not truths:
        return 0.0
    dataset = COCO(
        {"images": [{"id": n} for n in range(len(picked))], "annotations": truths, "categories": coco["categories"]}
    )
    evaluation = COCOeval_faster(dataset, dataset.loadRes(predictions), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return float(evaluation.stats[0])
