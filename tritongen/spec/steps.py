"""The keys of an ensemble's steps. Each attribute's docstring is its entry in the spec reference."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationInfo, model_validator

from tritongen.errors import suggest
from tritongen.files.urls import HUB_SCHEME, is_on_hub, is_url
from tritongen.records.base import AnyCase, SpecModel
from tritongen.records.model import Name
from tritongen.records.steps import Aggregation, Pooling, StepKind
from tritongen.spec.paths import File, located

KINDS: tuple[StepKind, ...] = get_args(StepKind)
WITH_CLASSES: tuple[StepKind, ...] = ("softmax", "sigmoid", "top_k", "entities")
Switch = Literal["decode_image", "normalize", "softmax", "sigmoid", "entities", "answer"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?", re.ASCII)


def _tokenizer_source(text: str, info: ValidationInfo) -> str:
    """A file or a folder wins over a model of that name on the hub."""
    if is_url(text) or is_on_hub(text):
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
    """A Hugging Face tokenizer, or only its `source`."""

    source: Annotated[str, AfterValidator(_tokenizer_source)]
    """A `tokenizer.json`, its folder, its URL, or a model's name on the hub, with `@REVISION` if it is to be pinned."""
    max_length: PositiveInt | None = None
    """The most tokens of a text. Default: the most that the model's shapes allow; failing that, what
    the files beside the tokenizer say."""
    pad_to_multiple_of: PositiveInt | None = None
    """Each request is padded to such a length, so that Triton can batch requests whose texts are about as long.
    Default: 16."""
    pairs: bool = False
    """Take two texts, `text` and `text_pair`, as a reranker does. An `answer` step implies it."""
    prompt: str = ""
    """Put before each `text`, such as `"query: "`."""
    include_prompt: bool = True
    """If false, `pool` leaves out the prompt's tokens."""
    lowercase: bool | None = None
    """Lower the case of each text first. Default: `do_lower_case` in `sentence_bert_config.json`."""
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
    """From `text` to those of `input_ids`, `attention_mask`, `token_type_ids` and `position_ids` that are read."""
    decode_image: bool = False
    """From `image`, the bytes of an image file, to `pixels`, by `preprocess`."""
    pool: Annotated[Pooling, AnyCase] | None = None
    """From a vector for each token to one `embedding`. Padding does not count."""
    normalize: bool = False
    """To an `embedding` of length 1."""
    softmax: bool = False
    """To `probabilities`, along the last axis."""
    sigmoid: bool = False
    """To `probabilities`, each by itself, as for several labels at once or for a reranker."""
    top_k: PositiveInt | None = None
    """To this many `classes`, the best first, with their `scores` and, if they have names, their `labels`."""
    entities: bool | Aggregation = False
    """From a token classifier's scores to `entities`, a JSON list for each text. The value says how a word's tokens
    decide its class. Default: `first` if the tokenizer marks the pieces of a word, and otherwise `simple`."""
    answer: bool = False
    """From `start_logits` and `end_logits` to the `answer` in `text_pair`, with its `score`, `start` and `end`."""
    labels: File | None = None
    """For `softmax`, `sigmoid`, `top_k` and `entities`: a file with one class name a line. Default: the
    model's `labels`."""
    instances: Annotated[PositiveInt, Field(le=1024)] | None = None
    """For a built-in step: the processes that run it. Default: 1."""
    inputs: dict[str, str] = {}
    """From the step's input to the ensemble's tensor. One that is not listed keeps its name. The built-in steps
    after a model, other than `answer`, call theirs `input`, which by default is the output of the step before."""
    outputs: dict[str, str] = {}
    """From the step's output to the ensemble's tensor. One that is not listed keeps its name."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        given = [key for key in ("model", *KINDS) if getattr(self, key)]
        if not given:
            raise ValueError(f"A step needs the key 'model', or one of {', '.join(KINDS)}")
        if len(given) > 1:
            raise ValueError(f"This step has both '{given[0]}' and '{given[1]}'; start a new step with '-' for each")
        for key, kinds in (("version", ("model",)), ("labels", WITH_CLASSES), ("instances", KINDS)):
            if getattr(self, key) and given[0] not in kinds:
                raise ValueError(f"A '{given[0]}' step takes no '{key}'")
        return self

    @property
    def kind(self) -> StepKind | None:
        """None for a model."""
        return next((kind for kind in KINDS if getattr(self, kind)), None)

    @property
    def reads_offsets(self) -> bool:
        return bool(self.entities or self.answer)

    def reads(self, name: str) -> str:
        return self.inputs.get(name, name)

    def gives(self, name: str) -> str:
        return self.outputs.get(name, name)


ListedStep = Annotated[Step, BeforeValidator(_word_alone, json_schema_input_type=Step | Switch)]
