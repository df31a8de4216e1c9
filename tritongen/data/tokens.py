"""Texts as a model's inputs.

The `tokenize` step serves a copy of this file, so it keeps to Python 3.8 and imports nothing of tritongen's.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from tokenizers import Tokenizer


class TextEncoder:
    def __init__(self, path: Path, max_length: int) -> None:
        """The file's own truncation and padding are set aside: they are often left over from training."""
        content = json.loads(path.read_bytes())
        padding = content.get("padding") or {}
        truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
        loaded: Any = Tokenizer.from_str(json.dumps({**content, "truncation": truncation, "padding": None}))
        # Before 1.0, the library has no `compile`. Those are the versions for Triton's images with Python 3.10.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._max_length = max_length
        ids = [padding.get("pad_id"), *map(self._tokenizer.token_to_id, ("[PAD]", "<pad>"))]
        self._pad_id = next((number for number in ids if number is not None), 0)

    def encode(self, columns: Sequence[Sequence[str | bytes]], multiple: int) -> dict[str, Any]:
        """`columns` holds the texts, and for pairs, their second texts. Rows are padded on the right."""
        texts = [[text.decode() if isinstance(text, bytes) else str(text) for text in column] for column in columns]
        if len({len(column) for column in texts}) > 1:
            raise ValueError(f"there are {len(texts[0])} first texts and {len(texts[1])} second ones")
        encodings = self._tokenizer.encode_batch(list(zip(*texts)) if len(texts) > 1 else texts[0])
        lengths = np.array([len(encoding) for encoding in encodings])
        if not lengths.all():
            raise ValueError("a text has no tokens")
        width = min(-(-lengths.max() // multiple) * multiple, self._max_length)
        is_token = np.arange(width) < lengths[:, None]
        ids, types = np.full(is_token.shape, self._pad_id, np.int64), np.zeros(is_token.shape, np.int64)
        ids[is_token] = np.concatenate([encoding.ids for encoding in encodings])
        types[is_token] = np.concatenate([encoding.type_ids for encoding in encodings])
        return {
            "input_ids": ids,
            "attention_mask": is_token.astype(np.int64),
            "token_type_ids": types,
            "position_ids": np.arange(width) * is_token,
        }
