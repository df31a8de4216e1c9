"""The arithmetic of the steps that follow a model."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np


def pool(states: Any, mask: Any, pooling: str, prompt_tokens: int | None = None) -> Any:
    """Pool `states`, which is [rows, tokens, width]. `mask` is 0 where a token is padding, or None if none is."""
    if mask is not None and mask.shape != states.shape[:2]:
        raise ValueError(f"the mask has the shape {list(mask.shape)}, and the vectors {list(states.shape)}")
    rows = states if mask is None or pooling == "cls" else [row[used != 0] for row, used in zip(states, mask)]
    return np.stack([_pooled(row, pooling, min(prompt_tokens or 0, len(row) - 1)) for row in rows])


def _pooled(row: Any, pooling: str, first: int) -> Any:
    tokens = row[first:].astype(np.float64)
    if pooling in ("cls", "last"):
        return tokens[0 if pooling == "cls" else -1]
    if pooling == "max":
        return tokens.max(axis=0)
    if pooling == "weighted_mean":
        return np.average(tokens, axis=0, weights=np.arange(first, len(row)) + 1)
    return tokens.sum(axis=0) / (len(tokens) if pooling == "mean" else np.sqrt(len(tokens)))


def normalize(vectors: Any) -> Any:
    wide = vectors.astype(np.float64)
    return wide / np.maximum(np.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)


def softmax(scores: Any) -> Any:
    powers = np.exp(scores.astype(np.float64) - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(scores: Any) -> Any:
    return np.exp(-np.logaddexp(0, -scores.astype(np.float64)))


def top_k(scores: Any, k: int, names: Sequence[str]) -> dict[str, Any]:
    """Return the `k` best classes with their scores. On a tie, the lower class comes first."""
    classes = np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :k]
    best = {"classes": classes, "scores": np.take_along_axis(scores, classes, axis=-1)}
    return {**best, "labels": np.array(names, object)[classes]} if names else best
