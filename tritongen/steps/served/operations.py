"""The arithmetic of the steps that follow a model."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np


def pool(states: Any, mask: Any, pooling: str) -> Any:
    """`states` is [rows, tokens, width]. `mask` is 0 where a token is padding, or None if none is."""
    if mask is not None and mask.shape != states.shape[:2]:
        raise ValueError(f"the mask has the shape {list(mask.shape)}, and the vectors {list(states.shape)}")
    rows = states if mask is None or pooling == "cls" else [row[used != 0] for row, used in zip(states, mask)]
    if pooling in ("cls", "last"):
        return np.stack([row[0 if pooling == "cls" else -1] for row in rows])
    return np.stack([row.mean(axis=0, dtype=np.float64) if pooling == "mean" else row.max(axis=0) for row in rows])


def normalize(vectors: Any) -> Any:
    wide = vectors.astype(np.float64)
    return wide / np.maximum(np.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)


def softmax(scores: Any) -> Any:
    powers = np.exp(scores.astype(np.float64) - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def top_k(scores: Any, k: int, names: Sequence[str]) -> dict[str, Any]:
    """Of classes with equal scores, the lower comes first."""
    classes = np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :k]
    best = {"classes": classes, "scores": np.take_along_axis(scores, classes, axis=-1)}
    return {**best, "labels": np.array(names, object)[classes]} if names else best
