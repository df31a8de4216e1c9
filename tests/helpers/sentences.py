"""English sentences that every Python has: those of its own documentation topics. Tokenized for MiniLM."""

import json
import random
import re
from pathlib import Path

import numpy as np


def sentences():
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    found = sorted(
        {
            sentence
            for sentence in re.split(r"(?<=[.?]) ", text)
            if re.fullmatch(r"[A-Z][A-Za-z ,'’-]{30,200}\.", sentence)
        }
    )
    random.Random(0).shuffle(found)
    return found


def word_pieces(text, vocabulary):
    for word in re.findall(r"\w+|\S", text.lower()):
        prefix = ""
        while word:
            end = next(end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary)
            yield prefix + word[:end]
            word, prefix = word[end:], "##"


def save_tokenized(path, texts, tokenizer_file, length=48):
    vocabulary = json.loads(Path(tokenizer_file).read_text())["model"]["vocab"]
    ids = np.zeros((len(texts), length), np.int64)
    for row, text in zip(ids, texts, strict=True):
        tokens = [vocabulary[piece] for piece in ["[CLS]", *list(word_pieces(text, vocabulary))[: length - 2], "[SEP]"]]
        row[: len(tokens)] = tokens
    np.savez(path, input_ids=ids, attention_mask=(ids > 0).astype(np.int64), token_type_ids=np.zeros_like(ids))
    return path
