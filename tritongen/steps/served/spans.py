"""Turns scores for each token into pieces of the text, as the pipelines of Transformers do.

`offsets` is [rows, tokens, 3]: each token's first character, the one after its last, and 1 if it continues a word. A
token that is no part of the text, such as padding, starts at -1.
"""

from __future__ import annotations

import json
from typing import Any, Sequence

import numpy as np

_OUTSIDE = "O"
_LONGEST_ANSWER = 15
"""The most tokens in an answer."""
_CANDIDATES = 12
"""How many of the best spans are widened to whole words. Those that then have the same text add up their scores."""


def entities(logits: Any, offsets: Any, texts: Any, aggregation: str, names: Sequence[str]) -> dict[str, Any]:
    if logits.shape != (*offsets.shape[:2], len(names)):
        raise ValueError(f"the scores have the shape {list(logits.shape)}, not one for each token and class")
    rows = [_entities_of(*row, aggregation, names) for row in zip(logits, offsets, _decoded(texts))]
    return {"entities": np.array([[json.dumps(row, ensure_ascii=False).encode()] for row in rows], object)}


def _entities_of(logits: Any, offsets: Any, text: str, aggregation: str, names: Sequence[str]) -> list[dict[str, Any]]:
    is_text = offsets[:, 0] >= 0
    if not is_text.any():
        return []
    probabilities, offsets = _probabilities(logits[is_text]), offsets[is_text]
    words = np.arange(len(offsets))[:, None] if aggregation == "simple" else _words(offsets)
    groups: list[dict[str, Any]] = []
    for word in words:
        scores = _word_scores(probabilities[word], aggregation)
        name = names[scores.argmax()]
        label = name[2:] if name.startswith(("B-", "I-")) else name
        if not groups or groups[-1]["label"] != label or name.startswith("B-"):
            groups.append({"label": label, "score": [], "start": int(offsets[word[0], 0])})
        groups[-1]["score"].append(scores.max())
        groups[-1]["end"] = int(offsets[word[-1], 1])
    return [
        {**group, "score": round(float(np.mean(group["score"])), 7), "text": text[group["start"] : group["end"]]}
        for group in groups
        if group["label"] != _OUTSIDE
    ]


def _word_scores(tokens: Any, aggregation: str) -> Any:
    if aggregation == "average":
        return tokens.mean(axis=0)
    return tokens[tokens.max(axis=1).argmax() if aggregation == "max" else 0]


def answers(start_logits: Any, end_logits: Any, offsets: Any, contexts: Any) -> dict[str, Any]:
    if not start_logits.shape == end_logits.shape == offsets.shape[:2]:
        raise ValueError(f"the scores have the shape {list(start_logits.shape)}, not one for each token")
    rows = [_answer_of(*row) for row in zip(start_logits, end_logits, offsets, _decoded(contexts))]
    types = {"answer": object, "score": np.float32, "start": np.int64, "end": np.int64}
    return {name: np.array([[row[name]] for row in rows], dtype) for name, dtype in types.items()}


def _answer_of(start_logits: Any, end_logits: Any, offsets: Any, context: str) -> dict[str, Any]:
    is_context = offsets[:, 0] >= 0
    if not is_context.any():
        return {"answer": b"", "score": 0, "start": 0, "end": 0}
    # A model says "no answer" by pointing at [CLS]. That token is never chosen, but it takes its share of the scores.
    competes = is_context | (np.arange(len(offsets)) == 0)
    starts, ends = (_probabilities(logits[competes])[is_context[competes]] for logits in (start_logits, end_logits))
    offsets = offsets[is_context]
    words = [word for word in _words(offsets) for _ in word]
    firsts, lasts = np.nonzero(np.tril(np.triu(np.ones((len(offsets),) * 2, bool)), _LONGEST_ANSWER - 1))
    scores = starts[firsts] * ends[lasts]
    found: dict[str, dict[str, Any]] = {}
    for best in np.argsort(-scores, kind="stable")[:_CANDIDATES]:
        start, end = offsets[words[firsts[best]][0], 0], offsets[words[lasts[best]][-1], 1]
        text = context[start:end]
        candidate = found.setdefault(text.lower(), {"answer": text.encode(), "score": 0, "start": start, "end": end})
        candidate["score"] += scores[best]
    return max(found.values(), key=lambda candidate: candidate["score"])


def _words(offsets: Any) -> Any:
    """Return the indices of each word's tokens."""
    return np.split(np.arange(len(offsets)), np.flatnonzero(offsets[1:, 2] == 0) + 1)


def _probabilities(logits: Any) -> Any:
    if not np.isfinite(logits).all():
        raise ValueError("the model gave NaN or infinity")
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _decoded(texts: Any) -> list[str]:
    return [text.decode() if isinstance(text, bytes) else str(text) for text in texts.flat]
