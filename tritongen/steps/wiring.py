"""Decides which tensors a built-in step reads and gives, where the spec does not say."""

from collections.abc import Mapping, Sequence

from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.records.interface import Tensor
from tritongen.records.steps import TOKEN_FIELDS, StepKind, Tokenization
from tritongen.spec.steps import Step

INPUT, MASK, EMBEDDING = "input", "attention_mask", "embedding"
MAIN_OUTPUT: dict[StepKind | None, str] = {
    "decode_image": "pixels",
    "pool": EMBEDDING,
    "normalize": EMBEDDING,
    "softmax": "probabilities",
    "sigmoid": "probabilities",
}
_OLDER_NAMES = {"input_mask": MASK, "segment_ids": "token_type_ids", "input_word_ids": "input_ids"}
_USUAL_INPUTS = {
    "pool": ("last_hidden_state", "token_embeddings"),
    "normalize": ("sentence_embedding", EMBEDDING),
    "softmax": ("logits",),
    "sigmoid": ("logits",),
    "entities": ("logits",),
    "top_k": ("probabilities", "logits"),
}


def text_names(step: Step) -> tuple[str, ...]:
    return ("text", "text_pair") if step.tokenize and step.tokenize.pairs else ("text",)


def tokenization_of(step: Step, texts: tuple[str, ...], fields: dict[str, str]) -> Tokenization:
    """Return the tokenization of a `tokenize` step whose defaults are filled in."""
    tokenize = step.tokenize
    assert tokenize and tokenize.max_length and tokenize.pad_to_multiple_of
    options = tokenize.model_dump(include={"max_length", "prompt", "lowercase", "truncate"})
    return Tokenization(texts=texts, fields=fields, multiple=tokenize.pad_to_multiple_of, **options)


def token_fields(tokenize: Step, model: Step, inputs: Sequence[Tensor]) -> dict[str, str]:
    """Return the model's inputs that the tokenizer gives, each with its token field."""
    fields = {tokenize.gives(field): field for field in TOKEN_FIELDS}
    return {tensor.name: fields[model.reads(tensor.name)] for tensor in inputs if model.reads(tensor.name) in fields}


def joined_to(before: Step, model: Step, inputs: Sequence[Tensor]) -> Step:
    """Return the model's step, wired to the built-in step before it even where their tensors' names differ."""
    unmapped = [tensor for tensor in inputs if tensor.name not in model.inputs]
    added = {}
    if before.tokenize:
        added = {
            tensor.name: before.gives(_OLDER_NAMES[tensor.name]) for tensor in unmapped if tensor.name in _OLDER_NAMES
        }
    elif before.kind in MAIN_OUTPUT:
        produced = before.gives(MAIN_OUTPUT[before.kind])
        fitting = [tensor for tensor in unmapped if len(tensor.shape) == 4 or not before.decode_image]
        if len(fitting) == 1 and all(model.reads(tensor.name) != produced for tensor in inputs):
            added = {fitting[0].name: produced}
    return model.updated(inputs=model.inputs | added)


def input_of(ensemble: str, step: Step, before: Mapping[str, Tensor], earlier: Mapping[str, Tensor]) -> str:
    """Return the ensemble's tensor that the step reads. `before` has the last step's outputs, `earlier` all steps'."""
    is_by_token = step.pool or step.entities
    wanted = "a vector of floats for each token" if is_by_token else "a vector of floats for each row"

    def fits(tensor: Tensor) -> bool:
        return tensor.datatype in FLOATS and (len(tensor.shape) == 3 if is_by_token else len(tensor.shape) > 1)

    if stated := step.inputs.get(INPUT):
        if stated not in earlier:
            message = f"Its step '{step.kind}' reads '{stated}', which no earlier step gives."
            raise BadInput("spec-invalid", ensemble, message, suggest(stated, earlier))
        before = {stated: earlier[stated]}
    fitting = [name for name, tensor in before.items() if fits(tensor)]
    if usual := [name for name in _USUAL_INPUTS[step.kind or ""] if name in fitting]:
        return usual[0]
    if len(fitting) == 1:
        return fitting[0]
    available = ", ".join(f"'{name}' ({tensor.datatype} {list(tensor.shape)})" for name, tensor in before.items())
    message = f"Its step '{step.kind}' reads {wanted}, and is given {available or 'nothing'}."
    remedy = "Choose one, as in `inputs: {input: NAME}`." if fitting else "Put it after a step that gives that."
    raise BadInput("spec-invalid", ensemble, message, remedy)


def mask_of(ensemble: str, pool: Step, model: Step, inputs: Sequence[Tensor], earlier: Sequence[Step]) -> Tensor | None:
    """Return the model's input that tells tokens from padding, for the `pool` step after it."""
    by_shared = {model.reads(tensor.name): tensor for tensor in inputs}
    if stated := pool.inputs.get(MASK):
        if stated not in by_shared:
            message = f"Its step 'pool' reads the mask '{stated}', which {model.model} does not."
            raise BadInput("spec-invalid", ensemble, message, suggest(stated, by_shared))
        return by_shared[stated]
    for name in [*(step.gives(MASK) for step in earlier if step.tokenize), MASK, "input_mask"]:
        if name in by_shared:
            return by_shared[name]
    for name in by_shared:
        if "mask" in name.lower():
            message = f"Its step 'pool' cannot tell whether '{name}' marks the tokens that are not padding."
            raise BadInput("spec-invalid", ensemble, message, f"If it does, add `inputs: {{{MASK}: {name}}}`.")
    return None
