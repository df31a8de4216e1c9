"""Computes what built-in steps should answer, from their records and sources and never from what is served."""

from pathlib import Path

import numpy as np

from tritongen.data.arrays import Feed
from tritongen.data.images import decoded
from tritongen.data.texts import encoder_of, tokenized
from tritongen.errors import BadInput
from tritongen.records.model import ModelRecord, step_of
from tritongen.records.steps import Folding
from tritongen.steps.served import operations, spans
from tritongen.steps.served.payloads import file_bytes


def step_answer(record: ModelRecord, tokenizer: Path | None, inputs: Feed, *, padded: bool = True) -> Feed:
    """Return the step's answer. Without `padded`, texts are padded only to the longest, if the model allows that."""
    step = step_of(record)
    assert step
    if tokenization := record.tokenization:
        assert tokenizer
        if not padded and tokenization.multiple < tokenization.max_length:
            tokenization = tokenization.updated(multiple=1)
        columns = [inputs[name].ravel().tolist() for name in tokenization.texts]
        return tokenized(encoder_of(tokenizer, tokenization), tokenization, columns, record.name)
    if record.preprocess:
        datatype = record.interface.outputs[0].datatype
        files = (file if isinstance(file, bytes) else str(file).encode() for file in inputs["image"].flat)
        return {"pixels": np.stack([decoded(file_bytes(file), record.preprocess, datatype) for file in files])}
    if step.pooling:
        mask = inputs.get("attention_mask")
        return {"embedding": operations.pool(inputs["input"], mask, step.pooling, step.prompt_tokens)}
    try:
        if step.aggregation:
            return spans.entities(
                inputs["input"], inputs["offsets"], inputs["text"], step.aggregation, step.class_names
            )
        if step.kind == "answer":
            return spans.answers(inputs["start_logits"], inputs["end_logits"], inputs["offsets"], inputs["text"])
    except ValueError as error:
        message = f"On a sample, {error}."
        raise BadInput("data-mismatch", record.name, message, "Check the model before this step.") from error
    if step.kind == "sigmoid":
        return {"probabilities": operations.sigmoid(inputs["input"])}
    if step.k:
        return operations.top_k(inputs["input"], step.k, step.class_names)
    if step.kind == "normalize":
        return {"embedding": operations.normalize(inputs["input"])}
    return {"probabilities": operations.softmax(inputs["input"])}


def with_folded_steps(folding: Folding, inputs: Feed, outputs: Feed) -> Feed:
    """Compute the served model's outputs from the source model's, without using the nodes that were appended."""
    result = outputs[folding.input]
    if folding.pooling:
        result = operations.pool(result, inputs[folding.mask] if folding.mask else None, folding.pooling)
    others = {name: array for name, array in outputs.items() if name != folding.input}
    return others | {folding.output: operations.normalize(result) if folding.normalize else result}
