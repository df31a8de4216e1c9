"""The keys of an ensemble's steps. Each attribute's docstring is its entry in the spec reference."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationInfo, model_validator

from tritongen.errors import suggest
from tritongen.files.urls import HUB_SCHEME, is_remote
from tritongen.records.base import AnyCase, SpecModel
from tritongen.records.model import Name
from tritongen.records.steps import Aggregation, Pooling, StepKind
from tritongen.spec.paths import File, located

KINDS: tuple[StepKind, ...] = get_args(StepKind)
WITH_CLASSES: tuple[StepKind, ...] = ("softmax", "sigmoid", "top_k", "entities")
Switch = Literal["decode_image", "normalize", "softmax", "sigmoid", "entities", "answer"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?", re.ASCII)


def _tokenizer_source(text: str, info: ValidationInfo) -> str:
    """Resolve a tokenizer's source. A local file or folder wins over a model of that name on the Hub."""
    if is_remote(text):
        return text
    path = located(Path(text), info)
    is_name = _HUB_NAME.fullmatch(text) and not text.endswith(".json") and not path.exists()
    return HUB_SCHEME + text if is_name else str(path)


def _source_alone(value: object) -> object:
    return {"source": value} if isinstance(value, str) else value


def _word_alone(value: object) -> object:
    if isinstance(value, str) and value not in get_args(Switch):
        remedy = f"Write `{value}: VALUE`." if value in KINDS else f"For a model, write `model: {value}`."
        nearest = suggest(value, get_args(Switch))
        raise ValueError(f"'{value}' is not a step by itself. {nearest if nearest.startswith('Did') else remedy}")
    return {value: True} if isinstance(value, str) else value


class Tokenize(SpecModel):
    """A Hugging Face tokenizer; its `source` alone is enough."""

    source: Annotated[str, AfterValidator(_tokenizer_source)]
    """A `tokenizer.json`, its folder, its URL, or a model's name on the Hub. Add `@REVISION` to pin that name."""
    max_length: PositiveInt | None = None
    """The most tokens in a text.

    Default: the most that the model's shapes allow, or else the limit in the tokenizer's files.
    """
    pad_to_multiple_of: PositiveInt | None = None
    """Pad each request to a multiple of this many tokens, so that Triton can batch texts of similar length.

    Default: 16.
    """
    pairs: bool = False
    """Take two texts, `text` and `text_pair`, as a reranker does. An `answer` step implies it."""
    prompt: str = ""
    """Text to put before each `text`, such as `"query: "`."""
    include_prompt: bool = True
    """If false, `pool` leaves out the prompt's tokens."""
    lowercase: bool | None = None
    """Convert each text to lower case first. Default: `do_lower_case` in `sentence_bert_config.json`."""
    truncate: bool | None = None
    """Cut a text of more than `max_length` tokens; if false, refuse its request. Default: false before `entities` and
    `answer`, and otherwise true."""


class Step(SpecModel):
    """A `model`, or one of the built-in steps. A step that needs no value may stand as a bare word."""

    model: Name | None = None
    """A model, variant, Python model or ensemble of this spec, by its name in Triton."""
    version: PositiveInt | None = None
    """The version of that model to use. Default: the highest that is served."""
    tokenize: Annotated[Tokenize, BeforeValidator(_source_alone, json_schema_input_type=Tokenize | str)] | None = None
    """Turn `text` into `input_ids`, `attention_mask`, `token_type_ids` and `position_ids`, as far as they are read."""
    decode_image: bool = False
    """Turn `image`, the bytes of an image file, into `pixels`, as `preprocess` says."""
    pool: Annotated[Pooling, AnyCase] | None = None
    """Pool the vectors of a text's tokens into one `embedding`. Padding does not count."""
    normalize: bool = False
    """Scale each vector to an `embedding` of length 1."""
    softmax: bool = False
    """Turn scores into `probabilities` that add up to 1 along the last axis."""
    sigmoid: bool = False
    """Turn each score into one of the `probabilities` by itself, as for multi-label classes or a reranker."""
    top_k: PositiveInt | None = None
    """Give this many `classes`, the best first, with their `scores` and, if they have names, their `labels`."""
    entities: bool | Aggregation = False
    """Turn a token classifier's scores into `entities`, a JSON list for each text.

    The value says how a word's tokens decide its class. Default: `first` if the tokenizer marks the pieces of a word,
    and otherwise `simple`.
    """
    answer: bool = False
    """Find the `answer` in `text_pair` from `start_logits` and `end_logits`, with its `score`, `start` and `end`."""
    labels: File | None = None
    """For `softmax`, `sigmoid`, `top_k` and `entities`: a file with one class name a line. Default: the
    model's `labels`."""
    instances: Annotated[PositiveInt, Field(le=1024)] | None = None
    """The number of processes that run a built-in step. Default: 1."""
    inputs: dict[str, str] = {}
    """For each input of the step, the ensemble's tensor that it reads; an unlisted one keeps its name.

    A built-in step after a model, other than `answer`, has the input `input`, which by default reads the step before
    it.
    """
    outputs: dict[str, str] = {}
    """For each output of the step, its name in the ensemble; an unlisted one keeps its name."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        stated = [key for key in ("model", *KINDS) if getattr(self, key)]
        if not stated:
            raise ValueError(f"A step needs the key 'model', or one of {', '.join(KINDS)}")
        if len(stated) > 1:
            raise ValueError(f"This step has both '{stated[0]}' and '{stated[1]}'; start a new step with '-' for each")
        for key, kinds in (("version", ("model",)), ("labels", WITH_CLASSES), ("instances", KINDS)):
            if getattr(self, key) and stated[0] not in kinds:
                raise ValueError(f"A '{stated[0]}' step takes no '{key}'")
        return self

    @property
    def kind(self) -> StepKind | None:
        """The kind of built-in step, or None for a model."""
        return next((kind for kind in KINDS if getattr(self, kind)), None)

    @property
    def reads_offsets(self) -> bool:
        return bool(self.entities or self.answer)

    def reads(self, name: str) -> str:
        return self.inputs.get(name, name)

    def gives(self, name: str) -> str:
        return self.outputs.get(name, name)


ListedStep = Annotated[Step, BeforeValidator(_word_alone, json_schema_input_type=Step | Switch)]
