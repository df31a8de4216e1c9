"""Pictures of up to three handwritten digits, with the box and the pixels of each."""

from typing import NamedTuple

import numpy as np

SIDE = 32
BACKGROUND = 0
"""In a mask, digit d is class d + 1."""


class Scenes(NamedTuple):
    images: np.ndarray
    masks: np.ndarray
    boxes: list
    """For each image, rows of x1, y1, x2, y2 and the digit."""


def scenes(digits, labels, count, seed):
    random = np.random.RandomState(seed)
    images = random.uniform(0, 0.08, (count, 1, SIDE, SIDE)).astype(np.float32)
    masks, boxes = np.full((count, SIDE, SIDE), BACKGROUND), []
    for image, mask in zip(images, masks, strict=True):
        placed = []
        for index in random.randint(len(digits), size=3):
            size = random.randint(9, 14)
            x, y = random.randint(0, SIDE - size + 1, 2)
            if any(x < x2 and x1 < x + size and y < y2 and y1 < y + size for x1, y1, x2, y2, _ in placed):
                continue
            nearest = np.arange(size) * 8 // size
            ink = digits[index, 0][np.ix_(nearest, nearest)]
            image[0, y : y + size, x : x + size] += ink
            mask[y : y + size, x : x + size][ink > 0.3] = labels[index] + 1
            placed.append((x, y, x + size, y + size, labels[index]))
        boxes.append(np.array(placed, np.float32))
    return Scenes(images, masks, boxes)
