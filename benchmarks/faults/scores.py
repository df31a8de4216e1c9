"""The scores that users would decide by. Each function takes the truth, and returns a `Task.score`.

They share no code with tritongen. The `expected_` ones are for samples without true labels: they are model-labelled,
and give the mean score over labels drawn from the FP32 model's own probabilities, which has no sampling noise.
"""

import numpy as np

_TEMPERATURE = 0.05
"""MiniLM was trained to pick a text's partner by the softmax of cosines over this."""


def top_1(labels):
    return lambda outputs: float((outputs[0].argmax(1) == labels).mean())


def mean_iou(masks):
    def score(outputs):
        counts = np.bincount((11 * masks + outputs[0].argmax(1)).ravel(), minlength=121).reshape(11, 11)
        return float((counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())).mean())

    return score


def neighbour_precision(labels):
    """The share of each sample's five nearest neighbours that show the same digit."""

    def score(outputs):
        return float((labels[_nearest(outputs[0])] == labels[:, None]).mean())

    return score


def r_squared(targets):
    return lambda outputs: float(1 - np.square(outputs[0][:, 0] - targets).mean() / targets.var())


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
        if not (found := entries(outputs[0], scored=True)):
            return 0.0
        ids = {"images": [{"id": n} for n in range(len(boxes))], "categories": [{"id": n} for n in range(10)]}
        truth = COCO(ids | {"annotations": truths})
        evaluation = COCOeval_faster(truth, truth.loadRes(found), "bbox", print_function=lambda *_: None)
        evaluation.run()
        return float(evaluation.stats[0])

    return score


def entity_f1(tags):
    """F1 over the words that are part of a name. Tag 0 is outside any name, and -1 marks tokens that do not count."""

    def score(outputs):
        found, truth = outputs[0].argmax(-1)[tags >= 0], tags[tags >= 0]
        return float(2 * ((found == truth) & (truth > 0)).sum() / ((found > 0).sum() + (truth > 0).sum()))

    return score


def expected_top_1(logits):
    chances = _softmax(logits)
    return lambda outputs: float(chances[np.arange(len(chances)), outputs[0].argmax(1)].mean())


def expected_hit_rate(vectors):
    """The chance that a text's partner is among its five nearest neighbours."""
    chances = _softmax((vectors @ vectors.T - 3 * np.eye(len(vectors))) / _TEMPERATURE)
    return lambda outputs: float(np.take_along_axis(chances, _nearest(outputs[0]), 1).sum(1).mean())


def expected_reciprocal_rank(logits, passages):
    """The mean reciprocal rank of the relevant passage. Each run of `passages` rows belongs to one query."""
    chances = _softmax(logits.reshape(-1, passages))

    def score(outputs):
        order = np.argsort(-outputs[0].reshape(-1, passages), axis=1, kind="stable")
        return float((np.take_along_axis(chances, order, 1) / np.arange(1, passages + 1)).sum(1).mean())

    return score


def _nearest(vectors):
    vectors = np.nan_to_num(vectors)
    distances = -vectors @ vectors.T
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, 5, axis=1)[:, :5]


def _softmax(logits):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)
