"""A file of texts as a model's samples: as they are for inputs of the type BYTES, and otherwise as tokens."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tritongen.data.arrays import Feed
from tritongen.data.samples import Samples, TextPreprocess
from tritongen.data.text_files import read_text_samples
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.records.interface import Tensor
from tritongen.records.steps import OFFSETS, Tokenization

if TYPE_CHECKING:
    from tritongen.data.tokens import TextEncoder


def read_texts(samples: Samples, inputs: Sequence[Tensor]) -> Iterator[tuple[Feed, Any]]:
    """Each sample with its label."""
    steps, names = samples.preprocess, [tensor.name for tensor in inputs]
    if all(tensor.datatype == "BYTES" for tensor in inputs):
        shapes = [(1,) * max(len(tensor.shape), 1) for tensor in inputs]
        for texts, label in read_text_samples(samples.file, names):
            yield {n: np.full(shape, text, object) for n, shape, text in zip(names, shapes, texts, strict=True)}, label
    elif isinstance(steps, TextPreprocess):
        encoder = encoder_of(steps.tokenizer, steps.tokenization)
        for texts, label in read_text_samples(samples.file, steps.tokenization.texts):
            yield tokenized(encoder, steps.tokenization, [[text] for text in texts], samples.file), label
    else:
        message = f"A file of this kind is read as text, and the inputs {names} take numbers."
        remedy = "Put a `tokenize` step before the model in an ensemble, or give arrays in an .npz file."
        raise BadInput("data-mismatch", samples.file, message, remedy)


def tokenized(encoder: "TextEncoder", how: Tokenization, columns: Sequence[Sequence[Any]], subject: object) -> Feed:
    try:
        fields = encoder.encode(columns, how.multiple, OFFSETS in how.fields.values())
    except ValueError as error:
        raise BadInput("data-invalid", subject, f"A sample cannot be tokenized: {error}.", "Remove it.") from error
    return {name: fields[field] for name, field in how.fields.items()}


def encoder_of(path: Path, how: Tokenization) -> "TextEncoder":
    from tritongen.data.tokens import HAS_OFFSETS, NO_OFFSETS

    if OFFSETS in how.fields.values() and not HAS_OFFSETS:
        raise BadInput("tokenizer-invalid", path, NO_OFFSETS, "Run `pip install 'tokenizers<1'`.")
    return _encoder(path, file_digest(path), how.max_length, how.prompt, how.lowercase, how.truncate)


@lru_cache(4)
def _encoder(path: Path, _digest: str, max_length: int, prompt: str, lowercase: bool, truncate: bool) -> "TextEncoder":
    from tritongen.data.tokens import TextEncoder

    try:
        return TextEncoder(path, max_length, prompt, lowercase, truncate)
    except Exception as error:  # The library raises a plain Exception.
        message = f"It cannot be loaded as a tokenizer: {error}."
        raise BadInput("tokenizer-invalid", path, message, "Give the model's tokenizer.json.") from error
