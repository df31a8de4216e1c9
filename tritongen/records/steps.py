"""What the built-in steps of an ensemble do, as the records of their models keep it."""

from typing import Literal

from tritongen.records.base import RecordModel

StepKind = Literal["tokenize", "decode_image", "pool", "normalize", "softmax", "sigmoid", "top_k", "entities", "answer"]
Pooling = Literal["mean", "cls", "max", "last", "weighted_mean", "mean_sqrt_len"]
Aggregation = Literal["simple", "first", "average", "max"]
TOKENIZER_FILE = "tokenizer.json"
TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
OFFSETS = "offsets"
"""The tokenizer's output that says where each token stands in the text."""


class Tokenization(RecordModel):
    """How texts become a model's inputs."""

    texts: tuple[str, ...]
    """The name of the text, or those of a pair. Samples have columns of these names."""
    fields: dict[str, str]
    """Each tensor that is made, with which of `TOKEN_FIELDS` or `OFFSETS` it holds."""
    max_length: int
    multiple: int
    """A request is padded to a multiple of this many tokens, but never beyond `max_length`."""
    prompt: str = ""
    lowercase: bool = False
    truncate: bool = True
    """If false, a text of more than `max_length` tokens is refused."""

    @property
    def shortest(self) -> int:
        return min(self.multiple, self.max_length)


class BuiltInStep(RecordModel):
    """A Python model that tritongen wrote. Its record's `tokenization` or `preprocess` has that kind's settings."""

    kind: StepKind
    pooling: Pooling | None = None
    prompt_tokens: int | None = None
    """The number of tokens at the start that pooling leaves out."""
    aggregation: Aggregation | None = None
    k: int | None = None
    class_names: tuple[str, ...] = ()


class Folding(RecordModel):
    """Pooling and normalising that were appended to a model's graph."""

    input: str
    """The source model's output that they read. The served model no longer gives it."""
    output: str
    pooling: Pooling | None = None
    mask: str | None = None
    """The model's input that is 0 where a position is padding."""
    normalize: bool = False
