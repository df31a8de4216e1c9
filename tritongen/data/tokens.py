"""Tokenizes texts into a model's inputs.

The `tokenize` step serves a copy of this file, so it keeps to Python 3.8 and imports nothing of tritongen's.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from tokenizers import Encoding, Tokenizer

HAS_OFFSETS = hasattr(Encoding, "offsets")
NO_OFFSETS = "`entities` and `answer` need the offsets of tokens, which this version of tokenizers does not give."


class TextEncoder:
    def __init__(
        self, path: Path, max_length: int, prompt: str = "", lowercase: bool = False, truncate: bool = True
    ) -> None:
        """Load a tokenizer without the file's truncation and padding, which are often left over from training."""
        content = json.loads(path.read_bytes())
        padding = content.get("padding") or {}
        truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
        content.update(truncation=truncation if truncate else None, padding=None)
        if lowercase:
            normalizers = [{"type": "Lowercase"}, *filter(None, [content.get("normalizer")])]
            content["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        loaded: Any = Tokenizer.from_str(json.dumps(content))
        # From 1.0 on, the library has `compile`, and gives no offsets.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._max_length, self._prompt = max_length, prompt
        self._piece_prefix = content["model"].get("continuing_subword_prefix")
        self._unknown_id = self._tokenizer.token_to_id(content["model"].get("unk_token") or "<unk>")
        added = content.get("added_tokens") or ()
        self._special_ids = {token["id"] for token in added if token.get("special")}
        ids = [padding.get("pad_id"), *map(self._tokenizer.token_to_id, ("[PAD]", "<pad>"))]
        self._pad_id = next((number for number in ids if number is not None), 0)

    def prompt_tokens(self) -> int:
        """Count as Sentence Transformers does: with the special tokens before the prompt, and not the one after it."""
        ids = list(self._tokenizer.encode(self._prompt).ids)
        return len(ids) - 1 if ids and ids[-1] in self._special_ids else len(ids)

    def encode(
        self, columns: Sequence[Sequence[str | bytes]], multiple: int, with_offsets: bool = False
    ) -> dict[str, Any]:
        """Tokenize and pad on the right. `columns` holds the texts, and for pairs, their second texts."""
        texts = [[text.decode() if isinstance(text, bytes) else str(text) for text in column] for column in columns]
        if len({len(column) for column in texts}) > 1:
            raise ValueError(f"there are {len(texts[0])} first texts and {len(texts[1])} second ones")
        texts[0] = [self._prompt + text for text in texts[0]]
        encodings = self._tokenizer.encode_batch(list(zip(*texts)) if len(texts) > 1 else texts[0])
        lengths = np.array([len(encoding) for encoding in encodings])
        if not lengths.all():
            raise ValueError("a text has no tokens")
        if lengths.max() > self._max_length:
            raise ValueError(
                f"row {lengths.argmax()} has {lengths.max()} tokens, and the model takes at most {self._max_length}; "
                "split the text into shorter ones"
            )
        width = min(-(-lengths.max() // multiple) * multiple, self._max_length)
        is_token = np.arange(width) < lengths[:, None]
        ids, types = np.full(is_token.shape, self._pad_id, np.int64), np.zeros(is_token.shape, np.int64)
        ids[is_token] = np.concatenate([encoding.ids for encoding in encodings])
        types[is_token] = np.concatenate([encoding.type_ids for encoding in encodings])
        fields = {
            "input_ids": ids,
            "attention_mask": is_token.astype(np.int64),
            "token_type_ids": types,
            "position_ids": np.arange(width) * is_token,
        }
        if with_offsets:
            fields["offsets"] = np.full((*is_token.shape, 3), -1, np.int64)
            for row, (encoding, text) in enumerate(zip(encodings, texts[-1])):
                fields["offsets"][row, : len(encoding)] = self._offsets(encoding, text, len(texts) - 1)
        return fields

    def _offsets(self, encoding: Any, text: str, sequence: int) -> list[tuple[int, int, int]]:
        """Return each token's start, end, and whether it continues a word. Tokens outside the last text get -1."""
        shift = 0 if sequence else len(self._prompt)
        words = encoding.word_ids
        offsets = []
        tokens = zip(encoding.sequence_ids, encoding.ids, encoding.tokens, encoding.offsets)
        for index, (token_sequence, number, token, (start, end)) in enumerate(tokens):
            if token_sequence != sequence or (shift and end <= shift):
                offsets.append((-1, -1, -1))
                continue
            # Transformers tells words in one way to answer questions, and in two others to find entities.
            if sequence:
                continues = words[index] == words[index - 1]
            elif self._piece_prefix:
                continues = token.startswith(self._piece_prefix)
            else:
                continues = number != self._unknown_id and start > 0 and " " not in text[start - 1 : start + 1]
            offsets.append((max(start - shift, 0), end - shift, int(continues)))
        return offsets
