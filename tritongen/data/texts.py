"""Reads a file of texts as samples: as they are for inputs of the type BYTES, and otherwise as tokens."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tritongen.data.arrays import Feed
from tritongen.data.chunks import Chunk
from tritongen.data.samples import TextPreprocess
from tritongen.data.text_files import read_text_table
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor
from tritongen.records.steps import OFFSETS, Tokenization

if TYPE_CHECKING:
    from tritongen.data.tokens import TextEncoder


def read_texts(
    path: Path, steps: Preprocess | None, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[Chunk]:
    if isinstance(steps, TextPreprocess) and any(tensor.datatype != "BYTES" for tensor in inputs):
        encoder = encoder_of(steps.tokenizer, steps.tokenization)
        samples, choice = read_text_table(path, steps.tokenization.texts, outputs)
        for texts, label in samples:
            feed = tokenized(encoder, steps.tokenization, [[text] for text in texts], path)
            yield Chunk(feed, path, True, label, choice)
    else:
        samples, choice = read_text_table(path, [tensor.name for tensor in inputs], outputs)
        for texts, label in samples:
            pairs = zip(inputs, texts, strict=True)
            feed = {tensor.name: np.full((1,) * max(len(tensor.shape), 1), text, object) for tensor, text in pairs}
            yield Chunk(feed, path, True, label, choice)


def tokenized(
    encoder: "TextEncoder", tokenization: Tokenization, columns: Sequence[Sequence[Any]], subject: object
) -> Feed:
    try:
        fields = encoder.encode(columns, tokenization.multiple, OFFSETS in tokenization.fields.values())
    except ValueError as error:
        raise BadInput("data-invalid", subject, f"A sample cannot be tokenized: {error}.", "Remove it.") from error
    return {name: fields[field] for name, field in tokenization.fields.items()}


def encoder_of(path: Path, tokenization: Tokenization) -> "TextEncoder":
    from tritongen.data.tokens import HAS_OFFSETS, NO_OFFSETS

    if OFFSETS in tokenization.fields.values() and not HAS_OFFSETS:
        raise BadInput("tokenizer-invalid", path, NO_OFFSETS, "Run `pip install 'tokenizers<1'`.")
    return _encoder(
        path,
        file_digest(path),
        tokenization.max_length,
        tokenization.prompt,
        tokenization.lowercase,
        tokenization.truncate,
    )


@lru_cache(4)
def _encoder(path: Path, _digest: str, max_length: int, prompt: str, lowercase: bool, truncate: bool) -> "TextEncoder":
    from tritongen.data.tokens import TextEncoder

    try:
        return TextEncoder(path, max_length, prompt, lowercase, truncate)
    except Exception as error:  # The library raises a plain Exception.
        message = f"It cannot be loaded as a tokenizer: {error}."
        raise BadInput("tokenizer-invalid", path, message, "Give the model's tokenizer.json.") from error
